"""Dequantizers for ik_llama.cpp's types whose codes index a table of levels.

One bit beside each scale may shift the levels by a constant. The _K types have a scale for each 16 values and
an f16 in each block. The others have a scale for each run, and the row's header in place of that f16.
"""

from headrace.kernels.cpu.jit.primitives import (
    Address,
    Quad,
    Run,
    aligned_word,
    bits,
    half,
    level,
    lookup,
    quads,
    where,
    word,
)
from headrace.kernels.cpu.jit.values import Values
from headrace.kernels.quant.codebooks import (
    IQ2_KL_FIRSTS,
    IQ2_KL_SECONDS,
    IQ2_LEVELS,
    IQ3_LEVELS,
    IQ4_LEVELS,
    IQ5_LEVELS,
    IQ6_LEVELS,
)
from headrace.kernels.quant.uniform import ONES, field


def iq2_codes(indices: Values, shifted: Values) -> Values:
    return lookup(IQ2_LEVELS, 4, indices) + (shifted & 1) * (5 * ONES)


def iq3_codes(indices: Values, shifted: Values) -> Values:
    return lookup(IQ3_LEVELS, 8, indices) + (shifted & 1) * (4 * ONES)


def iq4_codes(packed: Values, upper: Quad, shifted: Values) -> Values:
    return level(IQ4_LEVELS, packed, upper) + (shifted & 1) * (4 * ONES)


def iq5_codes(indices: Values, shifted: Values) -> Values:
    return lookup(IQ5_LEVELS, 32, indices) + (shifted & 1) * (2 * ONES)


def shared_pairs(at: Address, run: int, quad: Quad) -> Values:
    """64 bytes of bit pairs: four runs share 32"""
    return field(quads(at + run // 4 * 32, quad, 8), run % 4 * 2, 2)


def shared_nibbles(at: Address, run: int, quad: Quad) -> Values:
    """128 bytes of nibbles: two runs share 32"""
    return field(quads(at + run // 2 * 32, quad, 8), run % 2 * 4, 4)


def shared_bits(at: Address, run: int, quad: Quad) -> Values:
    """32 bytes, with a bit for each run"""
    return field(quads(at, quad, 8), run, 1)


def k_shifts(block: Address, run: int, quad: Quad) -> Values:
    """A _K block starts with its f16, and 16 bits that shift the levels."""
    shifts: Values = word(block + 2) >> run * 2 + quad // 4
    return shifts


def six_bit_scale(block: Address, run: int, quad: Quad) -> Values:
    """After those, 4 bytes of the scales' upper bit pairs, and 8 of their nibbles"""
    high = bits(block + 4 + run // 2, run % 2 * 4 + quad // 4 * 2, 2)
    return half(block) * ((bits(block + 8 + run, quad // 4 * 4, 4) | high << 4) - 32)


def odd_scale(nibble: Values, negative: Values) -> Values:
    return (nibble * 2 + 1) * ((negative & 1) * -2 + 1)


def byte_scale(byte: Values) -> Values:
    """Its lowest bit shifts the levels."""
    return (byte & 254) - 127


def iq2_k(block: Address, run: int, quad: Quad) -> Run:
    """f16, shifts, 8 bytes of scales, bit pairs"""
    scale = half(block) * (bits(block + 4 + run, quad // 4 * 4, 4) - 8)
    return scale, iq2_codes(shared_pairs(block + 12, run, quad), k_shifts(block, run, quad)), 128, 0.0


def iq3_k(block: Address, run: int, quad: Quad) -> Run:
    """f16, shifts, 2 bytes of the scales' signs and 8 of their nibbles, bit pairs, third bits"""
    scale = odd_scale(bits(block + 6 + run, quad // 4 * 4, 4), word(block + 4) >> run * 2 + quad // 4)
    indices = shared_pairs(block + 14, run, quad) | shared_bits(block + 78, run, quad) << 2
    return half(block) * scale, iq3_codes(indices, k_shifts(block, run, quad)), 128, 0.0


def iq4_k(block: Address, run: int, quad: Quad) -> Run:
    """f16, shifts, scales, 16 bytes of nibbles for each run"""
    codes = iq4_codes(quads(block + 16 + run * 16, quad % 4, 4), quad // 4, k_shifts(block, run, quad))
    return six_bit_scale(block, run, quad), codes, 128, 0.0


def iq5_k(block: Address, run: int, quad: Quad) -> Run:
    """f16, shifts, scales, nibbles, fifth bits"""
    indices = shared_nibbles(block + 16, run, quad) | shared_bits(block + 144, run, quad) << 4
    return six_bit_scale(block, run, quad), iq5_codes(indices, k_shifts(block, run, quad)), 128, 0.0


def iq6_k(block: Address, run: int, quad: Quad) -> Run:
    """f16, shifts, 16 signed scales, nibbles, upper bit pairs"""
    scale: Values = (word(block + 4 + run * 2) ^ 0x8080) >> quad // 4 * 8 & 255
    indices = shared_nibbles(block + 20, run, quad) | shared_pairs(block + 148, run, quad) << 4
    codes = lookup(IQ6_LEVELS, 64, indices) + (k_shifts(block, run, quad) & 1) * ONES
    return half(block) * (scale - 128), codes, 128, 0.0


def iq2_ks(block: Address, run: int, quad: Quad) -> Run:
    """A byte of shifts, one of the scales' fifth bits, 4 of their nibbles, bit pairs"""
    extra = word(block) >> run
    scale = bits(block + 2 + run // 2, run % 2 * 4, 4) | extra >> 4 & 16
    return scale - 16, iq2_codes(shared_pairs(block + 6, run, quad), extra), 128, 0.0


def iq3_ks(block: Address, run: int, quad: Quad) -> Run:
    """A byte of the scales' fifth bits, one of shifts, 4 of the scales' nibbles, bit pairs, third bits"""
    extra = word(block) >> run
    scale = bits(block + 2 + run % 4, run // 4 * 4, 4) | extra << 4 & 16
    indices = shared_pairs(block + 6, run, quad) | shared_bits(block + 70, run, quad) << 2
    return scale - 16, iq3_codes(indices, extra >> 8), 128, 0.0


def iq4_ks(block: Address, run: int, quad: Quad) -> Run:
    """8 bytes of scales, 16 of nibbles for each run"""
    byte = bits(block + run, 0, 8)
    return byte_scale(byte), iq4_codes(quads(block + 8 + run * 16, quad % 4, 4), quad // 4, byte), 128, 0.0


def iq5_ks(block: Address, run: int, quad: Quad) -> Run:
    """8 bytes of scales, nibbles, fifth bits"""
    byte = bits(block + run, 0, 8)
    indices = shared_nibbles(block + 8, run, quad) | shared_bits(block + 136, run, quad) << 4
    return byte_scale(byte), iq5_codes(indices, byte), 128, 0.0


def iq4_kss(block: Address, run: int, quad: Quad) -> Run:
    """8 words for each run. Their lowest bits are its scale, and the other 15 are Gray-coded nibbles."""
    at, lowest = block + run * 16, 0x10001
    first, second, third, last = (
        aligned_word(at),
        aligned_word(at + 4),
        aligned_word(at + 8),
        aligned_word(at + 12),
    )
    byte = first & lowest | (second & lowest) << 2 | (third & lowest) << 4 | (last & lowest) << 6
    byte = byte | byte >> 15
    packed = where(quad % 4 < 2, where(quad % 2 < 1, first, second), where(quad % 2 < 1, third, last))
    packed = packed & -0x10002 ^ packed >> 1 & 0x7FFF7FFF
    return byte_scale(byte), iq4_codes(packed, quad // 4, byte), 128, 0.0


def alternate_bytes(four: Values, upper: Quad) -> Values:
    """The lower or `upper` two bytes, as bytes 0 and 2"""
    two: Values = four >> upper * 16
    return two & 255 | two << 8 & 0xFF0000


def iq2_kl(block: Address, run: int, quad: Quad) -> Run:
    """2 bytes of the scales' upper bit pairs, 4 of their nibbles, 64 of nibbles, 16 of fifth bits

    An index gives two values. Two runs share 16 bytes of nibbles.
    """
    scale = bits(block + 2 + run % 4, run // 4 * 4, 4) | (word(block) >> run * 2 & 3) << 4
    indices = field(quads(block + 6 + run // 2 * 16, quad // 2, 4), run % 2 * 4, 4)
    indices = indices | field(quads(block + 70, quad // 2, 4), run, 1) << 4
    firsts = alternate_bytes(lookup(IQ2_KL_FIRSTS, 32, indices), quad % 2)
    return scale - 32, firsts | alternate_bytes(lookup(IQ2_KL_SECONDS, 32, indices), quad % 2) << 8, 128, 0.0
