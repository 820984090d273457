from dataclasses import dataclass, replace

from torch import Tensor

from headrace.layers.loader import WeightLoader
from headrace.layers.ops import Ops
from headrace.layers.weights import Vector


@dataclass(frozen=True)
class Norm:
    """RMS norm over the last axis."""

    epsilon: float
    weight: Vector | None = None

    @staticmethod
    def load(loader: WeightLoader, name: str, *shape: int) -> "Norm":
        return replace(Norm.bare(loader), weight=loader.vector(f"{name}.weight", *shape))

    @staticmethod
    def bare(loader: WeightLoader) -> "Norm":
        fallback = loader.real("attention.layer_norm_epsilon", 0.0) or None  # Nemotron's only one, at times
        return Norm(loader.real("attention.layer_norm_rms_epsilon", fallback))

    def __call__(self, ops: Ops, x: Tensor, out: Tensor | None = None, **gates: Tensor) -> Tensor:
        out = ops.scratch.alloc(ops.dtype, *x.shape) if out is None else out
        ops.kernels.rms_norm(x, ops.optional(self.weight), self.epsilon, out, **gates)
        return out
