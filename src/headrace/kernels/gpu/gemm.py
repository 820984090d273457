"""Dense GEMM, with split-K for small shapes."""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.context import GpuContext
from headrace.kernels.gpu.dequant import row_starts
from headrace.kernels.gpu.gemv import fused_gemv
from headrace.kernels.gpu.launcher import cdiv, kernel, pdl_wait
from headrace.kernels.gpu.matmul import SWIZZLE, epilogue, matmul, tile_args
from headrace.kernels.operands import DEQUANTIZED_TYPES, NO_AFFINE, Affine, LinearArgs, Matrix


def linear(ctx: GpuContext, x: Tensor, matrix: Matrix, out: Tensor, affine: Affine = NO_AFFINE) -> None:
    layout, count, rows = matrix.layout, x.shape[0], out.shape[-1]
    dequantized = layout.type == DEQUANTIZED_TYPES[x.dtype]
    tile, tokens = tiles.linear_tile(ctx.gpu, layout, dequantized, count)
    if tokens < 16:
        fused_gemv(ctx, x, [LinearArgs(matrix, out, affine)])
        return
    shape, heads = tile_args(tile, layout, tokens), layout.rows // rows
    programs, steps = cdiv(count, tokens) * cdiv(rows, tile.rows), cdiv(layout.width, shape[-1])
    # If there are too few tiles to fill the GPU, split the reduction as well.
    split_k = tile == tiles.QUANT and x.dim() == 2 and rows <= tiles.SPLIT_K_ROWS
    target, epilogue_args, splits = out, affine, max(1, 4 * ctx.gpu.processors // programs) if split_k else 1
    if (split_steps := cdiv(steps, splits)) < steps:
        target = out.new_empty(count, cdiv(steps, split_steps), rows, dtype=torch.float32)
        epilogue_args = NO_AFFINE
    linear_kernel[programs, heads, cdiv(steps, split_steps)](
        x, x.stride(0), x.stride(-2), matrix.data, *epilogue_args, target, target.stride(0),
        target.stride(-2), count, rows, split_steps, *ctx.quant_args(layout), *shape, warps=tile.warps,
        stages=tile.stages,
    )  # fmt: skip
    if target is not out:
        reduce_split_k_kernel[count, cdiv(rows, 256)](
            target, *affine, out, out.stride(0), target.shape[1], rows, 256
        )


@kernel(varying=["tokens", "split_steps"], unaligned=["scale", "bias"])
def linear_kernel(
    x: tensor, token_stride: tensor, head_stride: tensor, matrix: tensor, scale: tensor, bias: tensor,
    out: tensor, out_token_stride: tensor, out_head_stride: tensor, tokens: tensor, rows: tensor,
    split_steps: tensor, grid: tensor, DEQUANT: constexpr, BLOCK: constexpr,
    WIDTH: constexpr, ROWS: constexpr, TOKENS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: tiles, heads, splits. `rows` is per head.

    A split covers `split_steps` of the reduction, and is stored as a head would be.
    """
    across, work, head = tl.cdiv(rows, ROWS), tl.program_id(0), tl.program_id(1)
    tile, block = tl.swizzle2d(work // across, work % across, tl.cdiv(tokens, TOKENS), across, SWIZZLE)
    row = block * ROWS + tl.arange(0, ROWS)
    token = (tile * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    # Padding wraps around: if it repeated one token, every SM would contend for the same cache lines.
    source = (token.to(tl.int32) % tokens).to(tl.int64) if TOKENS >= 64 else tl.minimum(token, tokens - 1)
    inputs = x + head * head_stride + source * token_stride
    first = head * rows
    pdl_wait()
    starts = row_starts(matrix, first + row, first + rows, BLOCK, WIDTH)
    split = tl.program_id(2)
    start, stop = split * split_steps * STEP, tl.minimum((split + 1) * split_steps * STEP, WIDTH)
    total = matmul(starts, inputs, start, stop, grid, DEQUANT, BLOCK, WIDTH, STEP)
    out += (head + split) * out_head_stride + token[None, :] * out_token_stride + row[:, None]
    inside = (row[:, None] < rows) & (token[None, :] < tokens)
    tl.store(out, epilogue(total, scale, bias, 0, first + row, first + rows), inside)


@kernel(varying=["count"], unaligned=["scale", "bias"])
def reduce_split_k_kernel(
    splits: tensor, scale: tensor, bias: tensor, out: tensor, out_stride: tensor, count: tensor, rows: tensor,
    ROWS: constexpr,
) -> None:  # fmt: skip
    """Sums the splits of `linear_kernel`, in order. Grid: tokens, blocks of rows."""
    pdl_wait()
    token, row = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, 1), tl.float32)
    for split in tl.range(token * count, (token + 1) * count, loop_unroll_factor=4):
        total += tl.load(splits + split * rows + row[:, None], row[:, None] < rows)
    total = epilogue(total, scale, bias, 0, row, rows)
    tl.store(out + token * out_stride + row[:, None], total, row[:, None] < rows)
