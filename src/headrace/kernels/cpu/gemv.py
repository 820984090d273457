"""Matrix products on the thread pool, which read the weights as they are stored. All are batch-invariant.

With 8-bit inputs they serve any number of tokens. Exact ones serve a few, since BLAS is faster for more.
"""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Generic, NamedTuple

from torch import Tensor

from headrace.kernels.cpu.elementwise import apply_activation
from headrace.kernels.cpu.int8 import InputFormat, quantize_row
from headrace.kernels.cpu.jit.builder import Builder, Ints, T, Word, jit
from headrace.kernels.cpu.jit.values import MAX_LANES, Floats, can_convert, lanes_for
from headrace.kernels.cpu.launcher import Argument, Arguments, Call, Launcher, are_f32_rows, pitch
from headrace.kernels.cpu.microkernels import multiply_tokens, task_rows, tile_kernels, vec_dot_floats
from headrace.kernels.cpu.routing import Tiles, each_row, rows_of, window_arguments
from headrace.kernels.cpu.thread_pool import parallel_for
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

JOB_TOKENS = 64  # their quantized inputs stay in the L2 cache while the weights pass


class Job(NamedTuple, Generic[T]):
    """A few float32 input rows times a matrix."""

    tokens: T  # 0 for padding
    inputs: T
    gathered: T  # int32 [tokens]: their rows of `inputs`; 0 if they are the first ones
    matrix: T
    expert: T  # selects the scale
    bias_index: T
    outputs: T


class Gemvs(NamedTuple, Generic[T]):
    """Jobs whose matrices have one layout."""

    jobs: T
    job_count: T
    job_tokens: T  # the most that a job has
    x_pitch: T
    out_pitch: T
    kernels: T  # for `multiply_tokens`
    rows: T
    width: T
    row_bytes: T
    rows_per_task: T
    quantize: T  # `quantize_row`; 0 for float weights, which take the inputs as they are
    quantized: T  # `job_tokens` rows for each job
    quantized_bytes: T
    scales: T  # as in an `Affine`; 0 if there are none
    biases: T


JOB_BYTES = 8 * len(Job._fields)


def linear(
    launcher: Launcher, x: Tensor, matrix: Matrix, out: Tensor, affine: Affine = NO_AFFINE
) -> list[Call]:
    tokens = x.shape[0]
    few = tokens <= MAX_GEMV_TOKENS or launcher.decoding  # in decode, a row for each head
    if not (are_f32_rows(x, out) and _supports(launcher, matrix.layout, few)):
        return []
    layout, heads = matrix.layout._replace(rows=out.shape[-1]), x.shape[1] if x.dim() == 3 else 1
    weights = range(matrix.data.data_ptr(), matrix.data.data_ptr() + heads * layout.nbytes, layout.nbytes)
    size = _job_tokens(launcher, layout, max(1, tokens))

    def row(of: Tensor, token: int, head: int) -> int:
        return of.data_ptr() + token * pitch(of) + head * pitch(of, 1)

    jobs = [
        Job(min(size, tokens - token), row(x, token, head), 0, weights[head], 0, head, row(out, token, head))
        for head in range(heads)
        for token in range(0, tokens, size)
    ]
    return [_gemvs(launcher, Arguments(chain(*jobs)), len(jobs), size, x, layout, affine, out)]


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
    if not (
        _supports_experts(launcher, window, gate or up, up) and are_f32_rows(x, out) and out.is_contiguous()
    ):
        return []
    gates = launcher.scratch("gates", out.nbytes)[: out.nbytes].view(out.dtype).view_as(out) if gate else out
    calls = _expert_gemvs(launcher, x, gate, window, gates, gathers=True) if gate else []
    calls += _expert_gemvs(launcher, x, up, window, out, gathers=True)
    activate = _activate(activation, lanes_for(up.layout.rows))
    return [*calls, launcher.serial(activate, window_arguments(window), gates, out, up.layout.rows)]


def expert_down(
    launcher: Launcher, x: Tensor, down: ExpertMatrices, window: TileWindow, out: Tensor
) -> list[Call]:
    if not (_supports_experts(launcher, window, down) and are_f32_rows(x, out)):
        return []
    return _expert_gemvs(launcher, x, down, window, out, gathers=False)


def _in_int8(launcher: Launcher, layout: Layout) -> bool:
    return launcher.digits == 1 and layout.type in QUANT_FORMATS


def _job_tokens(launcher: Launcher, layout: Layout, tokens: int) -> int:
    return min(tokens, JOB_TOKENS) if _in_int8(launcher, layout) else 1


def _supports(launcher: Launcher, layout: Layout, few_tokens: bool) -> bool:
    dtype = FLOAT_DTYPES.get(layout.type)
    readable = can_convert(dtype) if dtype else layout.type in QUANT_FORMATS
    return readable and (few_tokens or _in_int8(launcher, layout))


def _supports_experts(launcher: Launcher, window: TileWindow, *projections: ExpertMatrices) -> bool:
    few = window.tiling.row_of_pair.shape[0] <= MAX_GEMV_TOKENS
    return all(_supports(launcher, matrices.layout, few) for matrices in projections)


def _expert_gemvs(
    launcher: Launcher, x: Tensor, matrices: ExpertMatrices, window: TileWindow, out: Tensor, *, gathers: bool
) -> list[Call]:
    """Make jobs of the window's tiles. With `gathers`, `x` is indexed by token instead of by row."""
    size = _job_tokens(launcher, matrices.layout, window.tiling.tile_rows)
    count = window.tiles * window.tiling.tile_rows // size
    jobs = launcher.scratch("jobs", count * JOB_BYTES)
    inputs, weights = (x, pitch(x), gathers), (matrices.store, matrices.addresses, pitch(matrices.addresses))
    return [
        launcher.serial(
            _list_jobs(), window_arguments(window), size, *inputs, *weights, out, pitch(out), jobs
        ),
        _gemvs(launcher, jobs, count, size, x, matrices.layout, matrices.affine, out),
    ]


def _gemvs(
    launcher: Launcher, jobs: Argument, count: int, size: int,
    x: Tensor, layout: Layout, affine: Affine, out: Tensor,
) -> Call:  # fmt: skip
    """The call that does `count` jobs of up to `size` tokens."""
    type, rows, width = layout
    if type in QUANT_FORMATS:
        x_format = InputFormat.of(width, launcher.digits)
        kernels, quantize = tile_kernels(type, x_format, size), quantize_row(x_format)
        nbytes = x_format.nbytes(width)
    else:
        kernels, quantize, nbytes = [vec_dot_floats(type, math.gcd(width, 4 * MAX_LANES))], None, 0
    work = Gemvs[Argument](
        jobs, count, size, pitch(x), pitch(out), Arguments(kernels), rows, width, layout.row_bytes,
        task_rows(layout), quantize, launcher.scratch("quantized", count * size * nbytes), nbytes, *affine,
    )  # fmt: skip
    return launcher.on_pool(_run_gemvs(), Arguments(work))


@jit
def _list_jobs(
    code: Builder, address: Word, size: Word, x: Word, x_pitch: Word, gathers: Word,
    store: Word, addresses: Word, addresses_pitch: Word, out: Word, out_pitch: Word, jobs: Word,
) -> None:  # fmt: skip
    window = address.record(Tiles[Word])
    with code.loop(window.tiles * window.tile_rows // size) as number:
        (jobs + number * JOB_BYTES)[0] = 0
    tokens = window.token_of_row + rows_of(window)[0] * 4
    with each_row(window) as (row, expert):
        first = row - row % size
        inputs = (gathers > 0).select(x, x + first * x_pitch)
        gathered = (gathers > 0).select(tokens + first * 4, 0)
        matrix = store + (addresses + (expert - window.first_expert) * addresses_pitch)[0]
        job = Job(row % size + 1, inputs, gathered, matrix, expert, expert, out + first * out_pitch)
        for field, word in enumerate(job):
            (jobs + row // size * JOB_BYTES)[field] = word


@jit
def _run_gemvs(code: Builder, pool: Word, address: Word) -> None:
    work = address.record(Gemvs[Word])
    with code.when(work.quantize > 0):
        parallel_for(code, pool, _quantize_task().address, address, work.job_count, work.job_tokens > 1)
    parallel_for(
        code, pool, _gemv_task().address, address, work.job_count * work.rows.ceil_div(work.rows_per_task)
    )


@jit
def _quantize_task(code: Builder, address: Word, number: Word) -> None:
    work = address.record(Gemvs[Word])
    job = (work.jobs + number * JOB_BYTES).record(Job[Word])
    with code.loop(job.tokens) as token:
        x, out = _input(work, job, token), _quantized(work, number, token)
        code.call_at(work.quantize, x, work.width, 0, work.width, out)


@jit
def _gemv_task(code: Builder, address: Word, task: Word) -> None:
    work = address.record(Gemvs[Word])
    tasks = work.rows.ceil_div(work.rows_per_task)
    number, first = task // tasks, task % tasks * work.rows_per_task
    job = (work.jobs + number * JOB_BYTES).record(Job[Word])
    rows = (work.rows - first).at_most(work.rows_per_task)

    def addresses(token: Word) -> tuple[Word, Word]:
        inputs = (work.quantize > 0).select(_quantized(work, number, token), _input(work, job, token))
        return inputs, job.outputs + token * work.out_pitch + first * 4

    multiply_tokens(
        work.kernels, job.matrix + first * work.row_bytes, rows, work.width, job.tokens, addresses
    )
    with code.loop(job.tokens) as token:
        out = Floats(addresses(token)[1])
        with code.when(work.scales > 0), code.loop(rows) as row:
            out[row] *= Floats(work.scales)[job.expert]
        with code.when(work.biases > 0), code.loop(rows) as row:
            out[row] += Floats(work.biases)[job.bias_index * work.rows + first + row]


def _input(work: Gemvs[Word], job: Job[Word], token: Word) -> Word:
    row = (code := token.code).stack_words(1)
    row[0] = token
    with code.when(job.gathered > 0):
        row[0] = Ints(job.gathered)[token]
    return job.inputs + row[0] * work.x_pitch


def _quantized(work: Gemvs[Word], job: Word, token: Word) -> Word:
    return work.quantized + (job * work.job_tokens + token) * work.quantized_bytes


@jit
def _activate(
    activation: Activation, lanes: int, code: Builder, window: Word, gates: Word, ups: Word, width: Word
) -> None:
    """Apply the activation, overwriting the up projection's outputs."""
    with each_row(window.record(Tiles[Word])) as (row, _), code.loop(width, lanes) as column:
        index = row * width + column
        gate, up = Floats(gates, lanes), Floats(ups, lanes)
        up[index] = apply_activation(activation, gate[index], up[index])
