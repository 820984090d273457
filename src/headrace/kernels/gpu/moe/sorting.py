"""Sorting tokens by expert, into tiles. No atomics, no host."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu.launcher import blocks, kernel, lanes, take_turn
from headrace.kernels.operands import MAX_GEMV_TOKENS, ExpertTiling
from headrace.kernels.reference import RoutingKernels


class CardSorting(RoutingKernels):
    def mask_padding(self, experts: Tensor, cells: Tensor) -> None:
        dismiss[(blocks(experts.numel(), 256),)](experts, cells, experts.numel(), experts.shape[1], 256)

    def sort(self, experts: Tensor, out: ExpertTiling) -> None:
        spec, step = out.counts.numel(), 4096
        tables = out.first_tile, out.expert_of_tile, out.token_of_row, out.row_of_pair
        if out.tile_rows == 1:
            shape = experts.shape[1], lanes(MAX_GEMV_TOKENS * experts.shape[1]), 64
            sort_few[(blocks(spec + 1, 64),)](experts, experts.numel(), spec, out.counts, *tables, *shape)
            return
        count[(spec,)](experts, experts.numel(), out.counts, step, warps=8)
        place[(spec,)](
            experts, experts.numel(), out.counts, out.tile_rows, *tables,
            experts.shape[1], lanes(spec), step, warps=8,
        )  # fmt: skip


@kernel(varying=["pairs"], unaligned=["cells"])
def dismiss(experts: tensor, cells: tensor, pairs: tensor, TOP_K: constexpr, STEP: constexpr) -> None:
    """Grid: steps."""
    take_turn()
    pair = tl.program_id(0) * STEP + tl.arange(0, STEP)
    tl.store(experts + pair, -1, tl.load(cells + pair // TOP_K, pair < pairs, 0) < 0)


@kernel(varying=["pairs"])
def sort_few(
    experts: tensor, pairs: tensor, spec: tensor, counts: tensor,
    first_tile: tensor, expert_of_tile: tensor, token_of_row: tensor, row_of_pair: tensor,
    TOP_K: constexpr, PAIRS: constexpr, EXPERTS: constexpr,
) -> None:  # fmt: skip
    """`count` and `place` in one, for a few pairs that have a tile each. Grid: blocks of experts."""
    take_turn()
    pair, expert = tl.arange(0, PAIRS), tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)
    chosen = tl.load(experts + pair, pair < pairs, -1)
    real, theirs = chosen >= 0, tl.where(chosen >= 0, chosen, spec + 1)[None, :]
    tl.store(counts + expert, tl.sum((theirs == expert[:, None]).to(tl.int32), 1), expert < spec)
    tl.store(first_tile + expert, tl.sum((theirs < expert[:, None]).to(tl.int32), 1), expert <= spec)
    if tl.program_id(0) == 0:
        row = tl.sum((theirs * PAIRS + pair[None, :] < (chosen * PAIRS + pair)[:, None]).to(tl.int32), 1)
        tl.store(row_of_pair + pair, tl.where(real, row, -1), pair < pairs)
        tl.store(expert_of_tile + row, chosen, real)
        tl.store(token_of_row + row, pair // TOP_K, real)


@kernel(varying=["pairs"])
def count(experts: tensor, pairs: tensor, counts: tensor, STEP: constexpr) -> None:
    """Grid: experts."""
    take_turn()
    found = tl.zeros((STEP,), tl.int32)
    for start in range(0, pairs, STEP):
        pair = start + tl.arange(0, STEP)
        found += (tl.load(experts + pair, pair < pairs, -1) == tl.program_id(0)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(found, 0))


@kernel(varying=["pairs", "tile_rows"])
def place(
    experts: tensor, pairs: tensor, counts: tensor, tile_rows: tensor,
    first_tile: tensor, expert_of_tile: tensor, token_of_row: tensor, row_of_pair: tensor,
    TOP_K: constexpr, LANES: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: experts. Each finds its own pairs, in order. `STEP` is at least a tile."""
    take_turn()
    expert = tl.program_id(0)
    earlier = tl.arange(0, LANES)
    first = tl.sum(tl.cdiv(tl.load(counts + earlier, earlier < expert, 0), tile_rows), 0)
    last = first + tl.cdiv(tl.load(counts + expert), tile_rows)
    tl.store(first_tile + expert, first, expert == 0)
    tl.store(first_tile + expert + 1, last)
    step = tl.arange(0, STEP)
    for tile in range(first, last, STEP):
        tl.store(expert_of_tile + tile + step, expert, tile + step < last)
    next_row = first * tile_rows
    for start in range(0, pairs, STEP):
        pair = start + step
        chosen = tl.load(experts + pair, pair < pairs, -1)
        tl.store(row_of_pair + pair, -1, (chosen < 0) & (pair < pairs) & (expert == 0))  # padding
        mine = (chosen == expert).to(tl.int32)
        row = next_row + tl.cumsum(mine, 0) - 1
        tl.store(row_of_pair + pair, row, mine == 1)
        tl.store(token_of_row + row, pair // TOP_K, mine == 1)
        next_row += tl.sum(mine, 0)
    tl.store(token_of_row + next_row + step, -1, next_row + step < last * tile_rows)
