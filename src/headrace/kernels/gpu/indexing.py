"""Reads, on the device, the tables that describe a batch: sequence slices and windows of expert tiles.

A slice may read the recurrent state that its sequence's previous slice wrote, or overwrite the one it reads.
So each part of a state belongs to one program, which takes those slices in order.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.operands import MAX_GEMV_TOKENS, SequenceSlice, SliceTable, TileWindow

FIELDS = tl.constexpr(len(SequenceSlice._fields))
KV_START = tl.constexpr(SequenceSlice._fields.index("kv_start"))


def sequence_programs(slices: SliceTable) -> int:
    """The grid's third axis for a recurrent kernel. In decode, one sequence is too little to fill a GPU."""
    return slices.table.shape[0] if slices.longest <= MAX_GEMV_TOKENS else 1


@triton.jit
def slice_range(slices: tensor, count: tensor) -> tuple[tensor, tensor]:
    """This program's slices: all if it is alone, or else a whole sequence's if its own slice is the first."""
    first, stop = tl.program_id(2), count
    if tl.num_programs(2) > 1:
        kv_start, stop = tl.load(slices + first * FIELDS + KV_START), first
        if tl.load(slices + (first - 1) * FIELDS + KV_START, first > 0, -1) != kv_start:
            while tl.load(slices + stop * FIELDS + KV_START, stop < count, -1) == kv_start:
                stop += 1
    return first, stop


@triton.jit
def load_slice(slices: tensor, index: tensor) -> tuple[tensor, tensor, tensor, tensor, tensor, tensor]:
    """The fields of a `SequenceSlice`. Those used in addresses are int64."""
    fields = slices + index * FIELDS
    row, kv_start = tl.load(fields).to(tl.int64), tl.load(fields + KV_START).to(tl.int64)
    source, target = tl.load(fields + 4).to(tl.int64), tl.load(fields + 5).to(tl.int64)
    return row, tl.load(fields + 1), kv_start, tl.load(fields + 3), source, target


@triton.jit
def load_first_state(
    states: tensor, slices: tensor, first: tensor, stop: tensor, STRIDE: constexpr
) -> tensor:
    """The state before one sequence's slices, which each hand theirs to the next in registers.

    An earlier pass wrote it, so this may come before `pdl_wait`.
    """
    _, _, _, past, source, _ = load_slice(slices, first)
    return tl.load(states + source * STRIDE, (past > 0) & (first < stop), 0.0)


def window_args(window: TileWindow) -> tuple[Tensor, int, int, int, int]:
    """The arguments of `window_tiles`."""
    return window.tiling.first_tile, window.experts.start, window.experts.stop, window.skip, window.tiles


@triton.jit
def window_tiles(
    first_tile: tensor, first: tensor, last: tensor, skip: tensor, tiles: tensor
) -> tuple[tensor, tensor]:
    """A window's first tile, and how many tiles it actually has."""
    start = tl.load(first_tile + first) + skip
    return start, tl.minimum(tiles, tl.load(first_tile + last) - start)
