"""What decoders are written in: values whose arithmetic writes LLVM instructions instead of happening.

A block's runs are unrolled, so `run` is a plain integer and `quad` an array. Every offset into the block
is then known here, and a load is one contiguous read and a shuffle. To get the scales of all the runs at
once, `run` is an array too.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import overload

import numpy as np
from llvmlite import ir

from headrace.kernels.cpu.assembly import BYTE, FLOAT, INT, SIZE, WORD, Code, has

QUADS = 8  # of a run

# Every float16 as a float32. Unlike the instruction for it, a table works on any processor.
HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)

Quad = np.ndarray
Known = int | float | np.ndarray


@dataclass(frozen=True)
class Address:
    code: Code
    base: ir.Value
    offset: int | np.ndarray = 0

    def __add__(self, offset: int) -> "Address":
        return Address(self.code, self.base, self.offset + offset)


def _operator(on_ints: str, on_floats: str = "") -> Callable[["Values", "Values | Known"], "Values"]:
    def apply(left: "Values", right: "Values | Known") -> "Values":
        a, b = _alike(left, right)
        return Values(left.code, getattr(left.code, on_floats if a.is_float else on_ints)(a.value, b.value))

    return apply


@dataclass(frozen=True)
class Values:
    """An int32 or a float32, or a vector of them. In a decoder: one for the run, or one for each quad."""

    code: Code
    value: ir.Value

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __truediv__ = _operator("sdiv", "fdiv")

    def __lt__(self, bound: int) -> "Values":
        """A condition for `where`."""
        return Values(self.code, self.code.icmp_signed("<", *(side.value for side in _alike(self, bound))))

    @property
    def is_vector(self) -> bool:
        return isinstance(self.value.type, ir.VectorType)

    @property
    def is_float(self) -> bool:
        return bool(getattr(self.value.type, "element", self.value.type) == FLOAT)

    def converted(self, instruction: str, element: ir.Type) -> "Values":
        type = ir.VectorType(element, self.value.type.count) if self.is_vector else element
        return Values(self.code, getattr(self.code, instruction)(self.value, type))

    def spread(self, lanes: int = QUADS) -> "Values":
        if self.is_vector:
            return self
        one = self.code.insert_element(ir.VectorType(self.value.type, 1)(None), self.value, INT(0))
        return Values(self.code, picked(self.code, [0] * lanes, one))


Condition = bool | np.ndarray | Values
Run = tuple[Values, Values, int, Values | float]  # scale, codes, zero, minimum


def for_quads(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, QUADS)


def place_of(code: Code, table: np.ndarray) -> Address:
    """The table must outlive the code."""
    return Address(code, SIZE(table.ctypes.data).inttoptr(BYTE.as_pointer()))


def bits(at: Address, shift: int | np.ndarray, count: int) -> Values:
    """`count` bits of a byte, from bit `shift` up."""
    return (_read(at, BYTE).converted("zext", INT) >> shift) & ((1 << count) - 1)


def word(at: Address) -> Values:
    """16 bits, at an even address."""
    return _read(at, WORD).converted("zext", INT)


def two_words(at: Address) -> Values:
    """32 bits, at an even address."""
    return _read(at, INT)


def half(at: Address) -> Values:
    """One float16, at an even address."""
    return as_half(word(at))


def as_half(pattern: Values) -> Values:
    """The float16 that has these bits."""
    return Values(pattern.code, _looked_up(place_of(pattern.code, HALVES), FLOAT, pattern))


def as_float(pattern: Values) -> Values:
    """The float32 that has these bits."""
    return pattern.converted("bitcast", FLOAT)


def quads(at: Address, index: Quad, count: int) -> Values:
    """For each quad, one of `count` 32-bit words at any address."""
    if np.ndim(at.offset):
        return _read(Address(at.code, at.base, at.offset + 4 * index), INT)
    stretch = _read(at, ir.VectorType(INT, count)).value
    return Values(at.code, picked(at.code, index, stretch))


def aligned_words(at: Address) -> list[Values]:
    """Four of 32 bits, at a multiple of 16."""
    return [_read(at + 4 * number, INT) for number in range(4)]


def aligned_quads(at: Address, quad: Quad) -> Values:
    """32 bytes at a multiple of 16, which a card reads faster."""
    return quads(at, quad, QUADS)


def level(levels: int, packed: Values, upper: Quad) -> Values:
    """The byte of `levels` that each byte's lower or `upper` nibble names."""
    code, run = packed.code, ir.VectorType(BYTE, 4 * QUADS)
    indices = code.bitcast((packed >> upper * 4 & 0x0F0F0F0F).value, run)
    table, chosen = run(2 * list(levels.to_bytes(16, "little"))), run(None)
    if has("avx2"):  # LLVM does not always see the shuffle in what follows
        chosen = code.borrow("llvm.x86.avx2.pshuf.b", run, table, indices)
    else:
        for lane in map(INT, range(run.count)):
            byte = code.extract_element(table, code.extract_element(indices, lane))
            chosen = code.insert_element(chosen, byte, lane)
    return Values(code, code.bitcast(chosen, for_quads(INT)))


def point(grid: Address, index: Values) -> Values:
    """For each quad, a word of the grid."""
    return Values(grid.code, _looked_up(grid, INT, index.spread()))


def wide_point(grid: Address, index: Values, quad: Quad) -> Values:
    """For each two quads, which have the same index, two words of the grid."""
    points = _looked_up(grid, SIZE, index.spread(), every=2)
    return Values(grid.code, grid.code.bitcast(points, for_quads(INT)))


def with_signs(sizes: Values, signs: Values, quad: Quad) -> Values:
    """Codes about a zero of 128. `signs` has a bit for each of the run's values, set for a negative one."""
    code, run = sizes.code, ir.VectorType(BYTE, 4 * QUADS)
    size, flags = code.bitcast(sizes.value, run), picked(code, [0], signs.spread().value)
    negative = code.bitcast(flags, ir.VectorType(ir.IntType(1), run.count))
    codes = code.select(negative, code.sub(run(128), size), code.add(run(128), size))
    return Values(code, code.bitcast(codes, for_quads(INT)))


@overload
def where(condition: Condition, chosen: Values | Known, other: Values) -> Values: ...
@overload
def where(condition: np.ndarray, chosen: Known, other: Known) -> np.ndarray: ...
def where(condition: Condition, chosen: Values | Known, other: Values | Known) -> Values | Known:
    if isinstance(condition, bool):
        return chosen if condition else other
    if not isinstance(other, Values):
        return np.where(condition, chosen, other)  # type: ignore[arg-type]  # all known, by the overloads
    other, chosen = _alike(other, chosen)
    if isinstance(condition, np.ndarray):
        condition = Values(other.code, for_quads(ir.IntType(1))(condition.tolist()))
        chosen, other = chosen.spread(), other.spread()
    return Values(other.code, other.code.select(condition.value, chosen.value, other.value))


def _looked_up(table: Address, type: ir.Type, index: Values, every: int = 1) -> ir.Value:
    """An entry for the one index, or for that of `every` so many quads."""
    code, found = table.code, ir.VectorType(type, QUADS // every)(None)

    def entry(number: ir.Value) -> ir.Value:
        return code.load(code.gep(code.bitcast(table.base, type.as_pointer()), [number]), align=1)

    if not index.is_vector:
        return entry(index.value)
    numbers = picked(code, range(0, QUADS, every), index.value)
    if type != FLOAT and has("avxvnni") and not has("sse4a"):  # Intel's since 2021, whose gathers are quick
        gather = f"llvm.x86.avx2.gather.d.{'d' if type == INT else 'q'}.256"
        return code.borrow(gather, found.type, found, table.base, numbers, found.type(-1), BYTE(4 * every))
    for lane in map(INT, range(QUADS // every)):
        found = code.insert_element(found, entry(code.extract_element(numbers, lane)), lane)
    return found


def _read(at: Address, type: ir.Type) -> Values:
    code, start = at.code, int(np.min(at.offset))
    if not np.ndim(at.offset):
        return Values(
            code, code.load(code.bitcast(code.gep(at.base, [SIZE(start)]), type.as_pointer()), align=1)
        )
    places = np.add.outer(at.offset - start, np.arange(type.width // 8)).ravel().tolist()
    # Two reads that overlap: one of an odd length would be made a byte at a time.
    size = 1 << (max(places) + 1).bit_length() - 1
    rest = max(places) + 1 - size
    ends = (
        _read(Address(code, at.base, start + skip), ir.VectorType(BYTE, size)).value for skip in (0, rest)
    )
    lanes = [place if place < size else place - rest + size for place in places]
    return Values(code, code.bitcast(picked(code, lanes, *ends), for_quads(type)))


def picked(code: Code, lanes: Iterable[int], first: ir.Value, second: ir.Value = None) -> ir.Value:
    """Those lanes of a vector, or of two laid end to end."""
    numbers = list(map(int, lanes))
    return code.shuffle_vector(first, second or first, ir.VectorType(INT, len(numbers))(numbers))


def _alike(left: Values, right: Values | Known) -> list[Values]:
    """Both as floats if either is one, and both as vectors if either is."""
    if isinstance(right, np.ndarray):
        right = Values(left.code, for_quads(INT)(right.tolist()))
    elif not isinstance(right, Values):
        right = Values(left.code, (FLOAT if isinstance(right, float) else INT)(right))
    pair = [left, right]
    if left.is_float != right.is_float:
        pair = [side if side.is_float else side.converted("sitofp", FLOAT) for side in pair]
    lanes = [side.value.type.count for side in pair if side.is_vector]
    return [side.spread(lanes[0]) for side in pair] if lanes else pair
