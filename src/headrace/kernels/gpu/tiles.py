"""Tile shapes, by kernel, shape and card.

These are tables and not an autotuner, because tuning at first use is slow and changes results between
runs. Everything but Hopper's rows fits the 99 KiB of shared memory that a GeForce block has.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from headrace.formats.types import Type
from headrace.kernels.operands import MAX_GEMV_TOKENS, SSM_CHUNK, Layout

GEFORCE_SHARED_BYTES = 99 << 10


@dataclass(frozen=True)
class GpuSpec:
    processors: int
    hopper: bool


class Tile(NamedTuple):
    rows: int  # of the matrix, or of queries
    step: int  # along the sum: columns, or keys
    warps: int
    stages: int


# Products of 16 to 64 tokens, which decode their weights. Without a gate, 64 tokens gain by more rows.
DECODING, TALL_DECODING = Tile(64, 128, 4, 1), Tile(128, 128, 8, 1)
SHARED_SUMS_ROWS = 8192  # up to here, a matrix has too few such tiles to fill a card

# Products of 1, 4 or 8 tokens. A matrix with rows to spare gives each warp rows of its own, and needs no
# sums across warps. Any other is read in as few steps as can be, since each has to wait for memory.
VECTOR_WARPS, WARP_STEP, MANY_ROWS = 4, 1024, 8192

# Products of 128 tokens with 16-bit weights, by whether the card is a Hopper.
PLAIN = {True: Tile(128, 64, 8, 4), False: Tile(128, 64, 4, 3)}
GATED = {True: Tile(128, 64, 8, 4), False: Tile(64, 64, 4, 3)}

# On a Hopper, two programs to a processor hide the ends of short sums. Long ones gain by twice the rows.
SHORT_SUMS, LONG_SUMS, LONG_WIDTH = Tile(128, 64, 8, 3), Tile(256, 64, 8, 4), 2048
MANY_TOKENS = 1024

# A dense product's choices: a tile, its tokens, and the time that a processor takes over it.
NARROW = Tile(64, 128, 4, 3)
DENSE = {
    True: ((SHORT_SUMS, 256, 100), (PLAIN[True], 128, 56), (Tile(128, 64, 4, 4), 64, 37), (NARROW, 64, 26)),
    False: ((PLAIN[False], 128, 100), (NARROW, 64, 32)),
}

# The same in int8, by whether there is a gate. A step is a group, and its sums need registers of their own.
INTEGER = {False: Tile(128, 128, 8, 3), True: Tile(64, 128, 8, 3)}


def of_vector(layout: Layout, tokens: int) -> Tile:
    """The step sets the order of the sums, so the tokens change only how many rows a thread takes.

    The last step wastes at most a seventh of the width.
    """
    type, whole = layout.type, VECTOR_WARPS * WARP_STEP
    widest = WARP_STEP if layout.rows >= MANY_ROWS and type.block_values > 1 else whole
    step = min(widest, 1 << (layout.width - 1).bit_length())
    while step > 256 and -layout.width % step * 7 > layout.width:
        step //= 2
    bytes_bound = tokens == 1 and type.block_bytes >= type.block_values  # and not by instructions
    each = 1 if type.block_values == 1 else 2 if bytes_bound else 4
    return Tile(each * whole // step, step, VECTOR_WARPS, 1)


def vector_tokens(tokens: int) -> int:
    return 1 if tokens == 1 else 4 if tokens <= 4 else MAX_GEMV_TOKENS


def linear_tile(gpu: GpuSpec, layout: Layout, plain: bool, tokens: int) -> tuple[Tile, int]:
    """A tile, and the tokens in it. `plain` weights are in the activations' format."""
    if layout.type is Type.I8:
        return INTEGER[False], 128
    if tokens <= MAX_GEMV_TOKENS:
        return of_vector(layout, tokens), vector_tokens(tokens)
    if not plain or tokens <= 64:
        return DECODING, 64 if tokens > 32 else 32 if tokens > 16 else 16

    def time(choice: tuple[Tile, int, int]) -> int:
        tile, taken, each = choice
        programs = math.ceil(tokens / taken) * math.ceil(layout.rows / tile.rows)
        return each * math.ceil(programs / gpu.processors)

    return min(DENSE[gpu.hopper], key=time)[:2]


def expert_tile(gpu: GpuSpec, layout: Layout, tile_rows: int, tokens: int, *, gated: bool) -> Tile:
    if tile_rows < 16:
        return of_vector(layout, tile_rows)
    if layout.type is Type.I8:
        return INTEGER[gated]
    if tile_rows < 128 or layout.type.block_values > 1:
        return TALL_DECODING if tile_rows == 64 and not gated else DECODING
    if gated or not gpu.hopper:
        return (GATED if gated else PLAIN)[gpu.hopper]
    return SHORT_SUMS if layout.width < LONG_WIDTH else LONG_SUMS if tokens > MANY_TOKENS else PLAIN[True]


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

# Rows are tokens: no fewer than the taps, unless there is only one.
CONVOLUTION, CONVOLUTION_STEP = Tile(32, 1, 4, 1), Tile(1, 1, 4, 1)

# Rows are the values of a head's state that one program keeps: 32 heads of 128 make 128 programs.
DELTA_CHUNKS = {True: Tile(32, SSM_CHUNK, 4, 3), False: Tile(32, SSM_CHUNK, 4, 2)}
DELTA_STEPS = Tile(16, 1, 4, 1)
MOST_DELTA_STEPS = 8  # longer spans go in chunks
SCAN = Tile(32, SSM_CHUNK, 4, 2)
