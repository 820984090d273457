"""Choosing the blocks of tokens that each query attends to.

Scores for every query and block would not fit, so a slab of queries is scored, and then chosen for.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu.launcher import blocks, kernel, lanes, take_turn
from headrace.kernels.gpu.slices import read_span
from headrace.kernels.gpu.tiles import GpuSpec
from headrace.kernels.operands import MAX_GEMV_TOKENS, SCORE_ALIGNMENT, CompressedKV, Shortlist, SliceTable
from headrace.kernels.reference import SparseKernels

NO_INDEX = tl.constexpr(operands.NO_INDEX)
LOWEST, HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)
KEYS, SCORES = 64, 2048  # that `score` and `select` take at a time


class CardIndexer(SparseKernels):
    gpu: GpuSpec

    def pool_keys(
        self, keys: Tensor, biases: Tensor | None, block: int, spans: SliceTable, out: Tensor, starts: Tensor
    ) -> None:
        size = out.shape[1]
        pool[spans.longest, len(spans.table)](
            keys, biases, out, starts, spans.table, keys.stride(0), out.stride(0),
            block, lanes(block), size, lanes(size), warps=1,
        )  # fmt: skip

    def select_blocks(
        self,
        q: Tensor,
        weights: Tensor | None,
        keys: CompressedKV,
        whole: bool,
        shortlist: Shortlist | None,
        spans: SliceTable,
        room: Tensor,
        out: Tensor,
    ) -> None:
        (tokens, heads, size), (cells, block), sequences = q.shape, keys, len(spans.table)
        stride, few = (
            blocks(len(cells) + 1, block * SCORE_ALIGNMENT) * SCORE_ALIGNMENT,
            spans.longest <= MAX_GEMV_TOKENS,
        )
        tile, rows = max(1, (16 if few else 128) // lanes(heads)), min(len(room) // stride, tokens)
        longest, members = min(rows, spans.longest), block if whole else 1
        parts = min(blocks(stride, KEYS), blocks(4 * self.gpu.processors, blocks(longest, tile)))
        groups, group, new = shortlist or (None, 0, False)
        uncontested, most = out.shape[1] // members, 0 if groups is None else groups.shape[1]
        lists = [(out, None if new else groups, members, 0)]
        if groups is not None and new:
            uncontested = min(uncontested, most * group)
            lists.append((groups, None, 1, group))
        for first in range(0, tokens, rows):
            slab = room, stride, spans.table, first, first + rows, block
            score[blocks(longest, tile), sequences, parts](
                q, weights, cells, *slab, uncontested, cells.stride(0),
                heads, lanes(heads), size, max(16, lanes(size)), tile, KEYS,
            )  # fmt: skip
            for target, among, listed, grouped in lists:
                bounds = (0, 0, 0) if among is None else (among.stride(0), most, group)
                select[longest, sequences](
                    target, among, *slab, *bounds, grouped, listed, target.stride(0), target.shape[1],
                    lanes(target.shape[1]), SCORES * (4 if few else 1), warps=16 if few else 4,
                )  # fmt: skip


@kernel(unaligned=["spans"])
def pool(
    keys: tensor, biases: tensor, out: tensor, starts: tensor, spans: tensor,
    STRIDE: constexpr, OUT_STRIDE: constexpr, BLOCK: constexpr, MEMBERS: constexpr,
    SIZE: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens of the longest span, spans."""
    take_turn()
    row, count, cell, past, _, _ = read_span(spans, tl.program_id(1))
    token, member, lane = tl.program_id(0), tl.arange(0, MEMBERS)[:, None], tl.arange(0, LANES)[None, :]
    if token >= count:
        return
    start = (past + token) // BLOCK * BLOCK
    inside = (member < BLOCK) & (lane < SIZE) & (past + token == start + BLOCK - 1)
    keys += (cell + start + member) * STRIDE + lane
    logit = tl.where(member < BLOCK, tl.zeros((MEMBERS, LANES), tl.float32), float("-inf"))
    if biases is not None:
        logit += tl.load(keys + SIZE, inside, 0.0) + tl.load(biases + member * SIZE + lane, inside, 0.0)
    share = tl.exp(logit - tl.max(logit, 0, keep_dims=True))
    total = tl.sum(share * tl.load(keys, inside, 0.0), 0, keep_dims=True) / tl.sum(share, 0, keep_dims=True)
    tl.store(out + (row + token) * OUT_STRIDE + lane, total, lane < SIZE)
    tl.store(starts + row + token, start)


@triton.jit
def ranked(values: tensor) -> tensor:
    """Integers in the same order, all above `LOWEST`."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & HIGHEST), bits)


@kernel(varying=["first", "last"], unaligned=["spans"])
def score(
    queries: tensor, weights: tensor, keys: tensor,
    scores: tensor, stride: tensor, spans: tensor, first: tensor, last: tensor,
    BLOCK: constexpr, UNCONTESTED: constexpr, KEY_STRIDE: constexpr, HEADS: constexpr, HEAD_LANES: constexpr,
    SIZE: constexpr, LANES: constexpr, TOKENS: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """Rows first..last of the batch, as integers of the same order.

    Grid: tiles of the longest span, spans, parts of the keys.
    """
    take_turn()
    row, count, cell, past, _, _ = read_span(spans, tl.program_id(1))
    start, stop = tl.maximum(row, first) + tl.program_id(0) * TOKENS, tl.minimum(row + count, last)
    seen = (past + tl.minimum(start + TOKENS, stop) - row).to(tl.int32) // BLOCK
    if start >= stop or seen <= UNCONTESTED:
        return
    pair, lane = tl.arange(0, TOKENS * HEAD_LANES)[:, None], tl.arange(0, LANES)[None, :]
    token, head = start + pair // HEAD_LANES, pair % HEAD_LANES
    real = (token < stop) & (head < HEADS)
    q = tl.trans(tl.load(queries + (token * HEADS + head) * SIZE + lane, real & (lane < SIZE), 0.0))
    weight = 1.0 if weights is None else tl.trans(tl.load(weights + token * HEADS + head, real, 0.0))
    own = start + tl.arange(0, TOKENS)[None, :]
    for at in range(tl.program_id(2) * KEYS, seen, tl.num_programs(2) * KEYS):
        block = at + tl.arange(0, KEYS)[:, None]
        place = (cell + block * BLOCK) * KEY_STRIDE
        by_head = tl.dot(tl.load(keys + place + lane, (block < seen) & (lane < SIZE), 0.0), q)
        total = tl.sum(tl.reshape(tl.maximum(by_head, 0.0) * weight, (KEYS, TOKENS, HEAD_LANES)), 2)
        tl.store(scores + (own - first) * stride + block, ranked(total), (block < seen) & (own < stop))


@triton.jit
def contenders_at(
    field: tl.tuple, index: tensor, AMONG: constexpr, GROUPED: constexpr
) -> tuple[tensor, tensor]:
    """Which they are, and their scores: blocks, those in some groups of `AMONG`, or groups of `GROUPED`."""
    scores, groups, count = field
    if GROUPED:
        rank = tl.where(index == count - 1, HIGHEST, LOWEST)
        for member in tl.static_range(GROUPED):
            rank = tl.maximum(rank, tl.load(scores + index * GROUPED + member, index < count - 1, LOWEST))
        which = index
    else:
        which = tl.load(groups + index // AMONG, index < count, 0) * AMONG + index % AMONG if AMONG else index
        rank = tl.load(scores + which, index < count, LOWEST)
    return which, rank


@triton.jit
def last_place(
    field: tl.tuple, AMONG: constexpr, GROUPED: constexpr, CHOSEN: constexpr, STEP: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Bisects, at most 32 times. All scores above `high` win, and so do the first `places` from `low` up."""
    low, high = tl.full((), LOWEST, tl.int32), tl.full((), HIGHEST, tl.int32)
    places, contenders = tl.full((), CHOSEN, tl.int32), field[2]
    while (contenders > CHOSEN) & (low < high):
        middle, reach = (low | high) - ((low ^ high) >> 1), tl.zeros((STEP,), tl.int32)  # rounded up
        for at in range(0, field[2], STEP):
            _, rank = contenders_at(field, at + tl.arange(0, STEP), AMONG, GROUPED)
            reach += (rank >= middle).to(tl.int32)
        reached = tl.sum(reach, 0)
        if reached >= CHOSEN:
            low, contenders = middle, reached
        else:
            high, places = middle - 1, CHOSEN - reached
    return low, high, places


@kernel(varying=["first", "last"], unaligned=["spans"])
def select(
    out: tensor, groups: tensor, scores: tensor, stride: tensor, spans: tensor, first: tensor, last: tensor,
    BLOCK: constexpr, GROUPS_STRIDE: constexpr, GROUPS: constexpr, AMONG: constexpr, GROUPED: constexpr,
    MEMBERS: constexpr, OUT_STRIDE: constexpr, WIDTH: constexpr, SLOTS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Lists `MEMBERS` cells of each winner, or if they are groups, their numbers.

    Grid: tokens of the longest span, spans. Where all win, their scores may be anything.
    """
    take_turn()
    row, length, cell, past, _, _ = read_span(spans, tl.program_id(1))
    own = tl.maximum(row, first) + tl.program_id(0)
    if own >= tl.minimum(row + length, last):
        return
    scores, out, cell = scores + (own - first) * stride, out + own * OUT_STRIDE, cell.to(tl.int32)
    tokens = (past + own - row + 1).to(tl.int32)
    count, listed = tokens // BLOCK, 0
    if GROUPED:
        count = tl.cdiv(count, GROUPED)
    if AMONG:  # only the latest group is not full, and it is always on the list
        count -= tl.maximum(tl.cdiv(count, AMONG) - GROUPS, 0) * AMONG
    field = scores, groups + own * GROUPS_STRIDE if AMONG else scores, count
    low, high, places = last_place(field, AMONG, GROUPED, WIDTH // MEMBERS, STEP)
    for at in range(0, count, STEP):
        index = at + tl.arange(0, STEP)
        which, rank = contenders_at(field, index, AMONG, GROUPED)
        tied = ((index < count) & (rank >= low) & (rank <= high)).to(tl.int32)
        wins = (index < count) & (rank > high) | (tied > 0) & (tl.cumsum(tied, 0) <= places)
        place = listed + tl.cumsum(wins.to(tl.int32), 0) - 1
        for member in tl.static_range(MEMBERS):
            tl.store(
                out + place * MEMBERS + member, which if GROUPED else cell + which * BLOCK + member, wins
            )
        listed, places = listed + tl.sum(wins.to(tl.int32), 0), places - tl.sum(tied, 0)
    slot = tl.arange(0, SLOTS)
    position = (tokens // MEMBERS - listed) * MEMBERS + slot  # in the unfinished block
    rest = tl.where(position < tokens, cell + position, NO_INDEX)
    tl.store(out + slot, rest, (slot >= listed * MEMBERS) & (slot < WIDTH))
