"""Room for weights as 16-bit floats or in the I8 layout, in a pass long enough to gain by expanding them."""

import torch
from torch import Tensor

from headrace.kernels.operands import DEQUANTIZED_TYPES, ExpertMatrices, Layout, Matrix
from headrace.kernels.reference import Kernels

# From this many tokens on, expanding a matrix once beats decoding it inside every tile of the product.
EXPAND_FROM = 129
# With few rows, decoding wins for longer, since its sums can be shared out between processors.
FEW_ROWS, EXPAND_FEW_ROWS_FROM = 512, 1025


def worth_expanding(layout: Layout, tokens: int) -> bool:
    return tokens >= (EXPAND_FROM if layout.rows > FEW_ROWS else EXPAND_FEW_ROWS_FROM)


class Expansion:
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
