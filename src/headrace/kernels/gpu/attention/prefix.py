"""Attention of many queries to a long cached prefix, using PyTorch's fused backends.

The prefix needs no mask, and on Hopper cuDNN is 1.2 to 1.9 times as fast as our kernel. It is slow to plan
each new shape, so it only ever gets the few shapes below, and our kernel handles the remaining keys. On other
GPUs FlashAttention, which takes any shape, gets all the keys unless there are sinks.
"""

from collections.abc import Iterator
from typing import cast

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


def attend_causal(q: Tensor, keys: Tensor, values: Tensor, seq: SequenceSlice, scale: float) -> Tensor:
    """The outputs of a slice's tokens, over the prefix and themselves."""
    kv = slice(seq.kv_start, seq.kv_start + seq.past + seq.tokens)
    q, k, v = (part.transpose(0, 1)[None] for part in (q[: seq.tokens], keys[kv], values[kv]))
    if q.is_cuda:  # this operator aligns its mask with the last key
        out, *_ = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True, scale=scale)
    else:  # Triton's interpreter
        mask = torch.ones(seq.tokens, seq.past + seq.tokens, dtype=torch.bool).tril_(seq.past)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return cast(Tensor, out[0].transpose(0, 1))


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
