"""The gated delta net: each head keeps a matrix that maps keys to values, which every token corrects."""

import torch
from torch import Tensor

from headrace.kernels.operands import SSM_CHUNK, Decay
from headrace.layers.basic import Linear, Norm, project, projections
from headrace.layers.blueprint import Blueprint
from headrace.layers.convolution import Convolution
from headrace.layers.ops import Batch, Ops
from headrace.layers.weights import Record, State

HEAD_SIZES = (16, 32, 64, 128)


class DeltaNet:
    """`grouped`: value head h uses key head h // ratio, as against h % key heads.

    The answer's gate is a SiLU, unless `sigmoid_gate`.
    """

    def __init__(self, source: Blueprint, *, grouped: bool, sigmoid_gate: bool = False) -> None:
        width, size = source.count("embedding_length"), source.count("ssm.state_size")
        key_heads, heads = source.count("ssm.group_count"), source.count("ssm.time_step_rank")
        if heads % key_heads:
            source.refuse(f"{heads} value heads cannot share {key_heads} key heads")
        if size not in HEAD_SIZES or source.count("ssm.inner_size") != heads * size:
            source.refuse(f"the delta net's keys and values must have one head size, of {HEAD_SIZES}")
        keys, values = key_heads * size, heads * size
        self.heads, self.size, self.grouped, self.sigmoid_gate = heads, size, grouped, sigmoid_gate

        self.inputs: list[Linear] | ByKeyHead
        if grouped and source.has("ssm_in.weight"):
            self.inputs = ByKeyHead(source, "ssm_in", [keys, keys, values], [values])
        else:
            self.inputs = projections(source, "attn_qkv_gate", attn_qkv=2 * keys + values, attn_gate=values)
        self.gates: list[Linear] | ByKeyHead
        if grouped:
            self.gates = ByKeyHead(source, "ssm_ba", [heads], [heads])
        else:
            self.gates = projections(source, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
        self.convolution = Convolution(source, 2 * key_heads + heads, size, unit_heads=2 * key_heads)
        self.bias = source.vector("ssm_dt" if source.has("ssm_dt") else "ssm_dt.bias", heads)  # Ollama's name
        self.rate = source.vector("ssm_a", heads)
        self.norm = Norm.load(source, "ssm_norm", size)
        self.output = Linear.load(source, "ssm_out", width, values)
        self.state = source.state(State("sequence", (heads, size, size), torch.float32))
        source.records.append(Record("matrices", source.index, self.state))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        tokens, take = x.shape[0], ops.scratch.take
        mixed = take(ops.dtype, tokens, self.heads, self.size)
        with ops.scratch.scope():
            qkv, gate, beta, alpha = self._projected(ops, x)
            qkv, decay = self.convolution(ops, qkv, batch), Decay(alpha, ops[self.bias], ops[self.rate])
            notes = take(ops.dtype, tokens, self.heads, 2, SSM_CHUNK), take(torch.float32, tokens, self.heads)
            ops.kernels.delta_rule(qkv, beta, decay, self.grouped, ops[self.state], batch.legs, notes, mixed)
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

    def __init__(self, source: Blueprint, name: str, first: list[int], second: list[int]) -> None:
        self.key_heads, self.first, self.second = source.count("ssm.group_count"), first, second
        self.both = Linear.load(source, name, sum(first + second), source.count("embedding_length"))

    def __call__(self, ops: Ops, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
        first, second = (ops.scratch.take(dtype, len(x), sum(rows)) for rows in (self.first, self.second))
        outs = [*first.split(self.first, 1), *second.split(self.second, 1)]
        with ops.scratch.scope():
            both = self.both(ops, x, dtype).view(len(x), self.key_heads, -1)
            parts = both.split([out.shape[1] // self.key_heads for out in outs], 2)
            for part, out in zip(parts, outs, strict=True):
                ops.kernels.copy(part, out.view_as(part))
        return [first, second]
