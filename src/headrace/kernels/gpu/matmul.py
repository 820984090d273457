"""The inner loops that all GEMM and GEMV kernels share.

An output tile is [ROWS of the matrix, TOKENS]. Weights are the left operand: tensor cores take it from
registers, where dequantization leaves it, and the right operand may be as narrow as 16 tokens.

Tiles of 1, 4 or 8 tokens use a batch-invariant GEMV in float32 instead. It is bound by instructions rather
than bandwidth, so threads never wait for each other: each takes the same run of several rows, loads that
run's inputs itself, and keeps its own partial sums until the epilogue.
"""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.extra.cuda import num_threads

from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.dequant import (
    interleave4,
    level_of,
    load_columns,
    load_mma_tiles,
    load_tile,
    runs_of,
    terms_of,
)
from headrace.kernels.gpu.int8 import scales_of
from headrace.kernels.gpu.launcher import INTERPRETED
from headrace.kernels.gpu.tiles import Tile
from headrace.kernels.operands import Layout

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
def prefetch_step(
    starts: tensor, start: tensor, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr
) -> None:
    """Prefetches a later step's blocks. The compiler's own pipelining would go through shared memory."""
    if VALUES > 1 and max(VALUES, STEP) < WIDTH:
        column = tl.minimum(start + max(STEP, 256) + tl.arange(0, STEP // 64) * 64, WIDTH - 1)
        prefetch(starts[:, None] + (column * BYTES // VALUES)[None, :])


@triton.jit
def zero_sums(ROWS: constexpr, TOKENS: constexpr, VALUES: constexpr, STEP: constexpr) -> tensor:
    """A zeroed accumulator. GEMV's has an axis of partial sums, which `epilogue` reduces."""
    PARTS: constexpr = 1 if VALUES == 1 else STEP // 32
    return tl.zeros((ROWS, PARTS, TOKENS) if TOKENS < 16 else (ROWS, TOKENS), tl.float32)


@triton.jit
def matmul_step(
    total: tensor, starts: tensor, inputs: tensor, start: tensor,
    grid: tensor, DEQUANT: constexpr, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """Adds to `total` the rows at `starts` times the tokens at `inputs`, for `STEP` columns from `start`."""
    column = start + tl.arange(0, STEP)
    if inputs.shape[0] >= 16:
        prefetch_step(starts, start, VALUES, BYTES, WIDTH, STEP)
    if inputs.shape[0] < 16:
        total += gemv_step(starts, inputs, start, grid, DEQUANT, VALUES, BYTES, WIDTH, STEP)
    elif inputs.dtype.element_ty == tl.int8:
        weights = tl.load(starts[:, None] + column[None, :]).to(tl.int8, bitcast=True)
        quants = tl.dot(weights, tl.load(inputs[None, :] + column[:, None])).to(tl.float32)
        row_scales = scales_of(starts, start, WIDTH, STEP)
        total += quants * row_scales[:, None] * scales_of(inputs, start, WIDTH, STEP)[None, :]
    else:
        x = load_columns(inputs[None, :], column[:, None], WIDTH, STEP)
        if VALUES == 1:
            values = load_tile(starts, start, x.dtype, grid, DEQUANT, VALUES, BYTES, WIDTH, STEP)
        else:
            values, x = load_mma_tiles(starts, start, x, grid, DEQUANT, VALUES, BYTES, WIDTH, STEP)
        total = tl.dot(values, x, total)
    return total


@triton.jit
def matmul(
    starts: tensor, inputs: tensor, first: tensor, stop: tensor,
    grid: tensor, DEQUANT: constexpr, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    total = zero_sums(starts.shape[0], inputs.shape[0], VALUES, STEP)
    for start in range(first, stop, STEP):
        total = matmul_step(total, starts, inputs, start, grid, DEQUANT, VALUES, BYTES, WIDTH, STEP)
    return total


@triton.jit
def epilogue(total: tensor, scale: tensor, bias: tensor, expert: tensor, row: tensor, rows: tensor) -> tensor:
    if len(total.shape) == 3:
        total = tl.sum(total, 1)
    if scale is not None:
        total *= tl.load(scale + expert)
    if bias is not None:
        total += tl.load(bias + expert * rows + row, row < rows, 0.0)[:, None]
    return total


@triton.jit
def load_eight(at: tensor, inside: tensor) -> tensor:
    return tl.load(tl.multiple_of(at[:, None], [16, 16]) + tl.arange(0, 8)[None, :], inside[:, None], 0.0)


@triton.jit
def load_run_inputs(
    inputs: tensor, start: tensor, ROWS: constexpr, WIDTH: constexpr, STEP: constexpr
) -> tensor:
    """A token's inputs as [ROWS x runs, 2, 16], with zeros past `WIDTH`. They are aligned to 16 bytes."""
    UNITS: constexpr = ROWS * STEP // 32
    THREADS: constexpr = UNITS if INTERPRETED else min(UNITS, max(STEP // 32, num_threads()))
    run = start // 32 + tl.arange(0, THREADS) % (STEP // 32)
    at, inside = inputs + run * 32, (run < WIDTH // 32) | (WIDTH % STEP == 0)
    a, b = load_eight(at, inside), load_eight(at + 8, inside)
    c, d = load_eight(at + 16, inside), load_eight(at + 24, inside)
    x = tl.reshape(tl.permute(interleave4(a, b, c, d), 0, 2, 3, 1), (1, THREADS, 2, 16)).to(tl.float32)
    return tl.reshape(tl.broadcast_to(x, (UNITS // THREADS, THREADS, 2, 16)), (UNITS, 2, 16))


@triton.jit
def by_half(term: tensor) -> tensor:
    """One value for each half of a run: no type's scale or minimum changes within 16 values."""
    return tl.max(tl.reshape(tl.broadcast_to(term, (term.shape[0], 8)), (term.shape[0], 2, 4)), 2)


@triton.jit
def dot_runs(terms: tl.tuple, x: tensor) -> tensor:
    """The dot product of each run with x. Scales and minimums are applied to sums, not to each value."""
    scale, _, _, minimum = terms
    levels = interleave4(level_of(terms, 0), level_of(terms, 1), level_of(terms, 2), level_of(terms, 3))
    total = by_half(scale) * tl.sum(tl.reshape(levels, x.shape) * x, 2)
    if len(tl.cast(minimum, tl.float32).shape):
        total = tl.fma(-by_half(minimum), tl.sum(x, 2), total)
    return tl.sum(total, 1)


@triton.jit
def unstack(inputs: tensor) -> tl.tuple:
    """Splits 1, 2, 4 or 8 elements into a tensor each."""
    if inputs.shape[0] == 1:
        return (inputs,)
    else:
        first, second = tl.split(tl.trans(tl.reshape(inputs, (2, inputs.shape[0] // 2))))
        return unstack(first) + unstack(second)


@triton.jit
def gemv_step(
    starts: tensor, inputs: tensor, start: tensor,
    grid: tensor, DEQUANT: constexpr, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """One step's partial sums, [rows, parts, tokens]."""
    ROWS: constexpr = starts.shape[0]
    tokens, sums = unstack(inputs), ()
    if VALUES == 1:
        values = load_tile(starts, start, tl.float32, grid, DEQUANT, VALUES, BYTES, WIDTH, STEP)
        for token in tl.static_range(len(tokens)):
            column = start + tl.arange(0, STEP)[None, :]
            at = tl.multiple_of(tokens[token][:, None] + column, [2, 2 if WIDTH % 8 else 16])
            x = tl.load(at, (column < WIDTH) | (WIDTH % STEP == 0), 0.0)
            sums += (tl.sum(values * x, 1),)  # type: ignore[assignment]
    else:
        rows, run = runs_of(starts, start, STEP)
        terms = terms_of(rows, run, grid, DEQUANT, VALUES, BYTES, WIDTH, STEP)
        for token in tl.static_range(len(tokens)):
            x = load_run_inputs(tokens[token], start, ROWS, WIDTH, STEP)
            sums += (dot_runs(terms, x),)  # type: ignore[assignment]
    if len(sums) == 1:
        parts = sums[0]
    elif len(sums) == 4:
        parts = interleave4(*sums)
    else:
        parts = tl.join(interleave4(*sums[::2]), interleave4(*sums[1::2]))
    return tl.reshape(parts, (ROWS, 1 if VALUES == 1 else STEP // 32, len(sums)))
