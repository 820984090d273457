"""Products of a few tokens on the CPU device, as exact as float32, shared out among a team.

Each row of inputs is a job of its own, and so gets the same bits whatever is beside it.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Generic, NamedTuple

from torch import Tensor

from headrace.kernels.cpu.activations import ACTIVATIONS
from headrace.kernels.cpu.assembly import Code, Size, native
from headrace.kernels.cpu.crew import Argument, Call, Crew, Words, are_rows, pitch
from headrace.kernels.cpu.floats import WIDEST, Floats, converts
from headrace.kernels.cpu.native import multiply, multiply_floats
from headrace.kernels.cpu.records import Word, piece_rows
from headrace.kernels.cpu.rounding import Rounding, round_row
from headrace.kernels.cpu.routing import Tiles, each_row, words_of
from headrace.kernels.operands import (
    FLOAT_DTYPES,
    MAX_GEMV_TOKENS,
    NO_AFFINE,
    Activation,
    Affine,
    ExpertMatrices,
    Layout,
    LinearArgs,
    Matrix,
    TileWindow,
)
from headrace.kernels.quant import DECODERS


class RequestState(NamedTuple, Generic[Word]):
    """A row of float32 inputs times a matrix."""

    inputs: Word  # 0 if there is nothing to do
    matrix: Word
    expert: Word  # whose scale it takes
    share: Word  # of the biases
    outputs: Word


class Products(NamedTuple, Generic[Word]):
    """Jobs whose matrices have one layout."""

    jobs: Word
    multiply: Word
    rows: Word
    width: Word
    row_bytes: Word
    piece: Word  # rows in a task
    round: Word  # 0 for floats, which meet the inputs as they are
    rounded: Word  # a row for each job
    rounded_bytes: Word
    scales: Word  # as in an `Affine`; 0 if there are none
    biases: Word


JOB_BYTES = 8 * len(RequestState._fields)


def linear(crew: Crew, x: Tensor, matrix: Matrix, out: Tensor, affine: Affine = NO_AFFINE) -> list[Call]:
    few = x.shape[0] <= MAX_GEMV_TOKENS or crew.in_step  # where a token may have a row for each head
    if not (few and are_rows(x, out) and _reads(matrix.layout)):
        return []
    layout, heads = matrix.layout._replace(rows=out.shape[-1]), x.shape[1] if x.dim() == 3 else 1
    weights = range(matrix.data.data_ptr(), matrix.data.data_ptr() + heads * layout.nbytes, layout.nbytes)

    def row(of: Tensor, token: int, head: int) -> int:
        return of.data_ptr() + token * pitch(of) + head * pitch(of, 1)

    jobs = [
        RequestState(row(x, token, head), weights[head], 0, head, row(out, token, head))
        for head in range(heads)
        for token in range(x.shape[0])
    ]
    return _products(crew, Words(chain(*jobs)), len(jobs), layout, affine)


def linears(crew: Crew, x: Tensor, products: Sequence[LinearArgs]) -> list[Call]:
    each = [linear(crew, x, *product) for product in products]
    return list(chain(*each)) if all(each) else []


def expert_up(
    crew: Crew,
    x: Tensor,
    activation: Activation,
    gate: ExpertMatrices | None,
    up: ExpertMatrices,
    window: TileWindow,
    out: Tensor,
) -> list[Call]:
    if not (_serves(window, gate or up, up) and are_rows(x, out) and out.is_contiguous()):
        return []
    gates = crew.room("gates", out.nbytes) if gate else out
    calls = _ask(crew, x, gate, window, gates, pitch(out), gathers=True) if gate else []
    calls += _ask(crew, x, up, window, out, pitch(out), gathers=True)
    return [*calls, crew.alone(_activate(activation), words_of(window), gates, out, up.layout.rows)]


def expert_down(crew: Crew, x: Tensor, down: ExpertMatrices, window: TileWindow, out: Tensor) -> list[Call]:
    if not (_serves(window, down) and are_rows(x, out)):
        return []
    return _ask(crew, x, down, window, out, pitch(out), gathers=False)


def _reads(layout: Layout) -> bool:
    return converts(FLOAT_DTYPES[layout.type]) if layout.type in FLOAT_DTYPES else layout.type in DECODERS


def _serves(window: TileWindow, *stacks: ExpertMatrices) -> bool:
    return window.tiling.row_of_pair.shape[0] <= MAX_GEMV_TOKENS and all(
        _reads(stack.layout) for stack in stacks
    )


def _ask(
    crew: Crew,
    x: Tensor,
    stack: ExpertMatrices,
    window: TileWindow,
    out: Tensor,
    out_pitch: int,
    *,
    gathers: bool,
) -> list[Call]:
    """A job for each row of the window. With `gathers`, `x` has a row for each token instead."""
    count = window.tiles * window.tiling.tile_rows
    jobs = crew.room("jobs", count * JOB_BYTES)
    operands = x, pitch(x), gathers, stack.store, stack.addresses, pitch(stack.addresses), out, out_pitch
    listing = crew.alone(_list_jobs(), words_of(window), *operands, jobs)
    return [listing, *_products(crew, jobs, count, stack.layout, stack.affine)]


def _products(crew: Crew, jobs: Argument, count: int, layout: Layout, affine: Affine) -> list[Call]:
    type, rows, width = layout
    if type in DECODERS:
        rounding = Rounding.of(width, digits=2)
        kernel, round, size = multiply(type, rounding, 1), round_row(rounding), rounding.nbytes(width)
    else:
        kernel, round, size = multiply_floats(type, math.gcd(width, 4 * WIDEST)), None, 0
    piece, rounded = piece_rows(layout), crew.room("rounded", count * size)
    work = Words(
        Products[Argument](jobs, kernel, rows, width, layout.row_bytes, piece, round, rounded, size, *affine)
    )
    calls = [crew.alone(_round_each(), work, count)] if round else []
    return [*calls, crew.together(_multiply_piece(), work, count * -(-rows // piece))]


@native
def _list_jobs(
    code: Code, address: Size, x: Size, x_pitch: Size, gathers: Size,
    store: Size, addresses: Size, addresses_pitch: Size, out: Size, out_pitch: Size, jobs: Size,
) -> None:  # fmt: skip
    window = address.record(Tiles[Size])
    with code.loop(window.tiles * window.tile_rows) as row:
        (jobs + row * JOB_BYTES)[0] = 0
    with each_row(window) as (row, token, expert):
        inputs = x + (gathers > 0).choose(token, row) * x_pitch
        matrix = store + (addresses + (expert - window.first_expert) * addresses_pitch)[0]
        for field, word in enumerate(RequestState(inputs, matrix, expert, expert, out + row * out_pitch)):
            (jobs + row * JOB_BYTES)[field] = word


@native
def _round_each(code: Code, address: Size, count: Size) -> None:
    work = address.record(Products[Size])
    with code.loop(count) as number:
        job = (work.jobs + number * JOB_BYTES).record(RequestState[Size])
        with code.when(job.inputs > 0):
            code.run(work.round, job.inputs, work.width, work.rounded + number * work.rounded_bytes)


@native
def _multiply_piece(code: Code, address: Size, task: Size) -> None:
    work, places = address.record(Products[Size]), code.words(2)
    pieces = work.rows.in_parts_of(work.piece)
    number, first = task // pieces, task % pieces * work.piece
    job, rows = (
        (work.jobs + number * JOB_BYTES).record(RequestState[Size]),
        (work.rows - first).at_most(work.piece),
    )
    with code.when(job.inputs > 0):
        out = Floats(job.outputs + first * 4)
        places[0] = (work.round > 0).choose(work.rounded + number * work.rounded_bytes, job.inputs)
        places[1] = out.address
        code.run(work.multiply, job.matrix + first * work.row_bytes, rows, work.width, places, places + 8)
        with code.when(work.scales > 0), code.loop(rows) as row:
            out[row] *= Floats(work.scales)[job.expert]
        with code.when(work.biases > 0), code.loop(rows) as row:
            out[row] += Floats(work.biases)[job.share * work.rows + first + row]


@native
def _activate(activation: Activation, code: Code, window: Size, gates: Size, ups: Size, width: Size) -> None:
    """The hidden values take the place of the up projection's."""
    with each_row(window.record(Tiles[Size])) as (row, _, _), code.loop(width) as column:
        index = row * width + column
        Floats(ups)[index] = ACTIVATIONS[activation](Floats(gates)[index], Floats(ups)[index])
