"""The loads and lookups that dequantizers are written in. `gpu/primitives.py` has the same for Triton.

A block's runs are unrolled, so `run` is a plain integer and `quad` a NumPy array. Every offset into the
block is then a constant, and a load is one contiguous read and a shuffle. `run` is an array too when the
scales of all runs are unpacked at once.
"""

from dataclasses import dataclass
from typing import overload

import numpy as np
from llvmlite import ir

from headrace.kernels.cpu.jit.builder import F32, I8, I16, I32, I64, Builder, cpu_has
from headrace.kernels.cpu.jit.values import QUADS, Constant, Values, for_quads, promote, shuffle

# Every float16 as a float32. Unlike the conversion instruction, a table works on any CPU.
F16_TO_F32 = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)

Quad = np.ndarray


@dataclass(frozen=True)
class Address:
    code: Builder
    base: ir.Value
    offset: int | np.ndarray = 0

    def __add__(self, offset: int | Values) -> "Address":
        if isinstance(offset, Values):
            return Address(self.code, self.code.gep(self.base, [offset.value]), self.offset)
        return Address(self.code, self.base, self.offset + offset)


Condition = bool | np.ndarray | Values
Run = tuple[Values, Values, int, Values | float]  # scale, codes, zero, minimum


def address_of(code: Builder, table: np.ndarray) -> Address:
    """Embed the table's address in the code, which it must outlive."""
    return Address(code, I64(table.ctypes.data).inttoptr(I8.as_pointer()))


def bits(at: Address, shift: int | np.ndarray, count: int) -> Values:
    """Load `count` bits of a byte, from bit `shift` up."""
    return (_read(at, I8).cast("zext", I32) >> shift) & ((1 << count) - 1)


def word(at: Address) -> Values:
    """Load 16 bits from an even address."""
    return _read(at, I16).cast("zext", I32)


def two_words(at: Address) -> Values:
    """Load 32 bits from an even address."""
    return _read(at, I32)


def aligned_word(at: Address) -> Values:
    """Load 32 bits from a multiple of 4, which is faster on a GPU."""
    return _read(at, I32)


def half(at: Address) -> Values:
    """Load a float16 from an even address."""
    return as_half(word(at))


def as_half(pattern: Values) -> Values:
    """Reinterpret the low 16 bits as a float16, and convert it to float32."""
    return Values(pattern.code, _gather(address_of(pattern.code, F16_TO_F32), F32, pattern))


def quads(at: Address, index: Quad, count: int) -> Values:
    """Load `count` 32-bit words from any address, and select one for each quad."""
    if np.ndim(at.offset):
        return _read(Address(at.code, at.base, at.offset + 4 * index), I32)
    stretch = _read(at, ir.VectorType(I32, count)).value
    return Values(at.code, shuffle(at.code, index, stretch))


def aligned_words(at: Address) -> list[Values]:
    """Load four 32-bit words from a multiple of 16."""
    return [_read(at + 4 * number, I32) for number in range(4)]


def aligned_quads(at: Address, quad: Quad) -> Values:
    """Load 32 bytes from a multiple of 16, which is faster on a GPU."""
    return quads(at, quad, QUADS)


def interleaved_quads(at: Address, index: Quad, count: int) -> Values:
    """`quads` for words that are 16 bytes apart, from a multiple of 4."""
    return quads(at, 4 * index, 4 * count - 3)


def level(levels: int, packed: Values, upper: Quad) -> Values:
    """Look up each byte's lower or `upper` nibble in the 16 bytes of `levels`."""
    return lookup(levels, 16, packed >> upper * 4 & 0x0F0F0F0F)


def lookup(levels: int, count: int, indices: Values) -> Values:
    """Look up each byte in the `count` bytes of `levels`."""
    code, run, table = indices.code, ir.VectorType(I8, 4 * QUADS), levels.to_bytes(max(count, 16), "little")
    wanted = code.bitcast(indices.splat().value, run)
    codes = _shuffle_bytes(code, table[:16], wanted)
    for first in range(16, count, 16):
        later = _shuffle_bytes(code, table[first : first + 16], wanted)
        codes = code.select(code.icmp_signed("<", wanted, run(first)), codes, later)
    return Values(code, code.bitcast(codes, for_quads(I32)))


def point(grid: Address, index: Values) -> Values:
    """Look up a 32-bit grid point for each quad."""
    return Values(grid.code, _gather(grid, I32, index.splat()))


def wide_point(grid: Address, index: Values, quad: Quad) -> Values:
    """Look up a 64-bit grid point for each pair of quads, which share their index."""
    points = _gather(grid, I64, index.splat(), every=2)
    return Values(grid.code, grid.code.bitcast(points, for_quads(I32)))


def with_signs(magnitudes: Values, signs: Values, quad: Quad) -> Values:
    """Make codes with a zero point of 128. `signs` has a bit for each value of the run, 1 if negative."""
    code, run = magnitudes.code, ir.VectorType(I8, 4 * QUADS)
    size, flags = code.bitcast(magnitudes.value, run), shuffle(code, [0], signs.splat().value)
    negative = code.bitcast(flags, ir.VectorType(ir.IntType(1), run.count))
    codes = code.select(negative, code.sub(run(128), size), code.add(run(128), size))
    return Values(code, code.bitcast(codes, for_quads(I32)))


@overload
def where(condition: Condition, if_true: Values | Constant, if_false: Values) -> Values: ...
@overload
def where(condition: np.ndarray, if_true: Constant, if_false: Constant) -> np.ndarray: ...
def where(condition: Condition, if_true: Values | Constant, if_false: Values | Constant) -> Values | Constant:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    if not isinstance(if_false, Values):
        return np.where(condition, if_true, if_false)  # type: ignore[arg-type]  # all known, by the overloads
    if_false, if_true = promote(if_false, if_true)
    if isinstance(condition, np.ndarray):
        condition = Values(if_false.code, for_quads(ir.IntType(1))(condition.tolist()))
        if_true, if_false = if_true.splat(), if_false.splat()
    return Values(if_false.code, if_false.code.select(condition.value, if_true.value, if_false.value))


def _shuffle_bytes(code: Builder, table: bytes, indices: ir.Value) -> ir.Value:
    """Look up each index's lower nibble."""
    run = indices.type
    entries, codes = run(2 * list(table)), run(None)
    if cpu_has("avx2"):  # LLVM does not always recognize the loop below as a shuffle
        return code.extern("llvm.x86.avx2.pshuf.b", run, entries, indices)
    for lane in map(I32, range(run.count)):
        byte = code.extract_element(entries, code.and_(code.extract_element(indices, lane), I8(15)))
        codes = code.insert_element(codes, byte, lane)
    return codes


def _gather(table: Address, type: ir.Type, index: Values, every: int = 1) -> ir.Value:
    """Look up a scalar index, or one index for `every` so many quads."""
    code, found = table.code, ir.VectorType(type, QUADS // every)(None)

    def entry(number: ir.Value) -> ir.Value:
        return code.load(code.gep(code.bitcast(table.base, type.as_pointer()), [number]), align=1)

    if not index.is_vector:
        return entry(index.value)
    numbers = shuffle(code, range(0, QUADS, every), index.value)
    if (
        type != F32 and cpu_has("avxvnni") and not cpu_has("sse4a")
    ):  # Intel since 2021, whose gathers are fast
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
    # Two overlapping loads, since a single one of odd length would be made a byte at a time.
    size = 1 << (max(places) + 1).bit_length() - 1
    rest = max(places) + 1 - size
    ends = (_read(Address(code, at.base, start + skip), ir.VectorType(I8, size)).value for skip in (0, rest))
    lanes = [place if place < size else place - rest + size for place in places]
    return Values(code, code.bitcast(shuffle(code, lanes, *ends), for_quads(type)))
