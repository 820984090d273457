"""Traced int32 and float32 arithmetic, on scalars and vectors."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from llvmlite import ir

from headrace.kernels.cpu.jit.builder import F32, I8, I16, I32, Builder, Word, cpu_has

QUADS = 8  # groups of four values in a run of 32
MAX_LANES = 16  # float32 values in the widest register
ROUNDER = 1.5 * 2**23  # adding it to a float32 rounds that to an integer
LN2_HIGH = 355 / 512  # the first bits of ln 2, whose multiples are exact
ELEMENTS = {torch.float32: F32, torch.float16: ir.HalfType(), torch.bfloat16: I16}
ELEMENTS |= {torch.int8: I8, torch.float8_e4m3fn: I8}
_BY_FLOAT16 = torch.float16, torch.float8_e4m3fn

Constant = int | float | np.ndarray


def _operator(on_ints: str, on_floats: str = "") -> Callable[["Values", "Values | Constant"], "Values"]:
    def apply(left: "Values", right: "Values | Constant") -> "Values":
        a, b = promote(left, right)
        return Values(left.code, getattr(left.code, on_floats if a.is_float else on_ints)(a.value, b.value))

    return apply


@dataclass(frozen=True)
class Values:
    """An int32, a float32 or a vector of them. In a dequantizer, a vector has a lane for each quad."""

    code: Builder
    value: ir.Value

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __truediv__ = _operator("sdiv", "fdiv")

    def __lt__(self, bound: int) -> "Values":
        return Values(self.code, self.code.icmp_signed("<", *(side.value for side in promote(self, bound))))

    @property
    def is_vector(self) -> bool:
        return isinstance(self.value.type, ir.VectorType)

    @property
    def is_float(self) -> bool:
        return bool(getattr(self.value.type, "element", self.value.type) == F32)

    def cast(self, instruction: str, element: ir.Type) -> "Values":
        type = ir.VectorType(element, self.value.type.count) if self.is_vector else element
        return Values(self.code, getattr(self.code, instruction)(self.value, type))

    def splat(self, lanes: int = QUADS) -> "Values":
        if self.is_vector:
            return self
        one = self.code.insert_element(ir.VectorType(self.value.type, 1)(None), self.value, I32(0))
        return Values(self.code, shuffle(self.code, [0] * lanes, one))


def for_quads(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, QUADS)


def as_float(pattern: Values) -> Values:
    """Reinterpret int32 bits as float32."""
    return pattern.cast("bitcast", F32)


def shuffle(code: Builder, lanes: Iterable[int], first: ir.Value, second: ir.Value = None) -> ir.Value:
    """Select lanes from a vector, or from the concatenation of two."""
    numbers = list(map(int, lanes))
    return code.shuffle_vector(first, second or first, ir.VectorType(I32, len(numbers))(numbers))


def promote(left: Values, right: Values | Constant) -> list[Values]:
    """Give both operands one type: float if either is, and a vector if either is."""
    if isinstance(right, np.ndarray):
        right = Values(left.code, for_quads(I32)(right.tolist()))
    elif not isinstance(right, Values):
        right = Values(left.code, (F32 if isinstance(right, float) else I32)(right))
    pair = [left, right]
    if left.is_float != right.is_float:
        pair = [side if side.is_float else side.cast("sitofp", F32) for side in pair]
    lanes = [side.value.type.count for side in pair if side.is_vector]
    return [side.splat(lanes[0]) for side in pair] if lanes else pair


@dataclass(frozen=True)
class Floats:
    """An array of `dtype`, accessed as float32: one value, or `lanes` values from the index on."""

    address: Word
    lanes: int = 0
    dtype: torch.dtype = torch.float32

    def __getitem__(self, index: Word | int) -> Values:
        type = ir.VectorType(ELEMENTS[self.dtype], self.lanes) if self.lanes else ELEMENTS[self.dtype]
        stored = Values(self.address.code, (self.address + index * self.dtype.itemsize).load(type))
        if self.dtype == torch.bfloat16:
            return as_float(stored.cast("zext", I32) << 16)
        if self.dtype == torch.float8_e4m3fn:
            return _from_e4m3(stored)
        return stored.cast("sitofp" if self.dtype == torch.int8 else "fpext", F32)

    def __setitem__(self, index: Word | int, values: Values | float) -> None:
        values = _as_values(self.address.code, values, self.lanes).cast("fptrunc", ELEMENTS[self.dtype])
        (self.address + index * self.dtype.itemsize).store(values.value)


class Variable:
    def __init__(self, code: Builder, first: float, lanes: int = 0) -> None:
        self._code, self._place = code, code.variable(_as_values(code, first, lanes).value)

    @property
    def values(self) -> Values:
        return Values(self._code, self._code.load(self._place))

    @values.setter
    def values(self, values: Values) -> None:
        self._code.store(values.value, self._place)


def can_convert(dtype: torch.dtype) -> bool:
    """Without a float16 instruction, LLVM would call a runtime library that may be missing."""
    return dtype in ELEMENTS and (dtype not in _BY_FLOAT16 or cpu_has("f16c") or cpu_has("neon"))


def lanes_for(width: int) -> int:
    return math.gcd(width, MAX_LANES)


def float_argument(argument: Word) -> Values:
    """Recover a float32 that Python passed in a word."""
    return as_float(Values(argument.code, argument.code.trunc(argument.value, I32)))


def call_f32(function: str, *arguments: Values) -> Values:
    """Call a scalar LLVM intrinsic or C library function."""
    code = arguments[0].code
    return Values(code, code.extern(function, F32, *(argument.value for argument in arguments)))


def fma(x: Values, factor: Values | float, term: Values | float) -> Values:
    """x * factor + term, in one instruction where the CPU has it."""
    x, term = promote(x, term)
    x, factor = promote(x, factor)
    operands = x.value, factor.value, promote(x, term)[1].value
    return Values(x.code, x.code.extern(f"llvm.fmuladd.{_suffix(x)}", x.value.type, *operands))


def exp(x: Values) -> Values:
    """e^x to the last bit or two, in any number of lanes. It is 0 below -87.6, and infinite above 88.4."""
    x = clamp(x, -88.0, 89.0)
    shifted = fma(x, 1 / math.log(2), ROUNDER + 127)  # its low bits are the exponent field of 2^power
    power = shifted - (ROUNDER + 127)
    rest = fma(power, LN2_HIGH - math.log(2), fma(power, -LN2_HIGH, x))
    series = _as_values(x.code, 1 / math.factorial(7), 0)
    for order in reversed(range(7)):
        series = fma(series, rest, 1 / math.factorial(order))
    return series * as_float(shifted.cast("bitcast", I32) << 23)


def reduce_add(x: Values) -> Values:
    add_up = f"llvm.vector.reduce.fadd.v{x.value.type.count}f32"
    return Values(x.code, x.code.extern(add_up, F32, F32(-0.0), x.value, fastmath=["reassoc"]))


def exceeds(x: Values, bound: Values) -> Word:
    return Word(x.code, x.code.fcmp_ordered(">", x.value, bound.value))


def clamp(x: Values, low: float, high: float) -> Values:
    """NaN passes through."""
    code, value = x.code, x.value
    for beyond, limit in (("<", low), (">", high)):
        bound = promote(x, float(limit))[1].value
        value = code.select(code.fcmp_ordered(beyond, value, bound), bound, value)
    return Values(code, value)


def _from_e4m3(stored: Values) -> Values:
    """Its bits are those of a float16 256 times smaller. A NaN's carry into the exponent's top bit."""
    byte = stored.cast("sext", I32)
    pattern = (byte << 7 & 0xBF80 | (byte & 127) + 1 << 7 & 0x4000).cast("trunc", I16)
    return pattern.cast("bitcast", ir.HalfType()).cast("fpext", F32) * 256.0


def _suffix(x: Values) -> str:
    """The type, as an intrinsic's name gives it."""
    return f"v{x.value.type.count}f32" if x.is_vector else "f32"


def _as_values(code: Builder, values: Values | float, lanes: int) -> Values:
    values = values if isinstance(values, Values) else Values(code, F32(values))
    return values.splat(lanes) if lanes else values
