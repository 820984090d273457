"""What a layer computes with: kernels, scratch memory, and the tensors behind its handles."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels import operands
from headrace.kernels.backend import Backend
from headrace.kernels.operands import DEQUANTIZED_TYPES, Affine, ExpertMatrices, Layout, Matrix
from headrace.kernels.reference import Kernels
from headrace.layers.scratch import Scratch, aligned
from headrace.layers.streams import AuxStream
from headrace.layers.weights import State, Vector, Weight

# From this many tokens on, dequantizing a matrix once beats dequantizing it inside every tile of the GEMM.
DEQUANT_MIN_TOKENS = 129
# For a matrix with few rows the fused GEMM wins for longer, since it can use split-K: with very few, always.
SMALL_MATRIX_ROWS, SMALL_MATRIX_DEQUANT_MIN_TOKENS, THIN_MATRIX_ROWS = 512, 1025, 64


def should_dequantize(layout: Layout, tokens: int) -> bool:
    least = SMALL_MATRIX_DEQUANT_MIN_TOKENS if layout.rows <= SMALL_MATRIX_ROWS else DEQUANT_MIN_TOKENS
    return tokens >= least and layout.rows > THIN_MATRIX_ROWS


def align_words(words: int) -> int:
    """Pads a part of a token's hidden state, in 32-bit words, so that kernels find the next part aligned."""
    return -(-words // 16) * 16


@dataclass(frozen=True)
class MropePositions:
    """Positions in time, height and width, which differ only within an image."""

    table: Tensor  # int64 [3, any]. Each sequence's tokens follow the `Model.lookback` before them
    columns: Tensor  # int64 [tokens]

    @cached_property
    def values(self) -> Tensor:
        return self.table[:, self.columns]

    def back(self, count: int) -> "MropePositions":
        """Those of the tokens that come so many earlier."""
        return MropePositions(self.table, (self.columns - count).clamp_(min=0))


@dataclass(frozen=True)
class Batch:
    """The tokens that a layer processes in one call. A layer must not read these tensors on the host."""

    ids: Tensor  # int64 [tokens]
    positions: Tensor  # int64 [tokens], for RoPE. With M-RoPE, an image takes fewer than it has tokens
    kv_indices: Tensor  # int64 [tokens], where each token's KV entry goes
    slices: operands.SliceTable  # one per sequence
    segments: operands.SliceTable  # the slices, cut at state checkpoints; for writing recurrent state
    aux: Tensor | None = None  # int32 [tokens, count] passed between layers, such as an indexer's selection
    # Only in a pass with images, which is never a graph.
    mrope: MropePositions | None = None
    last_visible: Tensor | None = None  # see `AttentionParams`


@dataclass(frozen=True)
class Bindings:
    """The device memory behind each handle."""

    matrices: Mapping[Weight, Matrix]
    arrays: dict[Vector | State, Tensor]
    anchors: dict[State | None, operands.Anchor] = field(default_factory=dict)  # of KV arrays that can move


class DequantBuffer:
    """Holds weights dequantized to 16-bit floats or the I8 layout. A result is valid until the next call.

    With `reuse`, matrices stay for as long as there is room, since each chunk of a long pass needs them.
    """

    def __init__(self, kernels: Kernels, memory: Tensor, *, reuse: bool) -> None:
        self._kernels, self._reuse = kernels, reuse
        self._memory = memory  # uint8
        self._views: dict[tuple[object, ...], tuple[Matrix, Tensor]] = {}
        self._experts: dict[tuple[object, ...], tuple[ExpertMatrices, Tensor]] = {}
        self._held: dict[tuple[object, ...], Matrix] = {}
        self._used = 0  # bytes

    def max_rows(self, width: int, dtype: torch.dtype) -> int:
        """Returns a multiple of 16, so that the slices of a GEMM's output start at aligned columns."""
        return self._memory.nbytes // Layout(DEQUANTIZED_TYPES[dtype], 1, width).row_bytes // 16 * 16

    def matrix(self, matrix: Matrix, dtype: torch.dtype) -> Matrix:
        if held := self._held.get(source := (matrix.data.data_ptr(), matrix.layout, dtype)):
            return held
        layout = matrix.layout._replace(type=DEQUANTIZED_TYPES[dtype])
        if not self._reuse or self._used + layout.nbytes > self._memory.nbytes:
            self.clear()
        if (key := (layout, self._used)) not in self._views:
            data = self._memory[self._used : self._used + layout.nbytes]
            self._views[key] = Matrix(layout, data), data.view(dtype).view(layout.rows, -1)
        dequantized, values = self._views[key]
        self._kernels.dequantize(matrix, values)
        self._held[source], self._used = dequantized, self._used + aligned(layout.nbytes)
        return dequantized

    def experts(
        self, projections: list[ExpertMatrices], dtypes: list[torch.dtype], counts: Tensor
    ) -> list[ExpertMatrices]:
        """Dequantizes those experts of a group whose token count is not zero."""
        self.clear()
        results, start, count = [], 0, len(counts)
        for stored, dtype in zip(projections, dtypes, strict=True):
            layout = stored.layout._replace(type=DEQUANTIZED_TYPES[dtype])
            stop = start + count * layout.nbytes
            if (key := (layout, count, start)) not in self._experts:
                addresses = torch.arange(start, stop, layout.nbytes, device=self._memory.device)
                values = self._memory[start:stop].view(dtype).view(count, layout.rows, -1)
                self._experts[key] = ExpertMatrices(layout, self._memory, addresses), values
            dequantized, values = self._experts[key]
            self._kernels.dequantize_experts(stored, counts, values)
            results.append(dequantized)
            start = stop
        return results

    def clear(self) -> None:
        self._held.clear()
        self._used = 0


class Ops:
    """The context of one forward pass. `ops[handle]` is the tensor of a vector or a state."""

    def __init__(
        self, backend: Backend, bindings: Bindings, scratch: Scratch, dequant: DequantBuffer | None
    ) -> None:
        self.kernels, self.scratch = backend.kernels, scratch
        self.dtype, self.ffn_dtype = backend.dtype, backend.ffn_dtype
        self.dequant = dequant
        self._bindings, self._uses_int8 = bindings, backend.uses_int8
        self.aux: AuxStream | None = None
        self.image_rows: Sequence[
            tuple[slice, Tensor]
        ] = ()  # on the host, of the chunk that is being embedded

    def __getitem__(self, handle: Vector | State) -> Tensor:
        return self._bindings.arrays[handle]

    def optional(self, handle: Vector | State | None) -> Tensor | None:
        return None if handle is None else self._bindings.arrays[handle]

    def anchor(self, state: State | None) -> operands.Anchor | None:
        return self._bindings.anchors.get(state)

    @contextmanager
    def fork(self) -> Iterator["Ops"]:
        """What is launched within may run beside what follows, until `join`. Use the `Ops` that it yields.

        Meanwhile nothing else may write its inputs or touch its outputs, and they must stay allocated.
        """
        if not self.aux:
            yield self
            return
        forked = copy(self)
        forked.scratch = self.aux.scratch
        with self.aux.fork():
            yield forked

    def join(self) -> None:
        if self.aux:
            self.aux.join()

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns a contiguous copy of that dtype, in scratch memory."""
        out = self.scratch.alloc(dtype, *x.shape)
        self.kernels.copy(x, out)
        return out

    def alloc_int8(self, x: Tensor) -> Tensor:
        """Allocates room for the rows of `x` in the I8 layout."""
        return self.scratch.alloc(torch.int8, x.shape[0], Layout(Type.I8, *x.shape).row_bytes)

    def linears(self, x: Tensor, parts: Sequence[tuple[Weight, Affine, Tensor]]) -> None:
        """Multiplies `x` by several matrices. GEMVs share one launch, which costs as much as a small GEMV."""
        if len(x) <= operands.MAX_GEMV_TOKENS:
            matrices = self._bindings.matrices
            self.kernels.fused_gemv(x, [operands.LinearArgs(matrices[w], out, a) for w, a, out in parts])
        else:
            self._gemms(x, parts)

    def linear(self, x: Tensor, weight: Weight, affine: Affine, out: Tensor) -> None:
        self._gemms(x, [(weight, affine, out)])

    def _gemms(self, x: Tensor, parts: Sequence[tuple[Weight, Affine, Tensor]]) -> None:
        """A matrix is dequantized first if there are enough tokens. For int8, `x` is quantized once."""
        with self.scratch.scope():
            quantized = None
            for weight, affine, out in parts:
                matrix = self._bindings.matrices[weight]
                layout = matrix.layout
                if not should_dequantize(layout, len(x)) or layout.type == operands.FLOAT_TYPES[x.dtype]:
                    self.kernels.linear(x, matrix, out, affine)
                elif x.dim() == 2 and self._uses_int8(layout):
                    if quantized is None:
                        self.kernels.quantize_activations(x, quantized := self.alloc_int8(x))
                    self._dequantized_linear(quantized, matrix, affine, out)
                else:
                    self._dequantized_linear(x, matrix, affine, out)

    def _dequantized_linear(self, x: Tensor, matrix: Matrix, affine: Affine, out: Tensor) -> None:
        if (buffer := self.dequant) is None:
            self.kernels.linear(x, matrix, out, affine)
        elif (rows := buffer.max_rows(matrix.layout.width, x.dtype)) >= matrix.layout.rows:
            self.kernels.linear(x, buffer.matrix(matrix, x.dtype), out, affine)
        else:  # it does not fit, so take a few whole heads or output columns at a time
            head_rows = out.shape[2] if x.dim() == 3 else 1
            step = max(1, rows // head_rows)
            for first in range(0, out.shape[1], step):
                part, start, count = slice(first, first + step), first * head_rows, step * head_rows
                weights = buffer.matrix(matrix.slice_rows(start, count), x.dtype)
                bias = None if affine.bias is None else affine.bias[start : start + count]
                inputs = x[:, part] if head_rows > 1 else x
                self.kernels.linear(inputs, weights, out[:, part], Affine(affine.scale, bias))
