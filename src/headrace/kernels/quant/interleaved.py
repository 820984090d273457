"""Dequantizers for ik_llama.cpp's _R4 types, whose blocks hold four rows. `row` says which to read.

Each has the values of its plain twin. Its scales alternate between the rows, and so do its codes' words.
"""

from headrace.kernels.cpu.jit.primitives import (
    Address,
    Quad,
    Run,
    aligned_word,
    bits,
    half,
    interleaved_quads,
    quads,
    where,
    wide_point,
    word,
)
from headrace.kernels.cpu.jit.values import Values
from headrace.kernels.quant.i_quants import shifted_ternary
from headrace.kernels.quant.ik_quants import byte_scale, iq2_codes, iq3_codes, iq4_codes, iq5_codes, odd_scale
from headrace.kernels.quant.uniform import field


def by_half(at: Address, row: Values, quad: Quad) -> Values:
    """8 bytes: one for each row's first 16 values, and then for its last"""
    byte: Values = where(quad < 4, aligned_word(at), aligned_word(at + 4)) >> row * 8
    return byte & 255


def r4_shifts(block: Address, run: int, quad: Quad, row: Values) -> Values:
    """A _K_R4 block starts with four f16, and 8 bytes with a bit for each run."""
    return by_half(block + 8, row, quad) >> run


def r4_scale_nibble(at: Address, run: int, quad: Quad, row: Values) -> Values:
    """32 bytes: the first four runs have the low nibbles"""
    return by_half(at + run % 4 * 8, row, quad) >> run // 4 * 4 & 15


def r4_six_bit_scale(block: Address, run: int, quad: Quad, row: Values) -> Values:
    """After the shifts, 16 bytes of upper bit pairs, and the nibbles"""
    high = by_half(block + 16 + run % 2 * 8, row, quad) >> run // 2 * 2 & 3
    return half(block + row * 2) * ((r4_scale_nibble(block + 32, run, quad, row) | high << 4) - 32)


def r4_pairs(at: Address, run: int, quad: Quad, row: Values) -> Values:
    """32 bytes for each run: a row has two words, each with four quads"""
    return field(interleaved_quads(at + run * 32 + row * 4, quad // 4, 2) >> quad % 4 * 2, 0, 2)


def r4_nibble_words(at: Address, run: int, quad: Quad, row: Values) -> Values:
    """64 bytes for each run: a row has four words, for quads 0 and 2, 4 and 6, 1 and 3, 5 and 7"""
    return interleaved_quads(at + run * 64 + row * 4, quad // 4 + quad % 2 * 2, 4)


def r4_five_bits(at: Address, run: int, quad: Quad, row: Values) -> Values:
    """The nibbles, and then 16 bytes for each run: a row's word has the quads' fifth bits in that order"""
    low = field(r4_nibble_words(at, run, quad, row) >> quad // 2 % 2 * 4, 0, 4)
    return low | field(aligned_word(at + 512 + run * 16 + row * 4) >> quad // 2 + quad % 2 * 4, 0, 1) << 4


def iq2_k_r4(block: Address, run: int, quad: Quad, row: Values) -> Run:
    """f16s, shifts, scales, bit pairs"""
    scale = half(block + row * 2) * (r4_scale_nibble(block + 16, run, quad, row) - 8)
    return scale, iq2_codes(r4_pairs(block + 48, run, quad, row), r4_shifts(block, run, quad, row)), 128, 0.0


def iq3_k_r4(block: Address, run: int, quad: Quad, row: Values) -> Run:
    """f16s, shifts, 8 bytes of the scales' signs, their nibbles, bit pairs, 16 bytes of third bits a run"""
    scale = odd_scale(r4_scale_nibble(block + 24, run, quad, row), by_half(block + 16, row, quad) >> run)
    third = field(aligned_word(block + 312 + run * 16 + row * 4) >> quad, 0, 1)
    codes = iq3_codes(r4_pairs(block + 56, run, quad, row) | third << 2, r4_shifts(block, run, quad, row))
    return half(block + row * 2) * scale, codes, 128, 0.0


def iq4_k_r4(block: Address, run: int, quad: Quad, row: Values) -> Run:
    """f16s, shifts, scales, nibbles"""
    packed, shifts = r4_nibble_words(block + 64, run, quad, row), r4_shifts(block, run, quad, row)
    return r4_six_bit_scale(block, run, quad, row), iq4_codes(packed, quad // 2 % 2, shifts), 128, 0.0


def iq5_k_r4(block: Address, run: int, quad: Quad, row: Values) -> Run:
    """f16s, shifts, scales, nibbles, fifth bits"""
    codes = iq5_codes(r4_five_bits(block + 64, run, quad, row), r4_shifts(block, run, quad, row))
    return r4_six_bit_scale(block, run, quad, row), codes, 128, 0.0


def iq4_ks_r4(block: Address, run: int, quad: Quad, row: Values) -> Run:
    """32 bytes of scales, nibbles"""
    byte, packed = bits(block + run * 4 + row, 0, 8), r4_nibble_words(block + 32, run, quad, row)
    return byte_scale(byte), iq4_codes(packed, quad // 2 % 2, byte), 128, 0.0


def iq5_ks_r4(block: Address, run: int, quad: Quad, row: Values) -> Run:
    """32 bytes of scales, nibbles, fifth bits"""
    byte = bits(block + run * 4 + row, 0, 8)
    return byte_scale(byte), iq5_codes(r4_five_bits(block + 32, run, quad, row), byte), 128, 0.0


def r4_index_byte(block: Address, quad: Quad, row: Values) -> Values:
    """16 bytes: a word for each 8 values, with a byte for each row"""
    byte: Values = quads(block, quad // 2, 4) >> row * 8
    return byte & 255


def iq1_s_r4(block: Address, run: int, quad: Quad, row: Values, grid: Address) -> Run:
    """Index bytes, and for each row a word as in IQ1_S"""
    packed = word(block + 16 + row * 2)
    index = r4_index_byte(block, quad, row) | (packed >> quad // 2 * 3 & 7) << 8
    return shifted_ternary((packed >> 12 & 7) * 2 + 1, wide_point(grid, index, quad), packed >> 15)


def iq1_m_r4(block: Address, run: int, quad: Quad, row: Values, grid: Address) -> Run:
    """Index bytes, a nibble for each as in IQ1_M, and for each row a byte of two scales"""
    nibble: Values = by_half(block + 16, row, quad) >> quad // 2 % 2 * 4 & 15
    index = r4_index_byte(block, quad, row) | (nibble & 7) << 8
    return shifted_ternary(
        bits(block + 24 + row, quad // 4 * 4, 4), wide_point(grid, index, quad), nibble >> 3
    )
