"""Short causal convolutions: the one that precedes a recurrent layer, and LFM2's, which mixes by itself."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.layers.linear import Linear, project
from headrace.layers.loader import WeightLoader
from headrace.layers.ops import Batch, Ops
from headrace.layers.weights import SlotRecord, Vector

MAX_TAPS = 16


class CausalConv:
    """A depthwise convolution over the last few tokens, then SiLU if `silu`."""

    def __init__(
        self,
        loader: WeightLoader,
        heads: int,
        size: int,
        l2_norm_heads: int = 0,  # this many leading heads are then L2-normalized
        *,
        names: Sequence[str] = ("ssm_conv1d",),  # of the tensors that share the channels equally
        kernel_key: str = "ssm.conv_kernel",
        dilation: int = 1,
        silu: bool = True,
        appended: bool = False,  # in a slot file, to its layer's first history
    ) -> None:
        kernel, channels = loader.count(kernel_key), heads * size
        taps = (kernel - 1) * dilation + 1
        if not 1 < taps <= MAX_TAPS:
            loader.refuse(f"a convolution must cover 2 to {MAX_TAPS} tokens, not {taps}")
        stored = [loader.raw_vector(f"{name}.weight", channels // len(names), kernel) for name in names]

        def by_tap() -> np.ndarray:
            weights = np.zeros((taps, channels), np.float32)
            weights[::dilation] = np.concatenate([part.read() for part in stored]).reshape(channels, kernel).T
            return weights.ravel()

        self.weights = loader.add_vector(Vector(taps * channels, by_tap))
        self.bias = loader.optional_vector(f"{names[0]}.bias", channels)
        self.state = loader.add_state("sequence", (taps - 1, heads, size), torch.float32)
        loader.records.append(SlotRecord("history", loader.index, self.state, appended=appended))
        self.shape, self.l2_norm_heads, self.silu = (-1, heads, size), l2_norm_heads, silu

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, out: Tensor | None = None) -> Tensor:
        """Maps [tokens, channels] to [tokens, heads, size]."""
        x, weights, bias = x.view(self.shape), ops[self.weights].view(self.shape), ops.optional(self.bias)
        out = ops.scratch.alloc(x.dtype, *x.shape) if out is None else out
        history = ops[self.state]
        ops.kernels.causal_conv(x, weights, bias, self.l2_norm_heads, history, batch.segments, out, self.silu)
        return out


class GatedShortConv:
    """C * conv(B * x), where B, C and x are projections of the input."""

    def __init__(self, loader: WeightLoader) -> None:
        width, size = loader.width, math.gcd(loader.width, 128)
        self.inputs = Linear.load_fused(loader, "shortconv.in_proj", [width] * 3, width)
        self.conv = CausalConv(
            loader, width // size, size, names=["shortconv.conv"], kernel_key="shortconv.l_cache", silu=False
        )
        self.output = Linear.load(loader, "shortconv.out_proj", width, width)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        y = ops.scratch.alloc(ops.ffn_dtype, *x.shape)  # a product of three needs range more than digits
        with ops.scratch.scope():
            b, c, x = project(ops, x, self.inputs, torch.float32)
            ops.kernels.multiply(b, x, x)
            ops.kernels.multiply(c, self.conv(ops, x, batch).flatten(1), y)
        return self.output(ops, y)
