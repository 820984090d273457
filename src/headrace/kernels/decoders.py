"""One function for each quantised type, which every kernel on every device reads it through.

A decoder is given the address of a block, the number of a run of 32 values within it, and the lanes
0..31, and returns that run's values. It is compiled, not called: for a CPU as it stands, and for a
card by Triton, with `gpu/decoding.py`'s versions of the imported names. So it may use nothing but
those names, operators and the other functions here.
"""

from headrace.kernels.cpu.tracing import Address, Lane, Values, bits, half, signed, where
from headrace.kernels.operands import FLOAT_DTYPES, Type


def q8_0(block: Address, run: int, lane: Lane) -> Values:
    """scale f16, 32 signed bytes"""
    return half(block) * signed(block + 2 + lane)


def q4_0(block: Address, run: int, lane: Lane) -> Values:
    """scale f16, 16 bytes: the low nibbles, then the high ones"""
    return half(block) * (bits(block + 2 + lane % 16, lane // 16 * 4, 4) - 8)


def k_scales(block: Address, run: int) -> tuple[Values, Values]:
    """A run's scale and minimum: six bits each, packed in 12 bytes after the two f16 that they multiply."""
    at = block + 4 + run % 4
    scale, minimum, rest = bits(at, 0, 8), bits(at + 4, 0, 8), bits(at + 8, 0, 8)
    scale = where(run < 4, scale & 63, (rest & 15) | (scale >> 6 << 4))
    minimum = where(run < 4, minimum & 63, (rest >> 4) | (minimum >> 6 << 4))
    return half(block) * scale, half(block + 2) * minimum


def q4_k(block: Address, run: int, lane: Lane) -> Values:
    """16 bytes of scales, 128 of nibbles: two runs share 32 bytes"""
    scale, minimum = k_scales(block, run)
    return scale * bits(block + 16 + run // 2 * 32 + lane, run % 2 * 4, 4) - minimum


def q5_k(block: Address, run: int, lane: Lane) -> Values:
    """As Q4_K, with 32 bytes of fifth bits before the nibbles"""
    scale, minimum = k_scales(block, run)
    low = bits(block + 48 + run // 2 * 32 + lane, run % 2 * 4, 4)
    return scale * (low | bits(block + 16 + lane, run, 1) << 4) - minimum


def q6_k(block: Address, run: int, lane: Lane) -> Values:
    """128 bytes of nibbles, 64 of upper bit pairs, a signed scale for each 16 values, scale f16"""
    low = bits(block + run // 4 * 64 + run % 2 * 32 + lane, run % 4 // 2 * 4, 4)
    high = bits(block + 128 + run // 4 * 32 + lane, run % 4 * 2, 2)
    scales, unit = block + 192 + run * 2, half(block + 208)
    return where(lane < 16, unit * signed(scales), unit * signed(scales + 1)) * ((low | high << 4) - 32)


DECODERS = {
    Type.Q8_0: q8_0,
    Type.Q4_0: q4_0,
    Type.Q4_K: q4_k,
    Type.Q5_K: q5_k,
    Type.Q6_K: q6_k,
}
WEIGHT_TYPES = frozenset({*FLOAT_DTYPES, *DECODERS})
