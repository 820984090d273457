"""Dequantizers for the k-quants: blocks of 256 values, with a quantized scale for every 16 or 32."""

from headrace.kernels.cpu.jit.primitives import (
    Address,
    Quad,
    Run,
    aligned_quads,
    aligned_words,
    as_half,
    bits,
    half,
    quads,
    where,
    word,
)
from headrace.kernels.cpu.jit.values import Values
from headrace.kernels.quant.uniform import field


def q6_k(block: Address, run: int, quad: Quad) -> Run:
    """128 bytes of nibbles, 64 of upper bit pairs, a signed scale for each 16 values, scale f16"""
    low = field(quads(block + run // 4 * 64 + run % 2 * 32, quad, 8), run % 4 // 2 * 4, 4)
    high = field(quads(block + 128 + run // 4 * 32, quad, 8), run % 4 * 2, 2)
    scales, unit = word(block + 192 + run * 2) ^ 0x8080, half(block + 208)
    scale = where(quad < 4, unit * ((scales & 255) - 128), unit * ((scales >> 8) - 128))
    return scale, low | high << 4, 32, 0.0


def k_scales(block: Address, run: int) -> tuple[Values, Values]:
    """A run's scale and minimum: six bits each, packed in 12 bytes after the two f16 that they multiply."""
    units, scales, minimums, rests = aligned_words(block)
    scale, minimum, rest = scales >> run % 4 * 8, minimums >> run % 4 * 8, rests >> run % 4 * 8
    scale = where(run < 4, scale & 63, rest & 15 | scale >> 2 & 48)
    minimum = where(run < 4, minimum & 63, rest >> 4 & 15 | minimum >> 2 & 48)
    return as_half(units & 0xFFFF) * scale, as_half(units >> 16) * minimum


def q5_k(block: Address, run: int, quad: Quad) -> Run:
    """As Q4_K, with 32 bytes of fifth bits before the nibbles"""
    scale, minimum = k_scales(block, run)
    low = field(aligned_quads(block + 48 + run // 2 * 32, quad), run % 2 * 4, 4)
    return scale, low | field(aligned_quads(block + 16, quad), run, 1) << 4, 0, minimum


def q4_k(block: Address, run: int, quad: Quad) -> Run:
    """16 bytes of scales, 128 of nibbles: two runs share 32 bytes"""
    scale, minimum = k_scales(block, run)
    return scale, field(aligned_quads(block + 16 + run // 2 * 32, quad), run % 2 * 4, 4), 0, minimum


def q3_k_scale(block: Address, part: int) -> Values:
    """The scale of the `part`th 16 values: a nibble from 8 bytes, and an upper bit pair from the next 4"""
    low, high = bits(block + 96 + part % 8, part // 8 * 4, 4), bits(block + 104 + part % 4, part // 4 * 2, 2)
    return half(block + 108) * ((low | high << 4) - 32)


def q3_k(block: Address, run: int, quad: Quad) -> Run:
    """32 bytes of third bits, 64 of bit pairs, 12 of scales, scale f16"""
    low = field(quads(block + 32 + run // 4 * 32, quad, 8), run % 4 * 2, 2)
    scale = where(quad < 4, q3_k_scale(block, run * 2), q3_k_scale(block, run * 2 + 1))
    return scale, low | field(quads(block, quad, 8), run, 1) << 2, 4, 0.0


def q2_k(block: Address, run: int, quad: Quad) -> Run:
    """A nibble each of scale and minimum for each 16 values, 64 bytes of bit pairs, scale f16, minimum f16"""
    both, unit, low_unit = word(block + run * 2), half(block + 80), half(block + 82)
    scale = where(quad < 4, unit * (both & 15), unit * (both >> 8 & 15))
    minimum = where(quad < 4, low_unit * (both >> 4 & 15), low_unit * (both >> 12))
    return scale, field(quads(block + 16 + run // 4 * 32, quad, 8), run % 4 * 2, 2), 0, minimum
