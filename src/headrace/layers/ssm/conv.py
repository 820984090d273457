"""The short causal convolution that comes before a recurrent rule."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.layers.loader import WeightLoader
from headrace.layers.ops import Batch, Ops
from headrace.layers.weights import SlotRecord, State, Vector

MOST_TAPS = 16


class Convolution:
    """Each channel over its last few tokens, then SiLU. The first `unit_heads` are scaled to length 1.

    The file may have the weights in equal `parts`.
    """

    def __init__(
        self,
        loader: WeightLoader,
        heads: int,
        size: int,
        unit_heads: int = 0,
        name: str = "ssm",
        dilation: int = 1,
        parts: Sequence[str] = ("",),
    ) -> None:
        stored, channels = loader.count(f"{name}.conv_kernel"), heads * size
        taps = (stored - 1) * dilation + 1
        if not 1 < taps <= MOST_TAPS:
            loader.refuse(f"a convolution must cover 2 to {MOST_TAPS} tokens, not {taps}")

        shares = [
            loader.stored_vector(f"{name}_conv1d{part}.weight", channels // len(parts), stored)
            for part in parts
        ]

        def by_tap() -> np.ndarray:
            by_channel = np.concatenate([share.read() for share in shares])
            weights = np.zeros((taps, channels), np.float32)
            weights[::dilation] = by_channel.reshape(channels, stored).T
            return weights.ravel()

        self.weights, bias = loader.computed(Vector(taps * channels, by_tap)), f"{name}_conv1d.bias"
        self.bias = loader.vector(bias, channels) if loader.has(bias) else None
        self.history = loader.state(State("sequence", (taps - 1, heads, size), torch.float32))
        loader.records.append(SlotRecord("history", loader.index, self.history, appended=name != "ssm"))
        self.shape, self.unit_heads = (-1, heads, size), unit_heads

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, out: Tensor | None = None) -> Tensor:
        """From [tokens, channels] to [tokens, heads, size]."""
        x, weights = x.view(self.shape), ops[self.weights].view(self.shape)
        out, bias = ops.scratch.alloc(x.dtype, *x.shape) if out is None else out, ops.optional(self.bias)
        ops.kernels.causal_conv(x, weights, bias, self.unit_heads, ops[self.history], batch.segments, out)
        return out
