"""The reference, with quantised weights read by native code."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels.cpu import native
from headrace.kernels.cpu.products import Products, multiply_each
from headrace.kernels.cpu.records import piece_rows
from headrace.kernels.cpu.rounding import Rounding, round_row
from headrace.kernels.cpu.team import Team
from headrace.kernels.decoders import DECODERS
from headrace.kernels.operands import (
    FEW_TOKENS,
    Activation,
    Cells,
    Layout,
    Matrix,
    Sight,
    Spans,
    Stack,
    Window,
)
from headrace.kernels.reference import Kernels
from headrace.kernels.reference.attention import spans_of
from headrace.kernels.reference.products import finished, tiles_of, times
from headrace.kernels.reference.rows import activated

SLAB_VALUES = 1 << 20  # expanded at a time, so that they stay in the processor's cache
DEEP = 1024  # earlier tokens, from which a step's attention is worth waking PyTorch's threads for


class CpuKernels(Kernels):
    """A few tokens meet all their experts in one go: PyTorch's calls would cost as much as the products."""

    def __init__(self) -> None:
        self._team: Team | None = None  # making the first compiles its code, which planning has no use for
        self._lent = 0  # threads that PyTorch goes without

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """PyTorch's threads would fight the team for its cores, over a few values each."""
        try:
            self._lent = torch.get_num_threads()
            with _torch_threads(1):
                yield
        finally:
            self._lent = 0

    def attend(self, q: Tensor, keys: Cells, values: Cells, spans: Spans, sight: Sight, out: Tensor) -> None:
        """Threads change the last bits, so a span's do not depend on what is beside it."""
        for table, span in zip(spans.table.split(1), spans_of(spans), strict=True):
            with _torch_threads(self._lent) if self._lent and span.past >= DEEP else nullcontext():
                super().attend(q, keys, values, Spans(table, span.tokens), sight, out)

    def expand(self, matrix: Matrix, out: Tensor) -> None:
        layout = matrix.layout
        if layout.type in DECODERS and out.dtype == torch.float32:
            assert out.is_contiguous() and out.nbytes == 4 * layout.rows * layout.width
            blocks = layout.nbytes // layout.type.block_bytes
            native.expand(layout.type).call(matrix.data.data_ptr(), out.data_ptr(), blocks)
        else:
            super().expand(matrix, out)

    def expert_up(
        self, x: Tensor, activation: Activation, gate: Stack | None, up: Stack, window: Window, out: Tensor
    ) -> None:
        if not _by_vector(window, gate, up):
            super().expert_up(x, activation, gate, up, window, out)
        elif pairs := list(tiles_of(window)):
            experts, x = [expert for expert, _, _ in pairs], x[[token for _, _, (token,) in pairs]]
            gates = self._ask_each(experts, x, gate, window) if gate else None
            out[: len(experts)] = activated(activation, gates, self._ask_each(experts, x, up, window))

    def expert_down(self, x: Tensor, down: Stack, window: Window, out: Tensor) -> None:
        if not _by_vector(window, down):
            super().expert_down(x, down, window, out)
        elif experts := [expert for expert, _, _ in tiles_of(window)]:
            out[: len(experts)] = self._ask_each(experts, x[: len(experts)], down, window)

    def _multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        layout = matrix.layout
        if layout.type == Type.F32:
            return super()._multiply(x, matrix)
        if len(x) <= FEW_TOKENS and layout.type in DECODERS:
            return self._products(x, layout, [matrix.data.data_ptr()] * len(x))
        rows = min(layout.rows, max(1, SLAB_VALUES // layout.width))
        values, out = torch.empty(rows, layout.width), torch.empty(len(x), layout.rows)
        for first in range(0, layout.rows, rows):
            slab = matrix.slab(first, rows)
            self.expand(slab, values[: slab.layout.rows])
            out[:, first : first + rows] = times(x, values[: slab.layout.rows])
        return out

    def _ask_each(self, experts: list[int], x: Tensor, stack: Stack, window: Window) -> Tensor:
        store, addresses = stack.store.data_ptr(), stack.addresses.tolist()
        matrices = [store + addresses[expert - window.experts.start] for expert in experts]
        return finished(self._products(x, stack.layout, matrices), stack.affine, experts)

    def _products(self, x: Tensor, layout: Layout, matrices: list[int]) -> Tensor:
        """Each row of `x` times the matrix at its own address."""
        assert (x.dtype, x.shape, x.stride(1)) == (torch.float32, (len(matrices), layout.width), 1)
        threads = self._lent or torch.get_num_threads()
        if self._team is None or self._team.size != threads:
            self._team = Team(threads)
        rounding, addresses = Rounding.of(layout.width, digits=2), array("q", matrices)
        size = rounding.nbytes(layout.width)
        out, rounded = (
            torch.empty(len(matrices), layout.rows),
            torch.empty(len(matrices), size, dtype=torch.uint8),
        )
        work = Products(
            native.multiply(layout.type, rounding, 1).address, round_row(rounding).address,
            len(matrices), layout.rows, layout.width, layout.row_bytes, piece_rows(layout),
            x.data_ptr(), 4 * x.stride(0), rounded.data_ptr(), size,
            addresses.buffer_info()[0], out.data_ptr(),
        )  # fmt: skip
        words = array("q", work)
        with self._team.at_work():
            multiply_each().call(self._team.address, words.buffer_info()[0])
        return out


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(count)
        yield
    finally:
        torch.set_num_threads(before)


def _by_vector(window: Window, *stacks: Stack | None) -> bool:
    return window.tiling.tile_rows == 1 and all(stack.layout.type in DECODERS for stack in stacks if stack)
