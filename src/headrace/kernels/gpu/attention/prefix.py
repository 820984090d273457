"""Attention of many queries to a long cached prefix, using PyTorch's fused backends.

The prefix needs no mask, and on Hopper cuDNN is 1.2 to 1.9 times as fast as our kernel. It is slow to plan
each new shape, so it only ever gets the few shapes below, and our kernel handles the remaining keys.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from headrace.kernels.operands import AttentionParams, KVTensor, SequenceSlice

QUERY_BLOCK = 2048
KEY_BLOCKS = (32768, 16384, 8192, 4096)
HEAD_SIZES = (64, 128, 256)


def supports(keys: KVTensor, values: KVTensor, params: AttentionParams) -> bool:
    plain = keys.scales is None and values.scales is None and keys.values.shape == values.values.shape
    return plain and not params.window and keys.values.shape[-1] in HEAD_SIZES


def workspace_bytes(q: Tensor) -> int:
    """Memory outside the arena: the backends allocate their outputs, and two are alive at once."""
    return 2 * QUERY_BLOCK * q[0].nbytes


def key_blocks(seq: SequenceSlice) -> Iterator[range]:
    """The ranges of KV indices that go to the backend, from the start of the sequence."""
    if seq.tokens < QUERY_BLOCK:
        return
    start = seq.kv_start
    for size in KEY_BLOCKS:
        while start + size <= seq.kv_start + seq.past:
            yield range(start, start + size)
            start += size


def attend(
    q: Tensor, keys: Tensor, values: Tensor, blocks: list[range], scale: float, *, cudnn: bool
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yields the first token, output and log-sum-exp [heads, tokens] of each query block and key block."""
    aten = torch.ops.aten
    for first in range(0, len(q), QUERY_BLOCK):
        start = min(first, len(q) - QUERY_BLOCK)  # a short last block overlaps, to keep the shape
        for block in blocks:
            kv = slice(block.start, block.stop)
            parts = q[start : start + QUERY_BLOCK], keys[kv], values[kv]
            by_head = [part.transpose(0, 1)[None] for part in parts]
            if not q.is_cuda:  # Triton's interpreter
                out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*by_head, scale=scale)
            elif cudnn:
                out, lse, *_ = aten._scaled_dot_product_cudnn_attention(*by_head, None, True, scale=scale)
            else:
                out, lse, *_ = aten._scaled_dot_product_flash_attention(*by_head, scale=scale)
            new = slice(first - start, None)
            lse = lse.reshape(-1, QUERY_BLOCK).contiguous()
            yield first, out[0].transpose(0, 1).contiguous()[new], lse[:, new]
