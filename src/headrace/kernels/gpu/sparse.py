"""Attention over listed cells. No two queries list the same ones, so a tile is one token's heads."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu.attention import LOG2_E
from headrace.kernels.gpu.caches import RUN
from headrace.kernels.gpu.kernel import blocks, kernel, lanes, take_turn
from headrace.kernels.gpu.merging import blend
from headrace.kernels.gpu.spans import read_span
from headrace.kernels.gpu.tiles import Tile
from headrace.kernels.operands import CELL_RUN, Cells, Spans
from headrace.kernels.reference import SparseKernels

TILE = Tile(16, 32, 4, 3)


class CardSparse(SparseKernels):
    def attend_chosen(
        self,
        q: Tensor,
        keys: Cells,
        values: Cells,
        chosen: Tensor,
        spans: Spans,
        scale: float,
        parts: tuple[Tensor, Tensor] | None,
        out: Tensor,
    ) -> None:
        (tokens, heads, size), kv_heads, tile = q.shape, keys.values.shape[1], TILE
        group, count = heads // kv_heads, parts[1].shape[2] if parts else 1
        attend_chosen[spans.longest, len(spans.table), kv_heads * blocks(group, tile.rows) * count](
            q, *keys, *values, chosen, spans.table, scale, *(parts or (out, None)), chosen.shape[1],
            kv_heads, group, size, max(CELL_RUN, lanes(size)), tile.rows, tile.step, count,
            warps=tile.warps, stages=tile.stages,
        )  # fmt: skip
        if parts:
            blend[tokens * heads, blocks(size, 64)](*parts, out, size, count, 64)


@triton.jit
def gather(
    cells: tensor, scales: tensor, at: tensor, present: tensor, SIZE: constexpr, LANES: constexpr
) -> tensor:
    """[keys, LANES], each from its own element `at` on, with zeros past `SIZE` and where not `present`."""
    lane = tl.arange(0, LANES)[None, :]
    tile = tl.load(cells + at + lane, present & (lane < SIZE), 0)
    if scales is not None:
        run = tl.arange(0, LANES // RUN)[None, :]
        scale = tl.load(scales + at // RUN + run, present & (run < SIZE // RUN), 0)
        runs = tl.reshape(tile.to(tl.float16), (at.shape[0], LANES // RUN, RUN))
        tile = tl.reshape(runs * scale[:, :, None], (at.shape[0], LANES))
    return tile


@kernel(unaligned=["spans"])
def attend_chosen(
    queries: tensor, keys: tensor, key_scales: tensor, values: tensor, value_scales: tensor,
    chosen: tensor, spans: tensor, scale: tensor, out: tensor, log_mass: tensor,
    WIDTH: constexpr, KV_HEADS: constexpr, GROUP: constexpr, SIZE: constexpr, LANES: constexpr,
    ROWS: constexpr, KEYS: constexpr, PARTS: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens of the longest span, spans, KV heads x tiles of their queries x parts of the list.

    Tokens come first, so that one KV head's cells have the L2 cache to themselves.
    """
    take_turn()
    TILES: constexpr = (GROUP + ROWS - 1) // ROWS
    SHARE: constexpr = (WIDTH + PARTS * KEYS - 1) // (PARTS * KEYS) * KEYS
    row, count, _, past, _, _ = read_span(spans, tl.program_id(1))
    token, tile, part = tl.program_id(0), tl.program_id(2) // PARTS, tl.program_id(2) % PARTS
    if token >= count:
        return
    kv_head, member, lane = tile // TILES, tile % TILES * ROWS + tl.arange(0, ROWS), tl.arange(0, LANES)
    own = ((row + token) * KV_HEADS + kv_head) * GROUP + member
    inside = (member[:, None] < GROUP) & (lane[None, :] < SIZE)
    q = tl.load(queries + own[:, None] * SIZE + lane[None, :], inside, 0.0)
    chosen, scale = chosen + (row + token) * WIDTH, scale * LOG2_E

    # The peak starts finite, because a step may have no cell.
    peak, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, LANES), tl.float32)
    for start in range(
        part * SHARE, tl.minimum(tl.minimum(past + token + 1, WIDTH), (part + 1) * SHARE), KEYS
    ):
        slot = start + tl.arange(0, KEYS)
        cell = tl.load(chosen + slot, slot < WIDTH, -1)
        at, present = (cell.to(tl.int64)[:, None] * KV_HEADS + kv_head) * SIZE, cell[:, None] >= 0
        score = tl.dot(q, tl.trans(gather(keys, key_scales, at, present, SIZE, LANES)))
        score = tl.where(cell[None, :] >= 0, score * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        share, decay = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
        found = gather(values, value_scales, at, present, SIZE, LANES)
        total = tl.dot(share.to(q.dtype), found, total * decay[:, None])
        peak, mass = new_peak, mass * decay + tl.sum(share, 1)
    own = own * PARTS + part
    tl.store(out + own[:, None] * SIZE + lane[None, :], total / mass[:, None], inside)
    if log_mass is not None:
        tl.store(log_mass + own, peak / LOG2_E + tl.log(mass), member < GROUP)
