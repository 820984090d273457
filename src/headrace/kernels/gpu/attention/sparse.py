"""Attention over listed cells. No two queries list the same ones, so a tile is one token's heads."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu.attention.flash import LOG2_E
from headrace.kernels.gpu.attention.kv_store import RUN
from headrace.kernels.gpu.compression import recent_rows
from headrace.kernels.gpu.launcher import blocks, kernel, lanes, take_turn
from headrace.kernels.gpu.merging import blend
from headrace.kernels.gpu.slices import read_span
from headrace.kernels.gpu.tiles import GpuSpec, Tile
from headrace.kernels.operands import KV_QUANT_BLOCK, AttentionParams, CompressedKV, KVTensor, SliceTable
from headrace.kernels.reference import CompressionKernels, SparseKernels

# Rows are heads. Few go by whether a head is wider than 256, and many by whether the card is a Hopper.
FEW_HEADS = {False: Tile(16, 32, 4, 3), True: Tile(16, 32, 4, 2)}
MANY_HEADS = {False: Tile(32, 16, 8, 3), True: Tile(64, 64, 8, 3)}


class CardSparse(SparseKernels, CompressionKernels):
    gpu: GpuSpec

    def attend_sparse(
        self,
        q: Tensor,
        keys: KVTensor,
        values: KVTensor | None,
        chosen: Tensor,
        spans: SliceTable,
        scale: float,
        parts: tuple[Tensor, Tensor] | None,
        out: Tensor,
    ) -> None:
        self._gather(q, keys, values, chosen, 1, None, spans, AttentionParams(scale), parts, out)

    def attend_compressed(
        self,
        q: Tensor,
        x: Tensor,
        ring: Tensor,
        entries: CompressedKV | None,
        chosen: Tensor | None,
        spans: SliceTable,
        sight: AttentionParams,
        parts: tuple[Tensor, Tensor] | None,
        out: Tensor,
    ) -> None:
        cells, block = entries or (x, 0)
        self._gather(q, KVTensor(cells[:, None]), None, chosen, block, (x, ring), spans, sight, parts, out)

    def _gather(
        self, q: Tensor, keys: KVTensor, values: KVTensor | None, chosen: Tensor | None, block: int,
        recent: tuple[Tensor, Tensor] | None, spans: SliceTable, sight: AttentionParams,
        parts: tuple[Tensor, Tensor] | None, out: Tensor,
    ) -> None:  # fmt: skip
        (tokens, heads, size), kv_heads, value_size = q.shape, keys.values.shape[1], out.shape[2]
        group, count = heads // kv_heads, parts[1].shape[2] if parts else 1
        many = group > 16 and values is None and not parts
        tile = MANY_HEADS[self.gpu.hopper] if many else FEW_HEADS[size > 256]
        if keys.scales is not None and size > 256:  # decoded cells take shared memory of their own
            tile = tile._replace(step=max(16, tile.step // 2))
        if chosen is None:  # one stage was for reading the list
            tile = tile._replace(stages=2)
        value_lanes = max(KV_QUANT_BLOCK, lanes(value_size))
        rest_lanes = max(KV_QUANT_BLOCK, lanes(size - value_lanes)) if size > value_lanes else 0
        lists = (0, 0) if chosen is None else (chosen.shape[1], chosen.stride(0))
        attend_chosen[spans.longest * blocks(group, tile.rows), len(spans.table), kv_heads * count](
            q, *keys, *(values or (None, None)), chosen, *(recent or (None, None)), sight.sinks, spans.table,
            sight.scale, *(parts or (out, None)), *lists,
            block, sight.window, recent[1].shape[1] if recent else 0, kv_heads, group, keys.values.stride(0),
            size, value_size, value_lanes, rest_lanes, tile.rows, tile.step, count,
            warps=tile.warps, stages=tile.stages,
        )  # fmt: skip
        if parts:
            blend[tokens * heads, blocks(value_size, 64)](*parts, out, value_size, count, 64)


@triton.jit
def gather(
    rows: tensor,
    scales: tensor,
    at: tensor,
    present: tensor,
    FIRST: constexpr,
    SIZE: constexpr,
    LANES: constexpr,
) -> tensor:
    """[rows, LANES] from element `FIRST` of each on, with zeros past `SIZE` and where not `present`."""
    lane = FIRST + tl.arange(0, LANES)[None, :]
    tile = tl.load((rows + at)[:, None] + lane, present[:, None] & (lane < SIZE), 0)
    if scales is not None:
        run = FIRST // RUN + tl.arange(0, LANES // RUN)[None, :]
        scale = tl.load((scales + at // RUN)[:, None] + run, present[:, None] & (run < SIZE // RUN), 0)
        runs = tl.reshape(tile.to(tl.float16), (present.shape[0], LANES // RUN, RUN))
        tile = tl.reshape(runs * scale[:, :, None], (present.shape[0], LANES))
    return tile


@triton.jit
def absorb(
    softmax: tl.tuple, query: tl.tuple, at: tensor, present: tensor,
    keys: tensor, key_scales: tensor, values: tensor, value_scales: tensor, SIZE: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Fold a step's cells into a running softmax. Without `values`, the start of a key is its value."""
    total, peak, mass = softmax
    q, q_rest, scale = query
    LANES: constexpr = q.shape[1]
    found = gather(keys, key_scales, at, present, 0, SIZE, LANES)
    score = tl.dot(q, tl.trans(found))
    if LANES < SIZE:
        score = tl.dot(
            q_rest, tl.trans(gather(keys, key_scales, at, present, LANES, SIZE, q_rest.shape[1])), score
        )
    score = tl.where(present[None, :], score * scale, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(score, 1))
    share, decay = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
    if values is not None:
        found = gather(values, value_scales, at, present, 0, SIZE, LANES)
    return tl.dot(share.to(q.dtype), found, total * decay[:, None]), new_peak, mass * decay + tl.sum(share, 1)


@kernel(unaligned=["spans"])
def attend_chosen(
    queries: tensor, keys: tensor, key_scales: tensor, values: tensor, value_scales: tensor, chosen: tensor,
    fresh: tensor, ring: tensor, sinks: tensor, spans: tensor, scale: tensor, out: tensor, log_mass: tensor,
    WIDTH: constexpr, LIST_STRIDE: constexpr, BLOCK: constexpr, WINDOW: constexpr, RING: constexpr,
    KV_HEADS: constexpr, GROUP: constexpr, STRIDE: constexpr, SIZE: constexpr, VALUE_SIZE: constexpr,
    LANES: constexpr, REST: constexpr, ROWS: constexpr, KEYS: constexpr, PARTS: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens of the longest span x tiles of a group, spans, KV heads x parts.

    KV heads come last, so that one has the L2 cache to itself. Parts take the steps in turn. Without a list,
    the cells are the first of each finished `BLOCK`. A head is `LANES` and the `REST`.
    """
    take_turn()
    TILES: constexpr = (GROUP + ROWS - 1) // ROWS
    span, token = read_span(spans, tl.program_id(1)), tl.program_id(0) // TILES
    row, count, first_cell, past, _, _ = span
    if token >= count:
        return
    kv_head, part, tokens = tl.program_id(2) // PARTS, tl.program_id(2) % PARTS, past + token + 1
    member = tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    own, real = ((row + token) * KV_HEADS + kv_head) * GROUP + member, member < GROUP
    q = gather(queries, None, own * SIZE, real, 0, SIZE, LANES)
    query = q, gather(queries, None, own * SIZE, real, LANES, SIZE, REST) if REST else q, scale * LOG2_E

    # The peak starts finite, because a step may have no cell.
    peak, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        peak = tl.where(part == 0, tl.load(sinks + member, real, 0.0) * LOG2_E, peak)
        mass += tl.where(part == 0, 1.0, 0.0)
    softmax = tl.zeros((ROWS, LANES), tl.float32), peak, mass
    if WINDOW:
        first = tl.maximum(tokens - WINDOW, 0) + (PARTS - 1 - part) * KEYS
        for start in tl.range(first, tokens, PARTS * KEYS, num_stages=2):
            position = start + tl.arange(0, KEYS)
            rows = recent_rows(fresh, ring, span, position, RING, SIZE)
            softmax = absorb(softmax, query, 0, position < tokens, rows, None, None, None, SIZE)
    if BLOCK:
        listed = tl.minimum(tokens // BLOCK, WIDTH) if WIDTH else tokens // BLOCK
        for start in range(part * KEYS, listed, PARTS * KEYS):
            slot = start + tl.arange(0, KEYS)
            if WIDTH:
                cell = tl.load(chosen + (row + token) * LIST_STRIDE + slot, slot < listed, -1).to(tl.int64)
            else:
                cell = tl.where(slot < listed, first_cell + slot * BLOCK, -1)
            at = cell * STRIDE + kv_head * SIZE
            softmax = absorb(softmax, query, at, cell >= 0, keys, key_scales, values, value_scales, SIZE)
    total, peak, mass = softmax
    own, lane = own * PARTS + part, tl.arange(0, LANES)[None, :]
    tl.store(
        out + own[:, None] * VALUE_SIZE + lane, total / mass[:, None], real[:, None] & (lane < VALUE_SIZE)
    )
    if log_mass is not None:
        tl.store(log_mass + own, peak / LOG2_E + tl.log(mass), real)
