"""Causal attention over a ragged batch, with an online softmax.

A tile's rows are (token, query head) pairs of one KV head, so a single decoded token still fills a
tile and its keys are read once. Lengths come from a table on the card: a graph can replay this.
"""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from headrace.kernels.gpu.kernel import kernel
from headrace.kernels.operands import Span

SPAN_FIELDS = tl.constexpr(len(Span._fields))
LN2 = tl.constexpr(math.log(2))


@triton.jit
def absorb(
    q: tensor, keys: tensor, values: tensor, total: tensor, peak: tensor, mass: tensor,
    first: tensor, last: tensor, position: tensor, scale: tensor,
    STRIDE: constexpr, SIZE: constexpr, KEYS: constexpr, CAUSAL: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Fold keys first..last into the running softmax. Without `CAUSAL`, all rows see all of them."""
    lane = tl.arange(0, q.shape[1])[None, :]
    offsets = tl.arange(0, KEYS)[:, None] * STRIDE + lane
    for start in range(first, last, KEYS):
        key = start + tl.arange(0, KEYS)
        block = tl.cast(start, tl.int64) * STRIDE
        present = lane < SIZE
        if CAUSAL:
            present &= key[:, None] < last  # cells past the end may hold anything, NaN included
        score = tl.dot(q, tl.trans(tl.load(keys + block + offsets, present, 0.0)))
        if CAUSAL:
            score = tl.where(key[None, :] <= position[:, None], score, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1) * scale)
        share = tl.exp2(score * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(share, 1)
        total = tl.dot(
            share.to(q.dtype), tl.load(values + block + offsets, present, 0.0), total * decay[:, None]
        )
        peak = new_peak
    return total, peak, mass


@kernel(varying=["skip"], unaligned=["spans"])
def attend(
    queries: tensor, keys: tensor, values: tensor, out: tensor,
    spans: tensor, scale: tensor, skip: tensor, log_mass: tensor,
    KV_HEADS: constexpr, GROUP: constexpr, SIZE: constexpr, LANES: constexpr,
    ROWS: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """Grid: tiles of the longest span x KV heads, spans. `scale` includes log2(e).

    The first `skip` keys are left out, to be merged in later by way of `log_mass`.
    """
    span = spans + tl.program_id(1) * SPAN_FIELDS
    first_row, count, cell, past = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    work = tl.num_programs(0) - 1 - tl.program_id(0)  # late tiles see the most keys, so they start first
    tile, kv_head = work // KV_HEADS, work % KV_HEADS
    if tile * ROWS >= count * GROUP:
        return
    row = tile * ROWS + tl.arange(0, ROWS)
    token, lane = row // GROUP, tl.arange(0, LANES)[None, :]
    head = ((first_row + token).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    inside = (token[:, None] < count) & (lane < SIZE)
    q = tl.load(queries + head[:, None] * SIZE + lane, inside, 0.0)
    cell, past = cell + skip, past - skip
    keys += (cell.to(tl.int64) * KV_HEADS + kv_head) * SIZE
    values += (cell.to(tl.int64) * KV_HEADS + kv_head) * SIZE

    seen_by_all = (past + tile * ROWS // GROUP + 1) // KEYS * KEYS
    seen_by_any = past + tl.minimum(count, tl.cdiv((tile + 1) * ROWS, GROUP))
    total = tl.zeros((ROWS, LANES), tl.float32)
    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    total, peak, mass = absorb(
        q, keys, values, total, peak, mass, 0, seen_by_all, past + token, scale,
        KV_HEADS * SIZE, SIZE, KEYS, CAUSAL=False,
    )  # fmt: skip
    total, peak, mass = absorb(
        q, keys, values, total, peak, mass, seen_by_all, seen_by_any, past + token, scale,
        KV_HEADS * SIZE, SIZE, KEYS, CAUSAL=True,
    )  # fmt: skip
    tl.store(out + head[:, None] * SIZE + lane, total / mass[:, None], inside)
    if log_mass is not None:
        tl.store(log_mass + head, peak * LN2 + tl.log(mass), token < count)


@kernel()
def merge(
    out: tensor, log_mass: tensor, part: tensor, part_log_mass: tensor, head_stride: tensor,
    HEADS: constexpr, SIZE: constexpr, HEAD_LANES: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Fold attention over other keys into `out`, each side weighted by its softmax's mass. Grid: tokens."""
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
