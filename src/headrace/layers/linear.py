"""Norms and projections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, cycle, pairwise

import torch
from torch import Tensor

from headrace.kernels.operands import Affine
from headrace.layers.loader import WeightLoader
from headrace.layers.ops import Ops
from headrace.layers.weights import Vector, Weight


@dataclass(frozen=True)
class Linear:
    """A matrix, with the scale and the bias that the file may have for it."""

    weight: Weight
    scale: Vector | None = None
    bias: Vector | None = None

    @staticmethod
    def load(loader: WeightLoader, name: str, *shape: int) -> "Linear":
        """A `shape` of [heads, rows, width] gives each head a matrix of its own."""
        return Linear.load_fused(loader, name, [math.prod(shape[:-1])], *shape)[0]

    @staticmethod
    def load_fused(loader: WeightLoader, name: str, rows: list[int], *shape: int) -> list["Linear"]:
        """Projections that are stored one below the other."""
        parts = _parts(loader, name, 1, rows, shape)
        return [replace(part, weight=loader.kept(part.weight)) for part in parts]

    @staticmethod
    def of_experts(
        loader: WeightLoader, name: str, count: int, rows: list[int], width: int
    ) -> list["Linear"]:
        """The same for each expert. The engine decides where these weights live."""
        return _parts(loader, name, count, rows, (count, sum(rows), width))

    def affine(self, ops: Ops) -> Affine:
        return Affine(ops.optional(self.scale), ops.optional(self.bias))

    def __call__(self, ops: Ops, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.into(ops, x, ops.scratch.alloc(dtype, x.shape[0], self.weight.rows))

    def into(self, ops: Ops, x: Tensor, out: Tensor) -> Tensor:
        ops.linear(x, self.weight, self.affine(ops), out)
        return out


def project(ops: Ops, x: Tensor, parts: Sequence[Linear], *dtypes: torch.dtype) -> list[Tensor]:
    """Several of the same input, together. One format may stand for all."""
    outs = [ops.scratch.alloc(dtype, len(x), part.weight.rows) for part, dtype in zip(parts, cycle(dtypes))]
    project_into(ops, x, parts, outs)
    return outs


def project_into(ops: Ops, x: Tensor, parts: Sequence[Linear], outs: Sequence[Tensor]) -> None:
    ops.linears(x, [(part.weight, part.affine(ops), out) for part, out in zip(parts, outs, strict=True)])


def projections(loader: WeightLoader, fused: str, **rows: int) -> list[Linear]:
    """Several of the residual stream, stored apart under their own names or together as `fused`."""
    width = loader.count("embedding_length")
    if loader.has(f"{fused}.weight"):
        return Linear.load_fused(loader, fused, list(rows.values()), sum(rows.values()), width)
    return [Linear.load(loader, name, count, width) for name, count in rows.items()]


def _parts(
    loader: WeightLoader, name: str, count: int, rows: list[int], shape: tuple[int, ...]
) -> list[Linear]:
    whole = Weight(loader.tensor(f"{name}.weight", *shape), sum(rows))
    scale = loader.vector(f"{name}.scale", count) if loader.has(f"{name}.scale") else None
    bias = loader.stored_vector(f"{name}.bias", *shape[:-1]) if loader.has(f"{name}.bias") else None

    def part(own: range) -> Linear:
        if bias is None:
            return Linear(whole.part(own), scale)
        own_bias = bias.mapped(lambda values: values.reshape(count, -1)[:, own].ravel(), count * len(own))
        return Linear(whole.part(own), scale, loader.computed(own_bias))

    return [part(range(*ends)) for ends in pairwise(accumulate(rows, initial=0))]
