"""What the lane's native code is told of a layer: 64-bit words, which Python fills with integers."""

from typing import Generic, NamedTuple, TypeVar

from headrace.kernels.operands import Layout

TILE = 4  # the most tokens that meet a row of weights at once
PIECE_BYTES = 16384

Word = TypeVar("Word")  # what Python puts there, or the `Size` that native code finds


class Product(NamedTuple, Generic[Word]):
    """One projection of a layer's experts."""

    kernels: Word  # the address of those of `multiply` for 1 to TILE tokens
    weights: Word  # [experts]: the address of each one's share of the tensor
    first_row: Word  # of this projection, within that
    row_bytes: Word
    rows: Word
    width: Word
    scales: Word  # as in an `Affine`; 0 if there are none
    biases: Word
    round: Word  # `round_row`, which takes a row of `inputs` to one of `rounded`
    inputs: Word
    rounded: Word
    rounded_bytes: Word
    sharing: Word  # pairs that have the same input
    outputs: Word
    piece: Word  # rows in a task; the gate goes by the up projection's


class Network(NamedTuple, Generic[Word]):
    """A layer's experts."""

    gate: Word  # the address of each one's `Product`; without a gate, a copy of `up`'s
    up: Word
    down: Word
    inward: Word  # compiled for their activation
    experts: Word
    chosen: Word
    jobs: Word  # [experts]: the experts that the letter asks
    members: Word  # [experts, stride]: for each expert, the number of its pairs and then each of them
    stride: Word


def piece_rows(layout: Layout) -> int:
    """Enough to be worth handing out, and whole cache lines of outputs, which threads then do not share."""
    return 16 * max(1, PIECE_BYTES // (16 * layout.row_bytes))
