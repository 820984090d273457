"""Grouped-query attention and its KV cache."""

import torch
from torch import Tensor

from headrace.blocks.basic import Linear, Norm
from headrace.blocks.blueprint import Blueprint
from headrace.blocks.ops import Batch, Ops
from headrace.blocks.rope import Rope
from headrace.blocks.weights import State

LARGEST_HEAD = 256


def head_size(source: Blueprint) -> int:
    size = source.count(
        "attention.key_length", source.count("embedding_length") // source.count("attention.head_count")
    )
    if not 0 < size <= LARGEST_HEAD or source.count("attention.value_length", size) != size:
        source.refuse(
            f"keys and values must have one head size of at most {LARGEST_HEAD}; the keys have {size}"
        )
    return size


class Attention:
    def __init__(self, source: Blueprint, rope: Rope, *, head_norms: bool = False, scale: float = 0) -> None:
        width, size = source.count("embedding_length"), head_size(source)
        heads = source.count("attention.head_count")
        kv_heads = source.count("attention.head_count_kv", heads)
        if heads % kv_heads:
            source.refuse(f"{heads} query heads cannot share {kv_heads} KV heads")
        rows = {"attn_q": heads * size, "attn_k": kv_heads * size, "attn_v": kv_heads * size}
        if source.has("attn_qkv.weight"):
            self.qkv = Linear.load_fused(source, "attn_qkv", width, *rows.values())
        else:
            self.qkv = [Linear.load(source, name, count, width) for name, count in rows.items()]
        self.output = Linear.load(source, "attn_output", width, heads * size)
        self.norms = [Norm(source, name, size) for name in ("attn_q_norm", "attn_k_norm") if head_norms]
        self.rope = rope
        self.size = size
        self.scale = scale or size**-0.5
        self.keys = source.state(State("token", (kv_heads, size), torch.float16))
        self.values = source.state(State("token", (kv_heads, size), torch.float16))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = (project(ops, x, ops.narrow).view(len(x), -1, self.size) for project in self.qkv)
        for norm, heads in zip(self.norms, (q, k), strict=False):
            norm(ops, heads, out=heads)
        self.rope(ops, q, batch)
        self.rope(ops, k, batch)
        ops.kernels.store(k, batch.cells, ops[self.keys])
        ops.kernels.store(v, batch.cells, ops[self.values])
        mixed = ops.scratch.take(ops.narrow, *q.shape)
        ops.kernels.attend(q, ops[self.keys], ops[self.values], batch.spans, self.scale, mixed)
        return self.output(ops, mixed.flatten(1))
