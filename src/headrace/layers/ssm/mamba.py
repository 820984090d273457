"""Mamba-2: each head's state is a decaying sum of outer products."""

import math

import torch
from torch import Tensor

from headrace.kernels.operands import Decay
from headrace.layers.linear import Linear, project
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.ssm.conv import CausalConv

STATE_SIZES = (16, 32, 64, 128)


class Mamba2:
    def __init__(self, loader: WeightLoader) -> None:
        inner, state_size = loader.count("ssm.inner_size"), loader.count("ssm.state_size")
        heads, groups = loader.count("ssm.time_step_rank"), loader.count("ssm.group_count")
        if inner % heads or heads % groups:
            loader.refuse(f"{inner} channels do not make {heads} Mamba heads in {groups} groups")
        if state_size not in STATE_SIZES:
            loader.refuse(f"a Mamba state of size {state_size} is not implemented ({STATE_SIZES} are)")
        channels = inner + 2 * groups * state_size
        rows, size = [inner, channels, heads], math.gcd(channels, 128)
        self.inputs = Linear.load_fused(loader, "ssm_in", rows, loader.width)
        self.groups, self.conv = groups, CausalConv(loader, channels // size, size)
        self.dt_bias, self.a, self.d = (loader.vector(f"ssm_{name}", heads) for name in ("dt.bias", "a", "d"))
        self.norm = Norm.load(loader, "ssm_norm", groups, inner // groups)
        self.output = Linear.load(loader, "ssm_out", loader.width, inner)
        self.state = loader.add_recurrent_state(heads, inner // heads, state_size)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        y = ops.scratch.alloc(torch.float32, len(x), *self.state.shape[:2])
        z, xbc, dt = project(ops, x, self.inputs, ops.dtype, ops.dtype, torch.float32)
        with ops.scratch.scope():
            xbc, decay = self.conv(ops, xbc, batch).flatten(1), Decay(dt, ops[self.dt_bias], ops[self.a])
            ops.kernels.scan(xbc, decay, ops[self.d], ops[self.state], batch.segments, y)
        y = y.view(len(x), self.groups, -1)
        return self.output(ops, self.norm(ops, y, before=z.view_as(y)).flatten(1))
