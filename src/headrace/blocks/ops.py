"""What a block computes with: kernels, scratch memory, and the places of its weights and state."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.blocks.expansion import EXPAND_FROM, Expansion
from headrace.blocks.scratch import Scratch
from headrace.blocks.weights import State, Vector, Weight
from headrace.kernels.backend import Backend
from headrace.kernels.operands import FLOAT_TYPES, Matrix, Spans


@dataclass(frozen=True)
class Batch:
    """The tokens that a layer is shown at once. Nothing here depends on their values on the host."""

    ids: Tensor  # int64 [tokens]
    positions: Tensor  # int64 [tokens], within each token's sequence
    cells: Tensor  # int64 [tokens], where each token's state goes
    spans: Spans


@dataclass(frozen=True)
class Places:
    matrices: Mapping[Weight, Matrix]
    arrays: Mapping[Vector | State, Tensor]


class Ops:
    def __init__(self, backend: Backend, places: Places, scratch: Scratch, expansion: Tensor | None) -> None:
        self.kernels = backend.kernels
        self.narrow, self.wide = backend.narrow, backend.wide
        self.scratch = scratch
        self.expansion = None if expansion is None else Expansion(self.kernels, expansion)
        self._places = places

    def __getitem__(self, handle: Vector | State) -> Tensor:
        return self._places.arrays[handle]

    def linear(self, x: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
        matrix, (tokens, width) = self._places.matrices[weight], x.shape
        out = self.scratch.take(dtype, tokens, weight.rows)
        if self.expansion is None or tokens < EXPAND_FROM or matrix.layout.type == FLOAT_TYPES[x.dtype]:
            self.kernels.linear(x, matrix, out)
        elif (rows := self.expansion.most_rows(width, x.dtype)) >= weight.rows:
            self.kernels.linear(x, self.expansion.matrix(matrix, x.dtype), out)
        else:
            for first in range(0, weight.rows, rows):
                slab = self.expansion.matrix(matrix.slab(first, rows), x.dtype)
                self.kernels.linear(x, slab, out[:, first : first + rows])
        return out
