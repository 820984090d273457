"""A few tokens times dense matrices. Those that share their input share a launch, whatever their types."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.dequantize import Decodings
from headrace.kernels.gpu.launcher import blocks, bundle, kernel, take_turn
from headrace.kernels.gpu.products import finished, prefetch, product, row_starts
from headrace.kernels.operands import LinearArgs
from headrace.kernels.reference import ProductKernels

SECTORS = tl.constexpr(64)  # bytes that one prefetch brings


class CardFewTokens(ProductKernels):
    decodings: Decodings

    def fused_gemv(self, x: Tensor, products: Sequence[LinearArgs]) -> None:
        if any(at * x.itemsize % 16 for at in (x.storage_offset(), *x.stride()[:-1])):
            x = x.clone(memory_format=torch.contiguous_format)  # a thread reads 16 bytes at once
        parts, first, tokens = [], 0, tiles.vector_tokens(len(x))
        for matrix, out, affine in products:
            layout, rows = matrix.layout, out.shape[-1]
            tile = tiles.of_vector(layout, tokens)
            shape = first, rows, tile.rows, tile.step, layout.width, out.stride(0), out.stride(-2)
            parts.append(bundle(matrix.data, *affine, out, *shape, *self.decodings.of(layout)))
            first += blocks(rows, tile.rows)
        linears[first, layout.rows // rows, blocks(len(x), tokens)](
            x, x.stride(0), x.stride(-2), len(x), tokens, tuple(parts), len(parts), warps=tile.warps, stages=1
        )


@triton.jit
def read_ahead(matrix: tensor, first: tensor, rows: tensor, ROW_BYTES: constexpr, ROWS: constexpr) -> None:
    """Send for `ROWS` whole rows, which reach the L2 cache while the kernel before is still running."""
    line = tl.arange(0, triton.next_power_of_2((ROWS * ROW_BYTES + SECTORS - 1) // SECTORS)) * SECTORS
    at = tl.minimum(line, tl.minimum(rows - first, ROWS) * ROW_BYTES - 1)
    prefetch(matrix + first.to(tl.int64) * ROW_BYTES + at)


@triton.jit
def multiply(
    inputs: tensor, token: tensor, tokens: tensor,
    matrix: tensor, scale: tensor, bias: tensor, out: tensor,
    FIRST: constexpr, HEAD_ROWS: constexpr, ROWS: constexpr, STEP: constexpr, WIDTH: constexpr,
    TOKEN_STRIDE: constexpr, HEAD_STRIDE: constexpr,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr,
) -> None:  # fmt: skip
    """If the program is this matrix's, whose blocks of rows are numbered from `FIRST` on."""
    start, head = (tl.program_id(0) - FIRST) * ROWS, tl.program_id(1)
    if (start >= 0) & (start < HEAD_ROWS):
        row = start + tl.arange(0, ROWS)
        own, end = head * HEAD_ROWS + row, (head + 1) * HEAD_ROWS
        read_ahead(matrix, head * HEAD_ROWS + start, end, WIDTH // VALUES * BYTES, ROWS)
        take_turn()
        starts = row_starts(matrix, own, end, WIDTH // VALUES * BYTES)
        total = product(starts, inputs, 0, WIDTH, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
        places = out + head * HEAD_STRIDE + token[None, :] * TOKEN_STRIDE + row[:, None]
        inside = (row[:, None] < HEAD_ROWS) & (token[None, :] < tokens)
        tl.store(places, finished(total, scale, bias, 0, own, end), inside)


@kernel(varying=["tokens"], takes_turns=True)
def linears(
    x: tensor, token_stride: tensor, head_stride: tensor, tokens: tensor, TOKENS: constexpr,
    parts: tl.tuple, PARTS: constexpr,
) -> None:  # fmt: skip
    """Grid: all the matrices' blocks of rows, heads, tokens. A part has the last arguments of `multiply`."""
    token = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)
    inputs = x + tl.program_id(1) * head_stride + tl.minimum(token, tokens - 1) * token_stride
    for index in tl.static_range(PARTS):
        multiply(inputs, token, tokens, *parts[index])
