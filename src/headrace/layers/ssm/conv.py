"""The short causal convolution that precedes a recurrent layer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.layers.loader import WeightLoader
from headrace.layers.ops import Batch, Ops
from headrace.layers.weights import SlotRecord, Vector

MAX_TAPS = 16


class CausalConv:
    """A depthwise convolution over the last few tokens, then SiLU."""

    def __init__(
        self,
        loader: WeightLoader,
        heads: int,
        size: int,
        l2_norm_heads: int = 0,  # this many leading heads are then L2-normalized
        name: str = "ssm",
        dilation: int = 1,
        parts: Sequence[str] = ("",),  # suffixes of the tensors that share the channels equally
    ) -> None:
        kernel, channels = loader.count(f"{name}.conv_kernel"), heads * size
        taps = (kernel - 1) * dilation + 1
        if not 1 < taps <= MAX_TAPS:
            loader.refuse(f"a convolution must cover 2 to {MAX_TAPS} tokens, not {taps}")
        shape = channels // len(parts), kernel
        stored = [loader.raw_vector(f"{name}_conv1d{part}.weight", *shape) for part in parts]

        def by_tap() -> np.ndarray:
            weights = np.zeros((taps, channels), np.float32)
            weights[::dilation] = np.concatenate([part.read() for part in stored]).reshape(channels, kernel).T
            return weights.ravel()

        self.weights = loader.add_vector(Vector(taps * channels, by_tap))
        self.bias = loader.optional_vector(f"{name}_conv1d.bias", channels)
        self.state = loader.add_state("sequence", (taps - 1, heads, size), torch.float32)
        loader.records.append(SlotRecord("history", loader.index, self.state, appended=name != "ssm"))
        self.shape, self.l2_norm_heads = (-1, heads, size), l2_norm_heads

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, out: Tensor | None = None) -> Tensor:
        """Maps [tokens, channels] to [tokens, heads, size]."""
        x, weights, bias = x.view(self.shape), ops[self.weights].view(self.shape), ops.optional(self.bias)
        out = ops.scratch.alloc(x.dtype, *x.shape) if out is None else out
        ops.kernels.causal_conv(x, weights, bias, self.l2_norm_heads, ops[self.state], batch.segments, out)
        return out
