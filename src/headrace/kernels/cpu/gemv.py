"""GEMV for a few tokens on the thread pool, as exact as float32.

Each input row is a separate job, so the result is batch-invariant.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Generic, NamedTuple

from torch import Tensor

from headrace.kernels.cpu.elementwise import apply_activation
from headrace.kernels.cpu.jit.builder import Builder, T, Word, jit
from headrace.kernels.cpu.jit.values import MAX_LANES, Floats, can_convert
from headrace.kernels.cpu.launcher import Argument, Arguments, Call, Launcher, are_f32_rows, pitch
from headrace.kernels.cpu.microkernels import InputFormat, quantize_row, task_rows, vec_dot, vec_dot_floats
from headrace.kernels.cpu.routing import Tiles, each_row, window_arguments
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


class Job(NamedTuple, Generic[T]):
    """One float32 input row times a matrix."""

    inputs: T  # 0 for padding
    matrix: T
    expert: T  # selects the scale
    bias_index: T
    outputs: T


class Gemvs(NamedTuple, Generic[T]):
    """Jobs whose matrices have one layout."""

    jobs: T
    vec_dot: T
    rows: T
    width: T
    row_bytes: T
    rows_per_task: T
    quantize: T  # `quantize_row`; 0 for float weights, which take the inputs as they are
    quantized: T  # a row for each job
    quantized_bytes: T
    scales: T  # as in an `Affine`; 0 if there are none
    biases: T


JOB_BYTES = 8 * len(Job._fields)


def linear(
    launcher: Launcher, x: Tensor, matrix: Matrix, out: Tensor, affine: Affine = NO_AFFINE
) -> list[Call]:
    few = x.shape[0] <= MAX_GEMV_TOKENS or launcher.decoding  # in decode, a row for each head
    if not (few and are_f32_rows(x, out) and _supports(matrix.layout)):
        return []
    layout, heads = matrix.layout._replace(rows=out.shape[-1]), x.shape[1] if x.dim() == 3 else 1
    weights = range(matrix.data.data_ptr(), matrix.data.data_ptr() + heads * layout.nbytes, layout.nbytes)

    def row(of: Tensor, token: int, head: int) -> int:
        return of.data_ptr() + token * pitch(of) + head * pitch(of, 1)

    jobs = [
        Job(row(x, token, head), weights[head], 0, head, row(out, token, head))
        for head in range(heads)
        for token in range(x.shape[0])
    ]
    return _gemvs(launcher, Arguments(chain(*jobs)), len(jobs), layout, affine)


def fused_gemv(launcher: Launcher, x: Tensor, linears: Sequence[LinearArgs]) -> list[Call]:
    each = [linear(launcher, x, *arguments) for arguments in linears]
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
    if not (_supports_experts(window, gate or up, up) and are_f32_rows(x, out) and out.is_contiguous()):
        return []
    gates = launcher.scratch("gates", out.nbytes)[: out.nbytes].view(out.dtype).view_as(out) if gate else out
    calls = _expert_gemvs(launcher, x, gate, window, gates, gathers=True) if gate else []
    calls += _expert_gemvs(launcher, x, up, window, out, gathers=True)
    calls.append(launcher.serial(_activate(activation), window_arguments(window), gates, out, up.layout.rows))
    return calls


def expert_down(
    launcher: Launcher, x: Tensor, down: ExpertMatrices, window: TileWindow, out: Tensor
) -> list[Call]:
    if not (_supports_experts(window, down) and are_f32_rows(x, out)):
        return []
    return _expert_gemvs(launcher, x, down, window, out, gathers=False)


def _supports(layout: Layout) -> bool:
    dtype = FLOAT_DTYPES.get(layout.type)
    return can_convert(dtype) if dtype else layout.type in QUANT_FORMATS


def _supports_experts(window: TileWindow, *projections: ExpertMatrices) -> bool:
    tokens = window.tiling.row_of_pair.shape[0]
    return tokens <= MAX_GEMV_TOKENS and all(_supports(matrices.layout) for matrices in projections)


def _expert_gemvs(
    launcher: Launcher, x: Tensor, matrices: ExpertMatrices, window: TileWindow, out: Tensor, *, gathers: bool
) -> list[Call]:
    """Make a job of each row of the window. With `gathers`, `x` is indexed by token instead of by row."""
    count = window.tiles * window.tiling.tile_rows
    jobs = launcher.scratch("jobs", count * JOB_BYTES)
    inputs, weights = (x, pitch(x), gathers), (matrices.store, matrices.addresses, pitch(matrices.addresses))
    listing = launcher.serial(
        _list_jobs(), window_arguments(window), *inputs, *weights, out, pitch(out), jobs
    )
    return [listing, *_gemvs(launcher, jobs, count, matrices.layout, matrices.affine)]


def _gemvs(launcher: Launcher, jobs: Argument, count: int, layout: Layout, affine: Affine) -> list[Call]:
    type, rows, width = layout
    if type in QUANT_FORMATS:
        x_format = InputFormat.of(width, digits=2)
        kernel, quantize, size = vec_dot(type, x_format, 1), quantize_row(x_format), x_format.nbytes(width)
    else:
        kernel, quantize, size = vec_dot_floats(type, math.gcd(width, 4 * MAX_LANES)), None, 0
    step, quantized = task_rows(layout), launcher.scratch("quantized", count * size)
    work = Arguments(
        Gemvs[Argument](jobs, kernel, rows, width, layout.row_bytes, step, quantize, quantized, size, *affine)
    )
    calls = [launcher.serial(_quantize_inputs(), work, count)] if quantize else []
    return [*calls, launcher.parallel(_gemv_task(), work, count * -(-rows // step))]


@jit
def _list_jobs(
    code: Builder, address: Word, x: Word, x_pitch: Word, gathers: Word,
    store: Word, addresses: Word, addresses_pitch: Word, out: Word, out_pitch: Word, jobs: Word,
) -> None:  # fmt: skip
    window = address.record(Tiles[Word])
    with code.loop(window.tiles * window.tile_rows) as row:
        (jobs + row * JOB_BYTES)[0] = 0
    with each_row(window) as (row, token, expert):
        inputs = x + (gathers > 0).select(token, row) * x_pitch
        matrix = store + (addresses + (expert - window.first_expert) * addresses_pitch)[0]
        for field, word in enumerate(Job(inputs, matrix, expert, expert, out + row * out_pitch)):
            (jobs + row * JOB_BYTES)[field] = word


@jit
def _quantize_inputs(code: Builder, address: Word, count: Word) -> None:
    work = address.record(Gemvs[Word])
    with code.loop(count) as number:
        job = (work.jobs + number * JOB_BYTES).record(Job[Word])
        with code.when(job.inputs > 0):
            quantized = work.quantized + number * work.quantized_bytes
            code.call_at(work.quantize, job.inputs, work.width, quantized)


@jit
def _gemv_task(code: Builder, address: Word, task: Word) -> None:
    work, addresses = address.record(Gemvs[Word]), code.stack_words(2)
    tasks = work.rows.ceil_div(work.rows_per_task)
    number, first = task // tasks, task % tasks * work.rows_per_task
    job = (work.jobs + number * JOB_BYTES).record(Job[Word])
    rows = (work.rows - first).at_most(work.rows_per_task)
    with code.when(job.inputs > 0):
        out = Floats(job.outputs + first * 4)
        addresses[0] = (work.quantize > 0).select(work.quantized + number * work.quantized_bytes, job.inputs)
        addresses[1] = out.address
        weights = job.matrix + first * work.row_bytes
        code.call_at(work.vec_dot, weights, rows, work.width, addresses, addresses + 8)
        with code.when(work.scales > 0), code.loop(rows) as row:
            out[row] *= Floats(work.scales)[job.expert]
        with code.when(work.biases > 0), code.loop(rows) as row:
            out[row] += Floats(work.biases)[job.bias_index * work.rows + first + row]


@jit
def _activate(
    activation: Activation, code: Builder, window: Word, gates: Word, ups: Word, width: Word
) -> None:
    """Apply the activation, overwriting the up projection's outputs."""
    with each_row(window.record(Tiles[Word])) as (row, _, _), code.loop(width) as column:
        index = row * width + column
        Floats(ups)[index] = apply_activation(activation, Floats(gates)[index], Floats(ups)[index])
