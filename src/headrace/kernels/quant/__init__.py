"""A `QuantFormat` for each quantized type. Every kernel on every device reads weights through it.

Every type reduces to a one-byte code per value, and `scale * (code - zero) - minimum`. A dequantizer takes
the address of a block, the index of a *run* (32 values) within it, and the run's *quads* 0..7 (4 values
each). It returns those four terms, with a quad's codes in one 32-bit word, so that they unpack together.
If the type interleaves rows, it also takes the row's place among them. A row's header is not its business:
the caller multiplies the scale by that.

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
from headrace.kernels.quant import i_quants, ik_quants, interleaved, k_quants, trellis, uniform
from headrace.kernels.quant.codebooks import grid_of

MODULES = uniform, k_quants, i_quants, ik_quants, interleaved, trellis

# Tokens per expert from which dequantizing it once beats dequantizing it in every tile of a GEMM.
# The threshold is lower for a type that is slow to unpack, as by lookups in a grid.
DEQUANTIZE_FROM, DEQUANTIZE_SLOW_FROM = 320, 176


@dataclass(frozen=True)
class QuantFormat:
    type: Type  # the block layout: values and bytes per block
    dequantize: Callable[..., Run]
    codebook: np.ndarray | None = None  # int32 grid points; the dequantizer's last argument
    dequantize_from: int = DEQUANTIZE_FROM
    max_level: int = 255  # a bound on |code - zero|. The lower, the longer AVX2 can sum in 16 bits


def _slow(
    type: Type, dequantize: Callable[..., Run], codebook: np.ndarray | None = None, max_level: int = 255
) -> QuantFormat:
    return QuantFormat(type, dequantize, codebook, DEQUANTIZE_SLOW_FROM, max_level)


def _with_grid(type: Type, dequantize: Callable[..., Run], max_level: int, zero: int = 0) -> QuantFormat:
    return _slow(type, dequantize, grid_of(type, zero), max_level)


_FORMATS = (
    QuantFormat(Type.Q8_0, uniform.q8_0),
    QuantFormat(Type.Q5_1, uniform.q5_1, max_level=31),
    QuantFormat(Type.Q5_0, uniform.q5_0, max_level=16),
    QuantFormat(Type.Q4_1, uniform.q4_1, max_level=15),
    QuantFormat(Type.Q4_0, uniform.q4_0, max_level=8),
    QuantFormat(Type.Q2_0, uniform.q2_0, max_level=2),
    QuantFormat(Type.Q1_0, uniform.q1_0, max_level=1),
    QuantFormat(Type.TQ2_0, uniform.tq2_0, max_level=2),
    QuantFormat(Type.TQ1_0, uniform.tq1_0, max_level=1),
    QuantFormat(Type.Q6_K, k_quants.q6_k, max_level=32),
    QuantFormat(Type.Q5_K, k_quants.q5_k, max_level=31),
    QuantFormat(Type.Q4_K, k_quants.q4_k, max_level=15),
    QuantFormat(Type.Q3_K, k_quants.q3_k, max_level=4),
    QuantFormat(Type.Q2_K, k_quants.q2_k, max_level=3),
    QuantFormat(Type.IQ4_NL, i_quants.iq4_nl),
    QuantFormat(Type.IQ4_XS, i_quants.iq4_xs),
    QuantFormat(Type.MXFP4, i_quants.mxfp4, max_level=12),
    QuantFormat(Type.NVFP4, i_quants.nvfp4, max_level=12),
    _with_grid(Type.IQ3_S, i_quants.iq3_s, max_level=15),
    _with_grid(Type.IQ3_XXS, i_quants.iq3_xxs, max_level=62),
    _with_grid(Type.IQ2_S, i_quants.iq2_s, max_level=43),
    _with_grid(Type.IQ2_XS, i_quants.iq2_xs, max_level=43),
    _with_grid(Type.IQ2_XXS, i_quants.iq2_xxs, max_level=43),
    _with_grid(Type.IQ1_M, i_quants.iq1_m, max_level=9, zero=1),
    _with_grid(Type.IQ1_S, i_quants.iq1_s, max_level=9, zero=1),
    QuantFormat(Type.Q6_0, uniform.q6_0, max_level=32),
    QuantFormat(Type.IQ2_K, ik_quants.iq2_k, max_level=31),
    QuantFormat(Type.IQ3_K, ik_quants.iq3_k, max_level=63),
    QuantFormat(Type.IQ4_K, ik_quants.iq4_k),
    QuantFormat(Type.IQ5_K, ik_quants.iq5_k),
    _slow(Type.IQ6_K, ik_quants.iq6_k),
    QuantFormat(Type.IQ2_KS, ik_quants.iq2_ks, max_level=31),
    QuantFormat(Type.IQ3_KS, ik_quants.iq3_ks, max_level=63),
    QuantFormat(Type.IQ4_KS, ik_quants.iq4_ks),
    QuantFormat(Type.IQ5_KS, ik_quants.iq5_ks),
    QuantFormat(Type.IQ4_KSS, ik_quants.iq4_kss),
    QuantFormat(Type.IQ2_KL, ik_quants.iq2_kl, max_level=63),
    _slow(Type.IQ1_KT, trellis.iq1_kt),
    _slow(Type.IQ2_KT, trellis.iq2_kt),
    _slow(Type.IQ3_KT, trellis.iq3_kt),
    _slow(Type.IQ4_KT, trellis.iq4_kt),
    QuantFormat(Type.IQ2_K_R4, interleaved.iq2_k_r4, max_level=31),
    QuantFormat(Type.IQ3_K_R4, interleaved.iq3_k_r4, max_level=63),
    QuantFormat(Type.IQ4_K_R4, interleaved.iq4_k_r4),
    QuantFormat(Type.IQ5_K_R4, interleaved.iq5_k_r4),
    QuantFormat(Type.IQ4_KS_R4, interleaved.iq4_ks_r4),
    QuantFormat(Type.IQ5_KS_R4, interleaved.iq5_ks_r4),
    _slow(Type.IQ1_S_R4, interleaved.iq1_s_r4, grid_of(Type.IQ1_S, 1), max_level=9),
    _slow(Type.IQ1_M_R4, interleaved.iq1_m_r4, grid_of(Type.IQ1_S, 1), max_level=9),
)
QUANT_FORMATS = {format.type: format for format in _FORMATS}
WEIGHT_TYPES = frozenset({*FLOAT_DTYPES, *QUANT_FORMATS})
