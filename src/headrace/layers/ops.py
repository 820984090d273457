"""What a block computes with: kernels, scratch memory, and the places of its weights and state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels.backend import Backend
from headrace.kernels.operands import (
    DEQUANTIZED_TYPES,
    FLOAT_TYPES,
    MAX_GEMV_TOKENS,
    Affine,
    ExpertMatrices,
    Layout,
    LinearArgs,
    Matrix,
    SliceTable,
)
from headrace.kernels.reference import Kernels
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
    kv_indices: Tensor  # int64 [tokens], where each token's state goes
    slices: SliceTable  # one for each sequence
    segments: SliceTable  # the same, cut at snapshots: what a block that writes a carry must follow
    notes: Tensor | None = (
        None  # int32 [tokens, count] that a model carries for its mixers, such as their choices
    )


@dataclass(frozen=True)
class Bindings:
    matrices: Mapping[Weight, Matrix]
    arrays: Mapping[Vector | State, Tensor]


class Ops:
    def __init__(
        self, backend: Backend, places: Bindings, scratch: Scratch, expansion: Tensor | None
    ) -> None:
        self.kernels, self.uses_int8 = backend.kernels, backend.uses_int8
        self.dtype, self.ffn_dtype = backend.dtype, backend.ffn_dtype
        self.scratch = scratch
        self.dequant = None if expansion is None else DequantBuffer(self.kernels, expansion)
        self._places = places

    def __getitem__(self, handle: Vector | State) -> Tensor:
        return self._places.arrays[handle]

    def optional(self, handle: Vector | State | None) -> Tensor | None:
        return None if handle is None else self._places.arrays[handle]

    def converted(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """A contiguous copy in that format."""
        out = self.scratch.alloc(dtype, *x.shape)
        self.kernels.copy(x, out)
        return out

    def alloc_int8(self, x: Tensor) -> Tensor:
        """For its rows in the I8 layout."""
        return self.scratch.alloc(torch.int8, x.shape[0], Layout(Type.I8, *x.shape).row_bytes)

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
        if not should_dequantize(matrix.layout, x.shape[0]) or matrix.layout.type == FLOAT_TYPES[x.dtype]:
            self.kernels.linear(x, matrix, out, affine)
        elif x.dim() == 2 and self.uses_int8(matrix.layout):
            with self.scratch.scope():
                self.kernels.quantize_activations(x, integers := self.alloc_int8(x))
                self._expanded_linear(integers, matrix, affine, out)
        else:
            self._expanded_linear(x, matrix, affine, out)

    def _expanded_linear(self, x: Tensor, matrix: Matrix, affine: Affine, out: Tensor) -> None:
        if (expansion := self.dequant) is None:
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


# MERGED: Room for weights as 16-bit floats or in the I8 layout, in a pass long enough to gain by expanding them.
# From this many tokens on, expanding a matrix once beats decoding it inside every tile of the product.
DEQUANT_MIN_TOKENS = 129
# With few rows, decoding wins for longer, since its sums can be shared out between processors.
SMALL_MATRIX_ROWS, EXPAND_FEW_ROWS_FROM = 512, 1025


def should_dequantize(layout: Layout, tokens: int) -> bool:
    return tokens >= (DEQUANT_MIN_TOKENS if layout.rows > SMALL_MATRIX_ROWS else EXPAND_FEW_ROWS_FROM)


class DequantBuffer:
    """Each result is good until the next is asked for."""

    def __init__(self, kernels: Kernels, memory: Tensor) -> None:
        self._kernels = kernels
        self._memory = memory  # uint8
        self._matrices: dict[tuple[object, ...], tuple[Matrix, Tensor]] = {}
        self._places: dict[tuple[object, ...], tuple[ExpertMatrices, Tensor]] = {}

    def most_rows(self, width: int, dtype: torch.dtype) -> int:
        """A multiple of 16, so that the slabs of a product start at aligned columns."""
        return self._memory.nbytes // Layout(DEQUANTIZED_TYPES[dtype], 1, width).row_bytes // 16 * 16

    def matrix(self, matrix: Matrix, dtype: torch.dtype) -> Matrix:
        if (key := (matrix.layout, dtype)) not in self._matrices:
            layout = matrix.layout._replace(type=DEQUANTIZED_TYPES[dtype])
            data = self._memory[: layout.nbytes]
            self._matrices[key] = Matrix(layout, data), data.view(dtype).view(layout.rows, -1)
        expanded, values = self._matrices[key]
        self._kernels.dequantize(matrix, values)
        return expanded

    def experts(
        self, stacks: list[ExpertMatrices], dtypes: list[torch.dtype], counts: Tensor
    ) -> list[ExpertMatrices]:
        """Those of a group that have a count."""
        places, start, count = [], 0, len(counts)
        for stack, dtype in zip(stacks, dtypes, strict=True):
            place, values = self._place(stack.layout, dtype, count, start)
            self._kernels.dequantize_experts(stack, counts, values)
            places.append(place)
            start += values.nbytes
        return places

    def _place(
        self, stored: Layout, dtype: torch.dtype, count: int, start: int
    ) -> tuple[ExpertMatrices, Tensor]:
        """Matrices from byte `start` on, and their values [count, rows, width]."""
        layout = Layout(DEQUANTIZED_TYPES[dtype], stored.rows, stored.width)
        if (key := (layout, count, start)) not in self._places:
            stop = start + count * layout.nbytes
            addresses = torch.arange(start, stop, layout.nbytes, device=self._memory.device)
            values = self._memory[start:stop].view(dtype).view(count, layout.rows, -1)
            self._places[key] = ExpertMatrices(layout, self._memory, addresses), values
        return self._places[key]
