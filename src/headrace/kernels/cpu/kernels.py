"""The reference, with native code for what a step spends its time on and for reading quantised weights."""

from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels.cpu import attention, elementwise, gemv, routing
from headrace.kernels.cpu.launcher import Call, Launcher, run_calls
from headrace.kernels.cpu.microkernels import dequantize_blocks
from headrace.kernels.operands import Matrix
from headrace.kernels.quant import QUANT_FORMATS
from headrace.kernels.reference import Kernels
from headrace.kernels.reference.gemm import batch_invariant_matmul

SLAB_VALUES = 1 << 20  # expanded at a time, so that they stay in the processor's cache

# Each takes a crew and a kernel's arguments. It gives native calls, or none to leave those to the reference.
NATIVE_KERNELS: dict[str, Callable[..., list[Call]]] = {
    "rms_norm": elementwise.rms_norm,
    "rope": elementwise.rotate,
    "store_kv": attention.store,
    "attend": attention.attend,
    "linear": gemv.linear,
    "fused_gemv": gemv.linears,
    "expert_up": gemv.expert_up,
    "expert_down": gemv.expert_down,
    "route": routing.route,
    "sort": routing.sort,
    "combine": routing.combine,
}


class CpuKernels(Kernels):
    def __init__(self) -> None:
        self.launcher = Launcher()

    def calls_for(self, kernel: str, *arguments: Any, **keywords: Any) -> list[Call]:
        """Those that do the kernel's work. None is made yet."""
        if kernel not in NATIVE_KERNELS:
            return [partial(getattr(self, kernel), *arguments, **keywords)]
        calls = NATIVE_KERNELS[kernel](self.launcher, *arguments, **keywords)
        return calls or [partial(getattr(super(), kernel), *arguments, **keywords)]

    def dequantize(self, matrix: Matrix, out: Tensor) -> None:
        layout = matrix.layout
        if layout.type in QUANT_FORMATS and out.dtype == torch.float32:
            assert out.is_contiguous() and out.nbytes == 4 * layout.rows * layout.width
            blocks = layout.nbytes // layout.type.block_bytes
            dequantize_blocks(layout.type).call(matrix.data.data_ptr(), out.data_ptr(), blocks)
        else:
            super().dequantize(matrix, out)

    def _matmul(self, x: Tensor, matrix: Matrix) -> Tensor:
        layout = matrix.layout
        if layout.type == Type.F32:
            return super()._matmul(x, matrix)
        out = torch.empty(len(x), layout.rows)
        if calls := gemv.linear(self.launcher, x, matrix, out):  # a long pass's expert that has few tokens
            run_calls(calls)
            return out
        rows = min(layout.rows, max(1, SLAB_VALUES // layout.width))
        values = torch.empty(rows, layout.width)
        for first in range(0, layout.rows, rows):
            slab = matrix.slice_rows(first, rows)
            self.dequantize(slab, values[: slab.layout.rows])
            out[:, first : first + rows] = batch_invariant_matmul(x, values[: slab.layout.rows])
        return out

    def _run(self, kernel: str, *arguments: Any, **keywords: Any) -> None:
        run_calls(self.calls_for(kernel, *arguments, **keywords))


for _kernel in NATIVE_KERNELS:  # each overrides the reference's method
    setattr(CpuKernels, _kernel, partialmethod(CpuKernels._run, _kernel))
