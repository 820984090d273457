"""The reference's activations again, of one gate's value and one up projection's, for native code."""

import math
from collections.abc import Callable

from torch import Tensor

from headrace.kernels.cpu.jit.builder import F32, Builder, Word, jit
from headrace.kernels.cpu.jit.values import (
    Floats,
    Values,
    Variable,
    applied,
    clamped,
    lanes_for,
    real,
    total_of,
)
from headrace.kernels.cpu.launcher import Call, Launcher, are_rows, pitch
from headrace.kernels.operands import SWIGLU_LIMIT, Activation


def times_sigmoid(x: Values, logit: Values) -> Values:
    return x / (applied("llvm.exp.f32", logit * -1.0) + 1.0)


def _geglu(gate: Values, up: Values) -> Values:
    """(1 + tanh x) / 2 is the sigmoid of 2x."""
    return times_sigmoid(gate, (gate * gate * 0.044715 + 1.0) * gate * math.sqrt(8 / math.pi)) * up


def _clamped_swiglu(gate: Values, up: Values) -> Values:
    gate = clamped(gate, -math.inf, 7)
    return times_sigmoid(gate, gate * 1.702) * (clamped(up, -7, 7) + 1.0)


def _limited_swiglu(gate: Values, up: Values) -> Values:
    gate = clamped(gate, -math.inf, SWIGLU_LIMIT)
    return times_sigmoid(gate, gate) * clamped(up, -SWIGLU_LIMIT, SWIGLU_LIMIT)


ACTIVATIONS: dict[Activation, Callable[[Values, Values], Values]] = {
    "swiglu": lambda gate, up: times_sigmoid(gate, gate) * up,
    "geglu": _geglu,
    "clamped_swiglu": _clamped_swiglu,
    "limited_swiglu": _limited_swiglu,
    "squared_relu": lambda _, up: clamped(up, 0, math.inf) * up,
}


# MERGED: Norms and rotations in native code.
def rms_norm(
    launcher: Launcher, x: Tensor, weight: Tensor | None, epsilon: float, out: Tensor,
    before: Tensor | None = None, after: Tensor | None = None,
) -> list[Call]:  # fmt: skip
    if before is not None or after is not None or not are_rows(x, weight, out):
        return []
    width = x.shape[-1]
    x, out, weights = x.view(-1, width), out.view(-1, width), 0 if weight is None else weight.numel()
    arguments = x, pitch(x), x.shape[0], width, weight, weights, float(epsilon), out, pitch(out)
    return [launcher.alone(_normalise(lanes_for(width)), *arguments)]


def rotate(
    launcher: Launcher, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, adjacent: bool
) -> list[Call]:
    if not are_rows(x, frequencies):
        return []
    (tokens, heads, _), pairs = x.shape, frequencies.numel()
    spacing = (2, 1) if adjacent else (1, pairs)
    rows = x, pitch(x), pitch(x, 1), tokens, heads
    return [launcher.alone(_rotate(), *rows, positions, frequencies, pairs, float(gain), *spacing)]


@jit
def _normalise(
    lanes: int, code: Builder, x: Word, x_pitch: Word, rows: Word, width: Word,
    weight: Word, weights: Word, epsilon: Word, out: Word, out_pitch: Word,
) -> None:  # fmt: skip
    with code.loop(rows) as row:
        inputs, outputs = Floats(x + row * x_pitch, lanes), Floats(out + row * out_pitch, lanes)
        squares = Variable(code, 0.0, lanes)
        with code.loop(width, lanes) as column:
            squares.values += inputs[column] * inputs[column]
        size = applied("llvm.sqrt.f32", total_of(squares.values) / _as_real(width) + real(epsilon))
        with code.loop(width, lanes) as column:
            outputs[column] = inputs[column] / size
        with code.when(weights > 0):
            own = Floats(weight + row * width % weights * 4, lanes)
            with code.loop(width, lanes) as column:
                outputs[column] *= own[column]


@jit
def _rotate(
    code: Builder, x: Word, token_pitch: Word, head_pitch: Word, tokens: Word, heads: Word,
    positions: Word, frequencies: Word, pairs: Word, gain: Word, step: Word, apart: Word,
) -> None:  # fmt: skip
    """Pairs begin every `step` values, and the two of a pair lie `apart`."""
    with code.loop(tokens) as token, code.loop(pairs) as pair:
        angle = _as_real(positions[token]) * Floats(frequencies)[pair]
        cos, sin = (applied(f"llvm.{name}.f32", angle) * real(gain) for name in ("cos", "sin"))
        with code.loop(heads) as head:
            own = Floats(x + token * token_pitch + head * head_pitch + pair * step * 4)
            a, b = own[0], own[apart]
            own[0], own[apart] = a * cos - b * sin, a * sin + b * cos


def _as_real(count: Word) -> Values:
    return Values(count.code, count.value).converted("sitofp", F32)
