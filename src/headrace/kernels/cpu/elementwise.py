"""Activation functions, residual sums, RMS norm and RoPE."""

import math

from torch import Tensor

from headrace.kernels.cpu.jit.builder import F32, Builder, Word, jit
from headrace.kernels.cpu.jit.values import (
    Floats,
    Values,
    Variable,
    call_f32,
    clamp,
    exp,
    float_argument,
    fma,
    lanes_for,
    reduce_add,
)
from headrace.kernels.cpu.launcher import Call, Launcher, are_f32_rows, pitch
from headrace.kernels.operands import MAX_GEMV_TOKENS, Activation, formula_and_limits


def times_sigmoid(x: Values, logit: Values) -> Values:
    return x / (exp(logit * -1.0) + 1.0)


def _soft_cap(x: Values, cap: float) -> Values:
    """cap * tanh(x / cap). Within this range, tanh reaches 1 and the power stays finite."""
    power = exp(clamp(x * (2 / cap), -40, 40))
    return (power + -1.0) / (power + 1.0) * cap


def apply_activation(activation: Activation, gate: Values, up: Values) -> Values:
    formula, gate_limit, up_limit = formula_and_limits(activation)
    if formula == "swiglu":
        return times_sigmoid(gate, gate) * up
    if formula == "geglu":  # the tanh approximation of GELU, by (1 + tanh x) / 2 = sigmoid(2x)
        return times_sigmoid(gate, (gate * gate * 0.044715 + 1.0) * gate * math.sqrt(8 / math.pi)) * up
    if formula == "clamped_swiglu":
        gate = clamp(gate, -math.inf, 7)
        return times_sigmoid(gate, gate * 1.702) * (clamp(up, -7, 7) + 1.0)
    if formula == "limited_swiglu":
        gate = clamp(gate, -math.inf, gate_limit)
        return times_sigmoid(gate, gate) * clamp(up, -up_limit, up_limit)
    if formula == "capped_swiglu":
        return clamp(times_sigmoid(gate, gate), -math.inf, gate_limit) * clamp(up, -up_limit, up_limit)
    if formula == "situ":
        return times_sigmoid(_soft_cap(gate, gate_limit), gate) * _soft_cap(up, up_limit)
    assert formula == "squared_relu"
    return clamp(up, 0, math.inf) * up


def add(launcher: Launcher, x: Tensor, y: Tensor, scale: float = 1.0) -> list[Call]:
    if not (are_f32_rows(x, y) and x.shape == y.shape and x.dim() == 2 and len(x) <= MAX_GEMV_TOKENS):
        return []
    return [launcher.serial(_add(lanes_for(x.shape[1])), x, pitch(x), y, pitch(y), *x.shape, float(scale))]


def rms_norm(
    launcher: Launcher, x: Tensor, weight: Tensor | None, epsilon: float, out: Tensor,
    before: Tensor | None = None, after: Tensor | None = None,
) -> list[Call]:  # fmt: skip
    if before is not None or after is not None or not are_f32_rows(x, weight, out):
        return []
    width = x.shape[-1]
    x, out, weights = x.view(-1, width), out.view(-1, width), 0 if weight is None else weight.numel()
    arguments = x, pitch(x), x.shape[0], width, weight, weights, float(epsilon), out, pitch(out)
    return [launcher.serial(_rms_norm(lanes_for(width)), *arguments)]


def rope(
    launcher: Launcher, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, adjacent: bool
) -> list[Call]:
    if not are_f32_rows(x, frequencies):
        return []
    (tokens, heads, _), pairs = x.shape, frequencies.numel()
    spacing = (2, 1) if adjacent else (1, pairs)
    rows = x, pitch(x), pitch(x, 1), tokens, heads
    return [launcher.serial(_rope(), *rows, positions, frequencies, pairs, float(gain), *spacing)]


@jit
def _add(
    lanes: int, code: Builder, x: Word, x_pitch: Word, y: Word, y_pitch: Word, rows: Word, width: Word,
    scale: Word,
) -> None:  # fmt: skip
    with code.loop(rows) as row, code.loop(width, lanes) as column:
        sums, terms = Floats(x + row * x_pitch, lanes), Floats(y + row * y_pitch, lanes)
        sums[column] = fma(terms[column], float_argument(scale), sums[column])


@jit
def _rms_norm(
    lanes: int, code: Builder, x: Word, x_pitch: Word, rows: Word, width: Word,
    weight: Word, weights: Word, epsilon: Word, out: Word, out_pitch: Word,
) -> None:  # fmt: skip
    with code.loop(rows) as row:
        inputs, outputs = Floats(x + row * x_pitch, lanes), Floats(out + row * out_pitch, lanes)
        squares = Variable(code, 0.0, lanes)
        with code.loop(width, lanes) as column:
            squares.values += inputs[column] * inputs[column]
        mean = reduce_add(squares.values) / _to_float(width)
        rms = call_f32("llvm.sqrt.f32", mean + float_argument(epsilon))
        with code.loop(width, lanes) as column:
            outputs[column] = inputs[column] / rms
        with code.when(weights > 0):
            own = Floats(weight + row * width % weights * 4, lanes)
            with code.loop(width, lanes) as column:
                outputs[column] *= own[column]


@jit
def _rope(
    code: Builder, x: Word, token_pitch: Word, head_pitch: Word, tokens: Word, heads: Word,
    positions: Word, frequencies: Word, pairs: Word, gain: Word, step: Word, apart: Word,
) -> None:  # fmt: skip
    """A pair begins every `step` values, and its two values are `apart` from each other."""
    with code.loop(tokens) as token, code.loop(pairs) as pair:
        angle = _to_float(positions[token]) * Floats(frequencies)[pair]
        cos, sin = (call_f32(f"llvm.{name}.f32", angle) * float_argument(gain) for name in ("cos", "sin"))
        with code.loop(heads) as head:
            own = Floats(x + token * token_pitch + head * head_pitch + pair * step * 4)
            a, b = own[0], own[apart]
            own[0], own[apart] = a * cos - b * sin, a * sin + b * cos


def _to_float(count: Word) -> Values:
    return Values(count.code, count.value).cast("sitofp", F32)
