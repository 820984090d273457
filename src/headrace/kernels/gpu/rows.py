"""Kernels that treat each token alone."""

import triton.language as tl
from triton.language import constexpr, tensor

from headrace.kernels.gpu.kernel import kernel


@kernel(varying=["rows"])
def rms_norm(
    x: tensor, weight: tensor, out: tensor, rows: tensor, epsilon: tensor,
    WIDTH: constexpr, ROWS: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of rows."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, LANES)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * WIDTH + column, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon)
    tl.store(out + row * WIDTH + column, values * tl.load(weight + column, column < WIDTH), inside)


@kernel(unaligned=["positions"])
def rotate(
    x: tensor, positions: tensor, frequencies: tensor, gain: tensor,
    HEADS: constexpr, SIZE: constexpr, PAIRS: constexpr, ADJACENT: constexpr,
    HEAD_LANES: constexpr, PAIR_LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, HEAD_LANES)[:, None]
    pair = tl.arange(0, PAIR_LANES)[None, :]
    angle = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0.0)
    cos, sin = tl.cos(angle) * gain, tl.sin(angle) * gain
    x += (token * HEADS + head) * SIZE
    if ADJACENT:
        column = tl.arange(0, 2 * PAIR_LANES)[None, :]
        inside = (head < HEADS) & (column < 2 * PAIRS)
        a, b = tl.split(tl.reshape(tl.load(x + column, inside).to(tl.float32), (HEAD_LANES, PAIR_LANES, 2)))
        tl.store(x + column, tl.interleave(a * cos - b * sin, a * sin + b * cos), inside)
    else:
        inside = (head < HEADS) & (pair < PAIRS)
        a, b = tl.load(x + pair, inside).to(tl.float32), tl.load(x + PAIRS + pair, inside).to(tl.float32)
        tl.store(x + pair, a * cos - b * sin, inside)
        tl.store(x + PAIRS + pair, a * sin + b * cos, inside)
