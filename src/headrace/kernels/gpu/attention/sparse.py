"""Attention to selected KV entries. Each query has its own selection, so a tile is one token's heads."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu.attention.flash import LOG2_E, merge_splits
from headrace.kernels.gpu.attention.kv_store import QK, follow, load_q4, recent_rows
from headrace.kernels.gpu.context import GpuContext
from headrace.kernels.gpu.indexing import load_slice
from headrace.kernels.gpu.launcher import cdiv, kernel, next_pow2, pdl_wait
from headrace.kernels.gpu.tiles import Tile
from headrace.kernels.operands import KV_QUANT_BLOCK, AttentionParams, CompressedKV, KVTensor, SliceTable

# Rows are heads. FEW_HEADS goes by whether a head is wider than 256, MANY_HEADS by whether it is a Hopper.
FEW_HEADS = {False: Tile(16, 32, 4, 3), True: Tile(16, 32, 4, 2)}
MANY_HEADS = {False: Tile(32, 16, 8, 3), True: Tile(64, 64, 8, 3)}


def attend_sparse(
    ctx: GpuContext,
    q: Tensor,
    keys: KVTensor,
    values: KVTensor | None,
    selected: Tensor,
    slices: SliceTable,
    params: AttentionParams,
    splits: tuple[Tensor, Tensor] | None,
    out: Tensor,
) -> None:
    _attend(ctx, q, keys, values, selected, 1, None, slices, params, splits, out)


def attend_compressed(
    ctx: GpuContext,
    q: Tensor,
    x: Tensor,
    cache: Tensor,
    entries: CompressedKV | None,
    selected: Tensor | None,
    slices: SliceTable,
    params: AttentionParams,
    splits: tuple[Tensor, Tensor] | None,
    out: Tensor,
) -> None:
    kv, block, anchor, _ = entries or CompressedKV(x, 0)
    keys = KVTensor(kv[:, None], anchor=anchor)
    _attend(ctx, q, keys, None, selected, block, (x, cache), slices, params, splits, out)


def _attend(
    ctx: GpuContext, q: Tensor, keys: KVTensor, values: KVTensor | None, selected: Tensor | None, block: int,
    recent: tuple[Tensor, Tensor] | None, slices: SliceTable, params: AttentionParams,
    splits: tuple[Tensor, Tensor] | None, out: Tensor,
) -> None:  # fmt: skip
    (_, heads, size), kv_heads, value_size = q.shape, keys.values.shape[1], out.shape[2]
    group, count = heads // kv_heads, splits[1].shape[2] if splits else 1
    many = group > 16 and values is None and not splits
    tile = MANY_HEADS[ctx.gpu.hopper] if many else FEW_HEADS[size > 256]
    if keys.scales is not None and size > 256:  # dequantized entries need extra shared memory
        tile = tile._replace(step=max(16, tile.step // 2))
    if selected is None:  # no stage is needed to load the indices
        tile = tile._replace(stages=2)
    value_lanes = max(KV_QUANT_BLOCK, next_pow2(value_size))
    rest_lanes = max(KV_QUANT_BLOCK, next_pow2(size - value_lanes)) if size > value_lanes else 0
    lists = (0, 0, 0) if selected is None else (selected.shape[-1], selected.stride(0), selected.dim() == 3)
    attend_sparse_kernel[slices.longest * cdiv(group, tile.rows), len(slices.table), kv_heads * count](
        q, *keys, *(values or (None,) * 4), selected, *(recent or (None, None)), params.sinks, slices.table,
        params.scale, *(splits or (out, None)), *lists,
        block, params.window, recent[1].shape[1] if recent else 0, kv_heads, group, keys.stride,
        size, value_size, value_lanes, rest_lanes, tile.rows, tile.step, count,
        warps=tile.warps, stages=tile.stages,
    )  # fmt: skip
    if splits:
        merge_splits(*splits, out, count)


@triton.jit
def gather_rows(
    rows: tensor, scales: tensor, at: tensor, present: tensor,
    FIRST: constexpr, SIZE: constexpr, LANES: constexpr,
) -> tensor:  # fmt: skip
    """Gathers [rows, LANES] from column `FIRST`, dequantized, with zeros past `SIZE` or if not `present`."""
    lane = FIRST + tl.arange(0, LANES)[None, :]
    if rows.dtype.element_ty == tl.uint8:
        tile = load_q4((rows + at // 2)[:, None], lane, present[:, None] & (lane < SIZE))
    else:
        tile = tl.load((rows + at)[:, None] + lane, present[:, None] & (lane < SIZE), 0)
    if scales is not None:
        run = FIRST // QK + tl.arange(0, LANES // QK)[None, :]
        scale = tl.load((scales + at // QK)[:, None] + run, present[:, None] & (run < SIZE // QK), 0)
        runs = tl.reshape(tile.to(tl.float16), (present.shape[0], LANES // QK, QK))
        tile = tl.reshape(runs * scale[:, :, None], (present.shape[0], LANES))
    return tile


@triton.jit
def fold_keys(
    softmax: tl.tuple, query: tl.tuple, at: tensor, present: tensor,
    keys: tensor, key_scales: tensor, values: tensor, value_scales: tensor, SIZE: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Folds a step's KV entries into an online softmax. Without `values`, a value is the start of its key."""
    total, row_max, row_sum = softmax
    q, q_rest, scale = query
    LANES: constexpr = q.shape[1]
    tile = gather_rows(keys, key_scales, at, present, 0, SIZE, LANES)
    score = tl.dot(q, tl.trans(tile))
    if LANES < SIZE:
        score = tl.dot(
            q_rest, tl.trans(gather_rows(keys, key_scales, at, present, LANES, SIZE, q_rest.shape[1])), score
        )
    score = tl.where(present[None, :], score * scale, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(score, 1))
    p, decay = tl.exp2(score - new_max[:, None]), tl.exp2(row_max - new_max)
    if values is not None:
        tile = gather_rows(values, value_scales, at, present, 0, SIZE, LANES)
    return tl.dot(p.to(q.dtype), tile, total * decay[:, None]), new_max, row_sum * decay + tl.sum(p, 1)


@kernel(unaligned=["slices"])
def attend_sparse_kernel(
    queries: tensor, keys: tensor, key_scales: tensor, key_anchor: tl.tuple, key_scales_anchor: tl.tuple,
    values: tensor, value_scales: tensor, value_anchor: tl.tuple, value_scales_anchor: tl.tuple,
    selected: tensor, x: tensor, cache: tensor, sinks: tensor, slices: tensor, scale: tensor, out: tensor,
    lse: tensor, WIDTH: constexpr, LIST_STRIDE: constexpr, BY_HEAD: constexpr, BLOCK: constexpr,
    WINDOW: constexpr, CACHE_LEN: constexpr, KV_HEADS: constexpr, GROUP: constexpr, STRIDE: constexpr,
    SIZE: constexpr, VALUE_SIZE: constexpr, LANES: constexpr, REST: constexpr, ROWS: constexpr,
    KEYS: constexpr, SPLITS: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens of the longest slice x tiles of a head group, slices, KV heads x splits.

    KV heads vary slowest, so that each has the L2 cache to itself. Splits take the steps round-robin. Without
    `selected`, every complete `BLOCK` contributes its first entry. A head is split into `LANES` and `REST`.
    """
    pdl_wait()
    keys = follow(keys, key_anchor)
    if values is not None:
        values = follow(values, value_anchor)
    if key_scales is not None:
        key_scales = follow(key_scales, key_scales_anchor)
    if value_scales is not None:
        value_scales = follow(value_scales, value_scales_anchor)
    TILES: constexpr = (GROUP + ROWS - 1) // ROWS
    seq, token = load_slice(slices, tl.program_id(1)), tl.program_id(0) // TILES
    row, count, kv_start, past, _, _ = seq
    if token >= count:
        return
    kv_head, split, tokens = tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS, past + token + 1
    member = tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    out_row, valid = ((row + token) * KV_HEADS + kv_head) * GROUP + member, member < GROUP
    q = gather_rows(queries, None, out_row * SIZE, valid, 0, SIZE, LANES)
    q_rest = gather_rows(queries, None, out_row * SIZE, valid, LANES, SIZE, REST) if REST else q
    query = q, q_rest, scale * LOG2_E

    # The maximum starts finite, because a step may be empty.
    row_max, row_sum = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        row_max = tl.where(
            split == 0, tl.load(sinks + kv_head * GROUP + member, valid, 0.0) * LOG2_E, row_max
        )
        row_sum += tl.where(split == 0, 1.0, 0.0)
    softmax = tl.zeros((ROWS, LANES), tl.float32), row_max, row_sum
    if WINDOW:
        first = tl.maximum(tokens - WINDOW, 0) + (SPLITS - 1 - split) * KEYS
        for start in tl.range(first, tokens, SPLITS * KEYS, num_stages=2):
            position = start + tl.arange(0, KEYS)
            rows = recent_rows(x, cache, seq, position, CACHE_LEN, SIZE)
            softmax = fold_keys(softmax, query, 0, position < tokens, rows, None, None, None, SIZE)
    if BLOCK:
        listed = tl.minimum(tokens // BLOCK, WIDTH) if WIDTH else tokens // BLOCK
        for start in range(split * KEYS, listed, SPLITS * KEYS):
            entry = start + tl.arange(0, KEYS)
            if WIDTH:
                own = selected + (row + token) * LIST_STRIDE + (kv_head * WIDTH if BY_HEAD else 0)
                index = tl.load(own + entry, entry < listed, -1).to(tl.int64)
            else:
                index = tl.where(entry < listed, kv_start + entry * BLOCK, -1)
            at = index * STRIDE + kv_head * SIZE
            softmax = fold_keys(softmax, query, at, index >= 0, keys, key_scales, values, value_scales, SIZE)
    total, row_max, row_sum = softmax
    out_row, lane = out_row * SPLITS + split, tl.arange(0, LANES)[None, :]
    out += out_row[:, None] * VALUE_SIZE
    tl.store(out + lane, total / row_sum[:, None], valid[:, None] & (lane < VALUE_SIZE))
    if lse is not None:
        tl.store(lse + out_row, row_max / LOG2_E + tl.log(row_sum), valid)
