"""What the lane's native code is told of a layer: 64-bit words, which Python fills with integers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple

from headrace.kernels import task_queue
from headrace.kernels.cpu.elementwise import ACTIVATIONS
from headrace.kernels.cpu.jit.builder import F32, Builder, T, Word, jit
from headrace.kernels.cpu.jit.values import Values
from headrace.kernels.cpu.thread_pool import share_out
from headrace.kernels.operands import GATELESS, Activation

TILE_TOKENS = 4  # the most tokens that meet a row of weights at once


class Projection(NamedTuple, Generic[T]):
    """One projection of a layer's experts."""

    kernels: T  # the address of those of `vec_dot` for 1 to TILE tokens
    weights: T  # [experts]: the address of each one's share of the tensor
    first_row: T  # of this projection, within that
    row_bytes: T
    rows: T
    width: T
    scales: T  # as in an `Affine`; 0 if there are none
    biases: T
    round: T  # `quantize_row`, which takes a row of `inputs` to one of `rounded`
    inputs: T
    rounded: T
    rounded_bytes: T
    sharing: T  # pairs that have the same input
    outputs: T
    piece: T  # rows in a task; the gate goes by the up projection's


class ExpertLayer(NamedTuple, Generic[T]):
    """A layer's experts."""

    gate: T  # the address of each one's `Projection`; without a gate, a copy of `up`'s
    up: T
    down: T
    gate_up: T  # compiled for their activation
    experts: T
    top_k: T
    jobs: T  # [experts]: the experts that the letter asks
    members: T  # [experts, stride]: for each expert, the number of its pairs and then each of them
    stride: T


# MERGED: The lane's side of the mailbox: whole experts in native code, on the bytes of the file.
# MERGED: A letter is answered in four stages, each shared out among the team: round the inputs, make the hidden values,
# MERGED: round those, make the answers. Rows of the buffers belong to (token, choice) pairs.
@jit
def serve_request(code: Builder, pool: Word, desk: Word) -> Word:
    """A team's duty. `desk` has the addresses of the header, the pairs' experts and the networks."""
    header, asked, networks = desk[0], desk[1], desk[2]
    number = header.acquire(task_queue.REQUEST_ID)
    letters = number - header[task_queue.REPLY_ID]
    with code.when(letters > 0):
        address, tokens = networks[header[task_queue.LAYER]], header[task_queue.TOKENS]
        network = address.record(ExpertLayer[Word])
        jobs = _sort(code, network, asked, tokens)
        share_out(code, pool, _round().address, network.up, tokens)
        share_out(code, pool, network.gate_up, address, jobs * _pieces(network.up.record(Projection[Word])))
        share_out(code, pool, _round_hidden().address, address, jobs)
        share_out(
            code, pool, _outward().address, address, jobs * _pieces(network.down.record(Projection[Word]))
        )
        header[task_queue.EXPERTS_COMPUTED] += jobs
        header.release(task_queue.REPLY_ID, number)
    return letters


def _sort(code: Builder, network: ExpertLayer[Word], asked: Word, tokens: Word) -> Word:
    """Fill `jobs` and `members`, and give the number of jobs."""
    jobs = code.stack_words(1)
    with code.loop(network.experts) as expert:
        _members(network, expert)[0] = 0
    with code.loop(tokens * network.top_k) as pair, code.when(asked[pair] > -1):
        members = _members(network, asked[pair])
        with code.when(members[0] < 1):
            network.jobs[jobs[0]] = asked[pair]
            jobs[0] += 1
        members[0] += 1
        members[members[0]] = pair
    return jobs[0]


@jit
def _round(code: Builder, address: Word, row: Word) -> None:
    product = address.record(Projection[Word])
    x, out = product.inputs + row * product.width * 4, product.rounded + row * product.rounded_bytes
    code.run(product.round, x, product.width, out)


@jit
def _round_hidden(code: Builder, address: Word, job: Word) -> None:
    network = address.record(ExpertLayer[Word])
    members = _members(network, network.jobs[job])
    with code.loop(members[0]) as member:
        code.run(_round().address, network.down, members[member + 1])


@jit
def gate_up(activation: Activation, code: Builder, address: Word, task: Word) -> None:
    """The hidden values take the place of the up projection's."""
    network = address.record(ExpertLayer[Word])
    gate, up = (own.record(Projection[Word]) for own in (network.gate, network.up))
    for product in [up] if activation == GATELESS else [gate._replace(piece=up.piece), up]:
        _project(code, network, product, task)
    with _each_output(code, network, up, task) as (_, offset):
        gates, ups = (Values(code, (product.outputs + offset).load(F32)) for product in (gate, up))
        (up.outputs + offset).store(ACTIVATIONS[activation](gates, ups).value)


@jit
def _outward(code: Builder, address: Word, task: Word) -> None:
    network = address.record(ExpertLayer[Word])
    _project(code, network, network.down.record(Projection[Word]), task)


def _project(code: Builder, network: ExpertLayer[Word], product: Projection[Word], task: Word) -> None:
    expert, first, rows = _part(network, product, task)
    members, inputs, outputs = (
        _members(network, expert),
        code.stack_words(TILE_TOKENS),
        code.stack_words(TILE_TOKENS),
    )
    weights = product.weights[expert] + (product.first_row + first) * product.row_bytes
    with code.loop(members[0], TILE_TOKENS) as start:
        tokens = (members[0] - start).at_most(TILE_TOKENS)
        with code.loop(tokens) as token:
            pair = members[start + token + 1]
            inputs[token] = product.rounded + pair // product.sharing * product.rounded_bytes
            outputs[token] = product.outputs + (pair * product.rows + first) * 4
        code.run(product.kernels[tokens - 1], weights, rows, product.width, inputs, outputs)
    with code.when(product.scales > 0), _each_output(code, network, product, task) as (_, offset):
        out = product.outputs + offset
        out.store(code.fmul(out.load(F32), (product.scales + expert * 4).load(F32)))
    with code.when(product.biases > 0), _each_output(code, network, product, task) as (row, offset):
        out, bias = product.outputs + offset, product.biases + (expert * product.rows + row) * 4
        out.store(code.fadd(out.load(F32), bias.load(F32)))


@contextmanager
def _each_output(
    code: Builder, network: ExpertLayer[Word], product: Projection[Word], task: Word
) -> Iterator[tuple[Word, Word]]:
    """Each row of the task, and for each of its pairs the offset of that row's output."""
    expert, first, rows = _part(network, product, task)
    members = _members(network, expert)
    with code.loop(members[0]) as member:
        start = members[member + 1] * product.rows
        with code.loop(rows) as row:
            yield first + row, (start + first + row) * 4


def _part(network: ExpertLayer[Word], product: Projection[Word], task: Word) -> tuple[Word, Word, Word]:
    """A task's expert, its first row, and how many it has."""
    first = task % _pieces(product) * product.piece
    return network.jobs[task // _pieces(product)], first, (product.rows - first).at_most(product.piece)


def _pieces(product: Projection[Word]) -> Word:
    return product.rows.in_parts_of(product.piece)


def _members(network: ExpertLayer[Word], expert: Word) -> Word:
    return network.members + expert * network.stride * 8
