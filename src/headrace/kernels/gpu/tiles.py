"""Tile shapes, by kernel, shape and card.

These are tables and not an autotuner, because tuning at first use is slow and changes results between
runs. Everything but Hopper's rows fits the 99 KiB of shared memory that a GeForce block has.
"""

from dataclasses import dataclass
from typing import NamedTuple

from headrace.formats.types import Type
from headrace.kernels.operands import CHUNK

GEFORCE_SHARED_BYTES = 99 << 10


@dataclass(frozen=True)
class Card:
    processors: int
    hopper: bool


class Tile(NamedTuple):
    rows: int  # of the matrix, or of queries
    step: int  # along the sum: columns, or keys
    warps: int
    stages: int


# Products of 16 or 64 tokens, which decode their weights.
DECODING = Tile(64, 256, 4, 1)

# Products of 128 tokens with 16-bit weights, by whether the card is a Hopper.
PLAIN = {True: Tile(128, 64, 8, 3), False: Tile(128, 64, 4, 3)}
GATED = {True: Tile(128, 64, 8, 4), False: Tile(64, 64, 4, 3)}

# The same in int8, by whether there is a gate. A step is a group, and its sums need registers of their own.
INTEGER = {False: Tile(128, 128, 8, 3), True: Tile(64, 128, 8, 3)}


# A matrix with few rows needs small tiles to reach every processor.
NARROW, NARROW_ROWS, MANY_TOKENS = Tile(64, 128, 4, 3), 512, 1024


def of_linear(card: Card, type: Type, plain: bool, tokens: int, rows: int) -> tuple[Tile, int]:
    """A tile, and the tokens in it. `plain` weights are in the activations' format."""
    if type is Type.I8:
        return INTEGER[False], 128
    if not plain or tokens <= 64:
        return DECODING, 64 if tokens > 16 else 16
    if rows <= (NARROW.rows if tokens > MANY_TOKENS else NARROW_ROWS):
        return NARROW, 64
    return PLAIN[card.hopper], 256 if card.hopper and tokens > MANY_TOKENS and rows > 4 * NARROW_ROWS else 128


def of_experts(card: Card, type: Type, tokens: int, *, gated: bool) -> Tile:
    if type is Type.I8:
        return INTEGER[gated]
    return (GATED if gated else PLAIN)[card.hopper] if tokens == 128 else DECODING


# Attention, by whether the card is a Hopper and then by the largest head that a tile serves.
ATTENTION = {
    True: {64: Tile(128, 64, 8, 3), 128: Tile(128, 128, 8, 3), 256: Tile(128, 64, 8, 2)}
    | {512: Tile(64, 32, 4, 3), 576: Tile(128, 32, 8, 1)},
    False: {
        64: Tile(128, 64, 4, 3),
        128: Tile(128, 64, 8, 2),
        256: Tile(64, 32, 4, 2),
        576: Tile(32, 16, 4, 2),
    },
}
FEW_QUERIES = {
    64: Tile(16, 128, 4, 2),
    128: Tile(16, 64, 4, 3),
    256: Tile(16, 32, 4, 3),
    576: Tile(16, 32, 4, 1),
}

# Rows are tokens, and no fewer than the taps.
CONVOLUTION = Tile(32, 1, 4, 1)

# Rows are the values of a head's state that one program keeps: 32 heads of 128 make 128 programs.
DELTA_CHUNKS = {True: Tile(32, CHUNK, 4, 3), False: Tile(32, CHUNK, 4, 2)}
DELTA_STEPS = Tile(16, 1, 4, 1)
MOST_DELTA_STEPS = 8  # longer spans go in chunks
SCAN = Tile(32, CHUNK, 4, 2)
