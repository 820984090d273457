"""The indexer of sparse attention, which selects the blocks of tokens that each query attends to.

Scores for every query and block would not fit in memory, so queries are scored and selected for in batches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu.attention.kv_store import follow
from headrace.kernels.gpu.context import GpuContext
from headrace.kernels.gpu.indexing import load_slice
from headrace.kernels.gpu.launcher import cdiv, kernel, next_pow2, pdl_wait
from headrace.kernels.gpu.topk import HIGHEST, LOWEST, sortable
from headrace.kernels.operands import (
    MAX_GEMV_TOKENS,
    SCORE_ALIGNMENT,
    CompressedKV,
    KVTensor,
    Shortlist,
    SliceTable,
)

NO_INDEX = tl.constexpr(operands.NO_INDEX)
KEYS, SCORES = 64, 2048  # blocks per step of `score_kernel` and of `select_kernel`


def pool_keys(
    keys: KVTensor, biases: Tensor | None, block: int, slices: SliceTable, positions: Tensor, out: Tensor,
    starts: Tensor,
) -> None:  # fmt: skip
    size = out.shape[1]
    pool_keys_kernel[slices.longest, len(slices.table)](
        keys.values, keys.anchor, biases, positions, out, starts, slices.table, keys.values.stride(0),
        out.stride(0), block, next_pow2(block), size, next_pow2(size), warps=1,
    )  # fmt: skip


def select_blocks(
    ctx: GpuContext,
    q: Tensor,
    weights: Tensor | None,
    keys: CompressedKV,
    whole: bool,
    shortlist: Shortlist | None,
    slices: SliceTable,
    workspace: Tensor,
    out: Tensor,
) -> None:
    (tokens, heads, size), (entries, block, anchor, most), sequences = q.shape, keys, len(slices.table)
    grows = anchor and q.is_cuda and torch.cuda.is_current_stream_capturing()  # before the graph is replayed
    stride = cdiv((most if grows else len(entries)) + 1, block * SCORE_ALIGNMENT) * SCORE_ALIGNMENT
    decode = slices.longest <= MAX_GEMV_TOKENS
    tile, rows = max(1, (16 if decode else 128) // next_pow2(heads)), min(len(workspace) // stride, tokens)
    longest, members = min(rows, slices.longest), block if whole else 1
    parts = min(cdiv(stride, KEYS), cdiv(4 * ctx.gpu.processors, cdiv(longest, tile)))
    groups, group, new = shortlist or (None, 0, False)
    min_blocks, max_groups = out.shape[1] // members, 0 if groups is None else groups.shape[1]
    lists = [(out, None if new else groups, members, 0)]
    if groups is not None and new:
        min_blocks = min(min_blocks, max_groups * group)
        lists.append((groups, None, 1, group))
    for first in range(0, tokens, rows):
        common = workspace, stride, slices.table, first, first + rows, block
        score_kernel[cdiv(longest, tile), sequences, parts](
            q, weights, entries, anchor, *common, min_blocks, entries.stride(0),
            heads, next_pow2(heads), size, max(16, next_pow2(size)), tile, KEYS,
        )  # fmt: skip
        for target, among, listed, grouped in lists:
            bounds = (0, 0, 0) if among is None else (among.stride(0), max_groups, group)
            select_kernel[longest, sequences](
                target, among, *common, *bounds, grouped, listed, target.stride(0), target.shape[1],
                next_pow2(target.shape[1]), SCORES * (4 if decode else 1), warps=16 if decode else 4,
            )  # fmt: skip


@kernel(unaligned=["positions", "slices"])
def pool_keys_kernel(
    keys: tensor, anchor: tl.tuple, biases: tensor, positions: tensor, out: tensor, starts: tensor,
    slices: tensor, STRIDE: constexpr, OUT_STRIDE: constexpr, BLOCK: constexpr, MEMBERS: constexpr,
    SIZE: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens of the longest slice, slices."""
    pdl_wait()
    row, count, kv_start, past, _, _ = load_slice(slices, tl.program_id(1))
    token, member, lane = tl.program_id(0), tl.arange(0, MEMBERS)[:, None], tl.arange(0, LANES)[None, :]
    if token >= count:
        return
    start = (past + token) // BLOCK * BLOCK
    inside = (member < BLOCK) & (lane < SIZE) & (past + token == start + BLOCK - 1)
    keys = follow(keys, anchor) + (kv_start + start + member) * STRIDE + lane
    logit = tl.where(member < BLOCK, tl.zeros((MEMBERS, LANES), tl.float32), float("-inf"))
    if biases is not None:
        logit += tl.load(keys + SIZE, inside, 0.0) + tl.load(biases + member * SIZE + lane, inside, 0.0)
    p = tl.exp(logit - tl.max(logit, 0, keep_dims=True))
    total = tl.sum(p * tl.load(keys, inside, 0.0), 0, keep_dims=True) / tl.sum(p, 0, keep_dims=True)
    tl.store(out + (row + token) * OUT_STRIDE + lane, total, lane < SIZE)
    tl.store(starts + row + token, tl.load(positions + row + token) - (past + token - start))


@kernel(varying=["first", "last"], unaligned=["slices"])
def score_kernel(
    queries: tensor, weights: tensor, keys: tensor, anchor: tl.tuple,
    scores: tensor, stride: tensor, slices: tensor, first: tensor, last: tensor,
    BLOCK: constexpr, MIN_BLOCKS: constexpr, KEY_STRIDE: constexpr, HEADS: constexpr, HEAD_LANES: constexpr,
    SIZE: constexpr, LANES: constexpr, TOKENS: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """Scores batch rows first..last as sortable integers. Grid: token tiles, slices, splits of the keys."""
    pdl_wait()
    row, count, kv_start, past, _, _ = load_slice(slices, tl.program_id(1))
    start, stop = tl.maximum(row, first) + tl.program_id(0) * TOKENS, tl.minimum(row + count, last)
    seen = (past + tl.minimum(start + TOKENS, stop) - row).to(tl.int32) // BLOCK
    if start >= stop or seen <= MIN_BLOCKS:
        return
    pair, lane = tl.arange(0, TOKENS * HEAD_LANES)[:, None], tl.arange(0, LANES)[None, :]
    token, head = start + pair // HEAD_LANES, pair % HEAD_LANES
    valid = (token < stop) & (head < HEADS)
    q = tl.trans(tl.load(queries + (token * HEADS + head) * SIZE + lane, valid & (lane < SIZE), 0.0))
    weight = 1.0 if weights is None else tl.trans(tl.load(weights + token * HEADS + head, valid, 0.0))
    keys, query = follow(keys, anchor), start + tl.arange(0, TOKENS)[None, :]
    for at in range(tl.program_id(2) * KEYS, seen, tl.num_programs(2) * KEYS):
        block = at + tl.arange(0, KEYS)[:, None]
        place = (kv_start + block * BLOCK) * KEY_STRIDE
        by_head = tl.dot(tl.load(keys + place + lane, (block < seen) & (lane < SIZE), 0.0), q)
        total = tl.sum(tl.reshape(tl.maximum(by_head, 0.0) * weight, (KEYS, TOKENS, HEAD_LANES)), 2)
        tl.store(scores + (query - first) * stride + block, sortable(total), (block < seen) & (query < stop))


@triton.jit
def load_candidates(
    candidates: tl.tuple, index: tensor, AMONG: constexpr, GROUPED: constexpr
) -> tuple[tensor, tensor]:
    """Ids and scores of candidates: all blocks, shortlisted groups of `AMONG`, or groups of `GROUPED`."""
    scores, groups, count = candidates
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
def find_threshold(
    candidates: tl.tuple, AMONG: constexpr, GROUPED: constexpr, TOP_K: constexpr, STEP: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Bisects in at most 32 rounds: all scores above `high` win, and the first `places` from `low` up."""
    low, high = tl.full((), LOWEST, tl.int32), tl.full((), HIGHEST, tl.int32)
    places, remaining = tl.full((), TOP_K, tl.int32), candidates[2]
    while (remaining > TOP_K) & (low < high):
        middle, reach = (low | high) - ((low ^ high) >> 1), tl.zeros((STEP,), tl.int32)  # rounded up
        for at in range(0, candidates[2], STEP):
            _, rank = load_candidates(candidates, at + tl.arange(0, STEP), AMONG, GROUPED)
            reach += (rank >= middle).to(tl.int32)
        reached = tl.sum(reach, 0)
        if reached >= TOP_K:
            low, remaining = middle, reached
        else:
            high, places = middle - 1, TOP_K - reached
    return low, high, places


@kernel(varying=["first", "last"], unaligned=["slices"])
def select_kernel(
    out: tensor, groups: tensor, scores: tensor, stride: tensor, slices: tensor, first: tensor, last: tensor,
    BLOCK: constexpr, GROUPS_STRIDE: constexpr, GROUPS: constexpr, AMONG: constexpr, GROUPED: constexpr,
    MEMBERS: constexpr, OUT_STRIDE: constexpr, WIDTH: constexpr, LANES: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Writes `MEMBERS` KV indices for each selected block, or the ids of the selected groups.

    Grid: tokens of the longest slice, slices. If all candidates are selected, their scores may be
    uninitialized.
    """
    pdl_wait()
    row, length, kv_start, past, _, _ = load_slice(slices, tl.program_id(1))
    query = tl.maximum(row, first) + tl.program_id(0)
    if query >= tl.minimum(row + length, last):
        return
    scores, out, kv_start = scores + (query - first) * stride, out + query * OUT_STRIDE, kv_start.to(tl.int32)
    tokens = (past + query - row + 1).to(tl.int32)
    count, listed = tokens // BLOCK, 0
    if GROUPED:
        count = tl.cdiv(count, GROUPED)
    if AMONG:  # only the latest group is partial, and it is always shortlisted
        count -= tl.maximum(tl.cdiv(count, AMONG) - GROUPS, 0) * AMONG
    candidates = scores, groups + query * GROUPS_STRIDE if AMONG else scores, count
    low, high, places = find_threshold(candidates, AMONG, GROUPED, WIDTH // MEMBERS, STEP)
    for at in range(0, count, STEP):
        index = at + tl.arange(0, STEP)
        which, rank = load_candidates(candidates, index, AMONG, GROUPED)
        tied = ((index < count) & (rank >= low) & (rank <= high)).to(tl.int32)
        wins = (index < count) & (rank > high) | (tied > 0) & (tl.cumsum(tied, 0) <= places)
        place = listed + tl.cumsum(wins.to(tl.int32), 0) - 1
        for member in tl.static_range(MEMBERS):
            tl.store(
                out + place * MEMBERS + member, which if GROUPED else kv_start + which * BLOCK + member, wins
            )
        listed, places = listed + tl.sum(wins.to(tl.int32), 0), places - tl.sum(tied, 0)
    lane = tl.arange(0, LANES)
    position = (tokens // MEMBERS - listed) * MEMBERS + lane  # in the partial block
    rest = tl.where(position < tokens, kv_start + position, NO_INDEX)
    tl.store(out + lane, rest, (lane >= listed * MEMBERS) & (lane < WIDTH))
