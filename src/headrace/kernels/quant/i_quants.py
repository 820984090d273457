"""Dequantizers for the i-quants and FP4, whose codes index a codebook.

In IQ4 and FP4, a nibble selects one of 16 unevenly spaced levels. In the others, an index selects a point of
the type's grid, which gives 4 or 8 values.
"""

from headrace.kernels.cpu.jit.primitives import (
    Address,
    Quad,
    Run,
    as_half,
    bits,
    half,
    level,
    point,
    quads,
    two_words,
    where,
    wide_point,
    with_signs,
    word,
)
from headrace.kernels.cpu.jit.values import Values, as_float
from headrace.kernels.quant.codebooks import FP4_LEVELS, IQ4_LEVELS
from headrace.kernels.quant.uniform import ONES, TOP_BITS, eight_bytes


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


def even_signs(sevens: Values) -> Values:
    """Seven signs in each byte. The eighth makes the number of negatives even."""
    parity = sevens ^ sevens << 4 & -0x0F0F0F10
    parity = parity ^ parity << 2
    return sevens | (parity ^ parity << 1) & TOP_BITS


def four_bytes(at: Address, quad: Quad) -> Values:
    """A byte for each two quads"""
    byte: Values = two_words(at) >> quad // 2 * 8
    return byte & 255


def nibble_scales(unit: Values, at: Address, quad: Quad) -> Values:
    """One byte: a scale for each 16 values"""
    return where(quad < 4, unit * (bits(at, 0, 4) * 2 + 1), unit * (bits(at, 4, 4) * 2 + 1))


def scale_and_signs(unit: Values, magnitudes: Values, at: Address, quad: Quad) -> Run:
    """32 bits: 7 of signs for each 8 values, then 4 of scale"""
    packed = two_words(at)
    halves = packed & 0x3FFF | packed << 2 & 0x3FFF0000
    codes = with_signs(magnitudes, even_signs(halves & 0x7F007F | halves << 1 & 0x7F007F00), quad)
    return unit * ((packed >> 28 & 15) * 2 + 1), codes, 128, 0.0


def shifted_ternary(scale: Values, ternary: Values, down: Values) -> Run:
    """Values of -1, 0 and 1, shifted by an eighth up or `down`"""
    return scale * 0.125, ternary * 8 + (down ^ 1) * (2 * ONES), 9, 0.0


def iq3_s(block: Address, run: int, quad: Quad, grid: Address) -> Run:
    """scale f16, 64 index bytes, 8 of their ninth bits, 32 of signs, a nibble of scale for each run"""
    index = eight_bytes(block + 2 + run * 8, quad) | bits(block + 66 + run, quad, 1) << 8
    scale = half(block) * (bits(block + 106 + run // 2, run % 2 * 4, 4) * 2 + 1)
    return scale, with_signs(point(grid, index), two_words(block + 74 + run * 4), quad), 128, 0.0


def iq3_xxs(block: Address, run: int, quad: Quad, grid: Address) -> Run:
    """scale f16, 64 index bytes, 4 bytes of signs and scale for each run"""
    magnitudes = point(grid, eight_bytes(block + 2 + run * 8, quad))
    return scale_and_signs(half(block) * 0.25, magnitudes, block + 66 + run * 4, quad)


def iq2_s(block: Address, run: int, quad: Quad, grid: Address) -> Run:
    """scale f16, 32 index bytes, 32 of signs, 8 of the indices' upper bit pairs, 8 of scales"""
    index = four_bytes(block + 2 + run * 4, quad) | bits(block + 66 + run, quad // 2 * 2, 2) << 8
    codes = with_signs(wide_point(grid, index, quad), two_words(block + 34 + run * 4), quad)
    return nibble_scales(half(block) * 0.125, block + 74 + run, quad), codes, 128, 0.0


def iq2_xs(block: Address, run: int, quad: Quad, grid: Address) -> Run:
    """scale f16, 32 words of a 9-bit index and 7 bits of signs, 8 bytes of scales"""
    low, high = two_words(block + 2 + run * 8), two_words(block + 6 + run * 8)
    index = where(quad < 4, low, high) >> quad // 2 % 2 * 16 & 511
    sevens = low >> 9 & 0x7F | low >> 17 & 0x7F00 | high << 7 & 0x7F0000 | high >> 1 & 0x7F000000
    codes = with_signs(wide_point(grid, index, quad), even_signs(sevens), quad)
    return nibble_scales(half(block) * 0.125, block + 66 + run, quad), codes, 128, 0.0


def iq2_xxs(block: Address, run: int, quad: Quad, grid: Address) -> Run:
    """scale f16, then for each run 4 index bytes and 4 of signs and scale"""
    magnitudes = wide_point(grid, four_bytes(block + 2 + run * 8, quad), quad)
    return scale_and_signs(half(block) * 0.125, magnitudes, block + 6 + run * 8, quad)


def iq1_m(block: Address, run: int, quad: Quad, grid: Address) -> Run:
    """32 index bytes, a nibble for each (3 more bits, and the sign of an offset of 1/8), 4 words of scales

    A word has four scales of 3 bits, each for 16 values, and a quarter of the block's f16.
    """
    unit = word(block + 48) >> 12 | word(block + 50) >> 12 << 4
    unit = unit | word(block + 52) >> 12 << 8 | word(block + 54) >> 12 << 12
    scale: Values = word(block + 48 + run // 2 * 2) >> (run % 2 * 6 + quad // 4 * 3) & 7
    nibble: Values = word(block + 32 + run * 2) >> quad // 2 * 4 & 15
    index = four_bytes(block + run * 4, quad) | (nibble & 7) << 8
    return shifted_ternary(as_half(unit) * (scale * 2 + 1), wide_point(grid, index, quad), nibble >> 3)


def iq1_s(block: Address, run: int, quad: Quad, grid: Address) -> Run:
    """scale f16, 32 index bytes, a word for each run

    A word has 3 more bits for each index, 3 of scale, and the sign of an offset of 1/8.
    """
    packed = word(block + 34 + run * 2)
    index = four_bytes(block + 2 + run * 4, quad) | (packed >> quad // 2 * 3 & 7) << 8
    return shifted_ternary(
        half(block) * ((packed >> 12 & 7) * 2 + 1), wide_point(grid, index, quad), packed >> 15
    )
