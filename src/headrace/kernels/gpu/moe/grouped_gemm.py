"""The grouped products: every tile of a window times its own expert's matrices."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.dequantize import Decodings
from headrace.kernels.gpu.elementwise import apply_activation
from headrace.kernels.gpu.launcher import blocks, kernel, take_turn
from headrace.kernels.gpu.moe.routing import bounds_of, window_tiles
from headrace.kernels.gpu.products import (
    SWIZZLE,
    add_step,
    find,
    finished,
    no_sums,
    product,
    row_starts,
    shape_of,
)
from headrace.kernels.gpu.tiles import GpuSpec, Tile
from headrace.kernels.operands import Activation, ExpertMatrices, Layout, TileWindow
from headrace.kernels.reference import ProductKernels


class CardExperts(ProductKernels):
    gpu: GpuSpec
    decodings: Decodings

    def expert_up(
        self,
        x: Tensor,
        activation: Activation,
        gate: ExpertMatrices | None,
        up: ExpertMatrices,
        window: TileWindow,
        out: Tensor,
    ) -> None:
        tiling, layout, tokens = window.tiling, up.layout, len(window.tiling.row_of_pair)
        tile = tiles.expert_tile(self.gpu, layout, tiling.tile_rows, tokens, gated=bool(gate))
        expert_up[self._share_out(window, layout, tile)](
            x, x.shape[1], up.store, up.addresses.stride(0), out, layout.rows,
            tokens, tiling.token_of_row, tiling.expert_of_tile, *bounds_of(window),
            *self._operand(gate), *self._operand(up), activation,
            *shape_of(tile, layout, tiling.tile_rows), warps=tile.warps, stages=tile.stages,
        )  # fmt: skip

    def expert_down(self, x: Tensor, down: ExpertMatrices, window: TileWindow, out: Tensor) -> None:
        tiling, layout, tokens = window.tiling, down.layout, len(window.tiling.row_of_pair)
        tile = tiles.expert_tile(self.gpu, layout, tiling.tile_rows, tokens, gated=False)
        expert_down[self._share_out(window, layout, tile)](
            x, x.shape[1], down.store, down.addresses.stride(0), out, layout.rows,
            tiling.expert_of_tile, *bounds_of(window), *self._operand(down),
            *shape_of(tile, layout, tiling.tile_rows), warps=tile.warps, stages=tile.stages,
        )  # fmt: skip

    def _operand(self, stack: ExpertMatrices | None) -> tuple[object, ...]:
        return (stack.addresses, *stack.affine, *self.decodings.of(stack.layout)) if stack else (None,) * 7

    def _share_out(self, window: TileWindow, layout: Layout, tile: Tile) -> tuple[int]:
        """A few programs for each processor: a worst-case grid would be slow to find a window empty."""
        works = window.tiles * blocks(layout.rows, tile.rows)
        exact = window.tiling.tile_rows == 1  # then the card deals them out more evenly itself
        return (works if exact else min(works, self.gpu.processors * 64 // tile.warps),)


@triton.jit
def share_of(
    work: tensor, tiles: tensor, rows: tensor, expert_of_tile: tensor, ROWS: constexpr, TOKENS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """A piece of work: its expert, the matrix's rows, and its tokens' places in the window."""
    across = tl.cdiv(rows, ROWS)
    tile, block = tl.swizzle2d(work // across, work % across, tiles, across, SWIZZLE)
    place = tile * TOKENS + tl.arange(0, TOKENS)
    return tl.load(expert_of_tile + tile), block * ROWS + tl.arange(0, ROWS), place.to(tl.int64)


@triton.jit
def rows_of(store: tensor, entry: tensor, row: tensor, rows: tensor, ROW_BYTES: constexpr) -> tensor:
    return row_starts(find(store, entry, ROW_BYTES), row, rows, ROW_BYTES)


@kernel(varying=["address_stride", "tokens", "first", "last", "skip", "count"], unaligned=["gates", "ups"])
def expert_up(
    x: tensor, X_WIDTH: constexpr, store: tensor, address_stride: tensor, out: tensor, rows: tensor,
    tokens: tensor, token_of_row: tensor, expert_of_tile: tensor,
    first_tile: tensor, first: tensor, last: tensor, skip: tensor, count: tensor,
    gates: tensor, gate_scale: tensor, gate_bias: tensor,
    gate_grid: tensor, GATE: constexpr, GATE_VALUES: constexpr, GATE_BYTES: constexpr,
    ups: tensor, up_scale: tensor, up_bias: tensor,
    up_grid: tensor, UP: constexpr, UP_VALUES: constexpr, UP_BYTES: constexpr,
    ACTIVATION: constexpr, WIDTH: constexpr, ROWS: constexpr, TOKENS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: any size. Programs share out the work that the window turns out to have."""
    take_turn()
    base, count = window_tiles(first_tile, first, last, skip, count)
    for work in range(tl.program_id(0), count * tl.cdiv(rows, ROWS), tl.num_programs(0)):
        expert, row, place = share_of(work, count, rows, expert_of_tile + base, ROWS, TOKENS)
        entry = (expert - first) * address_stride
        if gates is not None:
            gate_rows = rows_of(store, gates + entry, row, rows, WIDTH // GATE_VALUES * GATE_BYTES)
        up_rows = rows_of(store, ups + entry, row, rows, WIDTH // UP_VALUES * UP_BYTES)
        token = tl.load(token_of_row + base * TOKENS + place)
        token = tl.where(token < 0, place.to(tl.int32) % tokens if TOKENS > 64 else 0, token)  # see `linear`
        inputs = x + token.to(tl.int64) * X_WIDTH
        gate, up = no_sums(ROWS, TOKENS, GATE_VALUES, STEP), no_sums(ROWS, TOKENS, UP_VALUES, STEP)
        for start in range(0, WIDTH, STEP):
            if gates is not None:
                gate = add_step(
                    gate, gate_rows, inputs, start, gate_grid, GATE, GATE_VALUES, GATE_BYTES, WIDTH, STEP
                )
            up = add_step(up, up_rows, inputs, start, up_grid, UP, UP_VALUES, UP_BYTES, WIDTH, STEP)
        gate = finished(gate, gate_scale, gate_bias, expert, row, rows)
        hidden = apply_activation(gate, finished(up, up_scale, up_bias, expert, row, rows), ACTIVATION)
        tl.store(out + place[None, :] * rows + row[:, None], hidden, row[:, None] < rows)


@kernel(varying=["address_stride", "first", "last", "skip", "count"], unaligned=["downs"])
def expert_down(
    x: tensor, X_WIDTH: constexpr, store: tensor, address_stride: tensor, out: tensor, rows: tensor,
    expert_of_tile: tensor, first_tile: tensor, first: tensor, last: tensor, skip: tensor, count: tensor,
    downs: tensor, scale: tensor, bias: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr,
    WIDTH: constexpr, ROWS: constexpr, TOKENS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: any size."""
    take_turn()
    base, count = window_tiles(first_tile, first, last, skip, count)
    for work in range(tl.program_id(0), count * tl.cdiv(rows, ROWS), tl.num_programs(0)):
        expert, row, place = share_of(work, count, rows, expert_of_tile + base, ROWS, TOKENS)
        entry = (expert - first) * address_stride
        starts = rows_of(store, downs + entry, row, rows, WIDTH // VALUES * BYTES)
        total = product(starts, x + place * X_WIDTH, 0, WIDTH, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
        total = finished(total, scale, bias, expert, row, rows)
        tl.store(out + place[None, :] * rows + row[:, None], total, row[:, None] < rows)
