"""Attention of many queries to a long cached prefix, by PyTorch's fused back ends.

There no mask is needed, and cuDNN is 1.2 to 1.9 times as fast as our kernel on a Hopper card. It plans
each new shape slowly, so it only ever sees the few below, and our kernel takes the rest of the keys.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from headrace.kernels.operands import AttentionParams, KVTensor, SequenceSlice

QUERY_BLOCK = 2048
KEY_BLOCKS = (32768, 16384, 8192, 4096)
HEAD_SIZES = (64, 128, 256)


def supports(keys: KVTensor, values: KVTensor, sight: AttentionParams) -> bool:
    plain = keys.scales is None and values.scales is None and keys.values.shape == values.values.shape
    return plain and not sight.window and keys.values.shape[-1] in HEAD_SIZES


def workspace_bytes(q: Tensor) -> int:
    """The back ends allocate their own outputs, and one is made while the last is still held."""
    return 2 * QUERY_BLOCK * q[0].nbytes


def key_blocks(span: SequenceSlice) -> Iterator[range]:
    """The cells that the back end takes, from the sequence's first on."""
    if span.tokens < QUERY_BLOCK:
        return
    cell = span.kv_start
    for size in KEY_BLOCKS:
        while cell + size <= span.kv_start + span.past:
            yield range(cell, cell + size)
            cell += size


def attend(
    q: Tensor, keys: Tensor, values: Tensor, blocks: list[range], scale: float, *, cudnn: bool
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each block of keys and of queries: its first token, output, and log mass [heads, tokens]."""
    aten = torch.ops.aten
    for first in range(0, len(q), QUERY_BLOCK):
        start = min(first, len(q) - QUERY_BLOCK)  # a short last block reaches back, to keep the shape
        for cells in blocks:
            parts = (
                q[start : start + QUERY_BLOCK],
                keys[cells.start : cells.stop],
                values[cells.start : cells.stop],
            )
            by_head = [part.transpose(0, 1)[None] for part in parts]
            if not q.is_cuda:  # Triton's interpreter
                out, log_mass = aten._scaled_dot_product_flash_attention_for_cpu(*by_head, scale=scale)
            elif cudnn:
                out, log_mass, *_ = aten._scaled_dot_product_cudnn_attention(
                    *by_head, None, True, scale=scale
                )
            else:
                out, log_mass, *_ = aten._scaled_dot_product_flash_attention(*by_head, scale=scale)
            new = slice(first - start, None)
            yield (
                first,
                out[0].transpose(0, 1).contiguous()[new],
                log_mass.reshape(-1, QUERY_BLOCK).contiguous()[:, new],
            )
