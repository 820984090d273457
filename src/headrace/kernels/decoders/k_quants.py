"""Blocks of 256 evenly spaced values, in which each 16 or 32 have a quantised scale of their own."""

from headrace.kernels.cpu.tracing import Address, Lane, Values, bits, half, signed, where


def q6_k(block: Address, run: int, lane: Lane) -> Values:
    """128 bytes of nibbles, 64 of upper bit pairs, a signed scale for each 16 values, scale f16"""
    low = bits(block + run // 4 * 64 + run % 2 * 32 + lane, run % 4 // 2 * 4, 4)
    high = bits(block + 128 + run // 4 * 32 + lane, run % 4 * 2, 2)
    scales, unit = block + 192 + run * 2, half(block + 208)
    return where(lane < 16, unit * signed(scales), unit * signed(scales + 1)) * ((low | high << 4) - 32)


def k_scales(block: Address, run: int) -> tuple[Values, Values]:
    """A run's scale and minimum: six bits each, packed in 12 bytes after the two f16 that they multiply."""
    at = block + 4 + run % 4
    scale, minimum, rest = bits(at, 0, 8), bits(at + 4, 0, 8), bits(at + 8, 0, 8)
    scale = where(run < 4, scale & 63, (rest & 15) | (scale >> 6 << 4))
    minimum = where(run < 4, minimum & 63, (rest >> 4) | (minimum >> 6 << 4))
    return half(block) * scale, half(block + 2) * minimum


def q5_k(block: Address, run: int, lane: Lane) -> Values:
    """As Q4_K, with 32 bytes of fifth bits before the nibbles"""
    scale, minimum = k_scales(block, run)
    low = bits(block + 48 + run // 2 * 32 + lane, run % 2 * 4, 4)
    return scale * (low | bits(block + 16 + lane, run, 1) << 4) - minimum


def q4_k(block: Address, run: int, lane: Lane) -> Values:
    """16 bytes of scales, 128 of nibbles: two runs share 32 bytes"""
    scale, minimum = k_scales(block, run)
    return scale * bits(block + 16 + run // 2 * 32 + lane, run % 2 * 4, 4) - minimum


def q3_k_scale(block: Address, part: int) -> Values:
    """Of the `part`th 16 values: a nibble from 8 bytes, and an upper bit pair from the next 4"""
    low, high = bits(block + 96 + part % 8, part // 8 * 4, 4), bits(block + 104 + part % 4, part // 4 * 2, 2)
    return half(block + 108) * ((low | high << 4) - 32)


def q3_k(block: Address, run: int, lane: Lane) -> Values:
    """32 bytes of third bits, 64 of bit pairs, 12 of scales, scale f16"""
    low = bits(block + 32 + run // 4 * 32 + lane, run % 4 * 2, 2)
    scale = where(lane < 16, q3_k_scale(block, run * 2), q3_k_scale(block, run * 2 + 1))
    return scale * ((low | bits(block + lane, run, 1) << 2) - 4)


def q2_k(block: Address, run: int, lane: Lane) -> Values:
    """A nibble each of scale and minimum for each 16 values, 64 bytes of bit pairs, scale f16, minimum f16"""
    at, unit, low_unit = block + run * 2, half(block + 80), half(block + 82)
    scale = where(lane < 16, unit * bits(at, 0, 4), unit * bits(at + 1, 0, 4))
    minimum = where(lane < 16, low_unit * bits(at, 4, 4), low_unit * bits(at + 1, 4, 4))
    return scale * bits(block + 16 + run // 4 * 32 + lane, run % 4 * 2, 2) - minimum
