"""One function for each quantised type, which every kernel on every device reads it through.

Every type comes down to a byte for each value, its code, and `scale * (code - zero) - minimum`. A decoder
is given the address of a block, the number of a run of 32 values within it, and the run's quads 0..7. It
returns those four terms, with a quad's four codes in one 32-bit word, so that they are unpacked together.

It is compiled, not called: for a CPU as it stands, and for a card by Triton, with `gpu/decoding.py`'s
versions of the names from `cpu/tracing.py`. So it may use nothing but those names, operators, integer
constants and the other functions of these modules.
"""

from collections.abc import Callable

from headrace.formats.types import Type
from headrace.kernels.cpu.tracing import Run
from headrace.kernels.operands import FLOAT_DTYPES
from headrace.kernels.quant import grids, k_quants, nonlinear, uniform

MODULES = uniform, k_quants, nonlinear, grids

DECODERS: dict[Type, Callable[..., Run]] = {
    Type.Q8_0: uniform.q8_0,
    Type.Q5_1: uniform.q5_1,
    Type.Q5_0: uniform.q5_0,
    Type.Q4_1: uniform.q4_1,
    Type.Q4_0: uniform.q4_0,
    Type.Q2_0: uniform.q2_0,
    Type.Q1_0: uniform.q1_0,
    Type.TQ2_0: uniform.tq2_0,
    Type.TQ1_0: uniform.tq1_0,
    Type.Q6_K: k_quants.q6_k,
    Type.Q5_K: k_quants.q5_k,
    Type.Q4_K: k_quants.q4_k,
    Type.Q3_K: k_quants.q3_k,
    Type.Q2_K: k_quants.q2_k,
    Type.IQ4_NL: nonlinear.iq4_nl,
    Type.IQ4_XS: nonlinear.iq4_xs,
    Type.MXFP4: nonlinear.mxfp4,
    Type.NVFP4: nonlinear.nvfp4,
    Type.IQ3_S: grids.iq3_s,
    Type.IQ3_XXS: grids.iq3_xxs,
    Type.IQ2_S: grids.iq2_s,
    Type.IQ2_XS: grids.iq2_xs,
    Type.IQ2_XXS: grids.iq2_xxs,
    Type.IQ1_M: grids.iq1_m,
    Type.IQ1_S: grids.iq1_s,
}
WEIGHT_TYPES = frozenset({*FLOAT_DTYPES, *DECODERS})
