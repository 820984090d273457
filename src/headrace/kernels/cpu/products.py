"""Products of a few tokens on the CPU device, as exact as float32, shared out among a team."""

from typing import Generic, NamedTuple

from headrace.kernels.cpu.assembly import Code, Size, native
from headrace.kernels.cpu.records import Word
from headrace.kernels.cpu.team import share_out


class Products(NamedTuple, Generic[Word]):
    """Each of `tokens` rows of float32 inputs times a matrix of its own."""

    multiply: Word
    round: Word
    tokens: Word
    rows: Word
    width: Word
    row_bytes: Word
    piece: Word  # rows in a task
    inputs: Word
    input_stride: Word  # in bytes
    rounded: Word
    rounded_bytes: Word
    matrices: Word  # [tokens] addresses
    outputs: Word


@native
def multiply_each(code: Code, team: Size, address: Size) -> None:
    work = address.record(Products[Size])
    with code.loop(work.tokens) as row:
        x, out = work.inputs + row * work.input_stride, work.rounded + row * work.rounded_bytes
        code.run(work.round, x, work.width, out)
    share_out(code, team, _multiply_piece().address, address, work.tokens * work.rows.in_parts_of(work.piece))


@native
def _multiply_piece(code: Code, address: Size, task: Size) -> None:
    work, places = address.record(Products[Size]), code.words(2)
    pieces = work.rows.in_parts_of(work.piece)
    row, first = task // pieces, task % pieces * work.piece
    places[0], places[1] = (
        work.rounded + row * work.rounded_bytes,
        work.outputs + (row * work.rows + first) * 4,
    )
    weights = work.matrices[row] + first * work.row_bytes
    code.run(work.multiply, weights, (work.rows - first).at_most(work.piece), work.width, places, places + 8)
