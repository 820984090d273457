"""The product with one matrix."""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.dequantize import Decodings
from headrace.kernels.gpu.launcher import blocks, kernel, take_turn
from headrace.kernels.gpu.products import SWIZZLE, finished, product, row_starts, shape_of
from headrace.kernels.gpu.tiles import GpuSpec
from headrace.kernels.operands import DEQUANTIZED_TYPES, NO_AFFINE, Affine, LinearArgs, Matrix
from headrace.kernels.reference import ProductKernels


class CardLinear(ProductKernels):
    gpu: GpuSpec
    decodings: Decodings

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, affine: Affine = NO_AFFINE) -> None:
        layout, count, rows = matrix.layout, x.shape[0], out.shape[-1]
        plain = layout.type == DEQUANTIZED_TYPES[x.dtype]
        tile, tokens = tiles.linear_tile(self.gpu, layout, plain, count)
        if tokens < 16:
            self.fused_gemv(x, [LinearArgs(matrix, out, affine)])
            return
        shape, heads = shape_of(tile, layout, tokens), layout.rows // rows
        programs, steps = blocks(count, tokens) * blocks(rows, tile.rows), blocks(layout.width, shape[-1])
        # Too few tiles to fill the card share out the steps of their sums as well.
        splits = tile == tiles.DECODING and x.dim() == 2 and rows <= tiles.SHARED_SUMS_ROWS
        target, finish, parts = out, affine, max(1, 4 * self.gpu.processors // programs) if splits else 1
        if (share := blocks(steps, parts)) < steps:
            target, finish = out.new_empty(count, blocks(steps, share), rows, dtype=torch.float32), NO_AFFINE
        linear[programs, heads, blocks(steps, share)](
            x, x.stride(0), x.stride(-2), matrix.data, *finish, target, target.stride(0), target.stride(-2),
            count, rows, share, *self.decodings.of(layout), *shape,
            warps=tile.warps, stages=tile.stages,
        )  # fmt: skip
        if target is not out:
            add_up[count, blocks(rows, 256)](target, *affine, out, out.stride(0), target.shape[1], rows, 256)


@kernel(varying=["tokens", "share"], unaligned=["scale", "bias"])
def linear(
    x: tensor, token_stride: tensor, head_stride: tensor, matrix: tensor, scale: tensor, bias: tensor,
    out: tensor, out_token_stride: tensor, out_head_stride: tensor, tokens: tensor, rows: tensor,
    share: tensor, grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr,
    WIDTH: constexpr, ROWS: constexpr, TOKENS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: tiles, heads, parts. `rows` are those of one head.

    A part is a `share` of the steps, and is stored as a head would be.
    """
    ROW_BYTES: constexpr = WIDTH // VALUES * BYTES
    across, work, head = tl.cdiv(rows, ROWS), tl.program_id(0), tl.program_id(1)
    tile, block = tl.swizzle2d(work // across, work % across, tl.cdiv(tokens, TOKENS), across, SWIZZLE)
    row = block * ROWS + tl.arange(0, ROWS)
    token = (tile * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    # If all of a plain tile's padding repeated one token, every processor would queue for the same lines.
    taken = (token.to(tl.int32) % tokens).to(tl.int64) if TOKENS >= 64 else tl.minimum(token, tokens - 1)
    inputs = x + head * head_stride + taken * token_stride
    first = head * rows
    take_turn()
    starts = row_starts(matrix, first + row, first + rows, ROW_BYTES)
    part = tl.program_id(2)
    start, stop = part * share * STEP, tl.minimum((part + 1) * share * STEP, WIDTH)
    total = product(starts, inputs, start, stop, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
    out += (head + part) * out_head_stride + token[None, :] * out_token_stride + row[:, None]
    inside = (row[:, None] < rows) & (token[None, :] < tokens)
    tl.store(out, finished(total, scale, bias, 0, first + row, first + rows), inside)


@kernel(varying=["count"], unaligned=["scale", "bias"])
def add_up(
    parts: tensor, scale: tensor, bias: tensor, out: tensor, out_stride: tensor, count: tensor, rows: tensor,
    ROWS: constexpr,
) -> None:  # fmt: skip
    """The parts of `linear`'s sums, in order. Grid: tokens, blocks of rows."""
    take_turn()
    token, row = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, 1), tl.float32)
    for part in tl.range(token * count, (token + 1) * count, loop_unroll_factor=4):
        total += tl.load(parts + part * rows + row[:, None], row[:, None] < rows)
    total = finished(total, scale, bias, 0, row, rows)
    tl.store(out + token * out_stride + row[:, None], total, row[:, None] < rows)
