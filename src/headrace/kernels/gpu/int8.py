"""The I8 layout on the card, and whether this card gains by it."""

import time

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from headrace.kernels.gpu.launcher import kernel
from headrace.kernels.gpu.tiles import GpuSpec

# Data-centre cards multiply int8 twice as fast as float16, which the scales' cost eats up; GeForce cards,
# four times. Halfway between, noise cannot change the choice, and so the answers, from one run to the next.
WORTHWHILE_GAIN = 3


def integer_gain(gpu: GpuSpec, device: torch.device) -> float:
    """How many times as fast the tensor cores are on int8 as on float16 with float32 sums."""

    def seconds(dtype: torch.dtype) -> float:
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        spin[(4 * gpu.processors,)](torch.ones(128, 128, dtype=dtype, device=device), sums, 1000, warps=8)
        torch.cuda.synchronize(device)
        return time.perf_counter() - start

    sums = torch.empty(128, 128, device=device)
    halves, integers = zip(*[(seconds(torch.float16), seconds(torch.int8)) for _ in range(8)], strict=True)
    return float(min(halves) / min(integers))


@kernel(varying=["turns"])
def spin(operand: tensor, out: tensor, turns: tensor) -> None:
    """Products that touch no memory. Grid: any size."""
    row, column = tl.arange(0, 128), tl.arange(0, 64)
    a = tl.load(operand + row[:, None] * 128 + column[None, :])
    b = tl.load(operand + row[None, :] * 128 + column[:, None] + 64)
    total = tl.dot(a, b)
    for _ in range(turns):
        total = tl.dot(a, b, total, out_dtype=total.dtype)
    tl.store(out + row[:, None] * 128 + row[None, :], total)


@triton.jit
def scales_of(rows: tensor, start: tensor, WIDTH: constexpr, GROUP: constexpr) -> tensor:
    return tl.load((rows + WIDTH).to(tl.pointer_type(tl.float32)) + start // GROUP)


@triton.jit
def store_rounded(rows: tensor, start: tensor, values: tensor, inside: tensor, WIDTH: constexpr) -> None:
    """One group of each row. NaN makes the scale infinite, so that the product is not finite either."""
    GROUP: constexpr = values.shape[1]
    sizes = tl.where(values == values, tl.abs(values), float("inf"))
    scale = tl.max(sizes, 1, keep_dims=True) / 127
    steps = tl.floor(values * (1 / tl.where(scale > 0, scale, 1.0)) + 0.5)
    tl.store(rows + start + tl.arange(0, GROUP)[None, :], steps, inside)
    tl.store((rows + WIDTH).to(tl.pointer_type(tl.float32)) + start // GROUP, scale, inside)
