"""What the products with weights have in common.

A product's tile is [ROWS of the matrix, TOKENS]. Weights are the left operand: tensor cores take that
one from registers, where a decoder leaves it, and the right one may be as narrow as 16 tokens. A tile of
up to eight is multiplied in float32, without them.
"""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.dequantize import columns, decode, decode_for_tensor_cores
from headrace.kernels.gpu.gemv import times_vectors
from headrace.kernels.gpu.int8 import scales_of
from headrace.kernels.gpu.launcher import INTERPRETED
from headrace.kernels.gpu.tiles import Tile
from headrace.kernels.operands import Layout

SWIZZLE = tl.constexpr(8)  # token tiles that run side by side, sharing weights through the L2 cache


def shape_of(tile: Tile, layout: Layout, tokens: int) -> tuple[int, int, int, int]:
    """A product's WIDTH, ROWS, TOKENS and STEP. Where it decodes, wasted columns beat many short steps."""
    ragged = tokens < 16 or tile in (tiles.DECODING, tiles.TALL_DECODING)
    return layout.width, tile.rows, tokens, tile.step if ragged else math.gcd(layout.width, tile.step)


@triton.jit
def row_starts(matrix: tensor, row: tensor, rows: tensor, ROW_BYTES: constexpr) -> tensor:
    """Rows past the end repeat the last one, so that decoders need no mask."""
    return matrix + tl.minimum(row, rows - 1).to(tl.int64) * ROW_BYTES


@triton.jit
def find(store: tensor, entry: tensor, ROW_BYTES: constexpr) -> tensor:
    """Look an expert up in the table. It is aligned as its rows are, which allows wide loads."""
    return store + tl.multiple_of(tl.load(entry), (ROW_BYTES | 16) & -(ROW_BYTES | 16))


@triton.jit
def prefetch(at: tensor) -> None:
    """To the L2 cache."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [at], tl.int32, False, 1)


@triton.jit
def look_ahead(
    starts: tensor, start: tensor, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr
) -> None:
    """Send for a later step's blocks: the compiler's own pipeline would take them through shared memory."""
    if VALUES > 1 and max(VALUES, STEP) < WIDTH:
        column = tl.minimum(start + max(STEP, 256) + tl.arange(0, STEP // 64) * 64, WIDTH - 1)
        prefetch(starts[:, None] + (column * BYTES // VALUES)[None, :])


@triton.jit
def no_sums(ROWS: constexpr, TOKENS: constexpr, VALUES: constexpr, STEP: constexpr) -> tensor:
    """Vectors' sums are kept in parts until they are `finished`."""
    PARTS: constexpr = 1 if VALUES == 1 else STEP // 32
    return tl.zeros((ROWS, PARTS, TOKENS) if TOKENS < 16 else (ROWS, TOKENS), tl.float32)


@triton.jit
def add_step(
    total: tensor, starts: tensor, inputs: tensor, start: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """`total` plus the rows at `starts` times the tokens at `inputs`, over the columns from `start` on."""
    column = start + tl.arange(0, STEP)
    if inputs.shape[0] >= 16:
        look_ahead(starts, start, VALUES, BYTES, WIDTH, STEP)
    if inputs.shape[0] < 16:
        total += times_vectors(starts, inputs, start, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
    elif inputs.dtype.element_ty == tl.int8:
        weights = tl.load(starts[:, None] + column[None, :]).to(tl.int8, bitcast=True)
        steps = tl.dot(weights, tl.load(inputs[None, :] + column[:, None])).to(tl.float32)
        row_scales = scales_of(starts, start, WIDTH, STEP)
        total += steps * row_scales[:, None] * scales_of(inputs, start, WIDTH, STEP)[None, :]
    else:
        x = columns(inputs[None, :], column[:, None], WIDTH, STEP)
        if VALUES == 1:
            values = decode(starts, start, x.dtype, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
        else:
            values, x = decode_for_tensor_cores(starts, start, x, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
        total = tl.dot(values, x, total)
    return total


@triton.jit
def product(
    starts: tensor, inputs: tensor, first: tensor, stop: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    total = no_sums(starts.shape[0], inputs.shape[0], VALUES, STEP)
    for start in range(first, stop, STEP):
        total = add_step(total, starts, inputs, start, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
    return total


@triton.jit
def finished(total: tensor, scale: tensor, bias: tensor, expert: tensor, row: tensor, rows: tensor) -> tensor:
    if len(total.shape) == 3:
        total = tl.sum(total, 1)
    if scale is not None:
        total *= tl.load(scale + expert)
    if bias is not None:
        total += tl.load(bias + expert * rows + row, row < rows, 0.0)[:, None]
    return total
