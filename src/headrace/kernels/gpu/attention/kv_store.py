"""Writes and reads the KV cache, the sliding-window cache and compressed entries."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu.indexing import load_slice
from headrace.kernels.gpu.launcher import cdiv, kernel, next_pow2, pdl_wait
from headrace.kernels.operands import CompressedKV, KVTensor, NormRope, SliceTable

QK = tl.constexpr(operands.KV_QUANT_BLOCK)  # values that share a scale, as in ggml


def store_kv(x: Tensor, kv_indices: Tensor, out: KVTensor) -> None:
    tokens, heads, size = x.shape
    store_kv_kernel[tokens, cdiv(heads * size, 1024)](
        x, kv_indices, *out, heads * size, 1024 // operands.KV_QUANT_BLOCK
    )


def gather_kv(out: Tensor, kv: KVTensor, kv_indices: Tensor, positions: Tensor, back: int) -> None:
    tokens, width = out.shape
    gather_kv_kernel[tokens, cdiv(width, 1024)](
        out, kv.values, kv.anchor, kv_indices, positions, back, out.stride(0), width, 1024
    )


def store_sliding_window(x: Tensor, cache: Tensor, slices: SliceTable) -> None:
    _, length, heads, size = cache.shape
    store_window_kernel[cdiv(length, 32), cdiv(heads * size, 128)](
        x, cache, slices.table, slices.table.shape[0], length, heads * size, 32, 128
    )


def previous_rows(x: Tensor, cache: Tensor, slices: SliceTable, out: Tensor) -> None:
    _, length, heads, size = cache.shape
    previous_rows_kernel[slices.longest, len(slices.table), cdiv(heads * size, 1024)](
        x, cache, slices.table, out, length, heads * size, 1024
    )


def compress(
    x: Tensor,
    pooling: tuple[Tensor, Tensor] | None,
    norm_rope: NormRope,
    slices: SliceTable,
    out: CompressedKV,
    unrotated: Tensor | None,
) -> None:
    size, length = out.values.shape[1], pooling[0].shape[1] if pooling else 0
    compress_kernel[cdiv(slices.longest, out.block), len(slices.table)](
        x, *(pooling or (None, None)), *norm_rope, out.values, out.anchor, unrotated, slices.table,
        length, out.values.stride(0), out.block, x.shape[1] // 2, size, next_pow2(size),
        len(norm_rope.frequencies),
    )  # fmt: skip


@triton.jit
def follow(view: tensor, anchor: tl.tuple) -> tensor:
    """Where a view of a KV array is now. It moves in steps of 16 bytes, so the compiler keeps wide loads."""
    if anchor is not None:
        steps = (tl.load(anchor[0]) - anchor[1].to(tl.int64)) >> 4
        view += steps * (128 // view.dtype.element_ty.primitive_bitwidth)
    return view


@triton.jit
def load_q4(rows: tensor, lane: tensor, present: tensor) -> tensor:
    """Q4_0's codes, from -8 to 7. Each byte is loaded for both of its lanes, so the tile needs no shuffle."""
    pairs = tl.load(rows + (lane // QK * (QK // 2) + lane % (QK // 2)), present, 0)
    return (tl.where(lane % QK < QK // 2, pairs, pairs >> 4) & 15).to(tl.int8) - 8


@kernel(unaligned=["kv_indices"])
def store_kv_kernel(
    x: tensor, kv_indices: tensor, out: tensor, scales: tensor, anchor: tl.tuple, scales_anchor: tl.tuple,
    WIDTH: constexpr, BLOCKS: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, groups of quantization blocks."""
    pdl_wait()
    out = follow(out, anchor)
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    kv_index, column = tl.load(kv_indices + token), block * QK + tl.arange(0, QK)[None, :]
    if kv_index < 0:  # padding
        return
    values = tl.load(x + token * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    PACKED: constexpr = out.dtype.element_ty == tl.uint8
    if scales is not None:
        peak = tl.max(tl.abs(values), 1, keep_dims=True)
        if PACKED:  # the first value of that size becomes -8
            first = tl.min(tl.where(tl.abs(values) == peak, column, 2**30), 1, keep_dims=True)
            scale = tl.sum(tl.where(column == first, values, 0.0), 1, keep_dims=True) * -0.125
        else:
            scale = tl.div_rn(peak, 127.0)
        tl.store(follow(scales, scales_anchor) + kv_index * (WIDTH // QK) + block, scale, block < WIDTH // QK)
        values *= tl.div_rn(1.0, tl.where(peak > 0, scale, 1.0))
    if PACKED:
        codes = tl.reshape((tl.minimum(values, 7.0) + 8.5).to(tl.int32), (BLOCKS, 2, QK // 2))
        pairs = tl.sum(codes << (4 * tl.arange(0, 2))[None, :, None], 1)
        byte = block * (QK // 2) + tl.arange(0, QK // 2)[None, :]
        tl.store(out + kv_index * (WIDTH // 2) + byte, pairs, byte < WIDTH // 2)
    else:
        if scales is not None:
            values += tl.where(values < 0, -0.5, 0.5)  # the store truncates
        tl.store(out + kv_index * WIDTH + column, values, column < WIDTH)


@kernel(varying=["back"], unaligned=["kv_indices", "positions"])
def gather_kv_kernel(
    out: tensor, values: tensor, anchor: tl.tuple, kv_indices: tensor, positions: tensor, back: tensor,
    STRIDE: constexpr, WIDTH: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, blocks of columns."""
    pdl_wait()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    kv_index = tl.load(kv_indices + token)
    valid = (kv_index >= 0) & (tl.load(positions + token) >= back)
    row = tl.load(follow(values, anchor) + (kv_index - back) * WIDTH + column, (column < WIDTH) & valid, 0.0)
    tl.store(out + token * STRIDE + column, row, column < WIDTH)


@kernel(varying=["slice_count"], unaligned=["slices"])
def store_window_kernel(
    x: tensor, cache: tensor, slices: tensor, slice_count: tensor,
    LENGTH: constexpr, WIDTH: constexpr, ENTRIES: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of cache entries, blocks of columns."""
    pdl_wait()
    entry = tl.program_id(0) * ENTRIES + tl.arange(0, ENTRIES)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (entry < LENGTH) & (column < WIDTH)
    cache += entry * WIDTH + column
    for index in range(slice_count):
        row, count, _, past, source, target = load_slice(slices, index)
        age = (past + count - 1 + LENGTH - entry) % LENGTH  # of the latest token that maps to this entry
        new, moved = inside & (age < count), inside & (age >= count) & ((source != target) & (past > 0))
        values = tl.load(x + (row + count - 1 - age) * WIDTH + column, new)
        values = tl.where(new, values, tl.load(cache + source * LENGTH * WIDTH, moved))
        tl.store(cache + target * LENGTH * WIDTH, values, new | moved)
        tl.debug_barrier()


@kernel(unaligned=["slices"])
def previous_rows_kernel(
    x: tensor, cache: tensor, slices: tensor, out: tensor,
    LENGTH: constexpr, WIDTH: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Grid: a slice's tokens, slices, blocks of columns."""
    pdl_wait()
    row, count, _, past, source, _ = load_slice(slices, tl.program_id(1))
    token, column = tl.program_id(0), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (column < WIDTH) & (token < count)
    cache += (source * LENGTH + (past + LENGTH - 1) % LENGTH) * WIDTH
    cached = tl.load(cache + column, inside & (token == 0) & (past > 0), 0.0)
    earlier = tl.load(x + (row + token - 1) * WIDTH + column, inside & (token > 0), 0.0)
    tl.store(out + (row + token) * WIDTH + column, tl.where(token > 0, earlier, cached), inside)


@triton.jit
def recent_rows(
    x: tensor, cache: tensor, seq: tl.tuple, position: tensor, CACHE_LEN: constexpr, WIDTH: constexpr
) -> tensor:
    """Pointers to a sequence's tokens at these positions, in the cache or in the batch."""
    row, _, _, past, source, _ = seq
    earlier = cache + (source * CACHE_LEN + position % CACHE_LEN) * WIDTH
    return tl.where(position < past, earlier, x + (row + position - past) * WIDTH)


@kernel(unaligned=["slices"])
def compress_kernel(
    x: tensor, cache: tensor, biases: tensor, weight: tensor, epsilon: tensor, frequencies: tensor,
    out: tensor, anchor: tl.tuple, unrotated: tensor, slices: tensor, CACHE_LEN: constexpr, STRIDE: constexpr,
    BLOCK: constexpr, WIDTH: constexpr, SIZE: constexpr, LANES: constexpr, PAIRS: constexpr,
) -> None:  # fmt: skip
    """Grid: blocks that the longest slice may complete, slices."""
    pdl_wait()
    seq = load_slice(slices, tl.program_id(1))
    row, count, kv_start, past, _, _ = seq
    start, lane = (past // BLOCK + tl.program_id(0)) * BLOCK, tl.arange(0, LANES)
    if start + BLOCK > past + count:
        return
    last = (row + start + BLOCK - 1 - past) * SIZE + lane
    if cache is None:
        total = tl.load(x + last, lane < SIZE, 0.0).to(tl.float32)
    else:
        row_max = tl.full((LANES,), float("-inf"), tl.float32)
        total, row_sum = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
        first = tl.maximum(start - BLOCK, 0) if WIDTH > SIZE else start
        for position in tl.range(first, start + BLOCK, loop_unroll_factor=4):
            column = lane + tl.where(position < start, 0, WIDTH - SIZE)
            token = recent_rows(x, cache, seq, position, CACHE_LEN, 2 * WIDTH) + column
            logit = tl.load(token + WIDTH, lane < SIZE, 0.0).to(tl.float32)
            logit += tl.load(biases + position % BLOCK * WIDTH + column, lane < SIZE, 0.0)
            new_max = tl.maximum(row_max, logit)
            p, decay = tl.exp(logit - new_max), tl.exp(row_max - new_max)
            total = total * decay + p * tl.load(token, lane < SIZE, 0.0)
            row_max, row_sum = new_max, row_sum * decay + p
        total /= row_sum
    total *= tl.rsqrt(tl.sum(total * total, 0) / SIZE + epsilon) * tl.load(weight + lane, lane < SIZE, 0.0)
    if unrotated is not None:
        tl.store(unrotated + last, total, lane < SIZE)

    pair = tl.arange(0, LANES // 2) - (SIZE // 2 - PAIRS)  # negative for pairs that are not rotated
    angle = start.to(tl.float32) * tl.load(frequencies + pair, (pair >= 0) & (pair < PAIRS), 0.0)
    a, b = tl.split(tl.reshape(total, (LANES // 2, 2)))
    cos, sin = tl.cos(angle), tl.sin(angle)
    out = follow(out, anchor) + (kv_start + start) * STRIDE
    tl.store(out + lane, tl.interleave(a * cos - b * sin, a * sin + b * cos), lane < SIZE)
