"""Causal flash attention over a ragged batch, with split-KV for decode and short prompts.

A tile's rows are the (token, query head) pairs of one KV head, so that even one decoded token fills a tile
and its keys are read once. Lengths are read from a table on the GPU, so a CUDA graph can replay the launch.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.attention import prefix
from headrace.kernels.gpu.attention.kv_store import QK, follow, load_q4
from headrace.kernels.gpu.context import GpuContext
from headrace.kernels.gpu.indexing import load_slice
from headrace.kernels.gpu.launcher import cdiv, kernel, next_pow2, pdl_wait
from headrace.kernels.operands import KV_QUANT_BLOCK, AttentionParams, KVTensor, SliceTable

MAX_SPLITS, MAX_PROMPT_SPLITS, MIN_SPLIT_KEYS = 128, 16, tl.constexpr(128)
LOG2_E = tl.constexpr(math.log2(math.e))


def attend(
    ctx: GpuContext,
    q: Tensor,
    keys: KVTensor,
    values: KVTensor,
    slices: SliceTable,
    params: AttentionParams,
    out: Tensor,
) -> None:
    seq = slices.sole
    blocks = list(prefix.key_blocks(seq)) if seq and prefix.supports(keys, values, params) else []
    if not (seq and blocks):
        _attend(ctx, q, keys, values, slices, params, out)
        return
    if not ctx.gpu.hopper and params.sinks is None:
        out[: seq.tokens] = prefix.attend_causal(q, keys.values, values.values, seq, params.scale)
        return
    tokens, heads, size = q.shape
    lse = q.new_empty(tokens, heads, dtype=torch.float32)
    _attend(ctx, q, keys, values, slices, params, out, skip=sum(map(len, blocks)), lse=lse)
    parts = prefix.attend(
        q[: seq.tokens], keys.values, values.values, blocks, params.scale, cudnn=ctx.gpu.hopper
    )
    for first, part, part_lse in parts:
        merge_prefix_kernel[(len(part),)](
            out[first:], lse[first:], part, part_lse, part_lse.stride(0),
            heads, size, next_pow2(heads), next_pow2(size),
        )  # fmt: skip


def attend_sliding_window(
    ctx: GpuContext,
    q: Tensor,
    new_kv: tuple[Tensor, Tensor],
    caches: tuple[Tensor, Tensor],
    slices: SliceTable,
    params: AttentionParams,
    out: Tensor,
) -> None:
    _attend(ctx, q, KVTensor(new_kv[0]), KVTensor(new_kv[1]), slices, params, out, caches=caches)


def _attend(
    ctx: GpuContext,
    q: Tensor,
    keys: KVTensor,
    values: KVTensor,
    slices: SliceTable,
    params: AttentionParams,
    out: Tensor,
    *,
    caches: tuple[Tensor, Tensor] | None = None,
    skip: int = 0,
    lse: Tensor | None = None,
) -> None:
    (_, heads, size), kv_heads, value_size = q.shape, values.values.shape[1], values.size
    group, head_lanes = heads // kv_heads, max(KV_QUANT_BLOCK, next_pow2(size + 1) // 2)
    rest_lanes = max(KV_QUANT_BLOCK, next_pow2(size - head_lanes)) if size > head_lanes else 0
    table = tiles.FEW_QUERIES if slices.longest * group <= 64 else tiles.ATTENTION[ctx.gpu.hopper]
    tile = table[min(most for most in table if most >= size)]
    # The accumulator must fit in registers, so wide values are divided among programs.
    value_lanes = (
        max(KV_QUANT_BLOCK, next_pow2(value_size)) if value_size <= 256 else math.gcd(value_size, 256)
    )
    across, columns = cdiv(slices.longest * group, tile.rows) * kv_heads, cdiv(value_size, value_lanes)
    # A few queries would leave most SMs idle, so the keys are split too.
    split_out, count = out, slices.table.shape[0]
    if params.window or lse is not None:
        splits = lanes = 1
    elif table is tiles.FEW_QUERIES:
        splits = lanes = min(MAX_SPLITS, next_pow2(cdiv(ctx.gpu.processors, next_pow2(across) * columns)))
    else:  # an SM has room for one such program, and a second wave would cost more than it gains
        lanes = MAX_PROMPT_SPLITS
        splits = max(1, min(lanes, ctx.gpu.processors // (across * count * columns)))
    if splits > 1:
        split_out = out.new_empty(*out.shape[:2], splits, value_size)
        lse = out.new_empty(*out.shape[:2], splits, dtype=torch.float32)
    attend_kernel[across, count, columns * splits](
        q, *keys, *values, *(caches or (None, None)), split_out, slices.table, *params, skip, lse, splits,
        caches[0].shape[1] if caches else 0, kv_heads, group, size, head_lanes, rest_lanes,
        value_size, values.stride, value_lanes, tile.rows, tile.step,
        warps=tile.warps, stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        merge_splits(split_out, lse, out, lanes)


def merge_splits(splits: Tensor, lses: Tensor | None, out: Tensor, lanes: int) -> None:
    """`splits` is [tokens, heads, at most `lanes`, size]."""
    tokens, heads, count, size = splits.shape
    merge_splits_kernel[tokens * heads, cdiv(size, 64)](splits, lses, out, count, size, lanes, 64)


@triton.jit
def load_kv(
    kv: tensor, scales: tensor, at: tensor, present: tensor,
    STRIDE: constexpr, SIZE: constexpr, KEYS: constexpr, LANES: constexpr,
) -> tensor:  # fmt: skip
    """Loads [KEYS, LANES] from element `at`, dequantized, with zeros past `SIZE` and where not `present`."""
    key, lane = tl.arange(0, KEYS)[:, None], tl.arange(0, LANES)[None, :]
    if kv.dtype.element_ty == tl.uint8:
        tile = load_q4(kv + at // 2 + key * (STRIDE // 2), lane, present & (lane < SIZE))
    else:
        tile = tl.load(kv + at + (key * STRIDE + lane), present & (lane < SIZE), 0)
    if scales is not None:
        run = tl.arange(0, LANES // QK)[None, :]
        scale = tl.load(scales + at // QK + (key * (STRIDE // QK) + run), present & (run < SIZE // QK), 0)
        runs = tl.reshape(tile.to(tl.float16), (KEYS, LANES // QK, QK))
        tile = tl.reshape(runs * scale[:, :, None], (KEYS, LANES))
    return tile


@triton.jit
def fold_keys(
    softmax: tl.tuple, query: tl.tuple, first: tensor, last: tensor,
    keys: tensor, key_scales: tensor, key_at: tensor, values: tensor, value_scales: tensor, value_at: tensor,
    KV_HEADS: constexpr, SIZE: constexpr, VALUE_STRIDE: constexpr, VALUE_SIZE: constexpr, KEYS: constexpr,
    CACHE_LEN: constexpr, CAUSAL: constexpr, WINDOW: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Folds the keys at positions first..last into an online softmax. `key_at` is position 0's offset.

    Without `CAUSAL`, no mask is applied. In a sliding-window cache, steps are aligned so that none wraps
    around.
    """
    total, row_max, row_sum = softmax
    q, q_rest, position, first_key, scale = query
    LANES: constexpr = q.shape[1]
    for start in range(first // KEYS * KEYS if CACHE_LEN else first, last, KEYS):
        key, index = start + tl.arange(0, KEYS), tl.cast(start % CACHE_LEN if CACHE_LEN else start, tl.int64)
        # KV entries outside the range may hold anything, including NaN.
        present = ((key >= first) & (key < last))[:, None] if CAUSAL else tl.full((KEYS, 1), True, tl.int1)
        at = key_at + index * KV_HEADS * SIZE
        score = tl.dot(
            q, tl.trans(load_kv(keys, key_scales, at, present, KV_HEADS * SIZE, SIZE, KEYS, LANES))
        )
        if SIZE > LANES:
            rest = load_kv(
                keys, key_scales, at + LANES, present, KV_HEADS * SIZE, SIZE - LANES, KEYS, q_rest.shape[1]
            )
            score = tl.dot(q_rest, tl.trans(rest), score)
        if CAUSAL:
            seen = key[None, :] <= tl.minimum(position, last - 1)[:, None]
            if WINDOW:
                seen &= key[None, :] >= first_key[:, None]
            score = tl.where(seen, score, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(score, 1) * scale)
        p = tl.exp2(score * scale - new_max[:, None])
        decay = tl.exp2(row_max - new_max)
        row_sum = row_sum * decay + tl.sum(p, 1)
        at = value_at + index * VALUE_STRIDE
        tile = load_kv(values, value_scales, at, present, VALUE_STRIDE, VALUE_SIZE, KEYS, total.shape[1])
        total = tl.dot(p.to(q.dtype), tile, total * decay[:, None])
        row_max = new_max
    return total, row_max, row_sum


@kernel(varying=["skip", "splits"], unaligned=["slices", "last_visible"])
def attend_kernel(
    queries: tensor, keys: tensor, key_scales: tensor, key_anchor: tl.tuple, key_scales_anchor: tl.tuple,
    values: tensor, value_scales: tensor, value_anchor: tl.tuple, value_scales_anchor: tl.tuple,
    key_cache: tensor, value_cache: tensor, out: tensor, slices: tensor,
    scale: tensor, WINDOW: constexpr, CHUNKED: constexpr, sinks: tensor, last_visible: tensor,
    skip: tensor, lse: tensor, splits: tensor,
    CACHE_LEN: constexpr, KV_HEADS: constexpr, GROUP: constexpr, SIZE: constexpr,
    LANES: constexpr, REST: constexpr, VALUE_SIZE: constexpr, VALUE_STRIDE: constexpr, VALUE_LANES: constexpr,
    ROWS: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """Grid: tiles of the longest slice x KV heads, slices, blocks of value columns x splits.

    With a sliding-window cache (`CACHE_LEN`), `keys` and `values` are the batch's rows. A head is split into
    `LANES` and `REST`, so that 576 is not padded to 1024. The first `skip` keys are left out, to be merged in
    later using `lse`. Split 0 has the sinks and the latest keys. A decoded token's splits depend on its
    sequence alone.
    """
    pdl_wait()
    keys, values = follow(keys, key_anchor), follow(values, value_anchor)
    if key_scales is not None:
        key_scales = follow(key_scales, key_scales_anchor)
    if value_scales is not None:
        value_scales = follow(value_scales, value_scales_anchor)
    split = tl.program_id(2) % splits
    first_row, count, kv_start, past, source, _ = load_slice(slices, tl.program_id(1))
    work = tl.num_programs(0) - 1 - tl.program_id(0)  # late tiles see the most keys, so they start first
    tile, kv_head = work // KV_HEADS, work % KV_HEADS
    if tile * ROWS >= count * GROUP:
        return
    row = tile * ROWS + tl.arange(0, ROWS)
    token, head = tl.minimum(row // GROUP, count - 1), kv_head * GROUP + row % GROUP
    out_row = (first_row + token) * KV_HEADS * GROUP + head
    q = tl.load(
        queries + out_row[:, None] * SIZE + tl.arange(0, LANES), tl.arange(0, LANES)[None, :] < SIZE, 0.0
    )
    q_rest = q
    if REST:
        lane = LANES + tl.arange(0, REST)[None, :]
        q_rest = tl.load(queries + out_row[:, None] * SIZE + lane, lane < SIZE, 0.0)
    position, first_key = past + token, tl.zeros_like(token)
    if WINDOW:
        first_key = position - position % WINDOW if CHUNKED else tl.maximum(position + 1 - WINDOW, 0)
    if last_visible is not None:
        position = tl.load(last_visible + first_row + token).to(position.dtype)
    unmasked = skip + (past - skip + tile * ROWS // GROUP + 1) // KEYS * KEYS  # the mask starts here
    split_keys = tl.cdiv(tl.maximum(tl.cdiv(unmasked - skip, splits), MIN_SPLIT_KEYS), KEYS) * KEYS
    start, valid, out_row = skip + split * split_keys, row < count * GROUP, out_row * splits + split
    if lse is not None and (split > 0 and start >= unmasked):
        tl.store(lse + out_row, float("-inf"), valid)
        return
    query = q, q_rest, position, first_key, scale * LOG2_E

    # The maximum starts finite, because a window may mask a row's whole step.
    row_max, row_sum = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        row_max = tl.where(split == 0, tl.load(sinks + head) * LOG2_E, row_max)
        row_sum += split == 0
    softmax = tl.zeros((ROWS, VALUE_LANES), tl.float32), row_max, row_sum
    if CACHE_LEN:
        kv_start = first_row - past
    key_column, column = kv_head * SIZE, tl.program_id(2) // splits * VALUE_LANES
    key_at = kv_start * KV_HEADS * SIZE + key_column
    value_at = kv_start * VALUE_STRIDE + kv_head * VALUE_SIZE + column
    if WINDOW:
        first = tl.min(first_key, 0)
        if CACHE_LEN:
            cache_at = source * CACHE_LEN * KV_HEADS * SIZE + key_column
            cached_value_at = source * CACHE_LEN * VALUE_STRIDE + kv_head * VALUE_SIZE + column
            softmax = fold_keys(
                softmax, query, first, past, key_cache, None, cache_at, value_cache, None, cached_value_at,
                KV_HEADS, SIZE, VALUE_STRIDE, VALUE_SIZE, KEYS, CACHE_LEN, True, WINDOW,
            )  # fmt: skip
            first = tl.maximum(first, past)
    else:
        first, stop = unmasked, tl.minimum(start + split_keys, unmasked)
        softmax = fold_keys(
            softmax, query, start, stop, keys, key_scales, key_at, values, value_scales, value_at,
            KV_HEADS, SIZE, VALUE_STRIDE, VALUE_SIZE, KEYS, 0, False, 0,
        )  # fmt: skip
    last = tl.where(split == 0, past + tl.minimum(count, tl.cdiv((tile + 1) * ROWS, GROUP)), 0)
    if last_visible is not None:
        last = tl.max(position, 0) + 1
    total, row_max, row_sum = fold_keys(
        softmax, query, first, last, keys, key_scales, key_at, values, value_scales, value_at,
        KV_HEADS, SIZE, VALUE_STRIDE, VALUE_SIZE, KEYS, 0, True, WINDOW,
    )  # fmt: skip

    columns = column + tl.arange(0, VALUE_LANES)[None, :]
    out += out_row[:, None] * VALUE_SIZE
    tl.store(out + columns, total / row_sum[:, None], valid[:, None] & (columns < VALUE_SIZE))
    if lse is not None:
        tl.store(lse + out_row, row_max / LOG2_E + tl.log(row_sum), valid)


@kernel(unaligned=["part_lse"])
def merge_prefix_kernel(
    out: tensor, lse: tensor, part: tensor, part_lse: tensor, head_stride: tensor,
    HEADS: constexpr, SIZE: constexpr, HEAD_LANES: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Merges attention over one more block of keys into `out`, weighted by log-sum-exp. Grid: tokens."""
    token, head, lane = tl.program_id(0), tl.arange(0, HEAD_LANES)[:, None], tl.arange(0, LANES)[None, :]
    ours = tl.load(lse + token * HEADS + head, head < HEADS, 0.0)
    theirs = tl.load(part_lse + head * head_stride + token, head < HEADS, 0.0)
    offsets, inside = (token * HEADS + head) * SIZE + lane, (head < HEADS) & (lane < SIZE)
    values = tl.load(out + offsets, inside).to(tl.float32)
    values += (tl.load(part + offsets, inside).to(tl.float32) - values) * tl.sigmoid(theirs - ours)
    tl.store(out + offsets, values, inside)
    both = tl.maximum(ours, theirs) + tl.log(1 + tl.exp(-tl.abs(ours - theirs)))
    tl.debug_barrier()  # several warps read each entry of `lse`
    tl.store(lse + token * HEADS + head, both, head < HEADS)


@kernel(varying=["count"])
def merge_splits_kernel(
    splits: tensor, lses: tensor, out: tensor, count: tensor,
    SIZE: constexpr, SPLITS: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Merges all splits; an empty one was never written. Grid: tokens x heads, blocks of value columns."""
    pdl_wait()
    out_row, lane = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    split = out_row * count + tl.arange(0, SPLITS)
    lse = tl.load(lses + split, tl.arange(0, SPLITS) < count, float("-inf"))
    weight = tl.exp(lse - tl.max(lse, 0))[:, None]
    values = tl.load(
        splits + split[:, None] * SIZE + lane[None, :], (weight > 0) & (lane[None, :] < SIZE), 0.0
    )
    tl.store(
        out + out_row * SIZE + lane, tl.sum(values.to(tl.float32) * weight, 0) / tl.sum(weight), lane < SIZE
    )
