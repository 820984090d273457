"""One function for each quantised type, which every kernel on every device reads it through.

Every type comes down to a byte for each value, its code, and `scale * (code - zero) - minimum`. A decoder
is given the address of a block, the number of a run of 32 values within it, and the run's quads 0..7. It
returns those four terms, with a quad's four codes in one 32-bit word, so that they are unpacked together.

It is compiled, not called: for a CPU as it stands, and for a card by Triton, with `gpu/decoding.py`'s
versions of the names from `cpu/tracing.py`. So it may use nothing but those names, operators, integer
constants and the other functions of these modules.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from headrace.formats.types import Type
from headrace.kernels.cpu.jit.primitives import Run
from headrace.kernels.operands import FLOAT_DTYPES
from headrace.kernels.quant import i_quants, k_quants, uniform
from headrace.kernels.quant.codebooks import GRIDS

MODULES = uniform, k_quants, i_quants


@dataclass(frozen=True)
class QuantFormat:
    type: Type
    dequantize: Callable[..., Run]

    @property
    def codebook(self) -> np.ndarray | None:
        return GRIDS.get(self.type)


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
    QuantFormat(Type.IQ3_S, i_quants.iq3_s),
    QuantFormat(Type.IQ3_XXS, i_quants.iq3_xxs),
    QuantFormat(Type.IQ2_S, i_quants.iq2_s),
    QuantFormat(Type.IQ2_XS, i_quants.iq2_xs),
    QuantFormat(Type.IQ2_XXS, i_quants.iq2_xxs),
    QuantFormat(Type.IQ1_M, i_quants.iq1_m),
    QuantFormat(Type.IQ1_S, i_quants.iq1_s),
)
QUANT_FORMATS = {format.type: format for format in _FORMATS}
WEIGHT_TYPES = frozenset({*FLOAT_DTYPES, *QUANT_FORMATS})
