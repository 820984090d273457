"""The reference's activations again, of one gate's value and one up projection's, for native code."""

import math
from collections.abc import Callable

from headrace.kernels.cpu.assembly import FLOAT
from headrace.kernels.cpu.tracing import Values
from headrace.kernels.operands import SWIGLU_LIMIT, Activation


def _times_sigmoid(x: Values, logit: Values) -> Values:
    code = x.code
    odds_against = code.borrow("llvm.exp.f32", FLOAT, code.fneg(logit.value))
    return Values(code, code.fdiv(x.value, code.fadd(odds_against, FLOAT(1))))


def _clamped(x: Values, least: float, most: float) -> Values:
    """NaN stays as it is."""
    code, value = x.code, x.value
    for beyond, bound in (("<", FLOAT(least)), (">", FLOAT(most))):
        value = code.select(code.fcmp_ordered(beyond, value, bound), bound, value)
    return Values(code, value)


def _geglu(gate: Values, up: Values) -> Values:
    """(1 + tanh x) / 2 is the sigmoid of 2x."""
    return _times_sigmoid(gate, (gate * gate * 0.044715 + 1.0) * gate * math.sqrt(8 / math.pi)) * up


def _clamped_swiglu(gate: Values, up: Values) -> Values:
    gate = _clamped(gate, -math.inf, 7)
    return _times_sigmoid(gate, gate * 1.702) * (_clamped(up, -7, 7) + 1.0)


def _limited_swiglu(gate: Values, up: Values) -> Values:
    gate = _clamped(gate, -math.inf, SWIGLU_LIMIT)
    return _times_sigmoid(gate, gate) * _clamped(up, -SWIGLU_LIMIT, SWIGLU_LIMIT)


ACTIVATIONS: dict[Activation, Callable[[Values, Values], Values]] = {
    "swiglu": lambda gate, up: _times_sigmoid(gate, gate) * up,
    "geglu": _geglu,
    "clamped_swiglu": _clamped_swiglu,
    "limited_swiglu": _limited_swiglu,
    "squared_relu": lambda _, up: _clamped(up, 0, math.inf) * up,
}
