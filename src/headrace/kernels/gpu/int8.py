"""Quantizes to the I8 layout, and measures whether this GPU gains from int8 GEMM."""

import time

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.formats.types import Type
from headrace.kernels.gpu.indexing import window_args, window_tiles
from headrace.kernels.gpu.launcher import cdiv, kernel
from headrace.kernels.gpu.tiles import GpuSpec
from headrace.kernels.operands import Layout, TileWindow

# Data center GPUs multiply int8 twice as fast as float16, a gain that applying the scales cancels; GeForce
# GPUs, four times. With the threshold halfway, timing noise cannot change the choice, or the outputs.
MIN_INT8_SPEEDUP = 3


def int8_speedup(gpu: GpuSpec, device: torch.device) -> float:
    """Times the tensor cores on int8 against float16 with float32 accumulation."""

    def seconds(dtype: torch.dtype) -> float:
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        mma_loop_kernel[(4 * gpu.processors,)](
            torch.ones(128, 128, dtype=dtype, device=device), sums, 1000, warps=8
        )
        torch.cuda.synchronize(device)
        return time.perf_counter() - start

    sums = torch.empty(128, 128, device=device)
    float16, int8 = zip(*[(seconds(torch.float16), seconds(torch.int8)) for _ in range(8)], strict=True)
    return float(min(float16) / min(int8))


def quantize_activations(x: Tensor, out: Tensor, window: TileWindow | None = None) -> None:
    (rows, width), block = x.shape, 32
    group = Layout(Type.I8, rows, width).group
    bounds = (*window_args(window), window.tiling.tile_rows) if window else (None, 0, 0, 0, 0, 0)
    quantize_kernel[(cdiv(rows, block),)](x, out, rows, *bounds, width, out.shape[1], block, group)


@kernel(varying=["iterations"])
def mma_loop_kernel(operand: tensor, out: tensor, iterations: tensor) -> None:
    """A loop of tensor core instructions without memory traffic. Grid: any size."""
    row, column = tl.arange(0, 128), tl.arange(0, 64)
    a = tl.load(operand + row[:, None] * 128 + column[None, :])
    b = tl.load(operand + row[None, :] * 128 + column[:, None] + 64)
    total = tl.dot(a, b)
    for _ in range(iterations):
        total = tl.dot(a, b, total, out_dtype=total.dtype)
    tl.store(out + row[:, None] * 128 + row[None, :], total)


@triton.jit
def scales_of(rows: tensor, start: tensor, WIDTH: constexpr, GROUP: constexpr) -> tensor:
    """Each row's scale for the group at column `start`."""
    return tl.load((rows + WIDTH).to(tl.pointer_type(tl.float32)) + start // GROUP)


@triton.jit
def store_quantized(rows: tensor, start: tensor, values: tensor, inside: tensor, WIDTH: constexpr) -> None:
    """Quantizes one group of each row. NaN makes the scale infinite, so it still shows in the output."""
    GROUP: constexpr = values.shape[1]
    magnitudes = tl.where(values == values, tl.abs(values), float("inf"))
    scale = tl.max(magnitudes, 1, keep_dims=True) / 127
    quants = tl.floor(values * (1 / tl.where(scale > 0, scale, 1.0)) + 0.5)
    tl.store(rows + start + tl.arange(0, GROUP)[None, :], quants, inside)
    tl.store((rows + WIDTH).to(tl.pointer_type(tl.float32)) + start // GROUP, scale, inside)


@kernel(varying=["rows", "first", "last", "skip", "count", "tile_rows"])
def quantize_kernel(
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
        store_quantized(out + row * OUT_WIDTH, start, values.to(tl.float32), row < rows, WIDTH)
