"""RMSNorm and LayerNorm."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from headrace.layers.loader import WeightLoader
from headrace.layers.ops import Ops
from headrace.layers.weights import Vector


@dataclass(frozen=True)
class Norm:
    """RMSNorm over the last axis, or LayerNorm if it has a bias."""

    epsilon: float
    weight: Vector | None = None
    bias: Vector | None = None

    @staticmethod
    def load(loader: WeightLoader, name: str, *shape: int) -> "Norm":
        return Norm.of(loader, loader.vector(f"{name}.weight", *shape))

    @staticmethod
    def of(loader: WeightLoader, weight: Vector | None = None) -> "Norm":
        """Returns a norm with the file's epsilon, and the given weight or none."""
        fallback = loader.real("attention.layer_norm_epsilon", 0.0) or None  # all that some Nemotrons have
        return Norm(loader.real("attention.layer_norm_rms_epsilon", fallback), weight)

    def centered(self, loader: WeightLoader) -> "Norm":
        """Returns a LayerNorm with this weight, and a bias of zero."""
        assert self.weight
        return replace(self, bias=loader.add_vector(self.weight.map(np.zeros_like)))

    def __call__(self, ops: Ops, x: Tensor, out: Tensor | None = None, **gates: Tensor) -> Tensor:
        """`gates` may hold a SiLU gate to apply `before` or `after` normalizing."""
        out = ops.scratch.alloc(ops.dtype, *x.shape) if out is None else out
        if self.weight and self.bias:
            ops.kernels.layer_norm(x, ops[self.weight], ops[self.bias], self.epsilon, out)
        else:
            ops.kernels.rms_norm(x, ops.optional(self.weight), self.epsilon, out, **gates)
        return out
