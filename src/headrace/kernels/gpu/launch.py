"""The reference's methods again, each launching its Triton kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from headrace.kernels.decoders.codebooks import GRIDS
from headrace.kernels.gpu import attention, prefix, products, routing, rows, tiles
from headrace.kernels.gpu.decoding import DECODERS
from headrace.kernels.gpu.tiles import Card, Tile
from headrace.kernels.operands import FLOAT_TYPES, Layout, Matrix, Spans, Stack, Tiling, Window
from headrace.kernels.reference import Kernels


class TritonKernels(Kernels):
    """Elementwise work is inherited: PyTorch does it in place at memory speed."""

    def __init__(self, card: Card, device: torch.device) -> None:
        self.card = card
        grids = [torch.from_numpy(grid) for grid in GRIDS.values()]
        parts = torch.split(torch.cat(grids).to(device), [len(grid) for grid in grids])
        self._grids = dict(zip(GRIDS, parts, strict=True))

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        width = x.shape[-1]
        count, block = x.numel() // width, max(1, 2048 // _lanes(width))
        rows.rms_norm[(_blocks(count, block),)](x, weight, out, count, epsilon, width, block, _lanes(width))

    def rotate(self, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, adjacent: bool) -> None:
        (tokens, heads, size), pairs = x.shape, len(frequencies)
        rows.rotate[(tokens,)](
            x, positions, frequencies, gain, heads, size, pairs, adjacent, _lanes(heads), _lanes(pairs)
        )

    def attend(
        self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans, scale: float, out: Tensor
    ) -> None:
        (tokens, heads, size), kv_heads, sole = q.shape, keys.shape[1], spans.sole
        blocks = list(prefix.key_blocks(sole, size)) if sole else []
        log_mass = q.new_empty(tokens, heads, dtype=torch.float32) if blocks else None
        group, lanes = heads // kv_heads, max(16, _lanes(size))
        table = tiles.FEW_QUERIES if spans.longest * group <= 64 else tiles.ATTENTION[self.card.hopper]
        tile = table[max(64, lanes)]
        attention.attend[(_blocks(spans.longest * group, tile.rows) * kv_heads, len(spans.table))](
            q, keys, values, out, spans.table, scale * math.log2(math.e), sum(map(len, blocks)), log_mass,
            kv_heads, group, size, lanes, tile.rows, tile.step, warps=tile.warps, stages=tile.stages,
        )  # fmt: skip
        if log_mass is None:
            return
        for first, part, part_mass in prefix.attend(q, keys, values, blocks, scale, cudnn=self.card.hopper):
            attention.merge[(len(part),)](
                out[first:], log_mass[first:], part, part_mass, part_mass.stride(0),
                heads, size, _lanes(heads), lanes,
            )  # fmt: skip

    def expand(self, matrix: Matrix, out: Tensor) -> None:
        self._expand(matrix.layout, 1, matrix.data, None, 0, None, out)

    def expand_experts(self, stack: Stack, counts: Tensor, out: Tensor) -> None:
        self._expand(
            stack.layout, len(counts), stack.store, stack.addresses, stack.addresses.stride(0), counts, out
        )

    def _expand(self, layout: Layout, count: int, *arguments: Any) -> None:
        step = math.gcd(layout.width, 256)
        block = 4096 // step
        products.expand[(_blocks(layout.rows, block) * (layout.width // step), count)](
            *arguments, layout.rows, *self._decoding(layout), layout.width, block, step
        )

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        layout, count = matrix.layout, len(x)
        plain = layout.type == FLOAT_TYPES[x.dtype] and count > 64
        tokens = 128 if plain else 64 if count > 16 else 16
        tile = self._tile(tiles.PLAIN, tokens)
        products.linear[(_blocks(count, tokens) * _blocks(layout.rows, tile.rows),)](
            x, matrix.data, out, out.stride(0), count, layout.rows, *self._decoding(layout),
            *_shape(tile, layout, tokens), warps=tile.warps, stages=tile.stages,
        )  # fmt: skip

    def route(self, logits: Tensor, experts: Tensor, weights: Tensor) -> None:
        tokens, count = logits.shape
        routing.route[(tokens,)](logits, experts, weights, count, experts.shape[1], _lanes(count), warps=1)

    def sort(self, experts: Tensor, out: Tiling) -> None:
        count, step = len(out.counts), 4096
        routing.count[(count,)](experts, experts.numel(), out.counts, step, warps=8)
        routing.place[(count,)](
            experts, experts.numel(), out.counts, out.tile_rows,
            out.first_tile, out.expert_of_tile, out.token_of_row, out.row_of_pair,
            experts.shape[1], _lanes(count), step, warps=8,
        )  # fmt: skip

    def expert_up(self, x: Tensor, gate: Stack, up: Stack, window: Window, out: Tensor) -> None:
        tiling = window.tiling
        tile = self._tile(tiles.GATED, tiling.tile_rows)
        products.expert_up[self._share_out(window, up.layout, tile)](
            x, up.store, gate.addresses, up.addresses, up.addresses.stride(0), out, up.layout.rows,
            tiling.token_of_row, tiling.expert_of_tile, *_bounds(window),
            *self._decoding(gate.layout), *self._decoding(up.layout),
            *_shape(tile, up.layout, tiling.tile_rows), warps=tile.warps, stages=tile.stages,
        )  # fmt: skip

    def expert_down(self, x: Tensor, down: Stack, window: Window, out: Tensor) -> None:
        tiling = window.tiling
        tile = self._tile(tiles.PLAIN, tiling.tile_rows)
        products.expert_down[self._share_out(window, down.layout, tile)](
            x, down.store, down.addresses, down.addresses.stride(0), out, down.layout.rows,
            tiling.expert_of_tile, *_bounds(window),
            *self._decoding(down.layout),
            *_shape(tile, down.layout, tiling.tile_rows), warps=tile.warps, stages=tile.stages,
        )  # fmt: skip

    def combine(self, x: Tensor, weights: Tensor, window: Window, out: Tensor) -> None:
        (tokens, chosen), width, step = weights.shape, out.shape[1], 1024
        routing.combine[(min(tokens, 16 * self.card.processors), _blocks(width, step))](
            x, weights, out, tokens, window.tiling.row_of_pair, window.tiling.tile_rows, *_bounds(window),
            width, chosen, _lanes(chosen), step,
        )  # fmt: skip

    def _decoding(self, layout: Layout) -> tuple[Tensor | None, Any, int, int]:
        type = layout.type
        return self._grids.get(type), DECODERS[type], type.block_values, type.block_bytes

    def _tile(self, expanded: dict[bool, Tile], tokens: int) -> Tile:
        return expanded[self.card.hopper] if tokens == 128 else tiles.DECODING

    def _share_out(self, window: Window, layout: Layout, tile: Tile) -> tuple[int]:
        """A few programs for each processor: a worst-case grid would be slow to find a window empty."""
        return (min(window.tiles * _blocks(layout.rows, tile.rows), self.card.processors * 32 // tile.warps),)


def _blocks(count: int, block: int) -> int:
    return -(-count // block)


def _lanes(count: int) -> int:
    """Triton's ranges are powers of two."""
    return 1 << (count - 1).bit_length()


def _bounds(window: Window) -> tuple[Tensor, int, int, int, int]:
    return window.tiling.first_tile, window.experts.start, window.experts.stop, window.skip, window.tiles


def _shape(tile: Tile, layout: Layout, tokens: int) -> tuple[int, int, int, int]:
    return layout.width, tile.rows, tokens, math.gcd(layout.width, tile.step)
