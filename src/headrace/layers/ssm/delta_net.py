"""Delta-rule linear attention: each head's state is a matrix from keys to values, updated by every token."""

import math

import torch
from torch import Tensor

from headrace.kernels.operands import SSM_CHUNK, ChannelDecay, Decay
from headrace.layers.linear import Linear, load_projections, project, project_into
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.ssm.conv import CausalConv

HEAD_SIZES = (16, 32, 64, 128)


class GatedDeltaNet:
    """Has one decay per head. The output gate is a SiLU, unless `sigmoid_gate`.

    Value head h uses key head h // (value heads per key head) if `grouped`, and else h % key heads.
    """

    def __init__(self, loader: WeightLoader, *, grouped: bool, sigmoid_gate: bool = False) -> None:
        size = loader.count("ssm.state_size")
        key_heads, heads = loader.count("ssm.group_count"), loader.count("ssm.time_step_rank")
        if heads % key_heads:
            loader.refuse(f"{heads} value heads cannot share {key_heads} key heads")
        if size not in HEAD_SIZES or loader.count("ssm.inner_size") != heads * size:
            loader.refuse(f"the delta net's keys and values must have one head size, of {HEAD_SIZES}")
        keys, values, qkv_rows = key_heads * size, heads * size, (2 * key_heads + heads) * size
        self.heads, self.size, self.grouped, self.sigmoid_gate = heads, size, grouped, sigmoid_gate

        self.qkvz: list[Linear] | InterleavedLinear
        if grouped and loader.has("ssm_in.weight"):
            self.qkvz = InterleavedLinear(loader, "ssm_in", [keys, keys, values], [values])
        else:
            self.qkvz = load_projections(loader, "attn_qkv_gate", attn_qkv=qkv_rows, attn_gate=values)
        self.beta_alpha: list[Linear] | InterleavedLinear
        if grouped:
            self.beta_alpha = InterleavedLinear(loader, "ssm_ba", [heads], [heads])
        else:
            self.beta_alpha = load_projections(loader, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
        self.conv = CausalConv(loader, 2 * key_heads + heads, size, l2_norm_heads=2 * key_heads)
        # Ollama's files omit the ".bias".
        self.dt_bias = loader.optional_vector("ssm_dt", heads) or loader.vector("ssm_dt.bias", heads)
        self.a = loader.vector("ssm_a", heads)
        self.norm = Norm.load(loader, "ssm_norm", size)
        self.output = Linear.load(loader, "ssm_out", loader.width, values)
        self.state = loader.add_recurrent_state(heads, size, size)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        tokens, heads, alloc = len(x), self.heads, ops.scratch.alloc
        y = alloc(ops.dtype, tokens, heads, self.size)
        with ops.scratch.scope():
            qkv, z, beta, alpha = self._project(ops, x)
            qkv, decay = self.conv(ops, qkv, batch), Decay(alpha, ops[self.dt_bias], ops[self.a])
            work = alloc(ops.dtype, tokens, heads, 2, SSM_CHUNK), alloc(torch.float32, tokens, heads)
            ops.kernels.delta_rule(qkv, beta, decay, self.grouped, ops[self.state], batch.segments, work, y)
            if self.sigmoid_gate:
                ops.kernels.sigmoid_gate(self.norm(ops, y, out=y), z.view_as(y))
            else:
                self.norm(ops, y, out=y, after=z.view_as(y))
        return self.output(ops, y.flatten(1))

    def _project(self, ops: Ops, x: Tensor) -> list[Tensor]:
        qkvz, beta_alpha = self.qkvz, self.beta_alpha
        if isinstance(beta_alpha, list):
            assert isinstance(qkvz, list)
            return project(ops, x, qkvz + beta_alpha, ops.dtype, ops.dtype, torch.float32, torch.float32)
        outs = project(ops, x, qkvz, ops.dtype) if isinstance(qkvz, list) else qkvz(ops, x, ops.dtype)
        return outs + beta_alpha(ops, x, torch.float32)


class InterleavedLinear:
    """Two projections of several parts each, stored with the rows of all parts grouped by key head."""

    def __init__(self, loader: WeightLoader, name: str, first: list[int], second: list[int]) -> None:
        self.key_heads, self.first, self.second = loader.count("ssm.group_count"), first, second
        self.both = Linear.load(loader, name, sum(first + second), loader.width)

    def __call__(self, ops: Ops, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
        first, second = (ops.scratch.alloc(dtype, len(x), sum(rows)) for rows in (self.first, self.second))
        outs = [*first.split(self.first, 1), *second.split(self.second, 1)]
        with ops.scratch.scope():
            both = self.both(ops, x, dtype).view(len(x), self.key_heads, -1)
            parts = both.split([out.shape[1] // self.key_heads for out in outs], 2)
            for part, out in zip(parts, outs, strict=True):
                ops.kernels.copy(part, out.view_as(part))
        return [first, second]


class KimiDeltaAttention:
    """KDA: a gated delta net with one decay per key channel, which may have a lower bound."""

    def __init__(self, loader: WeightLoader) -> None:
        heads, size = loader.count("attention.head_count"), loader.count("kda.head_dim")
        if size not in HEAD_SIZES:
            loader.refuse(f"the delta net's heads have {size} values, and must have one of {HEAD_SIZES}")
        floor = loader.file.metadata.real(f"{loader.architecture}.kda.gate_lower_bound", -math.inf)
        if not floor < 0:
            loader.refuse(f"kda.gate_lower_bound is {floor}, and must be negative")
        self.floor = floor if math.isfinite(floor) and loader.flag("kda.safe_gate", True) else None
        self.heads, self.size, inner = heads, size, heads * size
        self.qkv = load_projections(loader, "attn_qkv", attn_q=inner, attn_k=inner, attn_v=inner)
        self.conv = CausalConv(loader, 3 * heads, size, 2 * heads, names=[f"ssm_conv1d_{x}" for x in "qkv"])
        self.forget_gate, self.output_gate = (GateLinear(loader, f"ssm_{x}", inner, size) for x in "fg")
        self.beta = Linear.load(loader, "ssm_beta", heads, loader.width)
        self.dt_bias = loader.vector("ssm_dt.bias", inner)
        # Files hold exp(A_log), which all families but Ling negate.
        self.a = loader.add_vector(loader.raw_vector("ssm_a", heads).map(lambda values: -abs(values)))
        self.norm = Norm.load(loader, "ssm_norm", size)
        self.output = Linear.load(loader, "attn_output", loader.width, inner)
        self.state = loader.add_recurrent_state(heads, size, size)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        tokens, heads, alloc = len(x), self.heads, ops.scratch.alloc
        y, gate = alloc(ops.dtype, tokens, heads, self.size), self.output_gate.alloc(ops, tokens, ops.dtype)
        with ops.scratch.scope():
            qkv, beta = alloc(ops.dtype, tokens, 3 * heads, self.size), alloc(torch.float32, tokens, heads)
            forget = self.forget_gate.alloc(ops, tokens, torch.float32)
            with ops.scratch.scope():
                projected = alloc(ops.dtype, tokens, 3 * heads * self.size)
                parts = [*self.qkv, self.beta, self.forget_gate.first, self.output_gate.first]
                project_into(ops, x, parts, [*projected.chunk(3, 1), beta, forget, gate])
                self.conv(ops, projected, batch, qkv)
            logits = self.forget_gate.finish(ops, forget, torch.float32).view_as(y)
            decay = ChannelDecay(logits, ops[self.dt_bias], ops[self.a], self.floor)
            work = alloc(ops.dtype, tokens, heads, 2, SSM_CHUNK), alloc(ops.dtype, *y.shape)
            ops.kernels.channel_delta_rule(qkv, beta, decay, ops[self.state], batch.segments, work, y)
        gate = self.output_gate.finish(ops, gate, ops.dtype)
        ops.kernels.sigmoid_gate(self.norm(ops, y, out=y), gate.view_as(y))
        return self.output(ops, y.flatten(1))


class GateLinear:
    """One matrix, or two of low rank. The caller applies the `first`, along with its other projections."""

    def __init__(self, loader: WeightLoader, name: str, rows: int, rank: int) -> None:
        self.second = Linear.load(loader, f"{name}_b", rows, rank) if loader.has(f"{name}_b.weight") else None
        first = name if loader.has(f"{name}.weight") else f"{name}_a"
        self.first = Linear.load(loader, first, rank if self.second else rows, loader.width)

    def alloc(self, ops: Ops, tokens: int, dtype: torch.dtype) -> Tensor:
        """Allocates the first matrix's output, for a final result of `dtype`."""
        return ops.scratch.alloc(ops.dtype if self.second else dtype, tokens, self.first.weight.rows)

    def finish(self, ops: Ops, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.second(ops, x, dtype) if self.second else x
