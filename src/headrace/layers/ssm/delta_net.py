"""The gated delta net: each head keeps a matrix that maps keys to values, which every token corrects."""

import math

import torch
from torch import Tensor

from headrace.kernels.operands import SSM_CHUNK, ChannelDecay, Decay
from headrace.layers.linear import Linear, project, project_into, projections
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.ssm.conv import Convolution
from headrace.layers.weights import SlotRecord, State

HEAD_SIZES = (16, 32, 64, 128)


class DeltaNet:
    """`grouped`: value head h uses key head h // ratio, as against h % key heads.

    The answer's gate is a SiLU, unless `sigmoid_gate`.
    """

    def __init__(self, loader: WeightLoader, *, grouped: bool, sigmoid_gate: bool = False) -> None:
        width, size = loader.count("embedding_length"), loader.count("ssm.state_size")
        key_heads, heads = loader.count("ssm.group_count"), loader.count("ssm.time_step_rank")
        if heads % key_heads:
            loader.refuse(f"{heads} value heads cannot share {key_heads} key heads")
        if size not in HEAD_SIZES or loader.count("ssm.inner_size") != heads * size:
            loader.refuse(f"the delta net's keys and values must have one head size, of {HEAD_SIZES}")
        keys, values = key_heads * size, heads * size
        self.heads, self.size, self.grouped, self.sigmoid_gate = heads, size, grouped, sigmoid_gate

        self.inputs: list[Linear] | ByKeyHead
        if grouped and loader.has("ssm_in.weight"):
            self.inputs = ByKeyHead(loader, "ssm_in", [keys, keys, values], [values])
        else:
            self.inputs = projections(loader, "attn_qkv_gate", attn_qkv=2 * keys + values, attn_gate=values)
        self.gates: list[Linear] | ByKeyHead
        if grouped:
            self.gates = ByKeyHead(loader, "ssm_ba", [heads], [heads])
        else:
            self.gates = projections(loader, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
        self.convolution = Convolution(loader, 2 * key_heads + heads, size, unit_heads=2 * key_heads)
        self.bias = loader.vector("ssm_dt" if loader.has("ssm_dt") else "ssm_dt.bias", heads)  # Ollama's name
        self.rate = loader.vector("ssm_a", heads)
        self.norm = Norm.load(loader, "ssm_norm", size)
        self.output = Linear.load(loader, "ssm_out", width, values)
        self.state = loader.state(State("sequence", (heads, size, size), torch.float32))
        loader.records.append(SlotRecord("matrices", loader.index, self.state))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        tokens, alloc = x.shape[0], ops.scratch.alloc
        mixed = alloc(ops.dtype, tokens, self.heads, self.size)
        with ops.scratch.scope():
            qkv, gate, beta, alpha = self._projected(ops, x)
            qkv, decay = self.convolution(ops, qkv, batch), Decay(alpha, ops[self.bias], ops[self.rate])
            notes = (
                alloc(ops.dtype, tokens, self.heads, 2, SSM_CHUNK),
                alloc(torch.float32, tokens, self.heads),
            )
            ops.kernels.delta_rule(
                qkv, beta, decay, self.grouped, ops[self.state], batch.segments, notes, mixed
            )
            if self.sigmoid_gate:
                ops.kernels.sigmoid_gate(self.norm(ops, mixed, out=mixed), gate.view_as(mixed))
            else:
                self.norm(ops, mixed, out=mixed, after=gate.view_as(mixed))
        return self.output(ops, mixed.flatten(1))

    def _projected(self, ops: Ops, x: Tensor) -> list[Tensor]:
        narrow, exact = ops.dtype, torch.float32
        if isinstance(self.inputs, ByKeyHead):
            inputs = self.inputs(ops, x, narrow)
        elif isinstance(self.gates, ByKeyHead):
            inputs = project(ops, x, self.inputs, narrow)
        else:
            return project(ops, x, self.inputs + self.gates, narrow, narrow, exact, exact)
        assert isinstance(self.gates, ByKeyHead)
        return inputs + self.gates(ops, x, exact)


class ByKeyHead:
    """Two projections of some parts each, stored with all the parts' rows for one key head together."""

    def __init__(self, loader: WeightLoader, name: str, first: list[int], second: list[int]) -> None:
        self.key_heads, self.first, self.second = loader.count("ssm.group_count"), first, second
        self.both = Linear.load(loader, name, sum(first + second), loader.count("embedding_length"))

    def __call__(self, ops: Ops, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
        first, second = (ops.scratch.alloc(dtype, len(x), sum(rows)) for rows in (self.first, self.second))
        outs = [*first.split(self.first, 1), *second.split(self.second, 1)]
        with ops.scratch.scope():
            both = self.both(ops, x, dtype).view(len(x), self.key_heads, -1)
            parts = both.split([out.shape[1] // self.key_heads for out in outs], 2)
            for part, out in zip(parts, outs, strict=True):
                ops.kernels.copy(part, out.view_as(part))
        return [first, second]


# MERGED: Kimi's delta attention: a delta net in which each channel of a head's keys forgets at its own pace.
class LowRank:
    def __init__(self, loader: WeightLoader, name: str, rows: int, rank: int) -> None:
        self.down = Linear.load(loader, f"{name}_a", rank, loader.count("embedding_length"))
        self.up = Linear.load(loader, f"{name}_b", rows, rank)

    def __call__(self, ops: Ops, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.up(ops, self.down(ops, x, ops.dtype), dtype)


class ChannelDeltaNet:
    def __init__(self, loader: WeightLoader) -> None:
        width, heads, size = (
            loader.count("embedding_length"),
            loader.count("attention.head_count"),
            loader.count("kda.head_dim"),
        )
        if size not in HEAD_SIZES:
            loader.refuse(f"the delta net's heads have {size} values, and must have one of {HEAD_SIZES}")
        self.floor = loader.file.metadata.real(f"{loader.architecture}.kda.gate_lower_bound", -math.inf)
        if not -math.inf < self.floor < 0:
            loader.refuse(f"a delta net whose kda.gate_lower_bound is {self.floor} is not implemented")
        self.heads, self.size, inner = heads, size, heads * size
        self.qkv = projections(loader, "attn_qkv", attn_q=inner, attn_k=inner, attn_v=inner)
        self.convolution = Convolution(
            loader, 3 * heads, size, unit_heads=2 * heads, parts=("_q", "_k", "_v")
        )
        self.forgetting, self.gate = (LowRank(loader, name, inner, size) for name in ("ssm_f", "ssm_g"))
        self.beta = Linear.load(loader, "ssm_beta", heads, width)
        self.bias, self.rate = loader.vector("ssm_dt.bias", inner), loader.vector("ssm_a", heads)
        self.norm, self.output = (
            Norm.load(loader, "ssm_norm", size),
            Linear.load(loader, "attn_output", width, inner),
        )
        self.state = loader.state(State("sequence", (heads, size, size), torch.float32))
        loader.records.append(SlotRecord("matrices", loader.index, self.state))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        tokens, alloc = len(x), ops.scratch.alloc
        mixed = alloc(ops.dtype, tokens, self.heads, self.size)
        with ops.scratch.scope():
            qkv, logits = (
                self._convolved(ops, x, batch),
                self.forgetting(ops, x, torch.float32).view_as(mixed),
            )
            decay = ChannelDecay(logits, ops[self.bias], ops[self.rate], self.floor)
            notes = alloc(ops.dtype, tokens, self.heads, 2, SSM_CHUNK), alloc(ops.dtype, *mixed.shape)
            ops.kernels.channel_delta_rule(
                qkv, self.beta(ops, x), decay, ops[self.state], batch.segments, notes, mixed
            )
        ops.kernels.sigmoid_gate(
            self.norm(ops, mixed, out=mixed), self.gate(ops, x, ops.dtype).view_as(mixed)
        )
        return self.output(ops, mixed.flatten(1))

    def _convolved(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        out = ops.scratch.alloc(ops.dtype, len(x), 3 * self.heads, self.size)
        with ops.scratch.scope():
            qkv = ops.scratch.alloc(ops.dtype, len(x), 3 * self.heads * self.size)
            project_into(ops, x, self.qkv, qkv.chunk(3, 1))
            return self.convolution(ops, qkv, batch, out)
