"""Creates seeded operands for a kernel, on a device or in float64 for the reference."""

from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from headrace.bench.synthetic import random_rows
from headrace.formats.types import UNKNOWN_TO_GGUF, Type, quantize
from headrace.kernels.backend import Backend
from headrace.kernels.operands import (
    FLOAT_TYPES,
    Anchor,
    ExpertMatrices,
    ExpertTiling,
    KVTensor,
    Layout,
    Matrix,
    SequenceSlice,
    SliceTable,
)
from headrace.kernels.quant.reference import dequantize
from headrace.kernels.reference import Kernels
from headrace.layers.scratch import Scratch, aligned
from headrace.planner.footprint import MoESpec
from headrace.runner.moe import empty_tiling
from headrace.sizes import MIB

Result = tuple[Tensor, torch.dtype | None]
"""A kernel's output, and the least precise dtype used to compute it; `None` if it must be exact."""


class Rig:
    """Rounds inputs to the device's dtypes for the reference too, so that only the arithmetic differs."""

    def __init__(self, backend: Backend, *, reference: bool = False) -> None:
        self.dtype, self.ffn_dtype = backend.dtype, backend.ffn_dtype
        self.coarsest = max(self.dtype, self.ffn_dtype, key=lambda dtype: torch.finfo(dtype).eps)
        self.kernels = Kernels() if reference else backend.kernels
        self.device = torch.device("cpu") if reference else backend.device
        self.random = np.random.default_rng(0)
        self._reference, self._arrays = reference, list[Tensor]()  # which only an address refers to
        self._follows_anchors = backend.tensor_cores and not reference

    def tensor(self, values: ArrayLike, dtype: torch.dtype) -> Tensor:
        tensor = torch.tensor(np.asarray(values)).to(self.device, dtype)
        return tensor.double() if self._reference and dtype.is_floating_point else tensor

    def zeros(self, dtype: torch.dtype, *shapes: int | tuple[int, ...]) -> list[Tensor]:
        return [self.tensor(np.zeros(shape), dtype) for shape in shapes]

    def normal(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self.tensor(self.random.standard_normal(shape), dtype)

    def poisoned(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """An output filled with NaN, which reveals any element left unwritten."""
        return self.tensor(np.full(shape, np.nan), dtype)

    def slices(self, *rows: tuple[int, ...]) -> SliceTable:
        """Each row is a `SequenceSlice`: row, tokens, kv_start, past, source, target."""
        table, slices = self.tensor(rows, torch.int32), list(map(SequenceSlice._make, rows))
        return SliceTable(table, max(seq.tokens for seq in slices), slices[0] if len(slices) == 1 else None)

    def moved(self, array: Tensor) -> tuple[Tensor, Anchor | None]:
        """A KV array as a CUDA graph knows it that was captured before the array came to where it is."""
        if not self._follows_anchors:
            return array, None
        self._arrays.append(array)
        old = torch.zeros_like(array)
        return old, (self.tensor([array.data_ptr()], torch.int64), old)

    def moved_kv(self, kv: KVTensor) -> KVTensor:
        values, anchor = self.moved(kv.values)
        scales, scales_anchor = (None, None) if kv.scales is None else self.moved(kv.scales)
        return KVTensor(values, scales, anchor, scales_anchor)

    def matrix(self, layout: Layout) -> Matrix:
        return Matrix(layout, self.tensor(self._weights(layout), torch.uint8))

    def expert_matrices(self, count: int, *layouts: Layout) -> list[ExpertMatrices]:
        """Matrices for `count` experts, scattered over one buffer."""
        stride = max(aligned(layout.nbytes) for layout in layouts)
        addresses = self.random.permutation(count * len(layouts)).reshape(count, -1) * stride
        store = np.zeros(addresses.size * stride, np.uint8)
        for (_, column), address in np.ndenumerate(addresses):
            store[address : address + layouts[column].nbytes] = self._weights(layouts[column])
        table, memory = self.tensor(addresses, torch.int64), self.tensor(store, torch.uint8)
        return [ExpertMatrices(layout, memory, table[:, column]) for column, layout in enumerate(layouts)]

    def routing(self, tokens: int, count: int, top_k: int) -> Tensor:
        """Unbalanced routing, in which expert 1 gets no tokens."""
        scores = self.random.standard_normal((tokens, count)) + self.random.standard_normal(count)
        scores[:, 1] = np.inf
        return self.tensor(np.sort(scores.argsort()[:, :top_k]), torch.int32)

    def tiling(self, experts: Tensor, count: int) -> ExpertTiling:
        memory = torch.full((8 * MIB,), 0x7F, dtype=torch.uint8, device=self.device)
        tiling = empty_tiling(Scratch(memory), MoESpec(count, experts.shape[1], 0, 0, 0), len(experts))
        self.kernels.sort(experts, tiling)
        return tiling

    def _weights(self, layout: Layout) -> np.ndarray:
        if layout.type in UNKNOWN_TO_GGUF:
            return random_rows.random_rows(self.random, layout, 1 / 16).ravel()
        count = layout.rows * layout.width // layout.type.block_values
        if layout.type in FLOAT_TYPES.values():
            normal = self.random.standard_normal(count, np.float32) / 16
            return quantize(normal, layout.type).view(np.uint8)
        return self.random.choice(_likely_blocks(layout.type), count).flatten()


@cache
def _likely_blocks(type: Type) -> np.ndarray:
    """Blocks of random bytes, filtered to those whose weights have a realistic magnitude."""
    shape = (1 << 21) // type.block_values, type.block_bytes
    blocks = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with np.errstate(all="ignore"):
        peak = np.abs(dequantize(blocks, type)).max(axis=1)
    return np.compress((peak > 1 / 32) & (peak < 1 / 2), blocks, axis=0)
