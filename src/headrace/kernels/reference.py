"""Every kernel in plain PyTorch: the definition of right, and most of what runs on a CPU.

Arithmetic is float32, or float64 when the output is. Results go into `out`, which the caller owns.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.formats.types import dequantize
from headrace.kernels.operands import FLOAT_DTYPES, Matrix, Spans, Stack, Tiling, Window

QUERIES_AT_ONCE = 256  # bounds the size of the attention mask


class Kernels:
    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> None:
        """x += scale * y"""
        x.add_(y, alpha=scale)

    def scale(self, x: Tensor, factor: float) -> None:
        """x *= factor"""
        x.mul_(factor)

    def swiglu(self, gate: Tensor, up: Tensor, out: Tensor) -> None:
        """SiLU(gate) * up. Overwrites `gate`."""
        torch.mul(F.silu(gate, inplace=True), up, out=out)

    def store(self, x: Tensor, cells: Tensor, out: Tensor) -> None:
        """out[cells] = x"""
        out.index_copy_(0, cells, x.to(out.dtype))

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        """Normalise the last axis."""
        x = _precise(x, out)
        out.copy_(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight)

    def rotate(self, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, adjacent: bool) -> None:
        """RoPE in place on x [tokens, heads, size]: pairs are (2i, 2i + 1) or (i, i + pairs)."""
        pairs = len(frequencies)
        # The angle is a float32 product in llama.cpp and transformers too.
        angles = _precise(positions[:, None, None] * frequencies, x)
        cos, sin = angles.cos() * gain, angles.sin() * gain
        turned = x[..., : 2 * pairs]
        a, b = (turned[..., 0::2], turned[..., 1::2]) if adjacent else turned.chunk(2, -1)
        a[:], b[:] = a * cos - b * sin, a * sin + b * cos

    def attend(
        self, q: Tensor, keys: Tensor, values: Tensor, spans: Spans, scale: float, out: Tensor
    ) -> None:
        """Causal attention of q [tokens, heads, size] over cells [context, kv heads, size]."""

        def by_head(x: Tensor) -> Tensor:
            return _precise(x, out).transpose(0, 1)[None]

        for row, count, cell, past, *_ in spans.table.tolist():
            k, v = (by_head(cells[cell : cell + past + count]) for cells in (keys, values))
            for start in range(0, count, QUERIES_AT_ONCE):
                stop = min(start + QUERIES_AT_ONCE, count)
                seen = torch.arange(past + stop, device=q.device)
                mixed = F.scaled_dot_product_attention(
                    by_head(q[row + start : row + stop]),
                    k[:, :, : past + stop],
                    v[:, :, : past + stop],
                    attn_mask=seen <= seen[past + start :, None],
                    scale=scale,
                    enable_gqa=True,
                )
                out[row + start : row + stop] = mixed[0].transpose(0, 1)

    def expand(self, matrix: Matrix, out: Tensor) -> None:
        """The matrix's values, [rows, width]."""
        out.copy_(_values(matrix))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """x @ matrix.T. `out` may be some columns of a wider tensor."""
        out.copy_(self._multiply(_precise(x, out), matrix))

    def route(self, logits: Tensor, experts: Tensor, weights: Tensor) -> None:
        """Each token's best experts in ascending order, and a softmax over their logits.

        Ties go to the lower expert. NaN logits still choose real experts, and leave NaN weights.
        """
        ranked = logits.nan_to_num(-torch.inf).argsort(dim=-1, descending=True, stable=True)
        best = ranked[:, : experts.shape[1]].sort().values
        experts.copy_(best)
        weights.copy_(_precise(logits, weights).gather(1, best).softmax(-1))

    def sort(self, experts: Tensor, out: Tiling) -> None:
        """Tile the pairs of experts [tokens, chosen]. Within an expert, tokens keep their order."""
        ordered, pairs = experts.flatten().sort(stable=True)
        counts = ordered.bincount(minlength=len(out.counts))
        tiles = -(-counts // out.tile_rows)
        out.counts.copy_(counts)
        out.first_tile.copy_(F.pad(tiles.cumsum(0), (1, 0)))
        out.expert_of_tile[: int(tiles.sum())] = torch.repeat_interleave(tiles)
        rank = torch.arange(len(pairs), device=pairs.device) - (counts.cumsum(0) - counts)[ordered]
        rows = out.first_tile[ordered] * out.tile_rows + rank
        out.token_of_row.fill_(-1)[rows] = (pairs // experts.shape[1]).int()
        out.row_of_pair.view(-1)[pairs] = rows.int()

    def expand_experts(self, stack: Stack, counts: Tensor, out: Tensor) -> None:
        """Values [experts, rows, width] of the experts with a count. The others need not be present."""
        for index in counts.nonzero().flatten().tolist():
            self.expand(stack.at(int(stack.addresses[index])), out[index])

    def expert_up(self, x: Tensor, gate: Stack, up: Stack, window: Window, out: Tensor) -> None:
        """SiLU(gate x) * (up x) for each row of the window, gathered from x [tokens, width]."""
        gates, ups = gate.addresses.tolist(), up.addresses.tolist()
        for index, rows, tokens in tiles_of(window):
            inputs = _precise(x if len(tokens) == len(x) else x[tokens], out)
            gated = F.silu(self._multiply(inputs, gate.at(gates[index])))
            out[rows] = gated * self._multiply(inputs, up.at(ups[index]))

    def expert_down(self, x: Tensor, down: Stack, window: Window, out: Tensor) -> None:
        """down x for each row of the window."""
        downs = down.addresses.tolist()
        for index, rows, _ in tiles_of(window):
            out[rows] = self._multiply(_precise(x[rows], out), down.at(downs[index]))

    def combine(self, x: Tensor, weights: Tensor, window: Window, out: Tensor) -> None:
        """Add each row of the window, weighted, to its token in `out`.

        A token's experts are added one by one in ascending order, so the sum is the same however the
        experts were cut into groups and windows.
        """
        tiles = _tile_range(window)
        rows = window.tiling.row_of_pair - tiles.start * window.tiling.tile_rows
        inside = (rows >= 0) & (rows < len(tiles) * window.tiling.tile_rows)
        tokens, choices = inside.nonzero(as_tuple=True)
        out.index_add_(0, tokens, _precise(x[rows[tokens, choices]], out) * weights[tokens, choices, None])

    def _multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        return x @ _values(matrix).to(x.dtype).T


def _precise(x: Tensor, out: Tensor) -> Tensor:
    return x.double() if out.dtype == torch.float64 else x.float()


def _values(matrix: Matrix) -> Tensor:
    layout, data = matrix.layout, matrix.data
    if layout.type in FLOAT_DTYPES:
        return data.view(FLOAT_DTYPES[layout.type]).view(layout.rows, layout.width)
    blocks = data.cpu().numpy().reshape(layout.rows, layout.row_bytes)
    return torch.from_numpy(dequantize(blocks, layout.type)).to(data.device)


def _tile_range(window: Window) -> range:
    first_tile = window.tiling.first_tile
    start = int(first_tile[window.experts.start]) + window.skip
    return range(start, min(start + window.tiles, int(first_tile[window.experts.stop])))


def tiles_of(window: Window) -> Iterator[tuple[int, slice, list[int]]]:
    """For each tile: its expert's place in the group, its real rows in the window, and their tokens."""
    tiles, size = _tile_range(window), window.tiling.tile_rows
    experts = window.tiling.expert_of_tile[tiles.start : tiles.stop].tolist()
    padded = window.tiling.token_of_row.view(-1, size)[tiles.start : tiles.stop].tolist()
    for number, (expert, row_tokens) in enumerate(zip(experts, padded, strict=True)):
        tokens = [token for token in row_tokens if token >= 0]
        yield expert - window.experts.start, slice(number * size, number * size + len(tokens)), tokens
