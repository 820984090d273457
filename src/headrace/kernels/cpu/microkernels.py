"""The inner loops: dequantizing weights, and their dot products with a few tokens' activations."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numpy import arange, full, minimum, where

from headrace.formats.types import Type
from headrace.kernels.cpu.int8 import LANE_VALUES, SCALES, SUMS, Codes, InputFormat
from headrace.kernels.cpu.jit.builder import F32, I8, I32, I64, Builder, JitFunction, Word, jit
from headrace.kernels.cpu.jit.primitives import Address, Quad, Run, address_of, half, two_words
from headrace.kernels.cpu.jit.values import (
    QUADS,
    Floats,
    Values,
    Variable,
    as_float,
    fma,
    reduce_add,
    shuffle,
)
from headrace.kernels.operands import FLOAT_DTYPES, Layout
from headrace.kernels.quant import QUANT_FORMATS

RUN = 4 * QUADS
CACHE_LINE = 64
PREFETCH_DISTANCE = 4096  # bytes; the hardware prefetcher stops at the end of each page
TO_L2 = 2  # LLVM's locality for a prefetch. A core can have more reads under way there than to its L1 cache
TASK_BYTES = 16384  # of weights: enough to be worth dispatching
TILE_TOKENS = 1, 2, 4, 8  # tokens that a kernel multiplies by a row of weights at once
FUSED = ["contract"]


class Row:
    """A row of quantized weights, and the terms of its blocks."""

    def __init__(self, type: Type, weights: Word, number: Word, width: Word) -> None:
        self.type, code, together = type, weights.code, type.interleaved_rows
        row_bytes = width // type.block_values * type.block_bytes + type.header_bytes
        start = weights + (number - number % together) * row_bytes
        self._blocks, self._unit = start + together * type.header_bytes, None
        if type.header_bytes:
            header = Address(code, (start + number % together * type.header_bytes).to(I8))
            self._unit = half(header) if type.header_bytes == 2 else as_float(two_words(header))
        self._arguments: list[object] = []
        if together > 1:
            self._arguments.append(Values(code, code.trunc((number % together).value, I32)))
        if (codebook := QUANT_FORMATS[type].codebook) is not None:
            self._arguments.append(address_of(code, codebook))

    def blocks(self, first: Word, count: int) -> list[Address]:
        """It also prefetches as many, further along."""
        stride = self.type.interleaved_rows * self.type.block_bytes
        at = _prefetch(self._blocks + first * stride, count * stride)
        return [at + number * stride for number in range(count)]

    def terms(self, block: Address, run: int | Quad, quad: Quad) -> Run:
        scale, codes, zero, minimum = QUANT_FORMATS[self.type].dequantize(block, run, quad, *self._arguments)
        return scale * self._unit if self._unit else scale, codes, zero, minimum


@jit
def dequantize_rows(type: Type, code: Builder, weights: Word, out: Word, rows: Word, width: Word) -> None:
    as_bytes, as_floats = ir.VectorType(I8, RUN), ir.VectorType(F32, RUN)

    def for_values(values: Values) -> ir.Value:
        return shuffle(code, arange(RUN) // 4, values.splat().value)

    with code.loop(rows) as number:
        row = Row(type, weights, number, width)
        with code.loop(width, type.block_values) as column:
            (block,) = row.blocks(column // type.block_values, 1)
            for run in range(type.block_values // RUN):
                scale, codes, zero, minimums = row.terms(block, run, arange(QUADS))
                steps = code.sub(code.bitcast(codes.value, as_bytes), as_bytes([zero] * RUN))
                values = code.fmul(code.sitofp(steps, as_floats), for_values(scale), flags=FUSED)
                if isinstance(minimums, Values):
                    values = code.fsub(values, for_values(minimums), flags=FUSED)
                (out + (number * width + column + RUN * run) * 4).store(values)


@jit
def vec_dot(
    type: Type, x_format: InputFormat, tokens: int, code: Builder,
    weights: Word, rows: Word, width: Word, inputs: Word, outputs: Word,
) -> None:  # fmt: skip
    """Multiply `rows` rows of quantized weights by each token's quantized activations.

    `inputs` and `outputs` hold an address for each token: of its quantized row, and of float32 [rows].
    A token gets the bits that it would get alone.
    """
    values = max(type.block_values, x_format.group)  # in a step of the loop
    steps = width // values
    quantized = [inputs[token] for token in range(tokens)]
    with code.loop(rows) as number:
        row = Row(type, weights, number, width)
        totals = [Variable(code, 0.0, x_format.simd.lanes) for _ in quantized]

        def add(step: Word, count: int) -> None:
            blocks = row.blocks(step * (values // type.block_values), count // type.block_values)
            _add_blocks(row, x_format, blocks, step * (values // x_format.group), quantized, totals)

        with code.loop(steps) as step:
            add(step, values)
        if x_format.rest:
            add(steps, x_format.rest)
        _store_sums(totals, outputs, number)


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


def tile_kernels(type: Type, x_format: InputFormat, tokens: int) -> list[JitFunction]:
    """The kernels with which `multiply_tokens` serves up to so many tokens."""
    return [vec_dot(type, x_format, size) for size in TILE_TOKENS if size < 2 * tokens]


def multiply_tokens(
    kernels: Word, weights: Word, rows: Word, width: Word,
    tokens: Word, addresses: Callable[[Word], tuple[Word, Word]],
) -> None:  # fmt: skip
    """Emit the product of `rows` of weights with any number of tokens, a tile at a time.

    `kernels` points to `tile_kernels`. `addresses` gives a token's input and its output.
    """
    code, most = kernels.code, TILE_TOKENS[-1]
    inputs, outputs = code.stack_words(most), code.stack_words(most)
    with code.loop(tokens, most) as start:
        count, kernel = (tokens - start).at_most(most), code.word(0)
        for size in TILE_TOKENS[:-1]:
            kernel += (count > size).select(1, 0)
        with code.loop(code.word(1) << kernel) as place:  # the last token fills the tile
            inputs[place], outputs[place] = addresses(start + place.at_most(count - 1))
        code.call_at(kernels[kernel], weights, rows, width, inputs, outputs)


def _add_blocks(
    row: Row, x_format: InputFormat, blocks: list[Address], first_group: Word,
    quantized: list[Word], totals: list[Variable],
) -> None:  # fmt: skip
    """Add the blocks' products to each token's total. They are unpacked once for all tokens."""
    code, lanes, type = first_group.code, x_format.simd.lanes, row.type
    runs = [
        row.terms(block, run, arange(QUADS)) for block in blocks for run in range(type.block_values // RUN)
    ]
    scales, minimums = zip(*(_scales_and_mins(row, block) for block in blocks), strict=True)
    for number in range(-(-len(runs) * RUN // x_format.group)):
        group, order = first_group + number, number * lanes + x_format.lane_order
        own = [run[1].value for run in runs[number * lanes // 2 :][: lanes // 2]]
        registers = [_select(code, own, first + arange(lanes)) for first in range(0, 4 * lanes, lanes)]
        codes = Codes(x_format.simd, registers, runs[0][2], QUANT_FORMATS[type].max_level)
        scale, offset = _select(code, scales, order), minimums[0] and _select(code, minimums, order) * -1.0
        for x, total in zip(quantized, totals, strict=True):
            for digit in range(x_format.digits):
                at = [x_format.register(x, group, digit, register) for register in range(SUMS + 1)]
                product, sums = codes.dot(at[:SCALES]), Floats(at[SUMS], lanes)[0]
                product = (fma(sums, -float(codes.zero), product) if codes.zero else product) * scale
                product = fma(sums, offset, product) if offset else product
                total.values = fma(product, Floats(at[SCALES], lanes)[0], total.values)


def _scales_and_mins(row: Row, block: Address) -> tuple[ir.Value, ir.Value | None]:
    """Unpack the scale and the minimum of every 16 values of the block into two vectors."""
    count = row.type.block_values // RUN
    runs, order = minimum(arange(QUADS), count - 1), arange(2 * count) // 2 + arange(2 * count) % 2 * QUADS
    (scale, *_, mins), (upper_scale, *_, upper_mins) = (
        row.terms(block, runs, full(QUADS, quad)) for quad in (0, LANE_VALUES // 4)
    )
    scales = shuffle(block.code, order, scale.splat().value, upper_scale.splat().value)
    if isinstance(mins, Values) and isinstance(upper_mins, Values):
        return scales, shuffle(block.code, order, mins.splat().value, upper_mins.splat().value)
    return scales, None


def _select(code: Builder, parts: Sequence[ir.Value], lanes: Quad) -> Values:
    """Select lanes from the concatenation of vectors. Those beyond its end are zero."""
    size, parts = parts[0].type.count, list(parts)
    lanes = minimum(lanes, size * len(parts))
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[0].type(None)], strict=False)
        parts = [shuffle(code, range(2 * left.type.count), left, right) for left, right in pairs]
    return Values(code, shuffle(code, lanes, parts[0], parts[0].type(None)))


def _store_sums(totals: list[Variable], outputs: Word, row: Word) -> None:
    """Store the sum of each total's lanes. Totals share registers as they shrink, which changes no bit."""
    code, sums = row.code, [total.values.value for total in totals]
    lanes = arange(count := sums[0].type.count)
    places = [(token, 0) for token in range(len(sums))]  # its register and lane
    for distance in (count >> level for level in range(1, count.bit_length())):
        lower = where(lanes & distance, count + lanes - distance, lanes)
        sums = [
            code.fadd(shuffle(code, lower, *pair), shuffle(code, lower + distance, *pair))
            for pair in (sums[first : first + 2] for first in range(0, len(sums), 2))
        ]
        places = [(register // 2, lane + register % 2 * distance) for register, lane in places]
    for token, (register, lane) in enumerate(places):
        (outputs[token] + row * 4).store(code.extract_element(sums[register], I32(lane)))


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
