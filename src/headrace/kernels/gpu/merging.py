"""Joining attention over separate keys into attention over all, each part weighted by its softmax's mass."""

import triton.language as tl
from triton.language import constexpr, tensor

from headrace.kernels.gpu.launcher import kernel, take_turn


@kernel(unaligned=["part_log_mass"])
def merge(
    out: tensor, log_mass: tensor, part: tensor, part_log_mass: tensor, head_stride: tensor,
    HEADS: constexpr, SIZE: constexpr, HEAD_LANES: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Fold one more part into `out`. Grid: tokens."""
    token, head, lane = tl.program_id(0), tl.arange(0, HEAD_LANES)[:, None], tl.arange(0, LANES)[None, :]
    ours = tl.load(log_mass + token * HEADS + head, head < HEADS, 0.0)
    theirs = tl.load(part_log_mass + head * head_stride + token, head < HEADS, 0.0)
    offsets, inside = (token * HEADS + head) * SIZE + lane, (head < HEADS) & (lane < SIZE)
    values = tl.load(out + offsets, inside).to(tl.float32)
    values += (tl.load(part + offsets, inside).to(tl.float32) - values) * tl.sigmoid(theirs - ours)
    tl.store(out + offsets, values, inside)
    both = tl.maximum(ours, theirs) + tl.log(1 + tl.exp(-tl.abs(ours - theirs)))
    tl.debug_barrier()  # several warps read each entry of `log_mass`
    tl.store(log_mass + token * HEADS + head, both, head < HEADS)


@kernel()
def blend(
    parts: tensor, log_masses: tensor, out: tensor, SIZE: constexpr, PARTS: constexpr, LANES: constexpr
) -> None:
    """All parts at once. One without mass was never written. Grid: tokens x heads, blocks of a value."""
    take_turn()
    own, lane = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    part = own * PARTS + tl.arange(0, PARTS)
    log_mass = tl.load(log_masses + part)
    mass = tl.exp(log_mass - tl.max(log_mass, 0))[:, None]
    values = tl.load(parts + part[:, None] * SIZE + lane[None, :], (mass > 0) & (lane[None, :] < SIZE), 0.0)
    tl.store(out + own * SIZE + lane, tl.sum(values.to(tl.float32) * mass, 0) / tl.sum(mass), lane < SIZE)
