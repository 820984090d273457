"""Mamba-2: each head keeps a fading sum of outer products."""

import math

import torch
from torch import Tensor

from headrace.kernels.operands import Decay
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.ssm.conv import Convolution
from headrace.layers.weights import SlotRecord, State

STATE_SIZES = (16, 32, 64, 128)


class Mamba2:
    def __init__(self, loader: WeightLoader) -> None:
        width, inner = loader.count("embedding_length"), loader.count("ssm.inner_size")
        heads, groups = loader.count("ssm.time_step_rank"), loader.count("ssm.group_count")
        state_size = loader.count("ssm.state_size")
        if inner % heads or heads % groups:
            loader.refuse(f"{inner} channels do not make {heads} Mamba heads in {groups} groups")
        if state_size not in STATE_SIZES:
            loader.refuse(f"a Mamba state of size {state_size} is not implemented ({STATE_SIZES} are)")
        channels = inner + 2 * groups * state_size
        rows, block = [inner, channels, heads], math.gcd(channels, 128)
        self.gate, self.xbc, self.step = Linear.load_fused(loader, "ssm_in", rows, sum(rows), width)
        self.convolution = Convolution(loader, channels // block, block)
        self.bias, self.rate, self.skip = (
            loader.vector(name, heads) for name in ("ssm_dt.bias", "ssm_a", "ssm_d")
        )
        self.norm = Norm.load(loader, "ssm_norm", groups, inner // groups)
        self.output = Linear.load(loader, "ssm_out", width, inner)
        self.state = loader.state(State("sequence", (heads, inner // heads, state_size), torch.float32))
        loader.records.append(SlotRecord("matrices", loader.index, self.state))
        self.groups = groups

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        tokens = x.shape[0]
        mixed = ops.scratch.alloc(torch.float32, tokens, *self.state.shape[:2])
        with ops.scratch.scope():
            xbc = self.convolution(ops, self.xbc(ops, x, ops.dtype), batch).flatten(1)
            decay = Decay(self.step(ops, x), ops[self.bias], ops[self.rate])
            ops.kernels.scan(xbc, decay, ops[self.skip], ops[self.state], batch.segments, mixed)
        by_group = mixed.view(tokens, self.groups, -1)
        gate = self.gate(ops, x, ops.dtype).view_as(by_group)
        return self.output(ops, self.norm(ops, by_group, before=gate).flatten(1))
