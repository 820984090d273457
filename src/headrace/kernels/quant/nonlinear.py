"""Types whose nibbles choose among 16 unevenly spaced levels."""

from headrace.kernels.cpu.tracing import (
    Address,
    Quad,
    Run,
    Values,
    as_float,
    as_half,
    bits,
    half,
    level,
    quads,
    where,
    word,
)
from headrace.kernels.quant.codebooks import FP4_LEVELS, IQ4_LEVELS


def iq4_nl(block: Address, run: int, quad: Quad) -> Run:
    """scale f16, 16 bytes: the low nibbles, then the high ones"""
    return half(block), level(IQ4_LEVELS, quads(block + 2, quad % 4, 4), quad // 4), 128, 0.0


def iq4_xs(block: Address, run: int, quad: Quad) -> Run:
    """scale f16, the runs' scales as 2 bytes of upper bit pairs and 4 of nibbles, 128 bytes of nibbles"""
    scale = bits(block + 4 + run // 2, run % 2 * 4, 4) | (word(block + 2) >> run * 2 & 3) << 4
    codes = level(IQ4_LEVELS, quads(block + 8 + run * 16, quad % 4, 4), quad // 4)
    return half(block) * (scale - 32), codes, 128, 0.0


def mxfp4(block: Address, run: int, quad: Quad) -> Run:
    """An exponent byte e, 16 bytes of nibbles. The scale is 2^(e - 128), which is subnormal below e = 2."""
    exponent = bits(block, 0, 8)
    scale = as_float(where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23))
    return scale, level(FP4_LEVELS, quads(block + 1, quad % 4, 4), quad // 4), 128, 0.0


def nvfp4_scale(at: Address) -> Values:
    """Half an unsigned E4M3, whose bits are those of a float16 256 times smaller. NaN counts as zero."""
    byte = bits(at, 0, 8)
    return as_half(where((byte ^ 127) < 1, 0, byte & 127) << 7) * 128.0


def nvfp4(block: Address, run: int, quad: Quad) -> Run:
    """A scale byte for each 16 values, then 8 bytes for each: the low nibbles, then the high ones"""
    scale = where(quad < 4, nvfp4_scale(block + run * 2), nvfp4_scale(block + run * 2 + 1))
    packed = quads(block + 4 + run * 16, quad // 4 * 2 + quad % 2, 4)
    return scale, level(FP4_LEVELS, packed, quad // 2 % 2), 128, 0.0
