"""Causal attention, and the two ways to keep its keys and values: all in cells, or the latest in a ring."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.kernels.operands import (
    KV_QUANT_BLOCK,
    NO_INDEX,
    AttentionParams,
    KVTensor,
    SequenceSlice,
    SliceTable,
)
from headrace.kernels.reference.elementwise import precise

QUERIES_AT_ONCE = 256  # bounds the size of the mask


class AttentionKernels:
    def store_kv(self, x: Tensor, cells: Tensor, out: KVTensor) -> None:
        """out[cells] = x. Quantising rounds halves away from zero, as Q8_0 does."""
        x, cells = x[cells != NO_INDEX], cells[cells != NO_INDEX]
        if out.scales is not None:
            runs = x.float().unflatten(-1, (-1, KV_QUANT_BLOCK))
            scales = runs.abs().amax(-1) / 127
            out.scales.index_copy_(0, cells, scales.half().to(out.scales.dtype))
            steps = runs * torch.where(scales > 0, 1 / scales, 0)[..., None]
            x = (steps + steps.sign() / 2).trunc().flatten(-2)
        out.values.index_copy_(0, cells, x.to(out.values.dtype))

    def gather_kv(self, out: Tensor, values: Tensor, cells: Tensor, positions: Tensor, back: int) -> None:
        """out = values[cells - back], or zeros before a sequence's start. Its rows are evenly spaced."""
        present = (cells != NO_INDEX) & (positions >= back)
        out.copy_(values[(cells - back) * present].flatten(1).where(present[:, None], 0))

    def attend(
        self,
        q: Tensor,
        keys: KVTensor,
        values: KVTensor,
        spans: SliceTable,
        sight: AttentionParams,
        out: Tensor,
    ) -> None:
        """q [tokens, heads, size] over the cells, which hold the batch's own keys and values already."""
        for span in spans_of(spans):
            own = slice(
                span.kv_start + _first_seen(span.past, sight), span.kv_start + span.past + span.tokens
            )
            _attend(q, read_cells(keys, own, out), read_cells(values, own, out), span, sight, out)

    def attend_sliding_window(
        self,
        q: Tensor,
        fresh: tuple[Tensor, Tensor],
        rings: tuple[Tensor, Tensor],
        spans: SliceTable,
        sight: AttentionParams,
        out: Tensor,
    ) -> None:
        """q over the batch's own keys and values, and earlier ones in rings [slots, length, heads, size]."""
        for span in spans_of(spans):
            places = torch.arange(_first_seen(span.past, sight), span.past) % rings[0].shape[1]
            k, v = (
                precise(torch.cat([ring[span.source, places], x[rows_of(span)].to(ring.dtype)]), out)
                for x, ring in zip(fresh, rings, strict=True)
            )
            _attend(q, k, v, span, sight, out)

    def store_sliding_window(self, x: Tensor, ring: Tensor, spans: SliceTable) -> None:
        """Each span's target becomes its source, with the span's rows of x at their positions' places."""
        length = ring.shape[1]
        for span in spans_of(spans):
            if span.past and span.source != span.target:
                ring[span.target] = ring[span.source]
            places = torch.arange(span.past, span.past + span.tokens)[-length:] % length
            ring[span.target, places] = x[rows_of(span)][-length:].to(ring.dtype)


def spans_of(spans: SliceTable) -> list[SequenceSlice]:
    return list(map(SequenceSlice._make, spans.table.tolist()))


def rows_of(span: SequenceSlice) -> slice:
    return slice(span.row, span.row + span.tokens)


def _first_seen(position: int, sight: AttentionParams) -> int:
    if not sight.window:
        return 0
    return position - position % sight.window if sight.chunked else max(0, position + 1 - sight.window)


def read_cells(cells: KVTensor, own: slice | Tensor, out: Tensor) -> Tensor:
    values = precise(cells.values[own], out)
    return (
        values if cells.scales is None else values * cells.scales[own].repeat_interleave(KV_QUANT_BLOCK, -1)
    )


def _attend(
    q: Tensor, k: Tensor, v: Tensor, span: SequenceSlice, sight: AttentionParams, out: Tensor
) -> None:
    """`k` and `v` end with the span's last token."""
    end = span.past + span.tokens
    for start in range(span.past, end, QUERIES_AT_ONCE):
        positions = range(start, min(start + QUERIES_AT_ONCE, end))
        firsts = torch.tensor([_first_seen(position, sight) for position in positions])[:, None]
        seen = torch.arange(int(firsts[0]), positions.stop)
        mask = (seen >= firsts) & (seen <= seen[-len(positions) :, None])
        keys, values = (x[len(x) - end + int(firsts[0]) :][: len(seen)].transpose(0, 1) for x in (k, v))
        if sight.sinks is not None:  # one more key, of zeros, which the mask gives its logit
            keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
            mask = F.pad(mask.to(k.dtype).log(), (0, 1)).repeat(len(sight.sinks), 1, 1)
            mask[..., -1] = sight.sinks[:, None]
        rows = slice(span.row + start - span.past, span.row + positions.stop - span.past)
        queries = precise(q[rows], out).transpose(0, 1)
        mixed = F.scaled_dot_product_attention(
            queries[None], keys[None], values[None], mask, scale=sight.scale, enable_gqa=True
        )
        out[rows] = mixed[0].transpose(0, 1)
