"""The lane's side of the mailbox: whole experts in native code, on the bytes of the file.

A letter is answered in four stages, each shared out among the team: round the inputs, make the hidden values,
round those, make the answers. Rows of the buffers belong to (token, choice) pairs.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.kernels import task_queue
from headrace.kernels.cpu.activations import ACTIVATIONS
from headrace.kernels.cpu.assembly import FLOAT, Code, Size, native
from headrace.kernels.cpu.records import TILE, Network, Product
from headrace.kernels.cpu.team import share_out
from headrace.kernels.cpu.tracing import Values
from headrace.kernels.operands import GATELESS, Activation


@native
def attend(code: Code, team: Size, desk: Size) -> Size:
    """A team's duty. `desk` has the addresses of the header, the pairs' experts and the networks."""
    header, asked, networks = desk[0], desk[1], desk[2]
    number = header.acquire(task_queue.REQUEST_ID)
    letters = number - header[task_queue.REPLY_ID]
    with code.when(letters > 0):
        address, tokens = networks[header[task_queue.LAYER]], header[task_queue.TOKENS]
        network = address.record(Network[Size])
        jobs = _sort(code, network, asked, tokens)
        share_out(code, team, _round().address, network.up, tokens)
        share_out(code, team, network.inward, address, jobs * _pieces(network.up.record(Product[Size])))
        share_out(code, team, _round_hidden().address, address, jobs)
        share_out(code, team, _outward().address, address, jobs * _pieces(network.down.record(Product[Size])))
        header[task_queue.EXPERTS_COMPUTED] += jobs
        header.release(task_queue.REPLY_ID, number)
    return letters


def _sort(code: Code, network: Network[Size], asked: Size, tokens: Size) -> Size:
    """Fill `jobs` and `members`, and give the number of jobs."""
    jobs = code.words(1)
    with code.loop(network.experts) as expert:
        _members(network, expert)[0] = 0
    with code.loop(tokens * network.chosen) as pair, code.when(asked[pair] > -1):
        members = _members(network, asked[pair])
        with code.when(members[0] < 1):
            network.jobs[jobs[0]] = asked[pair]
            jobs[0] += 1
        members[0] += 1
        members[members[0]] = pair
    return jobs[0]


@native
def _round(code: Code, address: Size, row: Size) -> None:
    product = address.record(Product[Size])
    x, out = product.inputs + row * product.width * 4, product.rounded + row * product.rounded_bytes
    code.run(product.round, x, product.width, out)


@native
def _round_hidden(code: Code, address: Size, job: Size) -> None:
    network = address.record(Network[Size])
    members = _members(network, network.jobs[job])
    with code.loop(members[0]) as member:
        code.run(_round().address, network.down, members[member + 1])


@native
def inward(activation: Activation, code: Code, address: Size, task: Size) -> None:
    """The hidden values take the place of the up projection's."""
    network = address.record(Network[Size])
    gate, up = (own.record(Product[Size]) for own in (network.gate, network.up))
    for product in [up] if activation == GATELESS else [gate._replace(piece=up.piece), up]:
        _project(code, network, product, task)
    with _each_output(code, network, up, task) as (_, offset):
        gates, ups = (Values(code, (product.outputs + offset).load(FLOAT)) for product in (gate, up))
        (up.outputs + offset).store(ACTIVATIONS[activation](gates, ups).value)


@native
def _outward(code: Code, address: Size, task: Size) -> None:
    network = address.record(Network[Size])
    _project(code, network, network.down.record(Product[Size]), task)


def _project(code: Code, network: Network[Size], product: Product[Size], task: Size) -> None:
    expert, first, rows = _part(network, product, task)
    members, inputs, outputs = _members(network, expert), code.words(TILE), code.words(TILE)
    weights = product.weights[expert] + (product.first_row + first) * product.row_bytes
    with code.loop(members[0], TILE) as start:
        tokens = (members[0] - start).at_most(TILE)
        with code.loop(tokens) as token:
            pair = members[start + token + 1]
            inputs[token] = product.rounded + pair // product.sharing * product.rounded_bytes
            outputs[token] = product.outputs + (pair * product.rows + first) * 4
        code.run(product.kernels[tokens - 1], weights, rows, product.width, inputs, outputs)
    with code.when(product.scales > 0), _each_output(code, network, product, task) as (_, offset):
        out = product.outputs + offset
        out.store(code.fmul(out.load(FLOAT), (product.scales + expert * 4).load(FLOAT)))
    with code.when(product.biases > 0), _each_output(code, network, product, task) as (row, offset):
        out, bias = product.outputs + offset, product.biases + (expert * product.rows + row) * 4
        out.store(code.fadd(out.load(FLOAT), bias.load(FLOAT)))


@contextmanager
def _each_output(
    code: Code, network: Network[Size], product: Product[Size], task: Size
) -> Iterator[tuple[Size, Size]]:
    """Each row of the task, and for each of its pairs the offset of that row's output."""
    expert, first, rows = _part(network, product, task)
    members = _members(network, expert)
    with code.loop(members[0]) as member:
        start = members[member + 1] * product.rows
        with code.loop(rows) as row:
            yield first + row, (start + first + row) * 4


def _part(network: Network[Size], product: Product[Size], task: Size) -> tuple[Size, Size, Size]:
    """A task's expert, its first row, and how many it has."""
    first = task % _pieces(product) * product.piece
    return network.jobs[task // _pieces(product)], first, (product.rows - first).at_most(product.piece)


def _pieces(product: Product[Size]) -> Size:
    return product.rows.in_parts_of(product.piece)


def _members(network: Network[Size], expert: Size) -> Size:
    return network.members + expert * network.stride * 8
