"""The indexer of MiniMax sparse attention, in which each head selects blocks by their best keys."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu.attention.indexer import NO_INDEX, find_threshold
from headrace.kernels.gpu.attention.kv_store import follow
from headrace.kernels.gpu.context import GpuContext
from headrace.kernels.gpu.indexing import load_slice
from headrace.kernels.gpu.launcher import cdiv, kernel, next_pow2, pdl_wait
from headrace.kernels.gpu.topk import LOWEST, sortable
from headrace.kernels.operands import MAX_GEMV_TOKENS, KVTensor, SliceTable

SCORES = 256  # per step of `list_blocks_kernel`


def select_by_head(
    ctx: GpuContext, q: Tensor, keys: KVTensor, local: int, slices: SliceTable, workspace: Tensor, out: Tensor
) -> None:
    (tokens, heads, size), (rows, _, blocks), (top_k, block) = q.shape, workspace.shape, out.shape[2:]
    tile = max(1, (16 if slices.longest <= MAX_GEMV_TOKENS else 64) // next_pow2(heads))
    longest, sequences = min(rows, slices.longest), len(slices.table)
    parts = min(blocks, cdiv(4 * ctx.gpu.processors, cdiv(longest, tile)))
    for first in range(0, tokens, rows):
        common = workspace, blocks, slices.table, first, first + rows, heads, block, top_k, local
        block_maxima_kernel[cdiv(longest, tile), sequences, parts](
            q, keys.values, keys.anchor, *common, next_pow2(heads), size, max(16, next_pow2(size)), tile,
            stages=2,
        )  # fmt: skip
        list_blocks_kernel[longest, sequences, heads](out, *common, next_pow2(top_k), SCORES)


@kernel(varying=["stride", "first", "last"], unaligned=["slices"])
def block_maxima_kernel(
    queries: tensor, keys: tensor, anchor: tl.tuple,
    scores: tensor, stride: tensor, slices: tensor, first: tensor, last: tensor,
    HEADS: constexpr, BLOCK: constexpr, TOP_K: constexpr, LOCAL: constexpr,
    HEAD_LANES: constexpr, SIZE: constexpr, LANES: constexpr, TOKENS: constexpr,
) -> None:  # fmt: skip
    """Scores batch rows first..last as sortable integers. Grid: token tiles, slices, splits of the blocks."""
    pdl_wait()
    row, count, kv_start, past, _, _ = load_slice(slices, tl.program_id(1))
    start, stop = tl.maximum(row, first) + tl.program_id(0) * TOKENS, tl.minimum(row + count, last)
    seen = tl.cdiv((past + tl.minimum(start + TOKENS, stop) - row).to(tl.int32), BLOCK)
    if start >= stop or seen <= TOP_K:
        return
    pair, lane = tl.arange(0, TOKENS * HEAD_LANES), tl.arange(0, LANES)[None, :]
    token, head = start + pair // HEAD_LANES, pair % HEAD_LANES
    valid = (token < stop) & (head < HEADS)
    q = tl.load(queries + (token * HEADS + head)[:, None] * SIZE + lane, valid[:, None] & (lane < SIZE), 0.0)
    keys = follow(keys, anchor) + (kv_start + tl.arange(0, BLOCK)[:, None]) * SIZE + lane
    scores += ((token - first) * HEADS + head) * stride
    for block in range(tl.program_id(2), seen - LOCAL, tl.num_programs(2)):
        k = tl.load(keys + block * (BLOCK * SIZE), lane < SIZE, 0.0)
        tl.store(scores + block, sortable(tl.max(tl.dot(q, tl.trans(k)), 1)), valid)


@kernel(varying=["stride", "first", "last"], unaligned=["slices"])
def list_blocks_kernel(
    out: tensor, scores: tensor, stride: tensor, slices: tensor, first: tensor, last: tensor,
    HEADS: constexpr, BLOCK: constexpr, TOP_K: constexpr, LOCAL: constexpr, LANES: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens of the longest slice, slices, heads. If all blocks win, none need have a score."""
    pdl_wait()
    row, length, kv_start, past, _, _ = load_slice(slices, tl.program_id(1))
    query, head = tl.maximum(row, first) + tl.program_id(0), tl.program_id(2)
    if query >= tl.minimum(row + length, last):
        return
    scores += ((query - first) * HEADS + head) * stride
    tokens = (past + query - row + 1).to(tl.int32)
    count = tl.maximum(tl.cdiv(tokens, BLOCK) - LOCAL, 0)
    low, high, places = find_threshold((scores, scores, count), 0, 0, TOP_K - LOCAL, STEP)
    place, blocks, listed = tl.arange(0, LANES)[:, None], tl.zeros((LANES, 1), tl.int32), 0
    for at in range(0, count, STEP):
        index = at + tl.arange(0, STEP)
        rank = tl.load(scores + index, index < count, LOWEST)
        tied = ((index < count) & (rank >= low) & (rank <= high)).to(tl.int32)
        wins = ((index < count) & (rank > high) | (tied > 0) & (tl.cumsum(tied, 0) <= places)).to(tl.int32)
        is_here = (listed + tl.cumsum(wins, 0) - 1)[None, :] == place
        blocks += tl.sum(tl.where(is_here, (index * wins)[None, :], 0), 1, keep_dims=True)
        listed, places = listed + tl.sum(wins, 0), places - tl.sum(tied, 0)
    member = tl.arange(0, BLOCK)[None, :]
    position = tl.where(place < listed, blocks, count + place - listed) * BLOCK + member
    out += ((query * HEADS + head) * TOP_K + place) * BLOCK + member
    tl.store(out, tl.where(position < tokens, kv_start + position, NO_INDEX), place < TOP_K)
