"""Causal attention over a ragged batch, with an online softmax.

A tile's rows are (token, query head) pairs of one KV head, so a single decoded token still fills a
tile and its keys are read once. Lengths come from a table on the card: a graph can replay this.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.attention import prefix
from headrace.kernels.gpu.attention.kv_store import RUN
from headrace.kernels.gpu.launcher import blocks, kernel, lanes, take_turn
from headrace.kernels.gpu.merging import blend, merge
from headrace.kernels.gpu.slices import read_span
from headrace.kernels.gpu.tiles import GpuSpec
from headrace.kernels.operands import KV_QUANT_BLOCK, AttentionParams, KVTensor, SliceTable
from headrace.kernels.reference import AttentionKernels

MOST_PARTS, LEAST_PART = 128, tl.constexpr(128)  # of a sequence's keys
LOG2_E = tl.constexpr(math.log2(math.e))


class CardAttention(AttentionKernels):
    gpu: GpuSpec

    def attend(
        self,
        q: Tensor,
        keys: KVTensor,
        values: KVTensor,
        spans: SliceTable,
        sight: AttentionParams,
        out: Tensor,
    ) -> None:
        known = (
            list(prefix.key_blocks(spans.sole)) if spans.sole and prefix.supports(keys, values, sight) else []
        )
        if not known:
            self._attend(q, keys, values, spans, sight, out)
            return
        tokens, heads, size = q.shape
        log_mass = q.new_empty(tokens, heads, dtype=torch.float32)
        self._attend(q, keys, values, spans, sight, out, skip=sum(map(len, known)), log_mass=log_mass)
        assert spans.sole
        parts = prefix.attend(
            q[: spans.sole.tokens], keys.values, values.values, known, sight.scale, cudnn=self.gpu.hopper
        )
        for first, part, part_mass in parts:
            merge[(len(part),)](
                out[first:], log_mass[first:], part, part_mass, part_mass.stride(0),
                heads, size, lanes(heads), lanes(size),
            )  # fmt: skip

    def attend_sliding_window(
        self,
        q: Tensor,
        fresh: tuple[Tensor, Tensor],
        rings: tuple[Tensor, Tensor],
        spans: SliceTable,
        sight: AttentionParams,
        out: Tensor,
    ) -> None:
        self._attend(q, KVTensor(fresh[0]), KVTensor(fresh[1]), spans, sight, out, rings=rings)

    def _attend(
        self,
        q: Tensor,
        keys: KVTensor,
        values: KVTensor,
        spans: SliceTable,
        sight: AttentionParams,
        out: Tensor,
        *,
        rings: tuple[Tensor, Tensor] | None = None,
        skip: int = 0,
        log_mass: Tensor | None = None,
    ) -> None:
        (_, heads, size), (_, kv_heads, value_size) = q.shape, values.values.shape
        group, head_lanes = heads // kv_heads, max(KV_QUANT_BLOCK, lanes(size + 1) // 2)
        rest_lanes = max(KV_QUANT_BLOCK, lanes(size - head_lanes)) if size > head_lanes else 0
        table = tiles.FEW_QUERIES if spans.longest * group <= 64 else tiles.ATTENTION[self.gpu.hopper]
        tile = table[min(most for most in table if most >= size)]
        # A tile's answers must fit in registers, so wide values are shared out between programs.
        value_lanes = (
            max(KV_QUANT_BLOCK, lanes(value_size)) if value_size <= 256 else math.gcd(value_size, 256)
        )
        across, columns = blocks(spans.longest * group, tile.rows) * kv_heads, blocks(value_size, value_lanes)
        # A sequence's few queries would leave most processors idle, so its keys are shared out too.
        parts, part_out = 1, out
        if table is tiles.FEW_QUERIES and not sight.window:
            parts = min(MOST_PARTS, lanes(blocks(self.gpu.processors, lanes(across) * columns)))
        if parts > 1:
            part_out = out.new_empty(*out.shape[:2], parts, value_size)
            log_mass = out.new_empty(*out.shape[:2], parts, dtype=torch.float32)
        attend[across, spans.table.shape[0], columns * parts](
            q, *keys, *values, *(rings or (None, None)), part_out, spans.table, *sight, skip, log_mass,
            rings[0].shape[1] if rings else 0, kv_heads, group, size, head_lanes, rest_lanes,
            value_size, values.values.stride(0), value_lanes, tile.rows, tile.step, parts,
            warps=tile.warps, stages=tile.stages,
        )  # fmt: skip
        if parts > 1:
            blend[len(out) * heads, blocks(value_size, 64)](part_out, log_mass, out, value_size, parts, 64)


@triton.jit
def read(
    cells: tensor, scales: tensor, at: tensor, present: tensor,
    STRIDE: constexpr, SIZE: constexpr, KEYS: constexpr, LANES: constexpr,
) -> tensor:  # fmt: skip
    """[KEYS, LANES] from element `at` on, with zeros past `SIZE`, and for keys that are not `present`."""
    key, lane = tl.arange(0, KEYS)[:, None], tl.arange(0, LANES)[None, :]
    tile = tl.load(cells + at + (key * STRIDE + lane), present & (lane < SIZE), 0)
    if scales is not None:
        run = tl.arange(0, LANES // RUN)[None, :]
        scale = tl.load(scales + at // RUN + (key * (STRIDE // RUN) + run), present & (run < SIZE // RUN), 0)
        runs = tl.reshape(tile.to(tl.float16), (KEYS, LANES // RUN, RUN))
        tile = tl.reshape(runs * scale[:, :, None], (KEYS, LANES))
    return tile


@triton.jit
def absorb(
    softmax: tl.tuple, query: tl.tuple, first: tensor, last: tensor,
    keys: tensor, key_scales: tensor, key_at: tensor, values: tensor, value_scales: tensor, value_at: tensor,
    KV_HEADS: constexpr, SIZE: constexpr, VALUE_STRIDE: constexpr, VALUE_SIZE: constexpr, KEYS: constexpr,
    RING: constexpr, CAUSAL: constexpr, WINDOW: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Fold the keys of positions first..last into a running softmax. Position 0 would be at `key_at`.

    Without `CAUSAL`, all rows see all of them. In a `RING`, steps are aligned so that none wraps around.
    """
    total, peak, mass = softmax
    q, q_rest, position, first_seen, scale = query
    LANES: constexpr = q.shape[1]
    for start in range(first // KEYS * KEYS if RING else first, last, KEYS):
        key, place = start + tl.arange(0, KEYS), tl.cast(start % RING if RING else start, tl.int64)
        # Cells outside the range may hold anything, NaN included.
        present = ((key >= first) & (key < last))[:, None] if CAUSAL else tl.full((KEYS, 1), True, tl.int1)
        at = key_at + place * KV_HEADS * SIZE
        score = tl.dot(q, tl.trans(read(keys, key_scales, at, present, KV_HEADS * SIZE, SIZE, KEYS, LANES)))
        if SIZE > LANES:
            rest = read(
                keys, key_scales, at + LANES, present, KV_HEADS * SIZE, SIZE - LANES, KEYS, q_rest.shape[1]
            )
            score = tl.dot(q_rest, tl.trans(rest), score)
        if CAUSAL:
            seen = key[None, :] <= tl.minimum(position, last - 1)[:, None]
            if WINDOW:
                seen &= key[None, :] >= first_seen[:, None]
            score = tl.where(seen, score, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1) * scale)
        share = tl.exp2(score * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(share, 1)
        at = value_at + place * VALUE_STRIDE
        tile = read(values, value_scales, at, present, VALUE_STRIDE, VALUE_SIZE, KEYS, total.shape[1])
        total = tl.dot(share.to(q.dtype), tile, total * decay[:, None])
        peak = new_peak
    return total, peak, mass


@kernel(varying=["skip"], unaligned=["spans"])
def attend(
    queries: tensor, keys: tensor, key_scales: tensor, values: tensor, value_scales: tensor,
    key_ring: tensor, value_ring: tensor, out: tensor, spans: tensor,
    scale: tensor, WINDOW: constexpr, CHUNKED: constexpr, sinks: tensor, skip: tensor, log_mass: tensor,
    RING: constexpr, KV_HEADS: constexpr, GROUP: constexpr, SIZE: constexpr, LANES: constexpr,
    REST: constexpr, VALUE_SIZE: constexpr, VALUE_STRIDE: constexpr, VALUE_LANES: constexpr,
    ROWS: constexpr, KEYS: constexpr, PARTS: constexpr,
) -> None:  # fmt: skip
    """Grid: tiles of the longest span x KV heads, spans, blocks of a value x parts of the keys.

    With a `RING`, `keys` and `values` are the batch's rows. A head is `LANES` and the `REST`, so that 576 is
    not padded to 1024. The first `skip` keys are left out, to be merged in later by way of `log_mass`.
    Part 0 has the sinks and the latest keys. How the rest are cut depends on the sequence alone.
    """
    take_turn()
    part = tl.program_id(2) % PARTS
    first_row, count, cell, past, source, _ = read_span(spans, tl.program_id(1))
    work = tl.num_programs(0) - 1 - tl.program_id(0)  # late tiles see the most keys, so they start first
    tile, kv_head = work // KV_HEADS, work % KV_HEADS
    if tile * ROWS >= count * GROUP:
        return
    row = tile * ROWS + tl.arange(0, ROWS)
    token, head = tl.minimum(row // GROUP, count - 1), kv_head * GROUP + row % GROUP
    own = (first_row + token) * KV_HEADS * GROUP + head
    q = tl.load(queries + own[:, None] * SIZE + tl.arange(0, LANES), tl.arange(0, LANES)[None, :] < SIZE, 0.0)
    q_rest = q
    if REST:
        lane = LANES + tl.arange(0, REST)[None, :]
        q_rest = tl.load(queries + own[:, None] * SIZE + lane, lane < SIZE, 0.0)
    position, first_seen = past + token, tl.zeros_like(token)
    if WINDOW:
        first_seen = position - position % WINDOW if CHUNKED else tl.maximum(position + 1 - WINDOW, 0)
    shared = skip + (past - skip + tile * ROWS // GROUP + 1) // KEYS * KEYS  # all rows see the keys before
    share = tl.cdiv(tl.maximum(tl.cdiv(shared - skip, PARTS), LEAST_PART), KEYS) * KEYS
    start, real, own = skip + part * share, row < count * GROUP, own * PARTS + part
    if PARTS > 1 and (part > 0 and start >= shared):
        tl.store(log_mass + own, float("-inf"), real)
        return
    query = q, q_rest, position, first_seen, scale * LOG2_E

    # The peak starts finite, because a window may hide a whole step from a row.
    peak, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        peak, mass = tl.where(part == 0, tl.load(sinks + head) * LOG2_E, peak), mass + (part == 0)
    softmax = tl.zeros((ROWS, VALUE_LANES), tl.float32), peak, mass
    if RING:
        cell = first_row - past
    key_column, column = kv_head * SIZE, tl.program_id(2) // PARTS * VALUE_LANES
    key_at = cell * KV_HEADS * SIZE + key_column
    value_at = cell * VALUE_STRIDE + kv_head * VALUE_SIZE + column
    if WINDOW:
        first = tl.min(first_seen, 0)
        if RING:
            ring_at = source * RING * KV_HEADS * SIZE + key_column
            softmax = absorb(
                softmax, query, first, past, key_ring, None, ring_at, value_ring, None, ring_at + column,
                KV_HEADS, SIZE, VALUE_STRIDE, VALUE_SIZE, KEYS, RING, True, WINDOW,
            )  # fmt: skip
            first = tl.maximum(first, past)
    else:
        first, stop = shared, tl.minimum(start + share, shared)
        softmax = absorb(
            softmax, query, start, stop, keys, key_scales, key_at, values, value_scales, value_at,
            KV_HEADS, SIZE, VALUE_STRIDE, VALUE_SIZE, KEYS, 0, False, 0,
        )  # fmt: skip
    last = tl.where(part == 0, past + tl.minimum(count, tl.cdiv((tile + 1) * ROWS, GROUP)), 0)
    total, peak, mass = absorb(
        softmax, query, first, last, keys, key_scales, key_at, values, value_scales, value_at,
        KV_HEADS, SIZE, VALUE_STRIDE, VALUE_SIZE, KEYS, 0, True, WINDOW,
    )  # fmt: skip

    columns = column + tl.arange(0, VALUE_LANES)[None, :]
    tl.store(
        out + own[:, None] * VALUE_SIZE + columns,
        total / mass[:, None],
        real[:, None] & (columns < VALUE_SIZE),
    )
    if log_mass is not None:
        tl.store(log_mass + own, peak / LOG2_E + tl.log(mass), real)
