"""Top-k logits: the part of sampling that reads the whole vocabulary."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu.launcher import cdiv, kernel, next_pow2, pdl_wait
from headrace.kernels.operands import LOGIT_BLOCK

LOWEST, HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


def block_max(x: Tensor, out: Tensor) -> None:
    block_max_kernel[cdiv(out.shape[1], 8), x.shape[0]](x, out, x.shape[1], LOGIT_BLOCK, 8)


def topk(x: Tensor, maxima: Tensor, ids: Tensor, out: Tensor) -> None:
    count = ids.shape[1]
    topk_kernel[(len(x),)](
        x, maxima, ids, out, x.shape[1], LOGIT_BLOCK, next_pow2(max(count, maxima.shape[1])), count, warps=8
    )


@kernel()
def block_max_kernel(x: tensor, out: tensor, WIDTH: constexpr, SIZE: constexpr, COUNT: constexpr) -> None:
    """Grid: groups of `COUNT` blocks, rows."""
    pdl_wait()
    row, block = tl.program_id(1), tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    column = block[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    values = tl.load(x + row * WIDTH + tl.minimum(column, WIDTH - 1))
    maximum = tl.max(values, 1) + tl.sum(values * 0, 1)  # the maximum alone would ignore NaN
    tl.store(out + row * tl.cdiv(WIDTH, SIZE) + block, maximum, block * SIZE < WIDTH)


@triton.jit
def store_top_ids(values: tensor, valid: tensor, ids: tensor, out: tensor, COUNT: constexpr) -> None:
    """Stores the `ids` of the `COUNT` largest values in order, by bisection. Ties go to the earlier."""
    rank = tl.where(valid, sortable(values), LOWEST)
    low, high = tl.full((), LOWEST, tl.int32), tl.max(sortable(values), 0)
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
    tl.store(out + tl.cumsum(wins.to(tl.int32), 0) - 1, ids, wins)
    tl.debug_barrier()


@kernel()
def topk_kernel(
    x: tensor, maxima: tensor, ids: tensor, out: tensor,
    WIDTH: constexpr, SIZE: constexpr, LANES: constexpr, COUNT: constexpr,
) -> None:  # fmt: skip
    """Grid: rows. The k largest values all lie in the k blocks with the largest maxima."""
    pdl_wait()
    BLOCKS: constexpr = (WIDTH + SIZE - 1) // SIZE
    row, block, place = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, COUNT)
    x, ids = x + row * WIDTH, ids + row * COUNT
    maximum = tl.load(maxima + row * BLOCKS + block, block < BLOCKS, 0.0)
    store_top_ids(maximum, block < BLOCKS, block, ids, COUNT)
    column = tl.reshape(tl.load(ids + place)[:, None] * SIZE + tl.arange(0, SIZE)[None, :], (COUNT * SIZE,))
    store_top_ids(tl.load(x + column, column < WIDTH, 0.0), column < WIDTH, column, ids, COUNT)
    selected = tl.load(ids + place)
    tl.store(out + row * COUNT + place, tl.load(x + selected, selected < WIDTH) + tl.sum(maximum * 0, 0))


@triton.jit
def sortable(values: tensor) -> tensor:
    """Maps floats to int32 in the same order, all above `LOWEST`."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & HIGHEST), bits)
