"""What a block computes with: kernels, scratch memory, and the places of its weights and state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels.backend import Backend
from headrace.kernels.operands import (
    FLOAT_TYPES,
    MAX_GEMV_TOKENS,
    Affine,
    Layout,
    LinearArgs,
    Matrix,
    SliceTable,
)
from headrace.layers.expansion import Expansion, worth_expanding
from headrace.layers.scratch import Scratch
from headrace.layers.weights import State, Vector, Weight


def whole_lines(words: int) -> int:
    """Room for a part of what a token carries between layers, so that kernels find the next part aligned."""
    return -(-words // 16) * 16


@dataclass(frozen=True)
class Batch:
    """The tokens that a layer is shown at once. Nothing here depends on their values on the host."""

    ids: Tensor  # int64 [tokens]
    positions: Tensor  # int64 [tokens], within each token's sequence
    cells: Tensor  # int64 [tokens], where each token's state goes
    spans: SliceTable  # one for each sequence
    legs: SliceTable  # the same, cut at snapshots: what a block that writes a carry must follow
    notes: Tensor | None = (
        None  # int32 [tokens, count] that a model carries for its mixers, such as their choices
    )


@dataclass(frozen=True)
class Places:
    matrices: Mapping[Weight, Matrix]
    arrays: Mapping[Vector | State, Tensor]


class Ops:
    def __init__(self, backend: Backend, places: Places, scratch: Scratch, expansion: Tensor | None) -> None:
        self.kernels, self.uses_int8 = backend.kernels, backend.uses_int8
        self.dtype, self.ffn_dtype = backend.dtype, backend.ffn_dtype
        self.scratch = scratch
        self.expansion = None if expansion is None else Expansion(self.kernels, expansion)
        self._places = places

    def __getitem__(self, handle: Vector | State) -> Tensor:
        return self._places.arrays[handle]

    def optional(self, handle: Vector | State | None) -> Tensor | None:
        return None if handle is None else self._places.arrays[handle]

    def converted(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """A contiguous copy in that format."""
        out = self.scratch.take(dtype, *x.shape)
        self.kernels.copy(x, out)
        return out

    def room_for_integers(self, x: Tensor) -> Tensor:
        """For its rows in the I8 layout."""
        return self.scratch.take(torch.int8, x.shape[0], Layout(Type.I8, *x.shape).row_bytes)

    def linears(self, x: Tensor, parts: Sequence[tuple[Weight, Affine, Tensor]]) -> None:
        """For a few tokens, a launch costs as much as a small product."""
        if len(x) <= MAX_GEMV_TOKENS:
            matrices = self._places.matrices
            self.kernels.fused_gemv(
                x, [LinearArgs(matrices[weight], out, affine) for weight, affine, out in parts]
            )
        else:
            for part in parts:
                self.linear(x, *part)

    def linear(self, x: Tensor, weight: Weight, affine: Affine, out: Tensor) -> None:
        matrix = self._places.matrices[weight]
        if not worth_expanding(matrix.layout, x.shape[0]) or matrix.layout.type == FLOAT_TYPES[x.dtype]:
            self.kernels.linear(x, matrix, out, affine)
        elif x.dim() == 2 and self.uses_int8(matrix.layout):
            with self.scratch.scope():
                self.kernels.quantize_activations(x, integers := self.room_for_integers(x))
                self._expanded_linear(integers, matrix, affine, out)
        else:
            self._expanded_linear(x, matrix, affine, out)

    def _expanded_linear(self, x: Tensor, matrix: Matrix, affine: Affine, out: Tensor) -> None:
        if (expansion := self.expansion) is None:
            self.kernels.linear(x, matrix, out, affine)
        elif (rows := expansion.most_rows(matrix.layout.width, x.dtype)) >= matrix.layout.rows:
            self.kernels.linear(x, expansion.matrix(matrix, x.dtype), out, affine)
        else:  # in slabs of whole heads, or of columns
            share = out.shape[2] if x.dim() == 3 else 1
            step = max(1, rows // share)
            for first in range(0, out.shape[1], step):
                part, own = slice(first, first + step), slice(first * share, (first + step) * share)
                slab = expansion.matrix(matrix.slice_rows(own.start, step * share), x.dtype)
                bias = None if affine.bias is None else affine.bias[own]
                self.kernels.linear(
                    x[:, part] if share > 1 else x, slab, out[:, part], Affine(affine.scale, bias)
                )
