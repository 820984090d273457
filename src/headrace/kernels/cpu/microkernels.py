"""The inner loops: quantizing activations, dequantizing weights, and their dot products.

Activations become int16, which a CPU multiplies twice as fast as floats. A quantized row holds:

    the float32 scale, padded to a cache line
    for each group of values and each digit: the even values' integers, then the odd ones'
    for each 16 values: minus their sum, as a float32 in units of the scale, for types with a minimum
"""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir
from numpy import arange, full, minimum

from headrace.formats.types import Type
from headrace.kernels.cpu.jit.builder import F32, I8, I16, I32, I64, Builder, Word, jit
from headrace.kernels.cpu.jit.primitives import Address, Quad, Run, address_of
from headrace.kernels.cpu.jit.values import QUADS, Floats, Values, Variable, reduce_add, shuffle
from headrace.kernels.operands import FLOAT_DTYPES, Layout
from headrace.kernels.quant import QUANT_FORMATS

RUN = 4 * QUADS
HALF_RUN = RUN // 2  # the fewest values that share a scale, in any type
DIGIT = 2**15 - 1
CACHE_LINE = 64
MIN_AMAX = 0x0D000000  # the bits of a float32 that is safe to divide by
PREFETCH_DISTANCE = 4096  # bytes; the hardware prefetcher stops at the end of each page
TO_L2 = 2  # LLVM's locality for a prefetch. A core can have more reads under way there than to its L1 cache
TASK_BYTES = 16384  # of weights: enough to be worth dispatching
FUSED = ["contract"]


class InputFormat(NamedTuple):
    digits: int  # int16s per value: one is about as exact as float16, and two as float32
    group: int  # values that are multiplied at once

    @staticmethod
    def of(width: int, digits: int) -> "InputFormat":
        return InputFormat(digits, 2 * RUN if width % (2 * RUN) == 0 else RUN)

    def nbytes(self, width: int) -> int:
        return -(-(CACHE_LINE + 2 * self.digits * width + width // 4) // CACHE_LINE) * CACHE_LINE

    def address_of(self, row: Word, column: Word, digit: int) -> Word:
        return row + (column * 2 * self.digits + (CACHE_LINE + 2 * digit * self.group))

    def sums_of(self, row: Word, column: Word, width: Word) -> Word:
        return row + (width * 2 * self.digits + column // 4 + CACHE_LINE)


@jit
def quantize_row(x_format: InputFormat, code: Builder, x: Word, width: Word, out: Word) -> None:
    """Quantize `width` float32 values. If any is not finite, neither is the scale."""
    size = x_format.group
    ints, floats = ir.VectorType(I32, size), ir.VectorType(F32, size)
    maxima = code.variable(ints(MIN_AMAX))  # magnitudes are ordered like their bits, with NaN the largest
    with code.loop(width, size) as column:
        magnitudes = code.and_((x + column * 4).load(ints), ints(0x7FFFFFFF))
        code.store(code.extern(f"llvm.smax.v{size}i32", ints, code.load(maxima), magnitudes), maxima)
    amax = code.bitcast(code.extern(f"llvm.vector.reduce.smax.v{size}i32", I32, code.load(maxima)), F32)
    out.store(code.fdiv(amax, F32(DIGIT)))
    gain = shuffle(code, [0] * size, code.insert_element(floats(None), code.fdiv(F32(DIGIT), amax), I32(0)))
    with code.loop(width, size) as column:
        rest = exact = code.fmul((x + column * 4).load(floats), gain)
        for digit in range(x_format.digits):
            whole = code.extern(f"llvm.rint.v{size}f32", floats, rest)
            integers = code.trunc(code.fptosi(whole, ints), ir.VectorType(I16, size))
            x_format.address_of(out, column, digit).store(
                shuffle(code, arange(size).reshape(-1, 2).T.ravel(), integers)
            )
            rest = code.fmul(code.fsub(rest, whole), floats(DIGIT))
        sums = code.fneg(whole if x_format.digits == 1 else exact)
        while (count := sums.type.count) > size // HALF_RUN:
            sums = code.fadd(*(shuffle(code, range(first, count, 2), sums) for first in (0, 1)))
        x_format.sums_of(out, column, width).store(sums)


@jit
def dequantize_blocks(type: Type, code: Builder, weights: Word, out: Word, blocks: Word) -> None:
    as_bytes, as_floats = ir.VectorType(I8, RUN), ir.VectorType(F32, RUN)

    def for_values(values: Values) -> ir.Value:
        return shuffle(code, arange(RUN) // 4, values.splat().value)

    with code.loop(blocks) as block:
        at = _prefetch(weights + block * type.block_bytes, type.block_bytes)
        for run in range(type.block_values // RUN):
            scale, codes, zero, minimums = _dequantize_run(type, at, run, arange(QUADS))
            steps = code.sub(code.bitcast(codes.value, as_bytes), as_bytes([zero] * RUN))
            values = code.fmul(code.sitofp(steps, as_floats), for_values(scale), flags=FUSED)
            if isinstance(minimums, Values):
                values = code.fsub(values, for_values(minimums), flags=FUSED)
            (out + block * 4 * type.block_values + 4 * RUN * run).store(values)


@jit
def vec_dot(
    type: Type, x_format: InputFormat, tokens: int, code: Builder,
    weights: Word, rows: Word, width: Word, inputs: Word, outputs: Word,
) -> None:  # fmt: skip
    """Multiply `rows` rows of quantized weights by each token's quantized activations.

    `inputs` and `outputs` hold an address for each token: of its quantized row, and of float32 [rows].
    """
    values = max(type.block_values, x_format.group)  # in a step of the loop
    nbytes, steps = values // type.block_values * type.block_bytes, width // values
    quantized, outs = ([addresses[token] for token in range(tokens)] for addresses in (inputs, outputs))
    lanes = ir.VectorType(F32, x_format.group // 4)
    with code.loop(rows) as row:
        totals = [code.variable(lanes(None)) for _ in quantized]
        with code.loop(steps) as step:
            at = _prefetch(weights + (row * steps + step) * nbytes, nbytes)
            blocks = [at + offset for offset in range(0, nbytes, type.block_bytes)]
            _add_step(type, x_format, code, blocks, quantized, step * values, width, totals)
        for x, total, out in zip(quantized, totals, outs, strict=True):
            Floats(out)[row] = reduce_add(Values(code, code.load(total))) * Floats(x)[0]


@jit
def vec_dot_floats(
    type: Type, lanes: int, code: Builder, weights: Word, rows: Word, width: Word, inputs: Word, outputs: Word
) -> None:
    """`vec_dot` for float weights and one token, whose input is float32."""
    x, out = Floats(inputs[0], lanes), Floats(outputs[0])
    with code.loop(rows) as row:
        sums = Variable(code, 0.0, lanes)
        with code.loop(width, lanes) as column:
            at = weights + (row * width + column) * type.block_bytes
            _prefetch(at, lanes * type.block_bytes)
            sums.values += Floats(at, lanes, FLOAT_DTYPES[type])[0] * x[column]
        out[row] = reduce_add(sums.values)


def _add_step(
    type: Type, x_format: InputFormat, code: Builder,
    blocks: list[Address], quantized: list[Word], column: Word, width: Word, totals: list[ir.Value],
) -> None:  # fmt: skip
    """Accumulate one step. Codes are widened once for all tokens. A total has a lane for each quad."""
    count, size = type.block_values // RUN, x_format.group // RUN
    runs = [_dequantize_run(type, block, run, arange(QUADS)) for block in blocks for run in range(count)]
    scales, minimums = zip(*(_scales_and_mins(type, block) for block in blocks), strict=True)
    pairs, lanes = ir.VectorType(I16, x_format.group // 2), ir.VectorType(F32, x_format.group // 4)
    sums = [code.load(total) for total in totals]

    def add(token: int, factor: ir.Value, term: ir.Value) -> None:
        sums[token] = code.fadd(sums[token], code.fmul(factor, term, flags=FUSED), flags=FUSED)

    for first in range(0, len(runs), size):
        codes = code.bitcast(_concat(code, [run[1].value for run in runs[first : first + size]]), pairs)
        even, odd = (
            code.sub(part, pairs(runs[0][2]))
            for part in (code.and_(codes, pairs(255)), code.lshr(codes, pairs(8)))
        )
        scale = shuffle(code, 2 * first + arange(lanes.count) // 4, _concat(code, scales))
        for token, x in enumerate(quantized):
            product = None
            for digit in reversed(range(x_format.digits)):
                at = x_format.address_of(x, column + first * RUN, digit)
                halves = (
                    _pair_sums(code, even, at.load(pairs)),
                    _pair_sums(code, odd, (at + x_format.group).load(pairs)),
                )
                whole = code.sitofp(code.add(*halves), lanes)
                if product:  # add the finer digit's
                    whole = code.fadd(whole, code.fmul(product, lanes(1 / DIGIT), flags=FUSED), flags=FUSED)
                product = whole
            add(token, scale, product)
    if minimums[0]:
        mins = _concat(code, minimums)
        halves = mins.type.count
        for token, x in enumerate(quantized):
            input_sums = x_format.sums_of(x, column, width).load(mins.type)
            for first in range(0, halves, lanes.count):
                own = minimum(first + arange(lanes.count), halves)  # lanes beyond the last are zeros
                add(token, *(shuffle(code, own, part, mins.type(None)) for part in (mins, input_sums)))
    for total, value in zip(totals, sums, strict=True):
        code.store(value, total)


def _scales_and_mins(type: Type, block: Address) -> tuple[ir.Value, ir.Value | None]:
    """Unpack the scale and the minimum of every 16 values of the block into two vectors."""
    count = type.block_values // RUN
    runs, order = minimum(arange(QUADS), count - 1), arange(2 * count) // 2 + arange(2 * count) % 2 * QUADS
    (scale, *_, mins), (upper_scale, *_, upper_mins) = (
        _dequantize_run(type, block, runs, full(QUADS, quad)) for quad in (0, HALF_RUN // 4)
    )
    scales = shuffle(block.code, order, scale.splat().value, upper_scale.splat().value)
    if isinstance(mins, Values) and isinstance(upper_mins, Values):
        return scales, shuffle(block.code, order, mins.splat().value, upper_mins.splat().value)
    return scales, None


def _pair_sums(code: Builder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Multiply int16 lanes and add adjacent pairs. On x86, LLVM turns this into one `pmaddwd`."""
    count = left.type.count
    products = code.mul(*(code.sext(side, ir.VectorType(I32, count)) for side in (left, right)))
    return code.add(*(shuffle(code, range(first, count, 2), products) for first in (0, 1)))


def _concat(code: Builder, parts: Sequence[ir.Value]) -> ir.Value:
    """Concatenate one or two vectors."""
    return shuffle(code, range(len(parts) * parts[0].type.count), *parts)


def _dequantize_run(type: Type, block: Address, run: int | Quad, quad: Quad) -> Run:
    format = QUANT_FORMATS[type]
    codebook = [] if format.codebook is None else [address_of(block.code, format.codebook)]
    return format.dequantize(block, run, quad, *codebook)


def _prefetch(weights: Word, nbytes: int) -> Address:
    """Prefetch as many bytes as a step reads, further along, and return the step's own address."""
    code, at = weights.code, weights.to(I8)
    for offset in range(PREFETCH_DISTANCE, PREFETCH_DISTANCE + nbytes, CACHE_LINE):
        code.extern(
            "llvm.prefetch.p0", ir.VoidType(), code.gep(at, [I64(offset)]), I32(0), I32(TO_L2), I32(1)
        )
    return Address(code, at)


def task_rows(layout: Layout) -> int:
    """Weight rows per task. Their outputs fill whole cache lines, so that threads share none."""
    return 16 * max(1, TASK_BYTES // (16 * layout.row_bytes))
