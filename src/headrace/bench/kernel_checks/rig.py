"""Seeded operands for a kernel, on a device or as float64 for the reference."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from headrace.formats.types import Type, dequantize, quantize
from headrace.kernels.backend import Backend
from headrace.kernels.operands import (
    FLOAT_TYPES,
    ExpertMatrices,
    ExpertTiling,
    Layout,
    Matrix,
    SequenceSlice,
    SliceTable,
)
from headrace.kernels.reference import Kernels
from headrace.layers.scratch import Scratch, aligned
from headrace.planner.footprint import MoESpec
from headrace.runner.moe import empty_tiling
from headrace.sizes import MIB

Result = tuple[Tensor, torch.dtype | None]
"""A kernel's output, and the coarsest format on the way to it; `None` if it must be exact."""


class Rig:
    """Values are rounded to the device's formats on both sides, so that only the arithmetic differs."""

    def __init__(self, backend: Backend, *, reference: bool = False) -> None:
        self.dtype, self.ffn_dtype = backend.dtype, backend.ffn_dtype
        self.coarsest = max(self.dtype, self.ffn_dtype, key=lambda dtype: torch.finfo(dtype).eps)
        self.kernels = Kernels() if reference else backend.kernels
        self.device = torch.device("cpu") if reference else backend.device
        self.random = np.random.default_rng(0)
        self._reference = reference

    def tensor(self, values: np.ndarray, dtype: torch.dtype) -> Tensor:
        tensor = torch.tensor(values).to(self.device, dtype)
        return tensor.double() if self._reference and dtype.is_floating_point else tensor

    def normal(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self.tensor(self.random.standard_normal(shape), dtype)

    def poisoned(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """An output, in which anything left unwritten shows."""
        return self.tensor(np.full(shape, np.nan), dtype)

    def slices(self, *spans: SequenceSlice) -> SliceTable:
        table = self.tensor(np.array(spans), torch.int32)
        return SliceTable(table, max(span.tokens for span in spans), spans[0] if len(spans) == 1 else None)

    def matrix(self, layout: Layout) -> Matrix:
        return Matrix(layout, self.tensor(self._weights(layout), torch.uint8))

    def expert_matrices(self, count: int, *layouts: Layout) -> list[ExpertMatrices]:
        """Experts' matrices, scattered over one store."""
        stride = max(aligned(layout.nbytes) for layout in layouts)
        addresses = self.random.permutation(count * len(layouts)).reshape(count, -1) * stride
        store = np.zeros(addresses.size * stride, np.uint8)
        for (_, column), address in np.ndenumerate(addresses):
            store[address : address + layouts[column].nbytes] = self._weights(layouts[column])
        table, memory = self.tensor(addresses, torch.int64), self.tensor(store, torch.uint8)
        return [ExpertMatrices(layout, memory, table[:, column]) for column, layout in enumerate(layouts)]

    def routing(self, tokens: int, count: int, top_k: int) -> Tensor:
        """Uneven routing, in which nobody chooses expert 1."""
        scores = self.random.standard_normal((tokens, count)) + self.random.standard_normal(count)
        scores[:, 1] = np.inf
        return self.tensor(np.sort(scores.argsort()[:, :top_k]), torch.int32)

    def tiling(self, experts: Tensor, count: int) -> ExpertTiling:
        memory = torch.full((8 * MIB,), 0x7F, dtype=torch.uint8, device=self.device)
        tiling = empty_tiling(Scratch(memory), MoESpec(count, experts.shape[1], 0, 0, 0), len(experts))
        self.kernels.sort(experts, tiling)
        return tiling

    def _weights(self, layout: Layout) -> np.ndarray:
        count = layout.rows * layout.width // layout.type.block_values
        if layout.type in FLOAT_TYPES.values():
            normal = self.random.standard_normal(count, np.float32) / 16
            return quantize(normal, layout.type).view(np.uint8)
        return self.random.choice(_likely_blocks(layout.type), count).flatten()


@cache
def _likely_blocks(type: Type) -> np.ndarray:
    """Random bytes, keeping the blocks whose values are of a size that models have."""
    shape = (1 << 21) // type.block_values, type.block_bytes
    blocks = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with np.errstate(all="ignore"):
        peak = np.abs(dequantize(blocks, type)).max(axis=1)
    return np.compress((peak > 1 / 32) & (peak < 1 / 2), blocks, axis=0)
