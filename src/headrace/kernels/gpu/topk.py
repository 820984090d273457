"""The part of sampling that reads a whole vocabulary: finding its highest logits."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu.attention.indexer import LOWEST, ranked
from headrace.kernels.gpu.launcher import blocks, kernel, lanes, take_turn
from headrace.kernels.operands import LOGIT_BLOCK
from headrace.kernels.reference import RowKernels


class CardLeaders(RowKernels):
    def block_max(self, x: Tensor, out: Tensor) -> None:
        peaks[blocks(out.shape[1], 8), x.shape[0]](x, out, x.shape[1], LOGIT_BLOCK, 8)

    def topk(self, x: Tensor, peaks: Tensor, ids: Tensor, out: Tensor) -> None:
        count = ids.shape[1]
        leaders[(len(x),)](
            x, peaks, ids, out, x.shape[1], LOGIT_BLOCK, lanes(max(count, peaks.shape[1])), count, warps=8
        )


@kernel()
def peaks(x: tensor, out: tensor, WIDTH: constexpr, SIZE: constexpr, COUNT: constexpr) -> None:
    """Grid: blocks of stretches, rows."""
    take_turn()
    row, stretch = tl.program_id(1), tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    column = stretch[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    values = tl.load(x + row * WIDTH + tl.minimum(column, WIDTH - 1))
    peak = tl.max(values, 1) + tl.sum(values * 0, 1)  # a maximum alone would pass over NaN
    tl.store(out + row * tl.cdiv(WIDTH, SIZE) + stretch, peak, stretch * SIZE < WIDTH)


@triton.jit
def list_highest(values: tensor, real: tensor, names: tensor, out: tensor, COUNT: constexpr) -> None:
    """Write the `names` of so many, in their order. Ties go to the earlier."""
    rank, low, high = (
        tl.where(real, ranked(values), LOWEST),
        tl.full((), LOWEST, tl.int32),
        tl.max(ranked(values), 0),
    )
    reached = tl.full((), values.shape[0], tl.int32)
    while (reached > COUNT) & (low < high):
        middle = (low | high) - ((low ^ high) >> 1)  # rounded up
        above = tl.sum((rank >= middle).to(tl.int32), 0)
        if above >= COUNT:
            low, reached = middle, above
        else:
            high = middle - 1
    tied, places = rank == low, COUNT - tl.sum((rank > low).to(tl.int32), 0)
    wins = (rank > low) | tied & (tl.cumsum(tied.to(tl.int32), 0) <= places)
    tl.debug_barrier()
    tl.store(out + tl.cumsum(wins.to(tl.int32), 0) - 1, names, wins)
    tl.debug_barrier()


@kernel()
def leaders(
    x: tensor, peaks: tensor, ids: tensor, out: tensor,
    WIDTH: constexpr, SIZE: constexpr, LANES: constexpr, COUNT: constexpr,
) -> None:  # fmt: skip
    """Grid: rows. The highest values are all in as many stretches, which are those with the highest peaks."""
    take_turn()
    STRETCHES: constexpr = (WIDTH + SIZE - 1) // SIZE
    row, stretch, place = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, COUNT)
    x, ids = x + row * WIDTH, ids + row * COUNT
    peak = tl.load(peaks + row * STRETCHES + stretch, stretch < STRETCHES, 0.0)
    list_highest(peak, stretch < STRETCHES, stretch, ids, COUNT)
    column = tl.reshape(tl.load(ids + place)[:, None] * SIZE + tl.arange(0, SIZE)[None, :], (COUNT * SIZE,))
    list_highest(tl.load(x + column, column < WIDTH, 0.0), column < WIDTH, column, ids, COUNT)
    chosen = tl.load(ids + place)
    tl.store(out + row * COUNT + place, tl.load(x + chosen, chosen < WIDTH) + tl.sum(peak * 0, 0))
