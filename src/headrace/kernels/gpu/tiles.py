"""Tile shapes, by kernel, problem shape and GPU.

These are fixed tables, because autotuning at first use is slow and changes results between runs. All but the
Hopper entries fit the 99 KiB of shared memory that a GeForce thread block has.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from headrace.formats.types import Type
from headrace.kernels.operands import MAX_GEMV_TOKENS, SSM_CHUNK, Layout

GEFORCE_SHARED_BYTES = 99 << 10


@dataclass(frozen=True)
class GpuSpec:
    processors: int  # SMs
    hopper: bool


@dataclass(frozen=True)
class Block:
    """A `Type`'s sizes, as one constant of a kernel."""

    values: int
    nbytes: int
    header: int = 0
    rows: int = 1


class Tile(NamedTuple):
    rows: int  # of the matrix, or of queries
    step: int  # along the reduction: columns, or keys
    warps: int
    stages: int
    registers: int | None = None  # for each thread. Left to itself, the compiler saves them by loading late


# GEMMs of 16 to 64 tokens, which dequantize in the kernel. Without a gate, 64 tokens gain from more rows.
QUANT, TALL_QUANT = Tile(64, 128, 4, 1), Tile(128, 128, 8, 1)
SPLIT_K_ROWS = 8192  # a matrix with no more rows has too few such tiles to fill a GPU

# GEMV. In a step, each warp takes so many columns of its quantized rows, or all share so many float weights.
WARP_STEP, FLOAT_STEP = 128, 4096
MMA_ROWS = 16  # the fewest that tensor cores take
# Each step waits for memory, so a launch of fewer warps than this gives more of them to each row.
MIN_WARPS, MAX_WARPS, LAUNCH_WARPS = 4, 16, 2048
EXPERT_REGISTERS = 128  # experts are not prefetched, so all of a step's loads must be under way at once
F32_EXPERT_REGISTERS = 168  # these loads are twice as large, and would spill
TALL_FROM = 8192  # rows of a token's routed experts, from which a program takes twice as many

# GEMMs of 128 tokens with 16-bit weights, by whether the GPU is a Hopper.
UNGATED = {True: Tile(128, 64, 8, 4), False: Tile(128, 64, 4, 3)}
GATED = {True: Tile(128, 64, 8, 4), False: Tile(64, 64, 4, 3)}

# On Hopper, two programs per SM hide the epilogue of a short reduction. A long one gains from twice the rows.
SHORT_K, LONG_K, LONG_WIDTH = Tile(128, 64, 8, 3), Tile(256, 64, 8, 4), 2048
MANY_TOKENS = 1024

# Candidates for a dense GEMM: a tile, its tokens, and its relative time on an SM.
NARROW = Tile(64, 128, 4, 3)
DENSE = {
    True: ((SHORT_K, 256, 100), (UNGATED[True], 128, 56), (Tile(128, 64, 4, 4), 64, 37), (NARROW, 64, 26)),
    False: ((UNGATED[False], 128, 100), (NARROW, 64, 32)),
}

# int8 GEMMs, by whether there is a gate. A step is one scale group, whose sums need their own registers.
INT8 = {False: Tile(128, 128, 8, 3), True: Tile(64, 128, 8, 3)}


def gemv_warps(*layouts: Layout) -> int:
    """The warps of a launch over these matrices. They divide the columns, and so fix the order of sums."""
    warps, rows, width = MIN_WARPS, sum(layout.rows for layout in layouts), layouts[0].width
    if all(layout.type.block_values == 1 for layout in layouts):  # a program takes as little as one row
        return warps
    while warps < MAX_WARPS and warps * rows < LAUNCH_WARPS * MMA_ROWS and warps * WARP_STEP < width:
        warps *= 2
    return warps


def gemv_tile(layout: Layout, warps: int, rows: int = MMA_ROWS) -> Tile:
    """It is the same for any number of tokens."""
    if layout.type.block_values > 1:
        return Tile(rows, warps * WARP_STEP, warps, 1)
    step = min(FLOAT_STEP, 1 << (layout.width - 1).bit_length())
    while step > 256 and -layout.width % step * 7 > layout.width:  # the last would be mostly waste
        step //= 2
    return Tile(FLOAT_STEP // step, step, warps, 1)


def gemv_tokens(tokens: int, *layouts: Layout) -> int:
    """The tokens in a tile of these matrices."""
    if tokens > 4 or any(layout.type.block_values > 1 for layout in layouts):
        return MAX_GEMV_TOKENS
    return 1 if tokens == 1 else 4


def linear_tile(gpu: GpuSpec, layout: Layout, dequantized: bool, tokens: int) -> tuple[Tile, int]:
    """A dense GEMM's tile and its tokens. `dequantized` weights have the activations' dtype."""
    if layout.type is Type.I8:
        return INT8[False], 128
    if tokens <= MAX_GEMV_TOKENS:
        return gemv_tile(layout, gemv_warps(layout)), gemv_tokens(tokens, layout)
    if not dequantized or tokens <= 64:
        return QUANT, 64 if tokens > 32 else 32 if tokens > 16 else 16

    def time(choice: tuple[Tile, int, int]) -> int:
        tile, tile_tokens, cost = choice
        programs = math.ceil(tokens / tile_tokens) * math.ceil(layout.rows / tile.rows)
        return cost * math.ceil(programs / gpu.processors)

    return min(DENSE[gpu.hopper], key=time)[:2]


def expert_tile(
    gpu: GpuSpec, layout: Layout, tile_rows: int, tokens: int, top_k: int, *, gated: bool
) -> Tile:
    if tile_rows < 16:
        tall = top_k > 1 and top_k * layout.rows >= TALL_FROM
        tile = gemv_tile(layout, MIN_WARPS if top_k > 1 else gemv_warps(layout), MMA_ROWS * (1 + tall))
        return tile._replace(registers=F32_EXPERT_REGISTERS if layout.type is Type.F32 else EXPERT_REGISTERS)
    if layout.type is Type.I8:
        return INT8[gated]
    if tile_rows < 128 or layout.type.block_values > 1:
        return TALL_QUANT if tile_rows == 64 and not gated else QUANT
    if gated or not gpu.hopper:
        return (GATED if gated else UNGATED)[gpu.hopper]
    return SHORT_K if layout.width < LONG_WIDTH else LONG_K if tokens > MANY_TOKENS else UNGATED[True]


# Attention, by whether the GPU is a Hopper, and then by the largest head size that a tile supports.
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

CONVOLUTION = Tile(32, 4, 4, 1)  # rows are tokens, no fewer than the taps, and a step is a thread's

# Rows are those of a head's state that one program holds: 32 heads of 128 make 128 programs.
DELTA_CHUNKS = {True: Tile(32, SSM_CHUNK, 4, 3), False: Tile(32, SSM_CHUNK, 4, 2)}
DELTA_STEPS = Tile(4, 1, 1, 1)  # one warp, so that no sum needs a barrier
SCAN = Tile(32, SSM_CHUNK, 4, 2)
