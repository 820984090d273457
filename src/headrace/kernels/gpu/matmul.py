"""The inner loops that all GEMM and GEMV kernels share.

An output tile is [ROWS of the matrix, TOKENS]. Weights are the left operand: tensor cores take it from
registers, where dequantization leaves it, and the right operand may be as narrow as 16 tokens.

Tiles of up to 8 tokens use a batch-invariant GEMV instead. Its warps divide the columns among them, and keep
their own sums until the epilogue, so none waits for another. Quantized weights always meet 8 tokens on the
tensor cores, where no token's sums depend on the others. Float weights are multiplied in float32.
"""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.dequant import interleave4, load_columns, load_mma_tiles, load_runs, load_tile
from headrace.kernels.gpu.int8 import scales_of
from headrace.kernels.gpu.launcher import INTERPRETED
from headrace.kernels.gpu.tiles import Tile
from headrace.kernels.operands import MAX_GEMV_TOKENS, Layout

WARP_STEP, MMA_TOKENS = tl.constexpr(tiles.WARP_STEP), tl.constexpr(MAX_GEMV_TOKENS)
SWIZZLE = tl.constexpr(8)  # token tiles that run concurrently, sharing weights through the L2 cache


def tile_args(tile: Tile, layout: Layout, tokens: int) -> tuple[int, int, int, int]:
    """A kernel's WIDTH, ROWS, TOKENS and STEP. When dequantizing, wasted columns beat many short steps."""
    ragged = tokens < 16 or tile in (tiles.QUANT, tiles.TALL_QUANT)
    return layout.width, tile.rows, tokens, tile.step if ragged else math.gcd(layout.width, tile.step)


@triton.jit
def prefetch(at: tensor) -> None:
    """Prefetches into the L2 cache."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [at], tl.int32, False, 1)


@triton.jit
def prefetch_step(starts: tensor, start: tensor, BLOCK: constexpr, WIDTH: constexpr, STEP: constexpr) -> None:
    """Prefetches a later step's blocks. The compiler's own pipelining would go through shared memory."""
    if BLOCK.values > 1 and max(BLOCK.values, STEP) < WIDTH:
        column = tl.minimum(start + max(STEP, 256) + tl.arange(0, STEP // 64) * 64, WIDTH - 1)
        prefetch(starts[:, None] + (column * (BLOCK.rows * BLOCK.nbytes) // BLOCK.values)[None, :])


@triton.jit
def zero_sums(ROWS: constexpr, TOKENS: constexpr, BLOCK: constexpr, STEP: constexpr) -> tensor:
    """A zeroed accumulator. On tensor cores GEMV has one for each warp, which `epilogue` adds up."""
    SPLIT: constexpr = TOKENS < 16 and BLOCK.values != 1
    return tl.zeros((STEP // WARP_STEP, ROWS, TOKENS) if SPLIT else (ROWS, TOKENS), tl.float32)


@triton.jit
def matmul_step(
    total: tensor, starts: tensor, inputs: tensor, start: tensor,
    grid: tensor, DEQUANT: constexpr, BLOCK: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """Adds to `total` the rows at `starts` times the tokens at `inputs`, for `STEP` columns from `start`."""
    column = start + tl.arange(0, STEP)
    if inputs.shape[0] >= 16:
        prefetch_step(starts, start, BLOCK, WIDTH, STEP)
    if inputs.shape[0] < 16 and BLOCK.values == 1:
        total += float_gemv_step(starts, inputs, start, DEQUANT, BLOCK, WIDTH, STEP)
    elif inputs.shape[0] < 16:
        weights = load_gemv_weights(starts, start, inputs.dtype.element_ty, grid, DEQUANT, BLOCK, WIDTH, STEP)
        total = tl.dot(weights, load_gemv_inputs(inputs, start, WIDTH, STEP), total)
    elif inputs.dtype.element_ty == tl.int8:
        weights = tl.load(starts[:, None] + column[None, :]).to(tl.int8, bitcast=True)
        quants = tl.dot(weights, tl.load(inputs[None, :] + column[:, None])).to(tl.float32)
        row_scales = scales_of(starts, start, WIDTH, STEP)
        total += quants * row_scales[:, None] * scales_of(inputs, start, WIDTH, STEP)[None, :]
    else:
        x = load_columns(inputs[None, :], column[:, None], WIDTH, STEP)
        if BLOCK.values == 1:
            values = load_tile(starts, start, x.dtype, grid, DEQUANT, BLOCK, WIDTH, STEP)
        else:
            values, x = load_mma_tiles(starts, start, x, grid, DEQUANT, BLOCK, WIDTH, STEP)
        total = tl.dot(values, x, total)
    return total


@triton.jit
def matmul(
    starts: tensor, inputs: tensor, first: tensor, stop: tensor,
    grid: tensor, DEQUANT: constexpr, BLOCK: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    total = zero_sums(starts.shape[0], inputs.shape[0], BLOCK, STEP)
    for start in range(first, stop, STEP):
        total = matmul_step(total, starts, inputs, start, grid, DEQUANT, BLOCK, WIDTH, STEP)
    return total


@triton.jit
def sum_warps(total: tensor) -> tensor:
    """Sums [rows, tokens, warps] in pairs. Each result goes to one thread, where `tl.sum` gives it to all."""
    if total.shape[2] == 1:
        return tl.reshape(total, (total.shape[0], total.shape[1]))
    else:
        even, odd = tl.split(tl.reshape(total, (total.shape[0], total.shape[1], total.shape[2] // 2, 2)))
        return sum_warps(even + odd)


@triton.jit
def epilogue(total: tensor, scale: tensor, bias: tensor, expert: tensor, row: tensor, rows: tensor) -> tensor:
    if len(total.shape) == 3:
        total = sum_warps(tl.permute(total, 1, 2, 0))
    if scale is not None:
        total *= tl.load(scale + expert)
    if bias is not None:
        total += tl.load(bias + expert * rows + row, row < rows, 0.0)[:, None]
    return total


@triton.jit
def load_eight(at: tensor, inside: tensor) -> tensor:
    return tl.load(tl.multiple_of(at[:, None], [16, 16]) + tl.arange(0, 8)[None, :], inside[:, None], 0.0)


@triton.jit
def load_gemv_weights(
    starts: tensor, start: tensor, DTYPE: constexpr,
    grid: tensor, DEQUANT: constexpr, BLOCK: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """Dequantizes a step as [warps, rows, WARP_STEP], with its columns permuted as in `load_mma_tiles`.

    Thread 4 i + j of a warp takes run j of the rows i, i + 8 and so on, as the tensor cores want them.
    """
    WARPS: constexpr = STEP // WARP_STEP
    ROWS: constexpr = starts.shape[0]
    unit = tl.arange(0, ROWS // 8 * WARPS * 32)
    rows = tl.broadcast_to(tl.reshape(starts, (ROWS // 8, 1, 8, 1)), (ROWS // 8, WARPS, 8, 4))
    run = start // 32 + unit // 32 % WARPS * 4 + unit % 4
    values = load_runs(rows, run, DTYPE, grid, DEQUANT, BLOCK, WIDTH, STEP)
    values = tl.permute(tl.reshape(values, (ROWS // 8, WARPS, 8, 4, 8, 4)), 1, 0, 2, 4, 3, 5)
    return tl.reshape(values, (WARPS, ROWS, WARP_STEP))


@triton.jit
def load_gemv_inputs(inputs: tensor, start: tensor, WIDTH: constexpr, STEP: constexpr) -> tensor:
    """The matching [warps, WARP_STEP, tokens], with zeros past `WIDTH`. Tokens are aligned to 16 bytes."""
    WARPS: constexpr = STEP // WARP_STEP
    thread = tl.arange(0, WARPS * 32)
    run = start // 32 + thread // 32 * 4 + thread % 4
    at = tl.reshape(tl.broadcast_to(inputs[None, :, None], (WARPS, MMA_TOKENS, 4)), (WARPS * 32,)) + run * 32
    inside = (run < WIDTH // 32) | (WIDTH % STEP == 0)
    a, b = load_eight(at, inside), load_eight(at + 8, inside)
    c, d = load_eight(at + 16, inside), load_eight(at + 24, inside)
    x = tl.reshape(tl.permute(interleave4(a, b, c, d), 0, 2, 3, 1), (WARPS, MMA_TOKENS, 4, 8, 4))
    return tl.reshape(tl.permute(x, 0, 3, 2, 4, 1), (WARPS, WARP_STEP, MMA_TOKENS))


@triton.jit
def unstack(inputs: tensor) -> tl.tuple:
    """Splits 1, 2, 4 or 8 elements into a tensor each."""
    if inputs.shape[0] == 1:
        return (inputs,)
    else:
        first, second = tl.split(tl.trans(tl.reshape(inputs, (2, inputs.shape[0] // 2))))
        return unstack(first) + unstack(second)


@triton.jit
def float_gemv_step(
    starts: tensor, inputs: tensor, start: tensor,
    DTYPE: constexpr, BLOCK: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """One step's sums, [rows, tokens]."""
    values = load_tile(starts, start, tl.float32, None, DTYPE, BLOCK, WIDTH, STEP)
    tokens, sums, column = unstack(inputs), (), start + tl.arange(0, STEP)[None, :]
    for token in tl.static_range(len(tokens)):
        at = tl.multiple_of(tokens[token][:, None] + column, [2, 2 if WIDTH % 8 else 16])
        x = tl.load(at, (column < WIDTH) | (WIDTH % STEP == 0), 0.0)
        sums += (tl.sum(values * x, 1),)  # type: ignore[assignment]
    if len(sums) == 1:
        parts = sums[0]
    elif len(sums) == 4:
        parts = interleave4(*sums)
    else:
        parts = tl.join(interleave4(*sums[::2]), interleave4(*sums[1::2]))
    return tl.reshape(parts, (starts.shape[0], len(sums)))
