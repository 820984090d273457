"""Products of a few tokens on the CPU device, as exact as float32, shared out among a team.

Each row of inputs is a job of its own, and so gets the same bits whatever is beside it.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Generic, NamedTuple

from torch import Tensor

from headrace.kernels.cpu.elementwise import ACTIVATIONS
from headrace.kernels.cpu.jit.builder import Builder, T, Word, jit
from headrace.kernels.cpu.jit.values import WIDEST, Floats, converts
from headrace.kernels.cpu.launcher import Argument, Arguments, Call, Launcher, are_rows, pitch
from headrace.kernels.cpu.microkernels import InputFormat, quantize_row, task_rows, vec_dot, vec_dot_floats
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
from headrace.kernels.quant import QUANT_FORMATS


class RequestState(NamedTuple, Generic[T]):
    """A row of float32 inputs times a matrix."""

    inputs: T  # 0 if there is nothing to do
    matrix: T
    expert: T  # whose scale it takes
    share: T  # of the biases
    outputs: T


class Products(NamedTuple, Generic[T]):
    """Jobs whose matrices have one layout."""

    jobs: T
    vec_dot: T
    rows: T
    width: T
    row_bytes: T
    piece: T  # rows in a task
    round: T  # 0 for floats, which meet the inputs as they are
    rounded: T  # a row for each job
    rounded_bytes: T
    scales: T  # as in an `Affine`; 0 if there are none
    biases: T


JOB_BYTES = 8 * len(RequestState._fields)


def linear(
    launcher: Launcher, x: Tensor, matrix: Matrix, out: Tensor, affine: Affine = NO_AFFINE
) -> list[Call]:
    few = x.shape[0] <= MAX_GEMV_TOKENS or launcher.in_step  # where a token may have a row for each head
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
    return _products(launcher, Arguments(chain(*jobs)), len(jobs), layout, affine)


def linears(launcher: Launcher, x: Tensor, products: Sequence[LinearArgs]) -> list[Call]:
    each = [linear(launcher, x, *product) for product in products]
    return list(chain(*each)) if all(each) else []


def expert_up(
    launcher: Launcher,
    x: Tensor,
    activation: Activation,
    gate: ExpertMatrices | None,
    up: ExpertMatrices,
    window: TileWindow,
    out: Tensor,
) -> list[Call]:
    if not (_serves(window, gate or up, up) and are_rows(x, out) and out.is_contiguous()):
        return []
    gates = launcher.room("gates", out.nbytes) if gate else out
    calls = _ask(launcher, x, gate, window, gates, pitch(out), gathers=True) if gate else []
    calls += _ask(launcher, x, up, window, out, pitch(out), gathers=True)
    return [*calls, launcher.alone(_activate(activation), words_of(window), gates, out, up.layout.rows)]


def expert_down(
    launcher: Launcher, x: Tensor, down: ExpertMatrices, window: TileWindow, out: Tensor
) -> list[Call]:
    if not (_serves(window, down) and are_rows(x, out)):
        return []
    return _ask(launcher, x, down, window, out, pitch(out), gathers=False)


def _reads(layout: Layout) -> bool:
    return (
        converts(FLOAT_DTYPES[layout.type]) if layout.type in FLOAT_DTYPES else layout.type in QUANT_FORMATS
    )


def _serves(window: TileWindow, *stacks: ExpertMatrices) -> bool:
    return window.tiling.row_of_pair.shape[0] <= MAX_GEMV_TOKENS and all(
        _reads(stack.layout) for stack in stacks
    )


def _ask(
    launcher: Launcher,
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
    jobs = launcher.room("jobs", count * JOB_BYTES)
    operands = x, pitch(x), gathers, stack.store, stack.addresses, pitch(stack.addresses), out, out_pitch
    listing = launcher.alone(_list_jobs(), words_of(window), *operands, jobs)
    return [listing, *_products(launcher, jobs, count, stack.layout, stack.affine)]


def _products(launcher: Launcher, jobs: Argument, count: int, layout: Layout, affine: Affine) -> list[Call]:
    type, rows, width = layout
    if type in QUANT_FORMATS:
        rounding = InputFormat.of(width, digits=2)
        kernel, round, size = vec_dot(type, rounding, 1), quantize_row(rounding), rounding.nbytes(width)
    else:
        kernel, round, size = vec_dot_floats(type, math.gcd(width, 4 * WIDEST)), None, 0
    piece, rounded = task_rows(layout), launcher.room("rounded", count * size)
    work = Arguments(
        Products[Argument](jobs, kernel, rows, width, layout.row_bytes, piece, round, rounded, size, *affine)
    )
    calls = [launcher.alone(_round_each(), work, count)] if round else []
    return [*calls, launcher.together(_multiply_piece(), work, count * -(-rows // piece))]


@jit
def _list_jobs(
    code: Builder, address: Word, x: Word, x_pitch: Word, gathers: Word,
    store: Word, addresses: Word, addresses_pitch: Word, out: Word, out_pitch: Word, jobs: Word,
) -> None:  # fmt: skip
    window = address.record(Tiles[Word])
    with code.loop(window.tiles * window.tile_rows) as row:
        (jobs + row * JOB_BYTES)[0] = 0
    with each_row(window) as (row, token, expert):
        inputs = x + (gathers > 0).choose(token, row) * x_pitch
        matrix = store + (addresses + (expert - window.first_expert) * addresses_pitch)[0]
        for field, word in enumerate(RequestState(inputs, matrix, expert, expert, out + row * out_pitch)):
            (jobs + row * JOB_BYTES)[field] = word


@jit
def _round_each(code: Builder, address: Word, count: Word) -> None:
    work = address.record(Products[Word])
    with code.loop(count) as number:
        job = (work.jobs + number * JOB_BYTES).record(RequestState[Word])
        with code.when(job.inputs > 0):
            code.run(work.round, job.inputs, work.width, work.rounded + number * work.rounded_bytes)


@jit
def _multiply_piece(code: Builder, address: Word, task: Word) -> None:
    work, places = address.record(Products[Word]), code.stack_words(2)
    pieces = work.rows.in_parts_of(work.piece)
    number, first = task // pieces, task % pieces * work.piece
    job, rows = (
        (work.jobs + number * JOB_BYTES).record(RequestState[Word]),
        (work.rows - first).at_most(work.piece),
    )
    with code.when(job.inputs > 0):
        out = Floats(job.outputs + first * 4)
        places[0] = (work.round > 0).choose(work.rounded + number * work.rounded_bytes, job.inputs)
        places[1] = out.address
        code.run(work.vec_dot, job.matrix + first * work.row_bytes, rows, work.width, places, places + 8)
        with code.when(work.scales > 0), code.loop(rows) as row:
            out[row] *= Floats(work.scales)[job.expert]
        with code.when(work.biases > 0), code.loop(rows) as row:
            out[row] += Floats(work.biases)[job.share * work.rows + first + row]


@jit
def _activate(
    activation: Activation, code: Builder, window: Word, gates: Word, ups: Word, width: Word
) -> None:
    """The hidden values take the place of the up projection's."""
    with each_row(window.record(Tiles[Word])) as (row, _, _), code.loop(width) as column:
        index = row * width + column
        Floats(ups)[index] = ACTIVATIONS[activation](Floats(gates)[index], Floats(ups)[index])
