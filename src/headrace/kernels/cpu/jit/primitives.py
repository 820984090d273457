"""What decoders are written in: values whose arithmetic writes LLVM instructions instead of happening.

A block's runs are unrolled, so `run` is a plain integer and `quad` an array. Every offset into the block
is then known here, and a load is one contiguous read and a shuffle. To get the scales of all the runs at
once, `run` is an array too.
"""

from dataclasses import dataclass
from typing import overload

import numpy as np
from llvmlite import ir

from headrace.kernels.cpu.jit.builder import F32, I8, I16, I32, I64, Builder, has
from headrace.kernels.cpu.jit.values import QUADS, Known, Values, _alike, for_quads, picked

# Every float16 as a float32. Unlike the instruction for it, a table works on any processor.
HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)

Quad = np.ndarray


@dataclass(frozen=True)
class Address:
    code: Builder
    base: ir.Value
    offset: int | np.ndarray = 0

    def __add__(self, offset: int) -> "Address":
        return Address(self.code, self.base, self.offset + offset)


Condition = bool | np.ndarray | Values
Run = tuple[Values, Values, int, Values | float]  # scale, codes, zero, minimum


def place_of(code: Builder, table: np.ndarray) -> Address:
    """The table must outlive the code."""
    return Address(code, I64(table.ctypes.data).inttoptr(I8.as_pointer()))


def bits(at: Address, shift: int | np.ndarray, count: int) -> Values:
    """`count` bits of a byte, from bit `shift` up."""
    return (_read(at, I8).converted("zext", I32) >> shift) & ((1 << count) - 1)


def word(at: Address) -> Values:
    """16 bits, at an even address."""
    return _read(at, I16).converted("zext", I32)


def two_words(at: Address) -> Values:
    """32 bits, at an even address."""
    return _read(at, I32)


def half(at: Address) -> Values:
    """One float16, at an even address."""
    return as_half(word(at))


def as_half(pattern: Values) -> Values:
    """The float16 that has these bits."""
    return Values(pattern.code, _looked_up(place_of(pattern.code, HALVES), F32, pattern))


def quads(at: Address, index: Quad, count: int) -> Values:
    """For each quad, one of `count` 32-bit words at any address."""
    if np.ndim(at.offset):
        return _read(Address(at.code, at.base, at.offset + 4 * index), I32)
    stretch = _read(at, ir.VectorType(I32, count)).value
    return Values(at.code, picked(at.code, index, stretch))


def aligned_words(at: Address) -> list[Values]:
    """Four of 32 bits, at a multiple of 16."""
    return [_read(at + 4 * number, I32) for number in range(4)]


def aligned_quads(at: Address, quad: Quad) -> Values:
    """32 bytes at a multiple of 16, which a card reads faster."""
    return quads(at, quad, QUADS)


def level(levels: int, packed: Values, upper: Quad) -> Values:
    """The byte of `levels` that each byte's lower or `upper` nibble names."""
    code, run = packed.code, ir.VectorType(I8, 4 * QUADS)
    indices = code.bitcast((packed >> upper * 4 & 0x0F0F0F0F).value, run)
    table, chosen = run(2 * list(levels.to_bytes(16, "little"))), run(None)
    if has("avx2"):  # LLVM does not always see the shuffle in what follows
        chosen = code.extern("llvm.x86.avx2.pshuf.b", run, table, indices)
    else:
        for lane in map(I32, range(run.count)):
            byte = code.extract_element(table, code.extract_element(indices, lane))
            chosen = code.insert_element(chosen, byte, lane)
    return Values(code, code.bitcast(chosen, for_quads(I32)))


def point(grid: Address, index: Values) -> Values:
    """For each quad, a word of the grid."""
    return Values(grid.code, _looked_up(grid, I32, index.spread()))


def wide_point(grid: Address, index: Values, quad: Quad) -> Values:
    """For each two quads, which have the same index, two words of the grid."""
    points = _looked_up(grid, I64, index.spread(), every=2)
    return Values(grid.code, grid.code.bitcast(points, for_quads(I32)))


def with_signs(sizes: Values, signs: Values, quad: Quad) -> Values:
    """Codes about a zero of 128. `signs` has a bit for each of the run's values, set for a negative one."""
    code, run = sizes.code, ir.VectorType(I8, 4 * QUADS)
    size, flags = code.bitcast(sizes.value, run), picked(code, [0], signs.spread().value)
    negative = code.bitcast(flags, ir.VectorType(ir.IntType(1), run.count))
    codes = code.select(negative, code.sub(run(128), size), code.add(run(128), size))
    return Values(code, code.bitcast(codes, for_quads(I32)))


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
    if type != F32 and has("avxvnni") and not has("sse4a"):  # Intel's since 2021, whose gathers are quick
        gather = f"llvm.x86.avx2.gather.d.{'d' if type == I32 else 'q'}.256"
        return code.extern(gather, found.type, found, table.base, numbers, found.type(-1), I8(4 * every))
    for lane in map(I32, range(QUADS // every)):
        found = code.insert_element(found, entry(code.extract_element(numbers, lane)), lane)
    return found


def _read(at: Address, type: ir.Type) -> Values:
    code, start = at.code, int(np.min(at.offset))
    if not np.ndim(at.offset):
        return Values(
            code, code.load(code.bitcast(code.gep(at.base, [I64(start)]), type.as_pointer()), align=1)
        )
    places = np.add.outer(at.offset - start, np.arange(type.width // 8)).ravel().tolist()
    # Two reads that overlap: one of an odd length would be made a byte at a time.
    size = 1 << (max(places) + 1).bit_length() - 1
    rest = max(places) + 1 - size
    ends = (_read(Address(code, at.base, start + skip), ir.VectorType(I8, size)).value for skip in (0, rest))
    lanes = [place if place < size else place - rest + size for place in places]
    return Values(code, code.bitcast(picked(code, lanes, *ends), for_quads(type)))
