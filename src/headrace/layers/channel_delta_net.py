"""Kimi's delta attention: a delta net in which each channel of a head's keys forgets at its own pace."""

import math

import torch
from torch import Tensor

from headrace.kernels.operands import SSM_CHUNK, ChannelDecay
from headrace.layers.basic import Linear, Norm, project_into, projections
from headrace.layers.blueprint import Blueprint
from headrace.layers.convolution import Convolution
from headrace.layers.delta_net import HEAD_SIZES
from headrace.layers.ops import Batch, Ops
from headrace.layers.weights import Record, State


class LowRank:
    def __init__(self, source: Blueprint, name: str, rows: int, rank: int) -> None:
        self.down = Linear.load(source, f"{name}_a", rank, source.count("embedding_length"))
        self.up = Linear.load(source, f"{name}_b", rows, rank)

    def __call__(self, ops: Ops, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.up(ops, self.down(ops, x, ops.dtype), dtype)


class ChannelDeltaNet:
    def __init__(self, source: Blueprint) -> None:
        width, heads, size = (
            source.count("embedding_length"),
            source.count("attention.head_count"),
            source.count("kda.head_dim"),
        )
        if size not in HEAD_SIZES:
            source.refuse(f"the delta net's heads have {size} values, and must have one of {HEAD_SIZES}")
        self.floor = source.file.metadata.real(f"{source.architecture}.kda.gate_lower_bound", -math.inf)
        if not -math.inf < self.floor < 0:
            source.refuse(f"a delta net whose kda.gate_lower_bound is {self.floor} is not implemented")
        self.heads, self.size, inner = heads, size, heads * size
        self.qkv = projections(source, "attn_qkv", attn_q=inner, attn_k=inner, attn_v=inner)
        self.convolution = Convolution(
            source, 3 * heads, size, unit_heads=2 * heads, parts=("_q", "_k", "_v")
        )
        self.forgetting, self.gate = (LowRank(source, name, inner, size) for name in ("ssm_f", "ssm_g"))
        self.beta = Linear.load(source, "ssm_beta", heads, width)
        self.bias, self.rate = source.vector("ssm_dt.bias", inner), source.vector("ssm_a", heads)
        self.norm, self.output = (
            Norm.load(source, "ssm_norm", size),
            Linear.load(source, "attn_output", width, inner),
        )
        self.state = source.state(State("sequence", (heads, size, size), torch.float32))
        source.records.append(Record("matrices", source.index, self.state))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        tokens, take = len(x), ops.scratch.take
        mixed = take(ops.dtype, tokens, self.heads, self.size)
        with ops.scratch.scope():
            qkv, logits = (
                self._convolved(ops, x, batch),
                self.forgetting(ops, x, torch.float32).view_as(mixed),
            )
            decay = ChannelDecay(logits, ops[self.bias], ops[self.rate], self.floor)
            notes = take(ops.dtype, tokens, self.heads, 2, SSM_CHUNK), take(ops.dtype, *mixed.shape)
            ops.kernels.channel_delta_rule(
                qkv, self.beta(ops, x), decay, ops[self.state], batch.legs, notes, mixed
            )
        ops.kernels.sigmoid_gate(
            self.norm(ops, mixed, out=mixed), self.gate(ops, x, ops.dtype).view_as(mixed)
        )
        return self.output(ops, mixed.flatten(1))

    def _convolved(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        out = ops.scratch.take(ops.dtype, len(x), 3 * self.heads, self.size)
        with ops.scratch.scope():
            qkv = ops.scratch.take(ops.dtype, len(x), 3 * self.heads * self.size)
            project_into(ops, x, self.qkv, qkv.chunk(3, 1))
            return self.convolution(ops, qkv, batch, out)
