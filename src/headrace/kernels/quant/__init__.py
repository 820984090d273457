"""A `QuantFormat` for each quantized type. Every kernel on every device reads weights through it.

Every type reduces to a one-byte code per value, and `scale * (code - zero) - minimum`. A dequantizer takes
the address of a block, the index of a *run* (32 values) within it, and the run's *quads* 0..7 (4 values
each). It returns those four terms, with a quad's codes in one 32-bit word, so that they unpack together.

Dequantizers are traced: by LLVM as they stand, and by Triton with the names of `cpu/jit/primitives.py`
rebound to those of `gpu/primitives.py`. So they may use only those names, operators, integer constants and
the other functions of `MODULES`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from headrace.formats.types import Type
from headrace.kernels.cpu.jit.primitives import Run
from headrace.kernels.operands import FLOAT_DTYPES
from headrace.kernels.quant import i_quants, k_quants, uniform
from headrace.kernels.quant.codebooks import grid_of

MODULES = uniform, k_quants, i_quants

# Tokens per expert from which dequantizing it once beats dequantizing it in every tile of a GEMM.
# The threshold is lower for a grid, whose lookups are slow.
DEQUANTIZE_FROM, DEQUANTIZE_GRIDS_FROM = 320, 176


@dataclass(frozen=True)
class QuantFormat:
    type: Type  # the block layout: values and bytes per block
    dequantize: Callable[..., Run]
    codebook: np.ndarray | None = None  # int32 grid points; the dequantizer's last argument
    dequantize_from: int = DEQUANTIZE_FROM


def _with_grid(type: Type, dequantize: Callable[..., Run], zero: int = 0) -> QuantFormat:
    return QuantFormat(type, dequantize, grid_of(type, zero), DEQUANTIZE_GRIDS_FROM)


_FORMATS = (
    QuantFormat(Type.Q8_0, uniform.q8_0),
    QuantFormat(Type.Q5_1, uniform.q5_1),
    QuantFormat(Type.Q5_0, uniform.q5_0),
    QuantFormat(Type.Q4_1, uniform.q4_1),
    QuantFormat(Type.Q4_0, uniform.q4_0),
    QuantFormat(Type.Q2_0, uniform.q2_0),
    QuantFormat(Type.Q1_0, uniform.q1_0),
    QuantFormat(Type.TQ2_0, uniform.tq2_0),
    QuantFormat(Type.TQ1_0, uniform.tq1_0),
    QuantFormat(Type.Q6_K, k_quants.q6_k),
    QuantFormat(Type.Q5_K, k_quants.q5_k),
    QuantFormat(Type.Q4_K, k_quants.q4_k),
    QuantFormat(Type.Q3_K, k_quants.q3_k),
    QuantFormat(Type.Q2_K, k_quants.q2_k),
    QuantFormat(Type.IQ4_NL, i_quants.iq4_nl),
    QuantFormat(Type.IQ4_XS, i_quants.iq4_xs),
    QuantFormat(Type.MXFP4, i_quants.mxfp4),
    QuantFormat(Type.NVFP4, i_quants.nvfp4),
    _with_grid(Type.IQ3_S, i_quants.iq3_s),
    _with_grid(Type.IQ3_XXS, i_quants.iq3_xxs),
    _with_grid(Type.IQ2_S, i_quants.iq2_s),
    _with_grid(Type.IQ2_XS, i_quants.iq2_xs),
    _with_grid(Type.IQ2_XXS, i_quants.iq2_xxs),
    _with_grid(Type.IQ1_M, i_quants.iq1_m, zero=1),
    _with_grid(Type.IQ1_S, i_quants.iq1_s, zero=1),
)
QUANT_FORMATS = {format.type: format for format in _FORMATS}
WEIGHT_TYPES = frozenset({*FLOAT_DTYPES, *QUANT_FORMATS})
