"""What a block computes with: kernels, scratch memory, and the places of its weights and state."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.blocks.weights import State, Vector, Weight
from headrace.kernels.backend import Backend
from headrace.kernels.operands import FLOAT_TYPES, Matrix, Spans

ALIGNMENT = 256

# From this many tokens on, expanding a matrix once beats decoding it inside every tile of the product.
EXPAND_FROM = 128


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Scratch:
    """A stack allocator over part of the arena. Addresses repeat from step to step, as a graph needs."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._used = 0
        self.peak = 0

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        start, size = self._used, math.prod(shape) * dtype.itemsize
        if start + size > len(self._memory):
            raise AssertionError(f"the plan gave {len(self._memory)} bytes, but {start + size} are needed")
        self._used += aligned(size)
        self.peak = max(self.peak, self._used)
        return self._memory[start : start + size].view(dtype).view(shape)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Whatever is taken inside is given back at the end."""
        used = self._used
        try:
            yield
        finally:
            self._used = used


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
        self.expansion = expansion  # uint8: room for expanded weights, in passes long enough to gain by it
        self._places = places

    def __getitem__(self, handle: Vector | State) -> Tensor:
        return self._places.arrays[handle]

    def linear(self, x: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
        matrix = self._places.matrices[weight]
        out = self.scratch.take(dtype, len(x), weight.rows)
        plain = replace(matrix.layout, type=FLOAT_TYPES[x.dtype])
        if self.expansion is None or len(x) < EXPAND_FROM or matrix.layout == plain:
            self.kernels.linear(x, matrix, out)
            return out
        rows = len(self.expansion) // plain.row_bytes // 16 * 16  # slabs start at aligned columns of `out`
        for first in range(0, weight.rows, rows):
            slab = matrix.slab(first, rows)
            layout = replace(plain, rows=slab.layout.rows)
            expanded = Matrix(layout, self.expansion[: layout.nbytes])
            self.kernels.expand(slab, expanded.data.view(x.dtype).view(layout.rows, layout.width))
            self.kernels.linear(x, expanded, out[:, first : first + rows])
        return out
