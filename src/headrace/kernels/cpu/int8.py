"""Activations as 8-bit integers, and the instructions that multiply them by the codes of weights.

Each 16 values have a scale of their own, and a 32-bit lane of a register in which their products are summed.
So sums stay integers for four instructions, and are scaled only then. A *group* is the values of all lanes.
A quantized row holds, for each group and each digit:

    four registers of int8: each lane's first four values, then its second four, and so on
    a register of float32 scales
    a register with the sums of each lane's integers, as float32
"""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Literal, NamedTuple

import numpy as np
from llvmlite import ir

from headrace.kernels.cpu.jit.builder import F32, I8, I16, I32, Builder, Word, cpu_has, jit
from headrace.kernels.cpu.jit.values import Floats, Values, as_float, fma, shuffle

LANE_VALUES = 16  # the fewest weights that share a scale, in any type
SCALES, SUMS, REGISTERS = 4, 5, 6  # of a group's digit
MAX_INT8, MAX_INT16 = 127, 32767
MIN_AMAX = 0x0D000000  # the bits of a float32 that is safe to divide by
AS_FLOAT16, AS_FLOAT32 = 2, 3  # digits that are as exact


class Simd(NamedTuple):
    instructions: Literal["vnni", "avx2", "portable"]
    lanes: int


@cache
def host_simd() -> Simd:
    if cpu_has("avx512vnni"):
        return Simd("vnni", 16)
    return Simd("vnni" if cpu_has("avxvnni") else "avx2" if cpu_has("avx2") else "portable", 8)


class InputFormat(NamedTuple):
    """How a row of activations is quantized. Each digit after the first quantizes what those before left."""

    digits: int
    simd: Simd
    rest: int  # values after the last whole group

    @staticmethod
    def of(width: int, digits: int) -> "InputFormat":
        return InputFormat(digits, host_simd(), width % (LANE_VALUES * host_simd().lanes))

    @property
    def group(self) -> int:
        return LANE_VALUES * self.simd.lanes

    def nbytes(self, width: int) -> int:
        return -(-width // self.group) * self.digits * REGISTERS * 4 * self.simd.lanes

    @property
    def lane_order(self) -> np.ndarray:
        """Which 16 values of a group each lane has. It is the order in which `transposed` leaves them."""
        return np.arange(self.simd.lanes).reshape(4, -1).T.ravel()

    def register(self, row: Word, group: Word, digit: int, number: int) -> Word:
        return row + (group * (self.digits * REGISTERS) + (digit * REGISTERS + number)) * (
            4 * self.simd.lanes
        )


@jit
def quantize_row(
    x_format: InputFormat, code: Builder, x: Word, width: Word, first: Word, count: Word, out: Word
) -> None:
    """Quantize `count` values of a row of float32. If a value is not finite, neither is its scale."""
    lanes, zeros = x_format.simd.lanes, code.stack_words(LANE_VALUES // 2)
    padding = (first + count < width).select(0, -x_format.rest % x_format.group)  # fills the last group
    with code.loop(count + padding, LANE_VALUES) as offset:
        part = (column := first + offset) // LANE_VALUES
        lane = part % (lanes // 4) * 4 + part % lanes // (lanes // 4)
        rest = Floats((column < width).select(x + column * 4, zeros), LANE_VALUES)[0]
        for digit in range(x_format.digits):
            at = [x_format.register(out + lane * 4, part // lanes, digit, n) for n in range(REGISTERS)]
            amax = _amax(rest)
            scaled = (rest * (Values(code, F32(MAX_INT8)) / amax)).value
            whole = Values(code, code.extern(f"llvm.rint.v{LANE_VALUES}f32", scaled.type, scaled))
            integers, scale = whole.cast("fptosi", I32), amax * (1 / MAX_INT8)
            quads = code.bitcast(integers.cast("trunc", I8).value, ir.VectorType(I32, 4))
            for number in range(4):
                at[number].store(code.extract_element(quads, I32(number)))
            at[SCALES].store(scale.value)
            at[SUMS].store(_reduce("add", integers).cast("sitofp", F32).value)
            rest = fma(whole, scale * -1.0, rest)


class Codes:
    """A group's codes, arranged once for all the tokens that are multiplied by them."""

    def __init__(self, simd: Simd, registers: Sequence[Values], zero: int, max_level: int) -> None:
        """The four `registers` hold the codes in order. None is further than `max_level` from `zero`."""
        self._simd, self._code = simd, (code := registers[0].code)
        self._bytes, offset = ir.VectorType(I8, 4 * simd.lanes), 0
        if simd.instructions == "avx2":
            # It multiplies unsigned by signed bytes, and sums in 16 bits: the smaller the codes, the longer.
            offset = max(0, zero - max_level)
            self._terms = MAX_INT16 // (2 * MAX_INT8 * (zero + max_level - offset))
            offset = offset if self._terms else 128  # two products would overflow, unless codes are signed
        self.zero = zero - offset
        shifted = (code.sub(code.bitcast(own.value, self._bytes), self._bytes(offset)) for own in registers)
        quads = transposed(code, [code.bitcast(own, registers[0].value.type) for own in shifted])
        self._quads = [code.bitcast(own, self._bytes) for own in quads]

    def dot(self, addresses: Sequence[Word]) -> Values:
        """Each lane's sum of products with the four registers of int8 at `addresses`, as float32."""
        pairs = list(zip(self._quads, (at.load(self._bytes) for at in addresses), strict=True))
        multiply = {"vnni": self._vnni, "avx2": self._avx2, "portable": self._portable}
        return Values(self._code, multiply[self._simd.instructions](pairs)).cast("sitofp", F32)

    def _vnni(self, pairs: list[tuple[ir.Value, ir.Value]]) -> ir.Value:
        code, ints = self._code, ir.VectorType(I32, self._simd.lanes)
        name, sums = f"llvm.x86.avx512.vpdpbusd.{32 * ints.count}", ints(None)
        for pair in pairs:
            sums = code.extern(name, ints, sums, *(code.bitcast(side, ints) for side in pair))
        return sums

    def _avx2(self, pairs: list[tuple[ir.Value, ir.Value]]) -> ir.Value:
        code, shorts, ints = self._code, ir.VectorType(I16, 16), ir.VectorType(I32, 8)

        def with_sign(x: ir.Value, sign: ir.Value) -> ir.Value:
            return code.extern("llvm.x86.avx2.psign.b", self._bytes, x, sign)

        if not self._terms:
            pairs = [(with_sign(codes, codes), with_sign(x, codes)) for codes, x in pairs]
        products = [code.extern("llvm.x86.avx2.pmadd.ub.sw", shorts, *pair) for pair in pairs]
        step = max(1, self._terms)
        sums = (reduce(code.add, products[first : first + step]) for first in range(0, 4, step))
        return reduce(code.add, (code.extern("llvm.x86.avx2.pmadd.wd", ints, own, shorts(1)) for own in sums))

    def _portable(self, pairs: list[tuple[ir.Value, ir.Value]]) -> ir.Value:
        code, wide = self._code, ir.VectorType(I32, self._bytes.count)
        sums = reduce(code.add, (code.mul(code.zext(codes, wide), code.sext(x, wide)) for codes, x in pairs))
        return reduce(code.add, (shuffle(code, range(first, wide.count, 4), sums) for first in range(4)))


def transposed(code: Builder, registers: list[ir.Value]) -> list[ir.Value]:
    """Transpose four registers of int32 as a 4 x 4 matrix in each 128 bits, which takes eight shuffles."""
    lanes = registers[0].type.count

    def interleaved(a: ir.Value, b: ir.Value, pattern: list[int]) -> list[ir.Value]:
        starts = np.arange(0, lanes, 4)
        return [shuffle(code, np.add.outer(starts + upper, pattern).ravel(), a, b) for upper in (0, 2)]

    left, right = (interleaved(a, b, [0, lanes, 1, lanes + 1]) for a, b in (registers[:2], registers[2:]))
    pairs = zip(left, right, strict=True)
    return [quads for pair in pairs for quads in interleaved(*pair, [0, 1, lanes, lanes + 1])]


def _amax(x: Values) -> Values:
    """Magnitudes are ordered like their bits, with NaN the largest."""
    highest = _reduce("smax", x.cast("bitcast", I32) & 0x7FFFFFFF)
    return as_float(Values(x.code, x.code.extern("llvm.smax.i32", I32, highest.value, I32(MIN_AMAX))))


def _reduce(operation: str, x: Values) -> Values:
    return Values(x.code, x.code.extern(f"llvm.vector.reduce.{operation}.v{LANE_VALUES}i32", I32, x.value))
