"""CPU experts: serves the task queue's requests, on the weights as the file stores them.

A request has three parallel stages: quantize the inputs, compute and quantize the hidden values, project
down. The buffers have a row for each (token, choice) pair.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple

from headrace.kernels import task_queue
from headrace.kernels.cpu.elementwise import apply_activation
from headrace.kernels.cpu.jit.builder import Builder, T, Word, jit
from headrace.kernels.cpu.jit.values import MAX_LANES, Floats
from headrace.kernels.cpu.microkernels import multiply_tokens
from headrace.kernels.cpu.thread_pool import parallel_for
from headrace.kernels.operands import GATELESS, Activation


class Projection(NamedTuple, Generic[T]):
    """One projection of a layer's experts."""

    kernels: T  # for `multiply_tokens`
    weights: T  # [experts]: the address of each one's slice of the tensor
    first_row: T  # within that slice, which may hold both gate and up
    row_bytes: T
    rows: T
    width: T
    scales: T  # as in an `Affine`; 0 if there are none
    biases: T
    quantize: T  # `quantize_row`, which takes a row of `inputs` to one of `quantized`
    inputs: T
    quantized: T
    quantized_bytes: T
    pairs_per_input: T
    outputs: T
    task_rows: T  # the gate uses the up projection's


class ExpertLayer(NamedTuple, Generic[T]):
    """The experts of one layer."""

    gate: T  # this and the next two point to a `Projection`; without a gate, to a copy of `up`
    up: T
    down: T
    gate_up: T  # compiled for the layer's activation
    top_k: T
    jobs: T  # [experts]: the experts that the request needs
    members: T  # [experts, stride]: for each expert, the number of its pairs (0 between requests), then those
    stride: T


@jit
def serve_request(code: Builder, pool: Word, buffers: Word) -> Word:
    """Serve the pending request, if any. It is a thread pool's `Routine`.

    `buffers` points to three addresses: the queue's header, each pair's expert, and the layer table.
    """
    header, experts, layers = buffers[0], buffers[1], buffers[2]
    number = header.acquire(task_queue.REQUEST_ID)
    pending = number - header[task_queue.REPLY_ID]
    with code.when(pending > 0):
        address, tokens = layers[header[task_queue.LAYER]], header[task_queue.TOKENS]
        layer = address.record(ExpertLayer[Word])
        up, down = layer.up.record(Projection[Word]), layer.down.record(Projection[Word])
        jobs = _sort(code, layer, experts, tokens)
        parallel_for(code, pool, _quantize_input().address, layer.up, tokens)
        parallel_for(code, pool, layer.gate_up, address, jobs * _task_count(up))
        parallel_for(code, pool, _down().address, address, jobs * _task_count(down))
        with code.loop(jobs) as job:
            _members(layer, layer.jobs[job])[0] = 0
        header[task_queue.EXPERTS_COMPUTED] += jobs
        header.release(task_queue.REPLY_ID, number)
    return pending


def _sort(code: Builder, layer: ExpertLayer[Word], experts: Word, tokens: Word) -> Word:
    """Group the pairs by expert into `jobs` and `members`, and return the number of jobs."""
    jobs = code.stack_words(1)
    with code.loop(tokens * layer.top_k) as pair, code.when(experts[pair] > -1):
        members = _members(layer, experts[pair])
        with code.when(members[0] < 1):
            layer.jobs[jobs[0]] = experts[pair]
            jobs[0] += 1
        members[0] += 1
        members[members[0]] = pair
    return jobs[0]


@jit
def _quantize_input(code: Builder, address: Word, row: Word) -> None:
    proj = address.record(Projection[Word])
    _quantize(proj, row, 0, proj.width)


def _quantize(proj: Projection[Word], row: Word, first: Word | int, count: Word) -> None:
    x, out = proj.inputs + row * proj.width * 4, proj.quantized + row * proj.quantized_bytes
    row.code.call_at(proj.quantize, x, proj.width, first, count, out)


@jit
def gate_up(activation: Activation, code: Builder, address: Word, task: Word) -> None:
    """Project gate and up. The hidden values overwrite the up projection's outputs, and are quantized."""
    layer = address.record(ExpertLayer[Word])
    gate, up, down = (own.record(Projection[Word]) for own in (layer.gate, layer.up, layer.down))
    for proj in [up] if activation == GATELESS else [gate._replace(task_rows=up.task_rows), up]:
        _project(code, layer, proj, task)
    with _each_output(code, layer, up, task) as (_, index):
        gates, ups = Floats(gate.outputs, MAX_LANES), Floats(up.outputs, MAX_LANES)
        ups[index] = apply_activation(activation, gates[index], ups[index])
    expert, first, rows = _part(layer, up, task)
    with code.loop((members := _members(layer, expert))[0]) as member:
        _quantize(down, members[member + 1], first, rows)


@jit
def _down(code: Builder, address: Word, task: Word) -> None:
    layer = address.record(ExpertLayer[Word])
    _project(code, layer, layer.down.record(Projection[Word]), task)


def _project(code: Builder, layer: ExpertLayer[Word], proj: Projection[Word], task: Word) -> None:
    expert, first, rows = _part(layer, proj, task)
    members = _members(layer, expert)
    weights = proj.weights[expert] + (proj.first_row + first) * proj.row_bytes

    def addresses(member: Word) -> tuple[Word, Word]:
        pair = members[member + 1]
        inputs = proj.quantized + pair // proj.pairs_per_input * proj.quantized_bytes
        return inputs, proj.outputs + (pair * proj.rows + first) * 4

    multiply_tokens(proj.kernels, weights, rows, proj.width, members[0], addresses)
    with code.when(proj.scales > 0), _each_output(code, layer, proj, task) as (_, index):
        Floats(proj.outputs, MAX_LANES)[index] *= Floats(proj.scales)[expert]
    with code.when(proj.biases > 0), _each_output(code, layer, proj, task) as (row, index):
        Floats(proj.outputs, MAX_LANES)[index] += Floats(proj.biases, MAX_LANES)[expert * proj.rows + row]


@contextmanager
def _each_output(
    code: Builder, layer: ExpertLayer[Word], proj: Projection[Word], task: Word
) -> Iterator[tuple[Word, Word]]:
    """Loop over the task's pairs and weight rows, `MAX_LANES` at a time. Yields a row and its index."""
    expert, first, rows = _part(layer, proj, task)
    members = _members(layer, expert)
    with code.loop(members[0]) as member:
        start = members[member + 1] * proj.rows
        with code.loop(rows, MAX_LANES) as row:
            yield first + row, start + first + row


def _part(layer: ExpertLayer[Word], proj: Projection[Word], task: Word) -> tuple[Word, Word, Word]:
    """Return a task's expert, its first weight row and its number of rows."""
    first = task % _task_count(proj) * proj.task_rows
    return layer.jobs[task // _task_count(proj)], first, (proj.rows - first).at_most(proj.task_rows)


def _task_count(proj: Projection[Word]) -> Word:
    return proj.rows.ceil_div(proj.task_rows)


def _members(layer: ExpertLayer[Word], expert: Word) -> Word:
    return layer.members + expert * layer.stride * 8
