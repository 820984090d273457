"""Float32 arithmetic for native kernels, on one value or on a vector of them."""

import math
from dataclasses import dataclass

import torch
from llvmlite import ir

from headrace.kernels.cpu.assembly import BYTE, FLOAT, INT, WORD, Code, Size, has
from headrace.kernels.cpu.tracing import Values, as_float

WIDEST = 16  # lanes of a register
ELEMENTS = {torch.float32: FLOAT, torch.float16: ir.HalfType(), torch.bfloat16: WORD, torch.int8: BYTE}


@dataclass(frozen=True)
class Floats:
    """Numbers at an address, as float32: one at a time, or the `lanes` from an index on."""

    address: Size
    lanes: int = 0
    dtype: torch.dtype = torch.float32

    def __getitem__(self, index: Size | int) -> Values:
        type = ir.VectorType(ELEMENTS[self.dtype], self.lanes) if self.lanes else ELEMENTS[self.dtype]
        stored = Values(self.address.code, (self.address + index * self.dtype.itemsize).load(type))
        if self.dtype == torch.bfloat16:
            return as_float(stored.converted("zext", INT) << 16)
        return stored.converted("sitofp" if self.dtype == torch.int8 else "fpext", FLOAT)

    def __setitem__(self, index: Size | int, values: Values | float) -> None:
        values = _of(self.address.code, values, self.lanes).converted("fptrunc", ELEMENTS[self.dtype])
        (self.address + index * self.dtype.itemsize).store(values.value)


class Variable:
    def __init__(self, code: Code, first: float, lanes: int = 0) -> None:
        self._code, self._place = code, code.variable(_of(code, first, lanes).value)

    @property
    def values(self) -> Values:
        return Values(self._code, self._code.load(self._place))

    @values.setter
    def values(self, values: Values) -> None:
        self._code.store(values.value, self._place)


def converts(dtype: torch.dtype) -> bool:
    """Without an instruction for float16, LLVM calls a library that may not be there."""
    return dtype in ELEMENTS and (dtype != torch.float16 or has("f16c") or has("neon"))


def lanes_for(width: int) -> int:
    return math.gcd(width, WIDEST)


def real(argument: Size) -> Values:
    """What Python passed as a float."""
    return as_float(Values(argument.code, argument.code.trunc(argument.value, INT)))


def applied(function: str, *arguments: Values) -> Values:
    """A function of LLVM's or of the C library's."""
    code = arguments[0].code
    return Values(code, code.borrow(function, FLOAT, *(argument.value for argument in arguments)))


def total_of(x: Values) -> Values:
    add_up = f"llvm.vector.reduce.fadd.v{x.value.type.count}f32"
    return Values(x.code, x.code.borrow(add_up, FLOAT, FLOAT(-0.0), x.value, fastmath=["reassoc"]))


def exceeds(x: Values, bound: Values) -> Size:
    return Size(x.code, x.code.fcmp_ordered(">", x.value, bound.value))


def clamped(x: Values, least: float, most: float) -> Values:
    """NaN stays as it is."""
    code, value = x.code, x.value
    for beyond, bound in (("<", FLOAT(least)), (">", FLOAT(most))):
        value = code.select(code.fcmp_ordered(beyond, value, bound), bound, value)
    return Values(code, value)


def _of(code: Code, values: Values | float, lanes: int) -> Values:
    values = values if isinstance(values, Values) else Values(code, FLOAT(values))
    return values.spread(lanes) if lanes else values
