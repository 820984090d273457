"""Norms and projections."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from headrace.blocks.blueprint import Blueprint
from headrace.blocks.ops import Ops
from headrace.blocks.weights import Vector, Weight


class Norm:
    """RMS norm over the last axis."""

    def __init__(self, source: Blueprint, name: str, size: int) -> None:
        self.weight = source.vector(f"{name}.weight", size)
        self.epsilon = source.real("attention.layer_norm_rms_epsilon")

    def __call__(self, ops: Ops, x: Tensor, out: Tensor | None = None) -> Tensor:
        out = ops.scratch.take(ops.narrow, *x.shape) if out is None else out
        ops.kernels.rms_norm(x, ops[self.weight], self.epsilon, out)
        return out


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Vector | None = None

    @classmethod
    def load(cls, source: Blueprint, name: str, rows: int, width: int) -> Self:
        """With its bias, if the file has one."""
        bias = source.vector(f"{name}.bias", rows) if source.has(f"{name}.bias") else None
        return cls(source.matrix(f"{name}.weight", rows, width), bias)

    @classmethod
    def load_fused(cls, source: Blueprint, name: str, width: int, *rows: int) -> list[Self]:
        """Projections that are stored one below the other."""
        weights = source.fused(f"{name}.weight", width, *rows)
        if not source.has(f"{name}.bias"):
            return [cls(weight) for weight in weights]
        return list(map(cls, weights, source.fused_vectors(f"{name}.bias", *rows)))

    def __call__(self, ops: Ops, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        out = ops.linear(x, self.weight, dtype)
        if self.bias:
            ops.kernels.add(out, ops[self.bias])
        return out
