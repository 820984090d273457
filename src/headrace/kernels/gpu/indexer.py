"""Choosing the blocks of tokens that each query attends to.

Scores for every query and block would not fit, so a slab of queries is scored, and then chosen for.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu.kernel import blocks, kernel, lanes, take_turn
from headrace.kernels.gpu.spans import read_span
from headrace.kernels.gpu.tiles import Card
from headrace.kernels.operands import FEW_TOKENS, SCORES_STEP, Spans
from headrace.kernels.reference import SparseKernels

NOWHERE = tl.constexpr(operands.NOWHERE)
KEYS, SCORES = 64, 2048  # that `score` and `select` take at a time


class CardIndexer(SparseKernels):
    card: Card

    def pool(self, keys: Tensor, block: int, spans: Spans, out: Tensor, starts: Tensor) -> None:
        size = out.shape[1]
        pool[spans.longest, len(spans.table)](
            keys, out, starts, spans.table, keys.stride(0), out.stride(0), block, size, lanes(size), warps=1
        )

    def choose(self, q: Tensor, keys: Tensor, block: int, spans: Spans, room: Tensor, out: Tensor) -> None:
        (tokens, heads, size), width, sequences = q.shape, out.shape[1], len(spans.table)
        stride, few = blocks(len(keys), block * SCORES_STEP) * SCORES_STEP, spans.longest <= FEW_TOKENS
        tile, rows = max(1, (16 if few else 128) // lanes(heads)), min(len(room) // stride, tokens)
        longest = min(rows, spans.longest)
        parts = min(blocks(stride, KEYS), blocks(4 * self.card.processors, blocks(longest, tile)))
        for first in range(0, tokens, rows):
            slab = room, stride, spans.table, first, first + rows, block, width // block
            score[blocks(longest, tile), sequences, parts](
                q, keys, *slab, keys.stride(0), heads, lanes(heads), size, max(16, lanes(size)), tile, KEYS
            )
            select[longest, sequences](
                out, *slab, lanes(width), SCORES * (4 if few else 1), warps=16 if few else 4
            )


@kernel(unaligned=["spans"])
def pool(
    keys: tensor, out: tensor, starts: tensor, spans: tensor,
    STRIDE: constexpr, OUT_STRIDE: constexpr, BLOCK: constexpr, SIZE: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens of the longest span, spans."""
    take_turn()
    row, count, cell, past, _, _ = read_span(spans, tl.program_id(1))
    token, lane = tl.program_id(0), tl.arange(0, LANES)
    if token >= count:
        return
    start, total = (past + token) // BLOCK * BLOCK, tl.zeros((LANES,), tl.float32)
    if past + token == start + BLOCK - 1:
        for member in tl.static_range(BLOCK):
            total += tl.load(keys + (cell + start + member) * STRIDE + lane, lane < SIZE, 0.0)
    tl.store(out + (row + token) * OUT_STRIDE + lane, total / BLOCK, lane < SIZE)
    tl.store(starts + row + token, start)


@kernel(varying=["first", "last"], unaligned=["spans"])
def score(
    queries: tensor, keys: tensor, scores: tensor, stride: tensor, spans: tensor, first: tensor, last: tensor,
    BLOCK: constexpr, CHOSEN: constexpr, KEY_STRIDE: constexpr, HEADS: constexpr, HEAD_LANES: constexpr,
    SIZE: constexpr, LANES: constexpr, TOKENS: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """Rows first..last of the batch, as integers of the same order.

    Grid: tiles of the longest span, spans, parts of the keys.
    """
    take_turn()
    row, count, cell, past, _, _ = read_span(spans, tl.program_id(1))
    start, stop = tl.maximum(row, first) + tl.program_id(0) * TOKENS, tl.minimum(row + count, last)
    seen = (past + tl.minimum(start + TOKENS, stop) - row).to(tl.int32) // BLOCK
    if start >= stop or seen <= CHOSEN:
        return
    pair, lane = tl.arange(0, TOKENS * HEAD_LANES)[:, None], tl.arange(0, LANES)[None, :]
    token, head = start + pair // HEAD_LANES, pair % HEAD_LANES
    real = (token < stop) & (head < HEADS)
    q = tl.trans(tl.load(queries + (token * HEADS + head) * SIZE + lane, real & (lane < SIZE), 0.0))
    own = start + tl.arange(0, TOKENS)[None, :]
    for at in range(tl.program_id(2) * KEYS, seen, tl.num_programs(2) * KEYS):
        block = at + tl.arange(0, KEYS)[:, None]
        place = (cell + block * BLOCK + BLOCK - 1) * KEY_STRIDE
        by_head = tl.dot(tl.load(keys + place + lane, (block < seen) & (lane < SIZE), 0.0), q)
        total = tl.sum(tl.reshape(tl.where(by_head > 0, by_head, 0.0), (KEYS, TOKENS, HEAD_LANES)), 2)
        rank = total.to(tl.int32, bitcast=True)
        tl.store(scores + (own - first) * stride + block, rank, (block < seen) & (own < stop))


@triton.jit
def last_place(
    scores: tensor, count: tensor, CHOSEN: constexpr, STEP: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Bisects, at most 32 times. All scores above `high` win, and so do the first `places` from `low` up."""
    low, high = tl.full((), -(2**31), tl.int32), tl.full((), 2**31 - 1, tl.int32)
    places, contenders = tl.full((), CHOSEN, tl.int32), count
    while (contenders > CHOSEN) & (low < high):
        middle, reach = (low | high) - ((low ^ high) >> 1), tl.zeros((STEP,), tl.int32)  # rounded up
        for at in range(0, count, STEP):
            block = at + tl.arange(0, STEP)
            reach += (tl.load(scores + block, block < count, -(2**31)) >= middle).to(tl.int32)
        reached = tl.sum(reach, 0)
        if reached >= CHOSEN:
            low, contenders = middle, reached
        else:
            high, places = middle - 1, CHOSEN - reached
    return low, high, places


@kernel(varying=["first", "last"], unaligned=["spans"])
def select(
    out: tensor, scores: tensor, stride: tensor, spans: tensor, first: tensor, last: tensor,
    BLOCK: constexpr, CHOSEN: constexpr, SLOTS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens of the longest span, spans. Where all blocks win, their scores may be anything."""
    take_turn()
    WIDTH: constexpr = CHOSEN * BLOCK + BLOCK - 1
    row, count, cell, past, _, _ = read_span(spans, tl.program_id(1))
    own = tl.maximum(row, first) + tl.program_id(0)
    if own >= tl.minimum(row + count, last):
        return
    scores, out, cell = scores + (own - first) * stride, out + own * WIDTH, cell.to(tl.int32)
    tokens = (past + own - row + 1).to(tl.int32)
    seen, listed = tokens // BLOCK, 0
    low, high, places = last_place(scores, seen, CHOSEN, STEP)
    for at in range(0, seen, STEP):
        block = at + tl.arange(0, STEP)
        rank = tl.load(scores + block, block < seen, 0)
        tied = ((block < seen) & (rank >= low) & (rank <= high)).to(tl.int32)
        wins = (block < seen) & (rank > high) | (tied > 0) & (tl.cumsum(tied, 0) <= places)
        place = listed + tl.cumsum(wins.to(tl.int32), 0) - 1
        for member in tl.static_range(BLOCK):
            tl.store(out + place * BLOCK + member, cell + block * BLOCK + member, wins)
        listed, places = listed + tl.sum(wins.to(tl.int32), 0), places - tl.sum(tied, 0)
    slot = tl.arange(0, SLOTS)
    position = (seen - listed) * BLOCK + slot
    rest = tl.where(position < tokens, cell + position, NOWHERE)
    tl.store(out + slot, rest, (slot >= listed * BLOCK) & (slot < WIDTH))
