"""What launchers need to know about a GPU, and the quant formats' dequantizers as Triton functions."""

from types import FunctionType
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from headrace.formats.types import Type
from headrace.kernels import quant
from headrace.kernels.gpu.primitives import PRIMITIVES
from headrace.kernels.gpu.tiles import Block, GpuSpec
from headrace.kernels.operands import Layout


def _compile_dequantizers() -> dict[str, Any]:
    """Wraps the functions of `quant` in `triton.jit`, with their globals rebound to `primitives`."""
    names: dict[str, Any] = {
        "__name__": quant.__name__,
        "tl": tl,
        "Address": tensor,
        "Quad": tensor,
        "Run": tl.tuple,
        "Values": tensor,
    }
    names |= {primitive.__name__: primitive for primitive in PRIMITIVES}
    for module in quant.MODULES:
        for name, value in vars(module).items():
            if isinstance(value, int):
                names[name] = constexpr(value)
            elif isinstance(value, FunctionType) and value.__module__ == module.__name__:
                assert name not in names, f"the quant modules share one namespace, and {name} is taken"
                names[name] = triton.jit(FunctionType(value.__code__, names))
    return names


QUANT_FUNCTIONS = _compile_dequantizers()
_FLOATS = {Type.F32: tl.float32, Type.F16: tl.float16, Type.BF16: tl.bfloat16, Type.F8_E4M3: tl.uint8}
_DEQUANTIZERS = _FLOATS | {
    type: QUANT_FUNCTIONS[format.dequantize.__name__] for type, format in quant.QUANT_FORMATS.items()
}


_BLOCKS = {t: Block(t.block_values, t.block_bytes, t.header_bytes, t.interleaved_rows) for t in Type}


class GpuContext:
    """A GPU's properties, and the codebooks in its memory."""

    def __init__(self, gpu: GpuSpec, device: torch.device) -> None:
        self.gpu = gpu
        self._codebooks = {
            type: torch.from_numpy(format.codebook).to(device)
            for type, format in quant.QUANT_FORMATS.items()
            if format.codebook is not None
        }

    def quant_args(self, layout: Layout) -> tuple[object, ...]:
        """A kernel's `grid, DEQUANT, BLOCK`. An I8 row is one block, which is never dequantized."""
        if (type := layout.type) is Type.I8:
            return None, None, Block(layout.width, layout.row_bytes)
        return self._codebooks.get(type), _DEQUANTIZERS[type], _BLOCKS[type]
