"""The experts' grouped GEMMs: each tile of a window times its own expert's matrices."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.context import GpuContext
from headrace.kernels.gpu.dequant import expert_base, row_bytes, row_starts
from headrace.kernels.gpu.elementwise import apply_activation
from headrace.kernels.gpu.indexing import window_args, window_tiles
from headrace.kernels.gpu.launcher import cdiv, kernel, pdl_wait
from headrace.kernels.gpu.matmul import SWIZZLE, epilogue, matmul, matmul_step, tile_args, zero_sums
from headrace.kernels.gpu.tiles import Tile
from headrace.kernels.operands import Activation, ExpertMatrices, Layout, TileWindow, formula_and_limits


def expert_up(
    ctx: GpuContext,
    x: Tensor,
    activation: Activation,
    gate: ExpertMatrices | None,
    up: ExpertMatrices,
    window: TileWindow,
    out: Tensor,
) -> None:
    tiling, layout, (tokens, top_k) = window.tiling, up.layout, window.tiling.row_of_pair.shape
    if gate and layout.type.block_values == 1:  # a quantized gate needs a tile for tensor cores
        layout = gate.layout
    tile = tiles.expert_tile(ctx.gpu, layout, tiling.tile_rows, tokens, top_k, gated=bool(gate))
    expert_up_kernel[_launch_grid(ctx, window, layout, tile)](
        x, x.shape[1], up.store, up.addresses.stride(0), out, layout.rows,
        tokens, tiling.token_of_row, tiling.expert_of_tile, *window_args(window),
        *_matrix_args(ctx, gate), *_matrix_args(ctx, up), *formula_and_limits(activation),
        *_tile_args(tile, layout, tiling.tile_rows),
        warps=tile.warps, stages=tile.stages, registers=tile.registers,
    )  # fmt: skip


def expert_down(ctx: GpuContext, x: Tensor, down: ExpertMatrices, window: TileWindow, out: Tensor) -> None:
    tiling, layout, (tokens, top_k) = window.tiling, down.layout, window.tiling.row_of_pair.shape
    tile = tiles.expert_tile(ctx.gpu, layout, tiling.tile_rows, tokens, top_k, gated=False)
    expert_down_kernel[_launch_grid(ctx, window, layout, tile)](
        x, x.shape[1], down.store, down.addresses.stride(0), out, layout.rows,
        tiling.expert_of_tile, *window_args(window), *_matrix_args(ctx, down),
        *_tile_args(tile, layout, tiling.tile_rows),
        warps=tile.warps, stages=tile.stages, registers=tile.registers,
    )  # fmt: skip


def _tile_args(tile: Tile, layout: Layout, tile_rows: int) -> tuple[int, ...]:
    """GEMV may multiply more tokens than a tile has, and then repeats them."""
    lanes = tiles.gemv_tokens(tile_rows, layout) if tile_rows < 16 else tile_rows
    return *tile_args(tile, layout, lanes), tile_rows


def _matrix_args(ctx: GpuContext, weights: ExpertMatrices | None) -> tuple[object, ...]:
    return (weights.addresses, *weights.affine, *ctx.quant_args(weights.layout)) if weights else (None,) * 6


def _launch_grid(ctx: GpuContext, window: TileWindow, layout: Layout, tile: Tile) -> tuple[int]:
    """A few persistent programs per SM: a worst-case grid would be slow on an empty window."""
    works = window.tiles * cdiv(layout.rows, tile.rows)
    exact = window.tiling.tile_rows < 16  # then the GPU's scheduler balances them better
    return (works if exact else min(works, ctx.gpu.processors * 64 // tile.warps),)


@triton.jit
def locate_work(
    work: tensor, tiles: tensor, rows: tensor, expert_of_tile: tensor,
    ROWS: constexpr, TOKENS: constexpr, TILE_ROWS: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """A work item's expert, matrix rows, and token rows in the window."""
    across = tl.cdiv(rows, ROWS)
    tile, block = work // across, work % across
    if TOKENS >= 16:  # GEMV has one tile for each expert, so no two share weights
        tile, block = tl.swizzle2d(tile, block, tiles, across, SWIZZLE)
    window_row = tile * TILE_ROWS + tl.arange(0, TOKENS) % TILE_ROWS
    return tl.load(expert_of_tile + tile), block * ROWS + tl.arange(0, ROWS), window_row.to(tl.int64)


@triton.jit
def expert_rows(
    store: tensor, entry: tensor, row: tensor, rows: tensor, BLOCK: constexpr, WIDTH: constexpr
) -> tensor:
    return row_starts(expert_base(store, entry, row_bytes(BLOCK, WIDTH)), row, rows, BLOCK, WIDTH)


@kernel(varying=["address_stride", "tokens", "first", "last", "skip", "count"], unaligned=["gates", "ups"])
def expert_up_kernel(
    x: tensor, X_WIDTH: constexpr, store: tensor, address_stride: tensor, out: tensor, rows: tensor,
    tokens: tensor, token_of_row: tensor, expert_of_tile: tensor,
    first_tile: tensor, first: tensor, last: tensor, skip: tensor, count: tensor,
    gates: tensor, gate_scale: tensor, gate_bias: tensor,
    gate_grid: tensor, GATE: constexpr, GATE_BLOCK: constexpr,
    ups: tensor, up_scale: tensor, up_bias: tensor,
    up_grid: tensor, UP: constexpr, UP_BLOCK: constexpr,
    ACTIVATION: constexpr, GATE_LIMIT: constexpr, UP_LIMIT: constexpr,
    WIDTH: constexpr, ROWS: constexpr, TOKENS: constexpr, STEP: constexpr,
    TILE_ROWS: constexpr,
) -> None:  # fmt: skip
    """Grid: any size. The programs loop over the tiles that the window actually has."""
    pdl_wait()
    base, count = window_tiles(first_tile, first, last, skip, count)
    for work in range(tl.program_id(0), count * tl.cdiv(rows, ROWS), tl.num_programs(0)):
        expert, row, window_row = locate_work(
            work, count, rows, expert_of_tile + base, ROWS, TOKENS, TILE_ROWS
        )
        entry = (expert - first) * address_stride
        if gates is not None:
            gate_rows = expert_rows(store, gates + entry, row, rows, GATE_BLOCK, WIDTH)
        up_rows = expert_rows(store, ups + entry, row, rows, UP_BLOCK, WIDTH)
        token = tl.load(token_of_row + base * TILE_ROWS + window_row)
        # Padding wraps around, as in `linear_kernel`.
        token = tl.where(token < 0, window_row.to(tl.int32) % tokens if TOKENS > 64 else 0, token)
        inputs = x + token.to(tl.int64) * X_WIDTH
        gate = zero_sums(ROWS, TOKENS, UP_BLOCK if gates is None else GATE_BLOCK, STEP)
        up = zero_sums(ROWS, TOKENS, UP_BLOCK, STEP)
        for start in range(0, WIDTH, STEP):
            if gates is not None:
                gate = matmul_step(gate, gate_rows, inputs, start, gate_grid, GATE, GATE_BLOCK, WIDTH, STEP)
            up = matmul_step(up, up_rows, inputs, start, up_grid, UP, UP_BLOCK, WIDTH, STEP)
        gate = epilogue(gate, gate_scale, gate_bias, expert, row, rows)
        up = epilogue(up, up_scale, up_bias, expert, row, rows)
        hidden = apply_activation(gate, up, ACTIVATION, GATE_LIMIT, UP_LIMIT)
        tl.store(out + window_row[None, :] * rows + row[:, None], hidden, row[:, None] < rows)


@kernel(varying=["address_stride", "first", "last", "skip", "count"], unaligned=["downs"])
def expert_down_kernel(
    x: tensor, X_WIDTH: constexpr, store: tensor, address_stride: tensor, out: tensor, rows: tensor,
    expert_of_tile: tensor, first_tile: tensor, first: tensor, last: tensor, skip: tensor, count: tensor,
    downs: tensor, scale: tensor, bias: tensor,
    grid: tensor, DEQUANT: constexpr, BLOCK: constexpr,
    WIDTH: constexpr, ROWS: constexpr, TOKENS: constexpr, STEP: constexpr,
    TILE_ROWS: constexpr,
) -> None:  # fmt: skip
    """Grid: any size."""
    pdl_wait()
    base, count = window_tiles(first_tile, first, last, skip, count)
    for work in range(tl.program_id(0), count * tl.cdiv(rows, ROWS), tl.num_programs(0)):
        expert, row, window_row = locate_work(
            work, count, rows, expert_of_tile + base, ROWS, TOKENS, TILE_ROWS
        )
        entry = (expert - first) * address_stride
        starts = expert_rows(store, downs + entry, row, rows, BLOCK, WIDTH)
        total = matmul(starts, x + window_row * X_WIDTH, 0, WIDTH, grid, DEQUANT, BLOCK, WIDTH, STEP)
        total = epilogue(total, scale, bias, expert, row, rows)
        tl.store(out + window_row[None, :] * rows + row[:, None], total, row[:, None] < rows)
