"""RMSNorm."""

from dataclasses import dataclass

from torch import Tensor

from headrace.layers.loader import WeightLoader
from headrace.layers.ops import Ops
from headrace.layers.weights import Vector


@dataclass(frozen=True)
class Norm:
    """RMSNorm over the last axis."""

    epsilon: float
    weight: Vector | None = None

    @staticmethod
    def load(loader: WeightLoader, name: str, *shape: int) -> "Norm":
        return Norm.of(loader, loader.vector(f"{name}.weight", *shape))

    @staticmethod
    def of(loader: WeightLoader, weight: Vector | None = None) -> "Norm":
        """Returns a norm with the file's epsilon, and the given weight or none."""
        fallback = loader.real("attention.layer_norm_epsilon", 0.0) or None  # all that some Nemotrons have
        return Norm(loader.real("attention.layer_norm_rms_epsilon", fallback), weight)

    def __call__(self, ops: Ops, x: Tensor, out: Tensor | None = None, **gates: Tensor) -> Tensor:
        """`gates` may hold a SiLU gate to apply `before` or `after` normalizing."""
        out = ops.scratch.alloc(ops.dtype, *x.shape) if out is None else out
        ops.kernels.rms_norm(x, ops.optional(self.weight), self.epsilon, out, **gates)
        return out
