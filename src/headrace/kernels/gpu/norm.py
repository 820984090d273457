"""RMS norm and layer norm."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu.elementwise import silu
from headrace.kernels.gpu.launcher import cdiv, kernel, next_pow2, pdl_wait


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    out: Tensor,
    before: Tensor | None = None,
    after: Tensor | None = None,
) -> None:
    width = x.shape[-1]
    rows, block = x.numel() // width, max(1, 2048 // next_pow2(width))
    period = 1 if weight is None else weight.numel() // width
    rms_norm_kernel[(cdiv(rows, block),)](
        x, weight, before, after, out, rows, epsilon,
        x.stride(-2), out.stride(-2), period, width, block, next_pow2(width),
        warps=min(32, max(4, next_pow2(width) // 2048)),
    )  # fmt: skip


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor) -> None:
    tokens, size = x.shape
    lanes = next_pow2(size)
    layer_norm_kernel[(tokens,)](
        x, weight, bias, epsilon, out, out.stride(0), size, lanes, warps=min(8, cdiv(lanes, 512))
    )


@kernel(varying=["rows"])
def rms_norm_kernel(
    x: tensor, weight: tensor, before: tensor, after: tensor, out: tensor, rows: tensor, epsilon: tensor,
    STRIDE: constexpr, OUT_STRIDE: constexpr, PERIOD: constexpr,
    WIDTH: constexpr, ROWS: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of rows. `weight` covers `PERIOD` rows."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, LANES)[None, :]
    inside = (row < rows) & (column < WIDTH)
    gain = 1.0 if weight is None else tl.load(weight + row % PERIOD * WIDTH + column, column < WIDTH)
    pdl_wait()
    values = tl.load(x + row * STRIDE + column, inside, 0.0).to(tl.float32)
    if before is not None:
        values *= silu(tl.load(before + row * WIDTH + column, inside, 0.0).to(tl.float32))
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon)
    values *= gain
    if after is not None:
        values *= silu(tl.load(after + row * WIDTH + column, inside, 0.0).to(tl.float32))
    tl.store(out + row * OUT_STRIDE + column, values, inside)


@kernel()
def layer_norm_kernel(
    x: tensor, weight: tensor, bias: tensor, epsilon: tensor, out: tensor,
    OUT_STRIDE: constexpr, SIZE: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens."""
    pdl_wait()
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    values = tl.load(x + token * SIZE + lane, lane < SIZE, 0.0).to(tl.float32)
    values = tl.where(lane < SIZE, values - tl.sum(values, 0) / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / SIZE + epsilon) * tl.load(weight + lane, lane < SIZE)
    tl.store(out + token * OUT_STRIDE + lane, values + tl.load(bias + lane, lane < SIZE), lane < SIZE)
