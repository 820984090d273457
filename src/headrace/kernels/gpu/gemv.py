"""Batch-invariant GEMV. Matrices that share an input share a launch, whatever their types."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.context import GpuContext
from headrace.kernels.gpu.dequant import row_bytes, row_starts
from headrace.kernels.gpu.launcher import cdiv, kernel, pack_args, pdl_wait
from headrace.kernels.gpu.matmul import (
    epilogue,
    load_gemv_inputs,
    load_gemv_weights,
    matmul,
    matmul_step,
    prefetch,
)
from headrace.kernels.operands import MAX_GEMV_TOKENS, LinearArgs

LINE = tl.constexpr(64)  # bytes that one prefetch loads


def fused_gemv(ctx: GpuContext, x: Tensor, linears: Sequence[LinearArgs]) -> None:
    if any(at * x.itemsize % 16 for at in (x.storage_offset(), *x.stride()[:-1])):
        x = x.clone(memory_format=torch.contiguous_format)  # a thread reads 16 bytes at once
    parts, first = [], 0
    warps = tiles.gemv_warps(*(matrix.layout for matrix, _, _ in linears))
    for matrix, out, affine in linears:
        layout, rows = matrix.layout, out.shape[-1]
        tile, tokens = tiles.gemv_tile(layout, warps), tiles.gemv_tokens(len(x), layout)
        shape = first, rows, tile.rows, tokens, tile.step, layout.width, out.stride(0), out.stride(-2)
        parts.append(pack_args(matrix.data, *affine, out, *shape, *ctx.quant_args(layout)))
        first += cdiv(rows, tile.rows)
    fused_gemv_kernel[first, layout.rows // rows, cdiv(len(x), MAX_GEMV_TOKENS)](
        x, x.stride(0), x.stride(-2), len(x), tuple(parts), len(parts), warps=warps, stages=1
    )


@triton.jit
def prefetch_rows(matrix: tensor, first: tensor, rows: tensor, ROW_BYTES: constexpr, ROWS: constexpr) -> None:
    """Prefetches `ROWS` whole rows, which reach the L2 cache while the previous kernel still runs."""
    line = tl.arange(0, triton.next_power_of_2((ROWS * ROW_BYTES + LINE - 1) // LINE)) * LINE
    at = tl.minimum(line, tl.minimum(rows - first, ROWS) * ROW_BYTES - 1)
    prefetch(matrix + first.to(tl.int64) * ROW_BYTES + at)


@triton.jit
def gemv_block(
    x: tensor, token_stride: tensor, tokens: tensor,
    matrix: tensor, scale: tensor, bias: tensor, out: tensor,
    FIRST: constexpr, HEAD_ROWS: constexpr, ROWS: constexpr, TOKENS: constexpr, STEP: constexpr,
    WIDTH: constexpr, TOKEN_STRIDE: constexpr, HEAD_STRIDE: constexpr,
    grid: tensor, DEQUANT: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Computes a block of rows, if this program belongs to this matrix, whose programs start at `FIRST`."""
    start, head = (tl.program_id(0) - FIRST) * ROWS, tl.program_id(1)
    if (start >= 0) & (start < HEAD_ROWS):
        row, token = start + tl.arange(0, ROWS), tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)
        inputs = x + tl.minimum(token, tokens - 1) * token_stride
        matrix_row, end = head * HEAD_ROWS + row, (head + 1) * HEAD_ROWS
        prefetch_rows(matrix, head * HEAD_ROWS + start, end, row_bytes(BLOCK, WIDTH), ROWS)
        starts = row_starts(matrix, matrix_row, end, BLOCK, WIDTH)
        if BLOCK.values > 1:  # no kernel writes these weights, so the first step's need not wait
            weights = load_gemv_weights(starts, 0, x.dtype.element_ty, grid, DEQUANT, BLOCK, WIDTH, STEP)
            pdl_wait()
            total = tl.dot(weights, load_gemv_inputs(inputs, 0, WIDTH, STEP))
            for column in range(STEP, WIDTH, STEP):
                total = matmul_step(total, starts, inputs, column, grid, DEQUANT, BLOCK, WIDTH, STEP)
        else:
            pdl_wait()
            total = matmul(starts, inputs, 0, WIDTH, grid, DEQUANT, BLOCK, WIDTH, STEP)
        targets = out + head * HEAD_STRIDE + token[None, :] * TOKEN_STRIDE + row[:, None]
        inside = (row[:, None] < HEAD_ROWS) & (token[None, :] < tokens)
        tl.store(targets, epilogue(total, scale, bias, 0, matrix_row, end), inside)


@kernel(varying=["tokens"], uses_pdl=True)
def fused_gemv_kernel(
    x: tensor, token_stride: tensor, head_stride: tensor, tokens: tensor, parts: tl.tuple, PARTS: constexpr
) -> None:
    """Grid: row blocks of all matrices, heads, token tiles. A part holds `gemv_block`'s last arguments."""
    for index in tl.static_range(PARTS):
        gemv_block(x + tl.program_id(1) * head_stride, token_stride, tokens, *parts[index])
