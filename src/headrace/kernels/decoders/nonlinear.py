"""Types whose nibbles choose among 16 unevenly spaced levels."""

from headrace.kernels.cpu.tracing import (
    Address,
    Lane,
    Values,
    as_float,
    as_half,
    bits,
    half,
    level,
    where,
    word,
)
from headrace.kernels.decoders.codebooks import FP4_LEVELS, IQ4_LEVELS
from headrace.kernels.decoders.uniform import nibbles


def iq4_nl(block: Address, run: int, lane: Lane) -> Values:
    """scale f16, 16 bytes of nibbles"""
    return half(block) * level(IQ4_LEVELS, nibbles(block + 2, lane))


def iq4_xs(block: Address, run: int, lane: Lane) -> Values:
    """scale f16, the runs' scales as 2 bytes of upper bit pairs and 4 of nibbles, 128 bytes of nibbles"""
    scale = bits(block + 4 + run // 2, run % 2 * 4, 4) | (word(block + 2) >> run * 2 & 3) << 4
    return half(block) * (scale - 32) * level(IQ4_LEVELS, nibbles(block + 8 + run * 16, lane))


def mxfp4(block: Address, run: int, lane: Lane) -> Values:
    """An exponent byte e, 16 bytes of nibbles. The scale is 2^(e - 128), which is subnormal below e = 2."""
    exponent = bits(block, 0, 8)
    scale = as_float(where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23))
    return scale * level(FP4_LEVELS, nibbles(block + 1, lane))


def nvfp4_scale(at: Address) -> Values:
    """Half an unsigned E4M3, whose bits are those of a float16 256 times smaller. NaN counts as zero."""
    byte = bits(at, 0, 8)
    return as_half(where((byte ^ 127) < 1, 0, byte & 127) << 7) * 128.0


def nvfp4(block: Address, run: int, lane: Lane) -> Values:
    """A scale byte for each 16 values, then 8 bytes for each: the low nibbles, then the high ones"""
    scale = where(lane < 16, nvfp4_scale(block + run * 2), nvfp4_scale(block + run * 2 + 1))
    code = bits(block + 4 + run * 16 + lane // 16 * 8 + lane % 8, lane // 8 % 2 * 4, 4)
    return scale * level(FP4_LEVELS, code)
