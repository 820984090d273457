"""Attention over a window of tokens and the compressed rest. One head serves as every key and value."""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.kernels.operands import AttentionParams, CompressedKV
from headrace.layers.attention import head_size
from headrace.layers.basic import Linear, Norm, project
from headrace.layers.blueprint import Blueprint
from headrace.layers.compressor import Ring
from headrace.layers.indexer import room_for_parts
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.layers.weights import Record

History = Callable[[Ops, Tensor, Tensor, Batch], tuple[CompressedKV, Tensor | None]]
"""From the layer's input and that of its queries: the entries, and unless it is all, those that each sees."""


class CompressedAttention:
    """Since keys are values, an answer has to be rotated back. Groups of heads then share a projection."""

    def __init__(self, source: Blueprint, rope: Rope, history: History | None, *, head_norm: bool) -> None:
        width, heads, size = (
            source.count("embedding_length"),
            source.count("attention.head_count"),
            head_size(source),
        )
        rank, window = source.count("attention.q_lora_rank"), source.count("attention.sliding_window")
        groups, group_rank = (source.count(f"attention.output_{key}") for key in ("group_count", "lora_rank"))
        if heads % groups or size % 2:
            source.refuse(f"{heads} heads of {size} in {groups} groups are not implemented")
        self.rope, self.unrope, self.history, self.size, self.groups = (
            rope,
            rope.backwards(source),
            history,
            size,
            groups,
        )
        self.query_down = Linear.load(source, "attn_q_a", rank, width)
        self.query_norm = Norm.load(source, "attn_q_a_norm", rank)
        self.query = Linear.load(source, "attn_q_b", heads * size, rank)
        self.head_norm = Norm.bare(source) if head_norm else None
        self.key, self.key_norm = (
            Linear.load(source, "attn_kv", size, width),
            Norm.load(source, "attn_kv_a_norm", size),
        )
        self.sinks, self.sight = (
            source.vector("attn_sinks.weight", heads),
            AttentionParams(size**-0.5, window),
        )
        self.ring = Ring(source, window, size)
        source.records.append(Record("keys", source.index, self.ring.state, window=window))
        self.by_group = Linear.load(source, "attn_output_a", groups * group_rank, heads // groups * size)
        self.output = Linear.load(source, "attn_output_b", width, groups * group_rank)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        grouped = ops.scratch.take(ops.dtype, len(x), self.by_group.weight.rows)
        with ops.scratch.scope():
            mixed = self._attend(ops, x, batch)
            self.unrope(ops, mixed, batch)
            self.by_group.into(ops, *(y.view(len(x), self.groups, -1) for y in (mixed, grouped)))
        return self.output(ops, grouped)

    def _attend(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        narrowed, k = project(ops, x, [self.query_down, self.key], torch.float32)
        narrowed, k = self.query_norm(ops, narrowed), self.key_norm(ops, k)
        entries, chosen = self.history(ops, x, narrowed, batch) if self.history else (None, None)
        q = self.query(ops, narrowed, ops.dtype).view(len(x), -1, self.size)
        if self.head_norm:
            self.head_norm(ops, q, out=q)
        self.rope(ops, q, batch)
        self.rope(ops, k[:, None], batch)
        sight, parts = self.sight._replace(sinks=ops[self.sinks]), room_for_parts(ops, q)
        with self.ring.taking(ops, k, batch) as ring:
            ops.kernels.attend_compressed(q, k, ring, entries, chosen, batch.spans, sight, parts, q)
        return q
