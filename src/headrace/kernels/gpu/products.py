"""Expansion of weights, and products with them.

A product's tile is [ROWS of the matrix, TOKENS]. Weights are the left operand: tensor cores take that
one from registers, where a decoder leaves it, and the right one may be as narrow as 16 tokens.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.formats.types import Type
from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.decoding import Decodings, decode
from headrace.kernels.gpu.integers import scales_of, store_rounded
from headrace.kernels.gpu.kernel import blocks, kernel
from headrace.kernels.gpu.routing import bounds_of, window_tiles
from headrace.kernels.gpu.tiles import Card, Tile
from headrace.kernels.operands import AS_IT_IS, EXPANDED_TYPES, Affine, Layout, Matrix, Stack, Window
from headrace.kernels.reference import ProductKernels

SWIZZLE = tl.constexpr(8)  # token tiles that run side by side, sharing weights through the L2 cache


class CardProducts(ProductKernels):
    card: Card
    decodings: Decodings

    def expand(self, matrix: Matrix, out: Tensor) -> None:
        self._expand(matrix.layout, 1, (matrix.data, None, 0, None), out)

    def expand_experts(self, stack: Stack, counts: Tensor, out: Tensor) -> None:
        source = stack.store, stack.addresses, stack.addresses.stride(0), counts
        self._expand(stack.layout, counts.numel(), source, out)

    def round_rows(self, x: Tensor, out: Tensor, window: Window | None = None) -> None:
        (rows, width), block = x.shape, 32
        group = Layout(Type.I8, rows, width).group
        bounds = (*bounds_of(window), window.tiling.tile_rows) if window else (None, 0, 0, 0, 0, 0)
        round_rows[(blocks(rows, block),)](x, out, rows, *bounds, width, out.shape[1], block, group)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, affine: Affine = AS_IT_IS) -> None:
        layout, count, rows = matrix.layout, x.shape[0], out.shape[-1]
        plain = layout.type == EXPANDED_TYPES[x.dtype]
        tile, tokens = tiles.of_linear(self.card, layout.type, plain, count, rows)
        linear[blocks(count, tokens) * blocks(rows, tile.rows), layout.rows // rows](
            x, x.stride(0), x.stride(-2), matrix.data, *affine, out, out.stride(0), out.stride(-2),
            count, rows, *self.decodings.of(layout), *shape_of(tile, layout, tokens),
            warps=tile.warps, stages=tile.stages,
        )  # fmt: skip

    def _expand(self, layout: Layout, count: int, source: tuple[object, ...], out: Tensor) -> None:
        step = layout.group if out.dtype == torch.int8 else math.gcd(layout.width, 256)
        block = 4096 // step
        expand[blocks(layout.rows, block) * (layout.width // step), count](
            *source, out, layout.rows, *self.decodings.of(layout), layout.width, out.shape[-1], block, step
        )


def shape_of(tile: Tile, layout: Layout, tokens: int) -> tuple[int, int, int, int]:
    """A product's WIDTH, ROWS, TOKENS and STEP."""
    return layout.width, tile.rows, tokens, math.gcd(layout.width, tile.step)


@triton.jit
def row_starts(matrix: tensor, row: tensor, rows: tensor, ROW_BYTES: constexpr) -> tensor:
    """Rows past the end repeat the last one, so that decoders need no mask."""
    return matrix + tl.minimum(row, rows - 1).to(tl.int64) * ROW_BYTES


@triton.jit
def find(store: tensor, entry: tensor, ROW_BYTES: constexpr) -> tensor:
    """Look an expert up in the table. It is aligned as its rows are, which allows wide loads."""
    return store + tl.multiple_of(tl.load(entry), (ROW_BYTES | 16) & -(ROW_BYTES | 16))


@triton.jit
def add_step(
    total: tensor, starts: tensor, inputs: tensor, start: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """`total` plus the rows at `starts` times the tokens at `inputs`, over the columns from `start` on."""
    column = start + tl.arange(0, STEP)
    x = tl.load(inputs[None, :] + column[:, None])
    if x.dtype == tl.int8:
        steps = tl.dot(tl.load(starts[:, None] + column[None, :]).to(tl.int8, bitcast=True), x)
        row_scales, token_scales = (
            scales_of(starts, start, WIDTH, STEP),
            scales_of(inputs, start, WIDTH, STEP),
        )
        total += steps.to(tl.float32) * row_scales[:, None] * token_scales[None, :]
    else:
        total = tl.dot(decode(starts, start, grid, DECODER, VALUES, BYTES, STEP).to(x.dtype), x, total)
    return total


@triton.jit
def product(
    starts: tensor, inputs: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    total = tl.zeros((starts.shape[0], inputs.shape[0]), tl.float32)
    for start in range(0, WIDTH, STEP):
        total = add_step(total, starts, inputs, start, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
    return total


@triton.jit
def finished(total: tensor, scale: tensor, bias: tensor, expert: tensor, row: tensor, rows: tensor) -> tensor:
    if scale is not None:
        total *= tl.load(scale + expert)
    if bias is not None:
        total += tl.load(bias + expert * rows + row, row < rows, 0.0)[:, None]
    return total


@kernel(varying=["rows", "address_stride"], unaligned=["addresses", "counts"])
def expand(
    store: tensor, addresses: tensor, address_stride: tensor, counts: tensor, out: tensor, rows: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr,
    WIDTH: constexpr, OUT_WIDTH: constexpr, ROWS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: tiles, experts. Without `addresses`, `store` is the one matrix."""
    ROW_BYTES: constexpr = WIDTH // VALUES * BYTES
    expert = tl.program_id(1)
    if addresses is not None:
        if tl.load(counts + expert) == 0:
            return
        store = find(store, addresses + expert * address_stride, ROW_BYTES)
    row = tl.program_id(0) // (WIDTH // STEP) * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % (WIDTH // STEP) * STEP
    values = decode(row_starts(store, row, rows, ROW_BYTES), start, grid, DECODER, VALUES, BYTES, STEP)
    out += (expert.to(tl.int64) * rows + row)[:, None] * OUT_WIDTH
    if out.dtype.element_ty == tl.int8:
        store_rounded(out, start, values.to(tl.float32), row[:, None] < rows, WIDTH)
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


@kernel(varying=["tokens"], unaligned=["scale", "bias"])
def linear(
    x: tensor, token_stride: tensor, head_stride: tensor, matrix: tensor, scale: tensor, bias: tensor,
    out: tensor, out_token_stride: tensor, out_head_stride: tensor, tokens: tensor, rows: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr,
    WIDTH: constexpr, ROWS: constexpr, TOKENS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: tiles, heads. `rows` are those of one head."""
    ROW_BYTES: constexpr = WIDTH // VALUES * BYTES
    across, work, head = tl.cdiv(rows, ROWS), tl.program_id(0), tl.program_id(1)
    tile, block = tl.swizzle2d(work // across, work % across, tl.cdiv(tokens, TOKENS), across, SWIZZLE)
    row = block * ROWS + tl.arange(0, ROWS)
    token = (tile * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    inputs = x + head * head_stride + tl.minimum(token, tokens - 1) * token_stride
    first = head * rows
    starts = row_starts(matrix, first + row, first + rows, ROW_BYTES)
    total = product(starts, inputs, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
    out += head * out_head_stride + token[None, :] * out_token_stride + row[:, None]
    inside = (row[:, None] < rows) & (token[None, :] < tokens)
    tl.store(out, finished(total, scale, bias, 0, first + row, first + rows), inside)
