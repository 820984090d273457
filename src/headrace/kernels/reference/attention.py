"""Causal attention, over a full KV cache or over a sliding-window cache; and a vision encoder's."""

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

QUERY_CHUNK = 256  # bounds the size of the mask


class AttentionKernels:
    def store_kv(self, x: Tensor, kv_indices: Tensor, out: KVTensor) -> None:
        """out[kv_indices] = x, skipping padding."""
        x, kv_indices = x[kv_indices != NO_INDEX], kv_indices[kv_indices != NO_INDEX]
        if out.scales is not None:
            x, scales = quantize_kv(x, out.values.dtype)
            out.scales.index_copy_(0, kv_indices, scales.to(out.scales.dtype))
        out.values.index_copy_(0, kv_indices, x.to(out.values.dtype))

    def gather_kv(self, out: Tensor, kv: KVTensor, kv_indices: Tensor, positions: Tensor, back: int) -> None:
        """out = kv[kv_indices - back], or zeros before a sequence's start. Rows may be strided."""
        valid = (kv_indices != NO_INDEX) & (positions >= back)
        out.copy_(kv.values[(kv_indices - back) * valid].flatten(1).where(valid[:, None], 0))

    def attend(
        self,
        q: Tensor,
        keys: KVTensor,
        values: KVTensor,
        slices: SliceTable,
        params: AttentionParams,
        out: Tensor,
    ) -> None:
        """Attention of q [tokens, heads, size] to a KV cache that already holds the batch's own tokens."""
        for seq in slices_of(slices):
            start, stop = _window_start(seq.past, params), seq.past + seq.tokens
            visible = slice(seq.kv_start + start, seq.kv_start + stop)
            _attend(q, read_kv(keys, visible, out), read_kv(values, visible, out), seq, params, out)

    def attend_sliding_window(
        self,
        q: Tensor,
        new_kv: tuple[Tensor, Tensor],
        caches: tuple[Tensor, Tensor],
        slices: SliceTable,
        params: AttentionParams,
        out: Tensor,
    ) -> None:
        """Attention to the batch's `new_kv`, and to older tokens in caches [states, length, heads, size]."""
        for seq in slices_of(slices):
            indices = torch.arange(_window_start(seq.past, params), seq.past) % caches[0].shape[1]
            k, v = (
                precise(torch.cat([cache[seq.source, indices], x[rows_of(seq)].to(cache.dtype)]), out)
                for x, cache in zip(new_kv, caches, strict=True)
            )
            _attend(q, k, v, seq, params, out)

    def attend_bidirectional(self, q: Tensor, k: Tensor, v: Tensor, scale: float, out: Tensor) -> None:
        """Each query sees every key. All are [tokens, heads, size]."""
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        out.copy_(F.scaled_dot_product_attention(q, k, v, scale=scale)[0].transpose(0, 1))

    def store_sliding_window(self, x: Tensor, cache: Tensor, slices: SliceTable) -> None:
        """Copies each slice's source cache to its target, and writes its rows of x at position % length."""
        length = cache.shape[1]
        for seq in slices_of(slices):
            if seq.past and seq.source != seq.target:
                cache[seq.target] = cache[seq.source]
            indices = torch.arange(seq.past, seq.past + seq.tokens)[-length:] % length
            cache[seq.target, indices] = x[rows_of(seq)][-length:].to(cache.dtype)

    def previous_rows(self, x: Tensor, cache: Tensor, slices: SliceTable, out: Tensor) -> None:
        """Each token's predecessor, from x or from a sliding-window cache. Zeros at a sequence's start."""
        for seq in slices_of(slices):
            rows, first = out[rows_of(seq)], cache[seq.source, (seq.past - 1) % cache.shape[1]]
            rows[1:] = x[rows_of(seq)][:-1].to(cache.dtype)
            rows[:1] = first if seq.past else 0


def slices_of(slices: SliceTable) -> list[SequenceSlice]:
    return list(map(SequenceSlice._make, slices.table.tolist()))


def rows_of(seq: SequenceSlice) -> slice:
    return slice(seq.row, seq.row + seq.tokens)


def _window_start(position: int, params: AttentionParams) -> int:
    if not params.window:
        return 0
    return position - position % params.window if params.chunked else max(0, position + 1 - params.window)


def read_kv(kv: KVTensor, indices: slice | Tensor, out: Tensor) -> Tensor:
    """The dequantized KV entries at `indices`."""
    if kv.scales is None:
        return precise(kv.values[indices], out)
    return dequantize_kv(kv.values[indices], precise(kv.scales[indices], out))


def quantize_kv(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes and float16 scales of a `KVTensor` of this type, rounded as ggml rounds."""
    blocks = x.float().unflatten(-1, (-1, KV_QUANT_BLOCK))
    if dtype == torch.int8:
        scales = blocks.abs().amax(-1, keepdim=True) / 127
    else:
        scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    quants = blocks * torch.where(scales != 0, 1 / scales, 0)
    if dtype == torch.int8:
        codes = (quants + quants.sign() / 2).to(dtype)
    else:
        low, high = (quants.clamp(max=7) + 8.5).to(dtype).chunk(2, -1)
        codes = low | high << 4
    return codes.flatten(-2), scales[..., 0].half()


def dequantize_kv(codes: Tensor, scales: Tensor) -> Tensor:
    """In the type of the scales."""
    blocks = codes.unflatten(-1, (scales.shape[-1], -1))
    if codes.dtype == torch.uint8:
        blocks = torch.cat([blocks & 15, blocks >> 4], -1).to(torch.int8) - 8
    return torch.flatten(blocks * scales[..., None], -2)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, seq: SequenceSlice, params: AttentionParams, out: Tensor
) -> None:
    """Attention for one slice. `k` and `v` end with its last token."""
    end = seq.past + seq.tokens
    for start in range(seq.past, end, QUERY_CHUNK):
        positions = range(start, min(start + QUERY_CHUNK, end))
        starts = torch.tensor([_window_start(position, params) for position in positions])[:, None]
        rows = slice(seq.row + start - seq.past, seq.row + positions.stop - seq.past)
        lasts = torch.tensor(positions) if params.last_visible is None else params.last_visible[rows]
        seen = torch.arange(int(starts[0]), int(lasts[-1]) + 1)
        mask = (seen >= starts) & (seen <= lasts[:, None])
        keys, values = (x[len(x) - end + int(starts[0]) :][: len(seen)].transpose(0, 1) for x in (k, v))
        if params.sinks is not None:  # an extra key of zeros, whose logit comes from the mask
            keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
            mask = F.pad(mask.to(k.dtype).log(), (0, 1)).repeat(len(params.sinks), 1, 1)
            mask[..., -1] = params.sinks[:, None]
        queries = precise(q[rows], out).transpose(0, 1)
        output = F.scaled_dot_product_attention(
            queries[None], keys[None], values[None], mask, scale=params.scale, enable_gqa=True
        )
        out[rows] = output[0].transpose(0, 1)
