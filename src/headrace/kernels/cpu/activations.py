"""The reference's activations again, of one gate's value and one up projection's, for native code."""

import math
from collections.abc import Callable

from headrace.kernels.cpu.floats import applied, clamped
from headrace.kernels.cpu.tracing import Values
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
