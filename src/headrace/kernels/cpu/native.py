"""The loops over weights: expansion to float32, and products with rounded inputs or with floats."""

from collections.abc import Sequence

from llvmlite import ir
from numpy import arange, full, minimum

from headrace.formats.types import Type
from headrace.kernels.cpu.assembly import BYTE, FLOAT, INT, SIZE, WORD, Code, Size, native
from headrace.kernels.cpu.floats import Floats, Variable, total_of
from headrace.kernels.cpu.rounding import DIGIT, HALF_RUN, RUN, Rounding
from headrace.kernels.cpu.tracing import QUADS, Address, Quad, Run, Values, picked, place_of
from headrace.kernels.operands import FLOAT_DTYPES
from headrace.kernels.quant import DECODERS
from headrace.kernels.quant.codebooks import GRIDS

READ_AHEAD = 2048  # bytes; a processor's own prefetcher stops at the end of each page
FUSED = ["contract"]


@native
def expand(type: Type, code: Code, weights: Size, out: Size, blocks: Size) -> None:
    as_bytes, as_floats = ir.VectorType(BYTE, RUN), ir.VectorType(FLOAT, RUN)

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


@native
def multiply(
    type: Type, rounding: Rounding, tokens: int, code: Code,
    weights: Size, rows: Size, width: Size, inputs: Size, outputs: Size,
) -> None:  # fmt: skip
    """`inputs` and `outputs` list each token's address: of its rounded row, and of `rows` float32."""
    values = max(type.block_values, rounding.group)  # in a step of the loop
    nbytes, steps = values // type.block_values * type.block_bytes, width // values
    rounded, outs = ([addresses[token] for token in range(tokens)] for addresses in (inputs, outputs))
    lanes = ir.VectorType(FLOAT, rounding.group // 4)
    with code.loop(rows) as row:
        totals = [code.variable(lanes(None)) for _ in rounded]
        with code.loop(steps) as step:
            at = _reach(weights + (row * steps + step) * nbytes, nbytes)
            blocks = [at + offset for offset in range(0, nbytes, type.block_bytes)]
            _add_step(type, rounding, code, blocks, rounded, step * values, width, totals)
        for x, total, out in zip(rounded, totals, outs, strict=True):
            Floats(out)[row] = total_of(Values(code, code.load(total))) * Floats(x)[0]


@native
def multiply_floats(
    type: Type, lanes: int, code: Code, weights: Size, rows: Size, width: Size, inputs: Size, outputs: Size
) -> None:
    """As `multiply` for one token, whose row is float32."""
    x, out = Floats(inputs[0], lanes), Floats(outputs[0])
    with code.loop(rows) as row:
        sums = Variable(code, 0.0, lanes)
        with code.loop(width, lanes) as column:
            at = weights + (row * width + column) * type.block_bytes
            _reach(at, lanes * type.block_bytes)
            sums.values += Floats(at, lanes, FLOAT_DTYPES[type])[0] * x[column]
        out[row] = total_of(sums.values)


def _add_step(
    type: Type, rounding: Rounding, code: Code,
    blocks: list[Address], rounded: list[Size], column: Size, width: Size, totals: list[ir.Value],
) -> None:  # fmt: skip
    """A group's codes are widened once, for all the tokens. Each lane of a total stands for a quad."""
    count, size = type.block_values // RUN, rounding.group // RUN
    runs = [_decoded(type, block, run, arange(QUADS)) for block in blocks for run in range(count)]
    scales, minimums = zip(*(_by_half_run(type, block) for block in blocks), strict=True)
    pairs, lanes = ir.VectorType(WORD, rounding.group // 2), ir.VectorType(FLOAT, rounding.group // 4)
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


def _pair_sums(code: Code, left: ir.Value, right: ir.Value) -> ir.Value:
    """Products of 16-bit integers, each two neighbours added. For x86, LLVM makes it one instruction."""
    count = left.type.count
    products = code.mul(*(code.sext(side, ir.VectorType(INT, count)) for side in (left, right)))
    return code.add(*(picked(code, range(first, count, 2), products) for first in (0, 1)))


def _joined(code: Code, parts: Sequence[ir.Value]) -> ir.Value:
    """One vector or two, end to end."""
    return picked(code, range(len(parts) * parts[0].type.count), *parts)


def _decoded(type: Type, block: Address, run: int | Quad, quad: Quad) -> Run:
    return DECODERS[type](block, run, quad, *([place_of(block.code, GRIDS[type])] if type in GRIDS else []))


def _reach(weights: Size, nbytes: int) -> Address:
    """So many bytes, with those that will be wanted soon sent for."""
    code, at = weights.code, weights.to(BYTE)
    for ahead in range(READ_AHEAD, READ_AHEAD + nbytes, 64):
        code.borrow("llvm.prefetch.p0", ir.VoidType(), code.gep(at, [SIZE(ahead)]), INT(0), INT(3), INT(1))
    return Address(code, at)
