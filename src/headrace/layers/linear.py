"""Linear projections, stored separately or fused in one tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, cycle, pairwise

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.operands import Affine
from headrace.layers.loader import WeightLoader
from headrace.layers.ops import Ops
from headrace.layers.weights import Vector, Weight


@dataclass(frozen=True)
class Linear:
    """A weight matrix, with its scale and bias if the file has them."""

    weight: Weight
    scale: Vector | None = None
    bias: Vector | None = None

    @staticmethod
    def load(loader: WeightLoader, name: str, *shape: int) -> "Linear":
        """Loads [rows, width], or [heads, rows, width] for one matrix per head."""
        (linear,) = _load_parts(loader, name, 1, [math.prod(shape[:-1])], shape)
        loader.add_matrix(linear.weight)
        return linear

    @staticmethod
    def load_fused(loader: WeightLoader, name: str, rows: list[int], width: int) -> list["Linear"]:
        """Loads projections that are concatenated along the rows of one tensor."""
        parts = _load_parts(loader, name, 1, rows, (sum(rows), width))
        loader.matrices += [part.weight for part in parts]
        return parts

    @staticmethod
    def load_experts(
        loader: WeightLoader, name: str, count: int, rows: list[int], width: int
    ) -> list["Linear"]:
        """Like `load_fused`, for each of `count` experts. The engine decides where these weights live."""
        return _load_parts(loader, name, count, rows, (count, sum(rows), width))

    def times(self, loader: WeightLoader, factor: float) -> "Linear":
        """Returns this projection with its matrix multiplied by a constant."""
        if factor == 1:
            return self
        scale = self.scale or Vector(1, lambda: np.ones(1, np.float32))
        return replace(self, scale=loader.add_vector(scale.map(lambda values: values * factor)))

    def affine(self, ops: Ops) -> Affine:
        return Affine(ops.optional(self.scale), ops.optional(self.bias))

    def __call__(self, ops: Ops, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.into(ops, x, ops.scratch.alloc(dtype, x.shape[0], self.weight.rows))

    def into(self, ops: Ops, x: Tensor, out: Tensor) -> Tensor:
        ops.linear(x, self.weight, self.affine(ops), out)
        return out


def project(ops: Ops, x: Tensor, parts: Sequence[Linear], *dtypes: torch.dtype) -> list[Tensor]:
    """Applies several projections to one input. Give a dtype for each output, or one for all."""
    outs = [ops.scratch.alloc(dtype, len(x), part.weight.rows) for part, dtype in zip(parts, cycle(dtypes))]
    project_into(ops, x, parts, outs)
    return outs


def project_into(ops: Ops, x: Tensor, parts: Sequence[Linear], outs: Sequence[Tensor]) -> None:
    ops.linears(x, [(part.weight, part.affine(ops), out) for part, out in zip(parts, outs, strict=True)])


def load_projections(loader: WeightLoader, fused: str, **rows: int) -> list[Linear]:
    """Loads projections of the hidden state from the tensor `fused`, or else by their own names."""
    if loader.has(f"{fused}.weight"):
        return Linear.load_fused(loader, fused, list(rows.values()), loader.width)
    return [Linear.load(loader, name, count, loader.width) for name, count in rows.items()]


def _load_parts(
    loader: WeightLoader, name: str, count: int, rows: list[int], shape: tuple[int, ...]
) -> list[Linear]:
    tensor = loader.tensor(f"{name}.weight", *shape)
    if any(part % tensor.type.interleaved_rows for part in rows):
        loader.refuse(f"tensor {tensor.name} has parts of {rows} rows, which {tensor.type.name} mixes up")
    scale = loader.optional_vector(f"{name}.scale", count)
    bias = loader.raw_vector(f"{name}.bias", *shape[:-1]) if loader.has(f"{name}.bias") else None

    def part(own: range) -> Linear:
        weight = Weight(tensor, len(own), own.start)
        if bias is None:
            return Linear(weight, scale)
        own_bias = bias.map(lambda values: values.reshape(count, -1)[:, own].ravel(), count * len(own))
        return Linear(weight, scale, loader.add_vector(own_bias))

    return [part(range(*ends)) for ends in pairwise(accumulate(rows, initial=0))]
