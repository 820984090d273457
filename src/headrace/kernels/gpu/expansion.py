"""Weights and activations, written out in the formats that a long pass multiplies."""

import math

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.formats.types import Type
from headrace.kernels.gpu.dequantize import Decodings, decode
from headrace.kernels.gpu.int8 import store_rounded
from headrace.kernels.gpu.launcher import blocks, kernel, take_turn
from headrace.kernels.gpu.moe.routing import bounds_of, window_tiles
from headrace.kernels.gpu.products import find, row_starts
from headrace.kernels.operands import ExpertMatrices, Layout, Matrix, TileWindow
from headrace.kernels.reference import ProductKernels


class CardExpansion(ProductKernels):
    decodings: Decodings

    def dequantize(self, matrix: Matrix, out: Tensor) -> None:
        self._expand(matrix.layout, 1, (matrix.data, None, 0, None), out)

    def dequantize_experts(self, stack: ExpertMatrices, counts: Tensor, out: Tensor) -> None:
        source = stack.store, stack.addresses, stack.addresses.stride(0), counts
        self._expand(stack.layout, counts.numel(), source, out)

    def quantize_activations(self, x: Tensor, out: Tensor, window: TileWindow | None = None) -> None:
        (rows, width), block = x.shape, 32
        group = Layout(Type.I8, rows, width).group
        bounds = (*bounds_of(window), window.tiling.tile_rows) if window else (None, 0, 0, 0, 0, 0)
        round_rows[(blocks(rows, block),)](x, out, rows, *bounds, width, out.shape[1], block, group)

    def _expand(self, layout: Layout, count: int, source: tuple[object, ...], out: Tensor) -> None:
        step = layout.group if out.dtype == torch.int8 else math.gcd(layout.width, 256)
        block = 4096 // step
        expand[blocks(layout.rows, block) * (layout.width // step), count](
            *source, out, layout.rows, *self.decodings.of(layout), layout.width, out.shape[-1], block, step
        )


@kernel(varying=["rows", "address_stride"], unaligned=["addresses", "counts"])
def expand(
    store: tensor, addresses: tensor, address_stride: tensor, counts: tensor, out: tensor, rows: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr,
    WIDTH: constexpr, OUT_WIDTH: constexpr, ROWS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: tiles, experts. Without `addresses`, `store` is the one matrix."""
    take_turn()
    ROW_BYTES: constexpr = WIDTH // VALUES * BYTES
    expert = tl.program_id(1)
    if addresses is not None:
        if tl.load(counts + expert) == 0:
            return
        store = find(store, addresses + expert * address_stride, ROW_BYTES)
    row = tl.program_id(0) // (WIDTH // STEP) * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % (WIDTH // STEP) * STEP
    starts = row_starts(store, row, rows, ROW_BYTES)
    values = decode(starts, start, tl.float32, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
    out += (expert.to(tl.int64) * rows + row)[:, None] * OUT_WIDTH
    if out.dtype.element_ty == tl.int8:
        store_rounded(out, start, values, row[:, None] < rows, WIDTH)
    else:
        tl.store(out + start + tl.arange(0, STEP)[None, :], values, row[:, None] < rows)


@kernel(varying=["rows", "first", "last", "skip", "count", "tile_rows"])
def round_rows(
    x: tensor, out: tensor, rows: tensor,
    first_tile: tensor, first: tensor, last: tensor, skip: tensor, count: tensor, tile_rows: tensor,
    WIDTH: constexpr, OUT_WIDTH: constexpr, ROWS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of rows."""
    if first_tile is not None:
        _, count = window_tiles(first_tile, first, last, skip, count)
        rows = count * tile_rows
    if tl.program_id(0) * ROWS >= rows:
        return
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    for start in range(0, WIDTH, STEP):
        values = tl.load(x + row * WIDTH + start + tl.arange(0, STEP)[None, :], row < rows, 0.0)
        store_rounded(out + row * OUT_WIDTH, start, values.to(tl.float32), row < rows, WIDTH)
