"""Kernels that treat each token alone."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu.launcher import blocks, kernel, lanes, take_turn
from headrace.kernels.operands import Activation
from headrace.kernels.reference import RowKernels

LIMIT = tl.constexpr(operands.SWIGLU_LIMIT)


class CardRows(RowKernels):
    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> None:
        width = x.shape[-1]
        add[(blocks(x.numel(), 1024),)](
            x, y, x.numel(), float(scale), width, x.stride(-2), y.stride(-2), 1024
        )

    def fill(self, x: Tensor, value: int) -> None:
        """PyTorch's would not take turns."""
        fill[(blocks(x.numel(), 1024),)](x, x.numel(), x.shape[1], x.stride(0), value, 1024)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        width, spread = x.shape[-1], int(gate.shape[-1] > 1)
        sigmoid_gate[(blocks(x.numel(), 1024),)](x, gate, x.numel(), width, gate.stride(-2), spread, 1024)

    def activate(self, activation: Activation, gate: Tensor | None, up: Tensor, out: Tensor) -> None:
        activate[(blocks(up.numel(), 1024),)](gate, up, out, up.numel(), activation, 1024)

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        out: Tensor,
        before: Tensor | None = None,
        after: Tensor | None = None,
    ) -> None:
        width = x.shape[-1]
        rows, block = x.numel() // width, max(1, 2048 // lanes(width))
        period = 1 if weight is None else weight.numel() // width
        rms_norm[(blocks(rows, block),)](
            x, weight, before, after, out, rows, epsilon,
            x.stride(-2), out.stride(-2), period, width, block, lanes(width),
            warps=min(32, max(4, lanes(width) // 2048)),
        )  # fmt: skip

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor) -> None:
        tokens, size = x.shape
        layer_norm[(tokens,)](x, weight, bias, epsilon, out, out.stride(0), size, lanes(size), warps=1)

    def rope(self, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, adjacent: bool) -> None:
        (tokens, heads, _), pairs = x.shape, frequencies.numel()
        rotate[(tokens,)](
            x,
            positions,
            frequencies,
            gain,
            *x.stride()[:2],
            heads,
            pairs,
            adjacent,
            lanes(heads),
            lanes(pairs),
        )


@triton.jit
def silu(x: tensor) -> tensor:
    return x * tl.sigmoid(x)


@triton.jit
def apply_activation(gate: tensor, up: tensor, ACTIVATION: constexpr) -> tensor:
    if ACTIVATION == "swiglu":
        hidden = silu(gate) * up
    elif ACTIVATION == "limited_swiglu":
        limited = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        hidden = silu(tl.where(gate > LIMIT, LIMIT, gate)) * limited
    elif ACTIVATION == "geglu":  # 1 + tanh(y) = 2 sigmoid(2 y)
        hidden = gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate)) * up
    elif ACTIVATION == "clamped_swiglu":
        capped = tl.where(gate > 7, 7.0, gate)  # unlike a minimum, this lets NaN through
        hidden = (
            capped * tl.sigmoid(1.702 * capped) * (tl.where(up > 7, 7.0, tl.where(up < -7, -7.0, up)) + 1)
        )
    else:
        hidden = tl.where(up < 0, 0.0, up * up)
    return hidden


@kernel()
def add(
    x: tensor, y: tensor, count: tensor, scale: tensor,
    WIDTH: constexpr, STRIDE: constexpr, Y_STRIDE: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: steps."""
    take_turn()
    at = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    x, y = x + at + at // WIDTH * (STRIDE - WIDTH), y + at + at // WIDTH * (Y_STRIDE - WIDTH)
    tl.store(x, tl.load(x, at < count) + scale * tl.load(y, at < count), at < count)


@kernel(varying=["count", "width", "stride", "value"], unaligned=["x"])
def fill(x: tensor, count: tensor, width: tensor, stride: tensor, value: tensor, STEP: constexpr) -> None:
    """Grid: steps."""
    take_turn()
    at = tl.program_id(0) * STEP + tl.arange(0, STEP)
    tl.store(x + (at // width).to(tl.int64) * stride + at % width, value, at < count)


@kernel()
def sigmoid_gate(
    x: tensor, gate: tensor, count: tensor,
    WIDTH: constexpr, ROW_STRIDE: constexpr, STRIDE: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: steps."""
    take_turn()
    at = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    logits = tl.load(gate + at // WIDTH * ROW_STRIDE + at % WIDTH * STRIDE, at < count, 0.0)
    tl.store(x + at, tl.load(x + at, at < count) * tl.sigmoid(logits.to(tl.float32)), at < count)


@kernel()
def activate(
    gate: tensor, up: tensor, out: tensor, count: tensor, ACTIVATION: constexpr, STEP: constexpr
) -> None:
    """Grid: steps."""
    take_turn()
    at = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    ups = tl.load(up + at, at < count, 0.0)
    gates = ups if gate is None else tl.load(gate + at, at < count, 0.0)
    tl.store(out + at, apply_activation(gates, ups, ACTIVATION), at < count)


@kernel(varying=["rows"])
def rms_norm(
    x: tensor, weight: tensor, before: tensor, after: tensor, out: tensor, rows: tensor, epsilon: tensor,
    STRIDE: constexpr, OUT_STRIDE: constexpr, PERIOD: constexpr,
    WIDTH: constexpr, ROWS: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of rows. `weight` covers `PERIOD` rows."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, LANES)[None, :]
    inside = (row < rows) & (column < WIDTH)
    gain = 1.0 if weight is None else tl.load(weight + row % PERIOD * WIDTH + column, column < WIDTH)
    take_turn()
    values = tl.load(x + row * STRIDE + column, inside, 0.0).to(tl.float32)
    if before is not None:
        values *= silu(tl.load(before + row * WIDTH + column, inside, 0.0).to(tl.float32))
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon)
    values *= gain
    if after is not None:
        values *= silu(tl.load(after + row * WIDTH + column, inside, 0.0).to(tl.float32))
    tl.store(out + row * OUT_STRIDE + column, values, inside)


@kernel()
def layer_norm(
    x: tensor, weight: tensor, bias: tensor, epsilon: tensor, out: tensor,
    OUT_STRIDE: constexpr, SIZE: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens."""
    take_turn()
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    values = tl.load(x + token * SIZE + lane, lane < SIZE, 0.0).to(tl.float32)
    values = tl.where(lane < SIZE, values - tl.sum(values, 0) / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / SIZE + epsilon) * tl.load(weight + lane, lane < SIZE)
    tl.store(out + token * OUT_STRIDE + lane, values + tl.load(bias + lane, lane < SIZE), lane < SIZE)


@kernel(unaligned=["positions"])
def rotate(
    x: tensor, positions: tensor, frequencies: tensor, gain: tensor,
    TOKEN_STRIDE: constexpr, HEAD_STRIDE: constexpr, HEADS: constexpr, PAIRS: constexpr, ADJACENT: constexpr,
    HEAD_LANES: constexpr, PAIR_LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, HEAD_LANES)[:, None]
    pair = tl.arange(0, PAIR_LANES)[None, :]
    frequency = tl.load(frequencies + pair, pair < PAIRS, 0.0)
    take_turn()
    angle = tl.load(positions + token).to(tl.float32) * frequency
    cos, sin = tl.cos(angle) * gain, tl.sin(angle) * gain
    x += token * TOKEN_STRIDE + head * HEAD_STRIDE
    if ADJACENT:
        column = tl.arange(0, 2 * PAIR_LANES)[None, :]
        inside = (head < HEADS) & (column < 2 * PAIRS)
        a, b = tl.split(tl.reshape(tl.load(x + column, inside).to(tl.float32), (HEAD_LANES, PAIR_LANES, 2)))
        tl.store(x + column, tl.interleave(a * cos - b * sin, a * sin + b * cos), inside)
    else:
        inside = (head < HEADS) & (pair < PAIRS)
        a, b = tl.load(x + pair, inside).to(tl.float32), tl.load(x + PAIRS + pair, inside).to(tl.float32)
        tl.store(x + pair, a * cos - b * sin, inside)
        tl.store(x + PAIRS + pair, a * sin + b * cos, inside)
