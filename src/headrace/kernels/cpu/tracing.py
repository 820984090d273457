"""What decoders are written in: values whose arithmetic writes LLVM instructions instead of happening.

A block's runs are unrolled, so `run` is a plain integer and `lane` an array. Every offset into the block
is then known here, and a load is one contiguous read and a shuffle.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

LANES = 32
BYTE, INT, SIZE, FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()

# Every float16 as a float32. Unlike the instruction for it, a table works on any processor.
HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)

Lane = np.ndarray
Known = int | float | np.ndarray


@dataclass(frozen=True)
class Address:
    """Of one byte, or of a byte for each lane."""

    code: ir.IRBuilder
    base: ir.Value
    offset: int | np.ndarray = 0

    def __add__(self, offset: int | np.ndarray) -> "Address":
        return Address(self.code, self.base, self.offset + offset)


def _operator(on_ints: str, on_floats: str = "") -> Callable[["Values", "Values | Known"], "Values"]:
    def apply(left: "Values", right: "Values | Known") -> "Values":
        a, b = _alike(left, right)
        return Values(left.code, getattr(left.code, on_floats if a.is_float else on_ints)(a.value, b.value))

    return apply


@dataclass(frozen=True)
class Values:
    """An int32 or a float32: one for the whole run, or one for each lane."""

    code: ir.IRBuilder
    value: ir.Value

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")

    @property
    def per_lane(self) -> bool:
        return isinstance(self.value.type, ir.VectorType)

    @property
    def is_float(self) -> bool:
        return self.value.type in (FLOAT, lanes_of(FLOAT))

    def converted(self, instruction: str, element: ir.Type) -> "Values":
        type = lanes_of(element) if self.per_lane else element
        return Values(self.code, getattr(self.code, instruction)(self.value, type))

    def spread(self) -> "Values":
        if self.per_lane:
            return self
        one = self.code.insert_element(ir.VectorType(self.value.type, 1)(None), self.value, INT(0))
        return Values(self.code, self.code.shuffle_vector(one, one, lanes_of(INT)(None)))


def lanes_of(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, LANES)


def bits(at: Address, shift: int | np.ndarray, count: int) -> Values:
    """`count` bits of a byte, from bit `shift` up."""
    return (_bytes(at).converted("zext", INT) >> shift) & ((1 << count) - 1)


def signed(at: Address) -> Values:
    return _bytes(at).converted("sext", INT)


def half(at: Address) -> Values:
    """One float16."""
    code = at.code
    index = code.zext(_load(at, ir.IntType(16)), SIZE)
    return Values(code, code.load(code.gep(SIZE(HALVES.ctypes.data).inttoptr(FLOAT.as_pointer()), [index])))


def where(condition: bool | np.ndarray, chosen: Values, other: Values) -> Values:
    if not isinstance(condition, np.ndarray):
        return chosen if condition else other
    mask = lanes_of(ir.IntType(1))(condition.tolist())
    return Values(chosen.code, chosen.code.select(mask, chosen.spread().value, other.spread().value))


def _load(at: Address, type: ir.Type) -> ir.Value:
    pointer = at.code.gep(at.base, [SIZE(int(np.min(at.offset)))])
    return at.code.load(at.code.bitcast(pointer, type.as_pointer()), align=1)


def _bytes(at: Address) -> Values:
    if not isinstance(at.offset, np.ndarray):
        return Values(at.code, _load(at, BYTE))
    order = (at.offset - at.offset.min()).tolist()
    stretch = _load(at, ir.VectorType(BYTE, max(order) + 1))
    return Values(at.code, at.code.shuffle_vector(stretch, stretch, lanes_of(INT)(order)))


def _alike(left: Values, right: Values | Known) -> list[Values]:
    """Both as floats if either is one, and both per lane if either is."""
    if isinstance(right, np.ndarray):
        right = Values(left.code, lanes_of(INT)(right.tolist()))
    elif not isinstance(right, Values):
        right = Values(left.code, (FLOAT if isinstance(right, float) else INT)(right))
    pair = [left, right]
    if left.is_float != right.is_float:
        pair = [side if side.is_float else side.converted("sitofp", FLOAT) for side in pair]
    return [side.spread() for side in pair] if left.per_lane or right.per_lane else pair
