"""A product's input as 16-bit integers, which a processor multiplies twice as fast as floats.

A rounded row has three parts:

    the float32 unit, padded to a cache line
    for each group of values and each digit: the even values' integers, and then the odd ones'
    for each 16 values, as a float32: minus their sum in units, which is what a minimum multiplies
"""

from typing import NamedTuple

from llvmlite import ir
from numpy import arange

from headrace.kernels.cpu.assembly import FLOAT, INT, WORD, Code, Size, native
from headrace.kernels.cpu.tracing import QUADS, picked

RUN = 4 * QUADS
HALF_RUN = RUN // 2  # the fewest values that share a scale, in any type
DIGIT = 2**15 - 1
LINE = 64  # bytes
LEAST_PEAK = 0x0D000000  # the bits of a float32 that is safe to divide by


class Rounding(NamedTuple):
    digits: int  # one is about as exact as float16, and two as float32
    group: int  # values that are multiplied at once

    @staticmethod
    def of(width: int, digits: int) -> "Rounding":
        return Rounding(digits, 2 * RUN if width % (2 * RUN) == 0 else RUN)

    def nbytes(self, width: int) -> int:
        return -(-(LINE + 2 * self.digits * width + width // 4) // LINE) * LINE

    def place_of(self, row: Size, column: Size, digit: int) -> Size:
        return row + (column * 2 * self.digits + (LINE + 2 * digit * self.group))

    def debts_of(self, row: Size, column: Size, width: Size) -> Size:
        return row + (width * 2 * self.digits + column // 4 + LINE)


@native
def round_row(rounding: Rounding, code: Code, x: Size, width: Size, out: Size) -> None:
    """Of float32 values. If one is not finite, neither is the unit."""
    size = rounding.group
    ints, floats = ir.VectorType(INT, size), ir.VectorType(FLOAT, size)
    peaks = code.variable(ints(LEAST_PEAK))  # sizes are in the order of their bits, with NaN the largest
    with code.loop(width, size) as column:
        sizes = code.and_((x + column * 4).load(ints), ints(0x7FFFFFFF))
        code.store(code.borrow(f"llvm.smax.v{size}i32", ints, code.load(peaks), sizes), peaks)
    peak = code.bitcast(code.borrow(f"llvm.vector.reduce.smax.v{size}i32", INT, code.load(peaks)), FLOAT)
    out.store(code.fdiv(peak, FLOAT(DIGIT)))
    gain = picked(code, [0] * size, code.insert_element(floats(None), code.fdiv(FLOAT(DIGIT), peak), INT(0)))
    with code.loop(width, size) as column:
        rest = exact = code.fmul((x + column * 4).load(floats), gain)
        for digit in range(rounding.digits):
            whole = code.borrow(f"llvm.rint.v{size}f32", floats, rest)
            integers = code.trunc(code.fptosi(whole, ints), ir.VectorType(WORD, size))
            rounding.place_of(out, column, digit).store(
                picked(code, arange(size).reshape(-1, 2).T.ravel(), integers)
            )
            rest = code.fmul(code.fsub(rest, whole), floats(DIGIT))
        sums = code.fneg(whole if rounding.digits == 1 else exact)
        while (count := sums.type.count) > size // HALF_RUN:
            sums = code.fadd(*(picked(code, range(first, count, 2), sums) for first in (0, 1)))
        rounding.debts_of(out, column, width).store(sums)
