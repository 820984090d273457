"""Elementwise kernels, activation functions and RoPE."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu.launcher import cdiv, kernel, next_pow2, pdl_wait
from headrace.kernels.operands import Activation, formula_and_limits


def add(x: Tensor, y: Tensor, scale: float = 1.0) -> None:
    width = x.shape[-1]
    add_kernel[(cdiv(x.numel(), 1024),)](
        x, y, x.numel(), float(scale), width, x.stride(-2), y.stride(-2), 1024
    )


def fill(x: Tensor, value: int) -> None:
    """Unlike PyTorch's kernel, this one supports programmatic dependent launch."""
    fill_kernel[(cdiv(x.numel(), 1024),)](x, x.numel(), x.shape[1], x.stride(0), value, 1024)


def multiply(x: Tensor, y: Tensor, out: Tensor) -> None:
    multiply_kernel[(cdiv(x.numel(), 1024),)](x, y, out, x.numel(), 1024)


def sigmoid_gate(x: Tensor, gate: Tensor) -> None:
    _gate(x, gate, softplus=False)


def softplus_gate(x: Tensor, gate: Tensor) -> None:
    _gate(x, gate, softplus=True)


def _gate(x: Tensor, gate: Tensor, softplus: bool) -> None:
    width, spread = x.shape[-1], int(gate.shape[-1] > 1)
    gate_kernel[(cdiv(x.numel(), 1024),)](x, gate, x.numel(), width, gate.stride(-2), spread, softplus, 1024)


def activate(activation: Activation, gate: Tensor | None, up: Tensor, out: Tensor) -> None:
    activate_kernel[(cdiv(up.numel(), 1024),)](
        gate, up, out, up.numel(), *formula_and_limits(activation), 1024
    )


def scale_by_position(x: Tensor, positions: Tensor, period: int, gain: float, offset: int) -> None:
    tokens, heads, size = x.shape
    scale_by_position_kernel[tokens, cdiv(heads * size, 1024)](
        x, positions, gain, period, offset, *x.stride()[:2], heads, size, 1024
    )


def rope(x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, adjacent: bool) -> None:
    (tokens, heads, _), pairs = x.shape, frequencies.numel()
    rope_kernel[(tokens,)](
        x, positions, frequencies, gain, *x.stride()[:2], heads, pairs, adjacent,
        next_pow2(heads), next_pow2(pairs),
    )  # fmt: skip


@triton.jit
def silu(x: tensor) -> tensor:
    return x * tl.sigmoid(x)


@triton.jit
def clamp(x: tensor, LIMIT: constexpr) -> tensor:
    """Unlike a minimum and a maximum, this lets NaN through."""
    return tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))


@triton.jit
def soft_cap(x: tensor, CAP: constexpr) -> tensor:
    """CAP * tanh(x / CAP)"""
    return tl.sigmoid(x * (2 / CAP)) * (2 * CAP) - CAP


@triton.jit
def apply_activation(
    gate: tensor, up: tensor, ACTIVATION: constexpr, GATE_LIMIT: constexpr, UP_LIMIT: constexpr
) -> tensor:
    if ACTIVATION == "swiglu":
        hidden = silu(gate) * up
    elif ACTIVATION == "limited_swiglu":
        hidden = silu(tl.where(gate > GATE_LIMIT, GATE_LIMIT, gate)) * clamp(up, UP_LIMIT)
    elif ACTIVATION == "capped_swiglu":
        hidden = silu(gate)
        hidden = tl.where(hidden > GATE_LIMIT, GATE_LIMIT, hidden) * clamp(up, UP_LIMIT)
    elif ACTIVATION == "situ":
        hidden = soft_cap(gate, GATE_LIMIT) * tl.sigmoid(gate) * soft_cap(up, UP_LIMIT)
    elif ACTIVATION == "geglu":  # 1 + tanh(y) = 2 sigmoid(2 y)
        hidden = gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate)) * up
    elif ACTIVATION == "clamped_swiglu":
        capped = tl.where(gate > 7, 7.0, gate)
        hidden = capped * tl.sigmoid(1.702 * capped) * (clamp(up, 7.0) + 1)
    else:
        hidden = tl.where(up < 0, 0.0, up * up)
    return hidden


@kernel()
def add_kernel(
    x: tensor, y: tensor, count: tensor, scale: tensor,
    WIDTH: constexpr, STRIDE: constexpr, Y_STRIDE: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of elements."""
    pdl_wait()
    at = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    x, y = x + at + at // WIDTH * (STRIDE - WIDTH), y + at + at // WIDTH * (Y_STRIDE - WIDTH)
    tl.store(x, tl.load(x, at < count) + scale * tl.load(y, at < count), at < count)


@kernel(varying=["count", "width", "stride", "value"], unaligned=["x"])
def fill_kernel(
    x: tensor, count: tensor, width: tensor, stride: tensor, value: tensor, STEP: constexpr
) -> None:
    """Grid: blocks of elements."""
    pdl_wait()
    at = tl.program_id(0) * STEP + tl.arange(0, STEP)
    tl.store(x + (at // width).to(tl.int64) * stride + at % width, value, at < count)


@kernel()
def multiply_kernel(x: tensor, y: tensor, out: tensor, count: tensor, STEP: constexpr) -> None:
    """Grid: blocks of elements."""
    pdl_wait()
    at = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    tl.store(out + at, tl.load(x + at, at < count).to(tl.float32) * tl.load(y + at, at < count), at < count)


@kernel()
def gate_kernel(
    x: tensor, gate: tensor, count: tensor,
    WIDTH: constexpr, ROW_STRIDE: constexpr, STRIDE: constexpr, SOFTPLUS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of elements."""
    pdl_wait()
    at = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    logits = tl.load(gate + at // WIDTH * ROW_STRIDE + at % WIDTH * STRIDE, at < count, 0.0).to(tl.float32)
    factor = softplus(logits) if SOFTPLUS else tl.sigmoid(logits)
    tl.store(x + at, tl.load(x + at, at < count) * factor, at < count)


@kernel()
def activate_kernel(
    gate: tensor, up: tensor, out: tensor, count: tensor,
    ACTIVATION: constexpr, GATE_LIMIT: constexpr, UP_LIMIT: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of elements."""
    pdl_wait()
    at = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    ups = tl.load(up + at, at < count, 0.0)
    gates = ups if gate is None else tl.load(gate + at, at < count, 0.0)
    tl.store(out + at, apply_activation(gates, ups, ACTIVATION, GATE_LIMIT, UP_LIMIT), at < count)


@kernel(unaligned=["positions"])
def scale_by_position_kernel(
    x: tensor, positions: tensor, gain: tensor, PERIOD: constexpr, OFFSET: constexpr,
    TOKEN_STRIDE: constexpr, HEAD_STRIDE: constexpr, HEADS: constexpr, SIZE: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, blocks of a token's values."""
    pdl_wait()
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    factor = 1 + gain * tl.log(1 + ((tl.load(positions + token) + OFFSET) // PERIOD).to(tl.float32))
    x += token * TOKEN_STRIDE + at // SIZE * HEAD_STRIDE + at % SIZE
    tl.store(x, tl.load(x, at < HEADS * SIZE) * factor, at < HEADS * SIZE)


@kernel(unaligned=["positions"])
def rope_kernel(
    x: tensor, positions: tensor, frequencies: tensor, gain: tensor,
    TOKEN_STRIDE: constexpr, HEAD_STRIDE: constexpr, HEADS: constexpr, PAIRS: constexpr, ADJACENT: constexpr,
    HEAD_LANES: constexpr, PAIR_LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, HEAD_LANES)[:, None]
    pair = tl.arange(0, PAIR_LANES)[None, :]
    frequency = tl.load(frequencies + pair, pair < PAIRS, 0.0)
    pdl_wait()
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


@triton.jit
def softplus(x: tensor) -> tensor:
    """For small values, a series keeps the precision that log(1 + small) would lose."""
    small = tl.exp(-tl.abs(x))
    tail = tl.where(small < 1 / 128, small * (1 - small * (1 / 2 - small / 3)), tl.log(1 + small))
    return tl.where(x < 0, 0.0, x) + tail
