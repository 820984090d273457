"""The CPU's kernels: native code for decode steps and quantized weights, and the reference for the rest."""

from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels.cpu import attention, elementwise, gemv, routing
from headrace.kernels.cpu.int8 import AS_FLOAT32
from headrace.kernels.cpu.launcher import Call, Launcher, run_calls
from headrace.kernels.cpu.microkernels import dequantize_rows
from headrace.kernels.operands import Matrix
from headrace.kernels.quant import QUANT_FORMATS
from headrace.kernels.reference import Kernels
from headrace.kernels.reference.gemm import batch_invariant_matmul

DEQUANT_VALUES = 1 << 20  # dequantized at a time, so that they stay in the CPU's cache

# Each takes a launcher and the kernel's arguments. It returns no calls to fall back to the reference.
NATIVE_KERNELS: dict[str, Callable[..., list[Call]]] = {
    "add": elementwise.add,
    "rms_norm": elementwise.rms_norm,
    "rope": elementwise.rope,
    "store_kv": attention.store_kv,
    "attend": attention.attend,
    "linear": gemv.linear,
    "fused_gemv": gemv.fused_gemv,
    "expert_up": gemv.expert_up,
    "expert_down": gemv.expert_down,
    "route": routing.route,
    "sort": routing.sort,
    "combine": routing.combine,
}


class CpuKernels(Kernels):
    def __init__(self, int8_inputs: bool = False) -> None:
        self.launcher = Launcher(1 if int8_inputs else AS_FLOAT32)

    def calls_for(self, kernel: str, *arguments: Any, **keywords: Any) -> list[Call]:
        """Prepare the calls that do a kernel's work, without running them."""
        if kernel not in NATIVE_KERNELS:
            return [partial(getattr(self, kernel), *arguments, **keywords)]
        calls = NATIVE_KERNELS[kernel](self.launcher, *arguments, **keywords)
        return calls or [partial(getattr(super(), kernel), *arguments, **keywords)]

    def dequantize(self, matrix: Matrix, out: Tensor) -> None:
        layout = matrix.layout
        if layout.type in QUANT_FORMATS and out.dtype == torch.float32:
            assert out.is_contiguous() and out.nbytes == 4 * layout.rows * layout.width
            dequantize_rows(layout.type).call(
                matrix.data.data_ptr(), out.data_ptr(), layout.rows, layout.width
            )
        else:
            super().dequantize(matrix, out)

    def _matmul(self, x: Tensor, matrix: Matrix) -> Tensor:
        layout = matrix.layout
        if layout.type == Type.F32:
            return super()._matmul(x, matrix)
        out = torch.empty(len(x), layout.rows)
        if calls := gemv.linear(self.launcher, x, matrix, out):  # in prefill, an expert with few tokens
            run_calls(calls)
            return out
        rows = min(layout.rows, -(-DEQUANT_VALUES // (16 * layout.width)) * 16)
        values = torch.empty(rows, layout.width)
        for first in range(0, layout.rows, rows):
            part = matrix.slice_rows(first, rows)
            self.dequantize(part, values[: part.layout.rows])
            out[:, first : first + rows] = batch_invariant_matmul(x, values[: part.layout.rows])
        return out

    def _run(self, kernel: str, *arguments: Any, **keywords: Any) -> None:
        run_calls(self.calls_for(kernel, *arguments, **keywords))


for _kernel in NATIVE_KERNELS:  # each overrides the reference's method
    setattr(CpuKernels, _kernel, partialmethod(CpuKernels._run, _kernel))
