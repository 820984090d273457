"""A product's input as 16-bit integers, which a processor multiplies twice as fast as floats.

A rounded row has three parts:

    the float32 unit, padded to a cache line
    for each group of values and each digit: the even values' integers, and then the odd ones'
    for each 16 values, as a float32: minus their sum in units, which is what a minimum multiplies
"""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir
from numpy import arange, full, minimum

from headrace.formats.types import Type
from headrace.kernels.cpu.jit.builder import F32, I8, I16, I32, I64, Builder, Word, jit
from headrace.kernels.cpu.jit.primitives import Address, Quad, Run, place_of
from headrace.kernels.cpu.jit.values import QUADS, Floats, Values, Variable, picked, total_of
from headrace.kernels.operands import FLOAT_DTYPES, Layout
from headrace.kernels.quant import QUANT_FORMATS
from headrace.kernels.quant.codebooks import GRIDS

RUN = 4 * QUADS
HALF_RUN = RUN // 2  # the fewest values that share a scale, in any type
DIGIT = 2**15 - 1
LINE = 64  # bytes
LEAST_PEAK = 0x0D000000  # the bits of a float32 that is safe to divide by


class InputFormat(NamedTuple):
    digits: int  # one is about as exact as float16, and two as float32
    group: int  # values that are multiplied at once

    @staticmethod
    def of(width: int, digits: int) -> "InputFormat":
        return InputFormat(digits, 2 * RUN if width % (2 * RUN) == 0 else RUN)

    def nbytes(self, width: int) -> int:
        return -(-(LINE + 2 * self.digits * width + width // 4) // LINE) * LINE

    def place_of(self, row: Word, column: Word, digit: int) -> Word:
        return row + (column * 2 * self.digits + (LINE + 2 * digit * self.group))

    def debts_of(self, row: Word, column: Word, width: Word) -> Word:
        return row + (width * 2 * self.digits + column // 4 + LINE)


@jit
def quantize_row(rounding: InputFormat, code: Builder, x: Word, width: Word, out: Word) -> None:
    """Of float32 values. If one is not finite, neither is the unit."""
    size = rounding.group
    ints, floats = ir.VectorType(I32, size), ir.VectorType(F32, size)
    peaks = code.variable(ints(LEAST_PEAK))  # sizes are in the order of their bits, with NaN the largest
    with code.loop(width, size) as column:
        sizes = code.and_((x + column * 4).load(ints), ints(0x7FFFFFFF))
        code.store(code.extern(f"llvm.smax.v{size}i32", ints, code.load(peaks), sizes), peaks)
    peak = code.bitcast(code.extern(f"llvm.vector.reduce.smax.v{size}i32", I32, code.load(peaks)), F32)
    out.store(code.fdiv(peak, F32(DIGIT)))
    gain = picked(code, [0] * size, code.insert_element(floats(None), code.fdiv(F32(DIGIT), peak), I32(0)))
    with code.loop(width, size) as column:
        rest = exact = code.fmul((x + column * 4).load(floats), gain)
        for digit in range(rounding.digits):
            whole = code.extern(f"llvm.rint.v{size}f32", floats, rest)
            integers = code.trunc(code.fptosi(whole, ints), ir.VectorType(I16, size))
            rounding.place_of(out, column, digit).store(
                picked(code, arange(size).reshape(-1, 2).T.ravel(), integers)
            )
            rest = code.fmul(code.fsub(rest, whole), floats(DIGIT))
        sums = code.fneg(whole if rounding.digits == 1 else exact)
        while (count := sums.type.count) > size // HALF_RUN:
            sums = code.fadd(*(picked(code, range(first, count, 2), sums) for first in (0, 1)))
        rounding.debts_of(out, column, width).store(sums)


# MERGED: The loops over weights: expansion to float32, and products with rounded inputs or with floats.
READ_AHEAD = 2048  # bytes; a processor's own prefetcher stops at the end of each page
FUSED = ["contract"]


@jit
def dequantize_blocks(type: Type, code: Builder, weights: Word, out: Word, blocks: Word) -> None:
    as_bytes, as_floats = ir.VectorType(I8, RUN), ir.VectorType(F32, RUN)

    def for_values(values: Values) -> ir.Value:
        return picked(code, arange(RUN) // 4, values.spread().value)

    with code.loop(blocks) as block:
        at = _reach(weights + block * type.block_bytes, type.block_bytes)
        for run in range(type.block_values // RUN):
            scale, codes, zero, least = _decoded(type, at, run, arange(QUADS))
            steps = code.sub(code.bitcast(codes.value, as_bytes), as_bytes([zero] * RUN))
            values = code.fmul(code.sitofp(steps, as_floats), for_values(scale), flags=FUSED)
            if isinstance(least, Values):
                values = code.fsub(values, for_values(least), flags=FUSED)
            (out + block * 4 * type.block_values + 4 * RUN * run).store(values)


@jit
def vec_dot(
    type: Type, rounding: InputFormat, tokens: int, code: Builder,
    weights: Word, rows: Word, width: Word, inputs: Word, outputs: Word,
) -> None:  # fmt: skip
    """`inputs` and `outputs` list each token's address: of its rounded row, and of `rows` float32."""
    values = max(type.block_values, rounding.group)  # in a step of the loop
    nbytes, steps = values // type.block_values * type.block_bytes, width // values
    rounded, outs = ([addresses[token] for token in range(tokens)] for addresses in (inputs, outputs))
    lanes = ir.VectorType(F32, rounding.group // 4)
    with code.loop(rows) as row:
        totals = [code.variable(lanes(None)) for _ in rounded]
        with code.loop(steps) as step:
            at = _reach(weights + (row * steps + step) * nbytes, nbytes)
            blocks = [at + offset for offset in range(0, nbytes, type.block_bytes)]
            _add_step(type, rounding, code, blocks, rounded, step * values, width, totals)
        for x, total, out in zip(rounded, totals, outs, strict=True):
            Floats(out)[row] = total_of(Values(code, code.load(total))) * Floats(x)[0]


@jit
def vec_dot_floats(
    type: Type, lanes: int, code: Builder, weights: Word, rows: Word, width: Word, inputs: Word, outputs: Word
) -> None:
    """As `vec_dot` for one token, whose row is float32."""
    x, out = Floats(inputs[0], lanes), Floats(outputs[0])
    with code.loop(rows) as row:
        sums = Variable(code, 0.0, lanes)
        with code.loop(width, lanes) as column:
            at = weights + (row * width + column) * type.block_bytes
            _reach(at, lanes * type.block_bytes)
            sums.values += Floats(at, lanes, FLOAT_DTYPES[type])[0] * x[column]
        out[row] = total_of(sums.values)


def _add_step(
    type: Type, rounding: InputFormat, code: Builder,
    blocks: list[Address], rounded: list[Word], column: Word, width: Word, totals: list[ir.Value],
) -> None:  # fmt: skip
    """A group's codes are widened once, for all the tokens. Each lane of a total stands for a quad."""
    count, size = type.block_values // RUN, rounding.group // RUN
    runs = [_decoded(type, block, run, arange(QUADS)) for block in blocks for run in range(count)]
    scales, minimums = zip(*(_by_half_run(type, block) for block in blocks), strict=True)
    pairs, lanes = ir.VectorType(I16, rounding.group // 2), ir.VectorType(F32, rounding.group // 4)
    sums = [code.load(total) for total in totals]

    def add(token: int, factor: ir.Value, term: ir.Value) -> None:
        sums[token] = code.fadd(sums[token], code.fmul(factor, term, flags=FUSED), flags=FUSED)

    for first in range(0, len(runs), size):
        codes = code.bitcast(_joined(code, [run[1].value for run in runs[first : first + size]]), pairs)
        even, odd = (
            code.sub(part, pairs(runs[0][2]))
            for part in (code.and_(codes, pairs(255)), code.lshr(codes, pairs(8)))
        )
        scale = picked(code, 2 * first + arange(lanes.count) // 4, _joined(code, scales))
        for token, x in enumerate(rounded):
            product = None
            for digit in reversed(range(rounding.digits)):
                at = rounding.place_of(x, column + first * RUN, digit)
                halves = (
                    _pair_sums(code, even, at.load(pairs)),
                    _pair_sums(code, odd, (at + rounding.group).load(pairs)),
                )
                whole = code.sitofp(code.add(*halves), lanes)
                product = (
                    code.fadd(whole, code.fmul(product, lanes(1 / DIGIT), flags=FUSED), flags=FUSED)
                    if product
                    else whole
                )
            add(token, scale, product)
    if minimums[0]:
        least = _joined(code, minimums)
        halves = least.type.count
        for token, x in enumerate(rounded):
            debts = rounding.debts_of(x, column, width).load(least.type)
            for first in range(0, halves, lanes.count):
                own = minimum(first + arange(lanes.count), halves)  # lanes beyond the last are zeros
                add(token, *(picked(code, own, part, least.type(None)) for part in (least, debts)))
    for total, value in zip(totals, sums, strict=True):
        code.store(value, total)


def _by_half_run(type: Type, block: Address) -> tuple[ir.Value, ir.Value | None]:
    """The scale and the minimum of each 16 values of the block, unpacked side by side."""
    count = type.block_values // RUN
    runs, order = minimum(arange(QUADS), count - 1), arange(2 * count) // 2 + arange(2 * count) % 2 * QUADS
    (scale, *_, least), (upper_scale, *_, upper_least) = (
        _decoded(type, block, runs, full(QUADS, quad)) for quad in (0, HALF_RUN // 4)
    )
    scales = picked(block.code, order, scale.spread().value, upper_scale.spread().value)
    if isinstance(least, Values) and isinstance(upper_least, Values):
        return scales, picked(block.code, order, least.spread().value, upper_least.spread().value)
    return scales, None


def _pair_sums(code: Builder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Products of 16-bit integers, each two neighbours added. For x86, LLVM makes it one instruction."""
    count = left.type.count
    products = code.mul(*(code.sext(side, ir.VectorType(I32, count)) for side in (left, right)))
    return code.add(*(picked(code, range(first, count, 2), products) for first in (0, 1)))


def _joined(code: Builder, parts: Sequence[ir.Value]) -> ir.Value:
    """One vector or two, end to end."""
    return picked(code, range(len(parts) * parts[0].type.count), *parts)


def _decoded(type: Type, block: Address, run: int | Quad, quad: Quad) -> Run:
    return QUANT_FORMATS[type].dequantize(
        block, run, quad, *([place_of(block.code, GRIDS[type])] if type in GRIDS else [])
    )


def _reach(weights: Word, nbytes: int) -> Address:
    """So many bytes, with those that will be wanted soon sent for."""
    code, at = weights.code, weights.to(I8)
    for ahead in range(READ_AHEAD, READ_AHEAD + nbytes, 64):
        code.extern("llvm.prefetch.p0", ir.VoidType(), code.gep(at, [I64(ahead)]), I32(0), I32(3), I32(1))
    return Address(code, at)


PIECE_BYTES = 16384


def task_rows(layout: Layout) -> int:
    """Enough to be worth handing out, and whole cache lines of outputs, which threads then do not share."""
    return 16 * max(1, PIECE_BYTES // (16 * layout.row_bytes))
