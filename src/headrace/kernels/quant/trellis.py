"""Dequantizers for ik_llama.cpp's _KT types, whose index seeds a generator that gives 4 or 8 levels.

Each step multiplies the state, and a level is the sum of the low six bits of its bytes, less 126.
"""

from headrace.kernels.cpu.jit.primitives import (
    Address,
    Quad,
    Run,
    aligned_word,
    bits,
    level,
    quads,
    where,
)
from headrace.kernels.cpu.jit.values import Values
from headrace.kernels.quant.codebooks import IQ4_LEVELS
from headrace.kernels.quant.i_quants import four_bytes
from headrace.kernels.quant.ik_quants import shared_bits
from headrace.kernels.quant.uniform import ONES, eight_bytes

FIRST_STATE = 4096  # is added to the index
STEP_1, STEP_2, STEP_3, STEP_4 = ((0xCBAC1FED**steps + 2**31) % 2**32 - 2**31 for steps in range(1, 5))


def top_byte_sum(state: Values) -> Values:
    """The sum, in the top byte"""
    return (state & 0x3F3F3F3F) * ONES & -0x1000000


def four_steps(state: Values) -> Values:
    """The next four levels, as codes with a zero point of 128"""
    lower = top_byte_sum(state * STEP_1) >> 24 & 0xFF | top_byte_sum(state * STEP_2) >> 16 & 0xFF00
    return (lower | top_byte_sum(state * STEP_3) >> 8 & 0xFF0000 | top_byte_sum(state * STEP_4)) + 2 * ONES


def eight_steps(index: Values, quad: Quad) -> Values:
    """Two quads share an index."""
    return four_steps(where(quad % 2 < 1, index + FIRST_STATE, (index + FIRST_STATE) * STEP_4))


def from_words(at: Address, quad: Quad) -> Values:
    """An index of 16 bits for each two quads"""
    index: Values = quads(at, quad // 4, 2) >> quad // 2 % 2 * 16
    return eight_steps(index & 0xFFFF, quad)


def table_scale(nibble: Values, quad: Quad) -> Values:
    return (level(IQ4_LEVELS, nibble, quad * 0) & 255) - 128


def iq1_kt(block: Address, run: int, quad: Quad) -> Run:
    """A byte for each run, of its scale and its indices' 13th bits; 32 index bytes; 16 of their nibbles"""
    byte = bits(block + run, 0, 8)
    index = four_bytes(block + 8 + run * 4, quad) | (byte >> 4 + quad // 2 & 1) << 12
    index = index | (four_bytes(block + 40 + run % 4 * 4, quad) >> run // 4 * 4 & 15) << 8
    return table_scale(byte & 15, quad), eight_steps(index, quad), 128, 0.0


def iq2_kt(block: Address, run: int, quad: Quad) -> Run:
    """4 bytes of scales, 32 indices. That project's products enlarge the weights by 5%."""
    scale = table_scale(bits(block + run % 4, run // 4 * 4, 4), quad)
    return scale * 1.05, from_words(block + 4 + run * 8, quad), 128, 0.0


def iq3_kt(block: Address, run: int, quad: Quad) -> Run:
    """4 bytes of scales, 32 indices of magnitudes, 32 bytes of signs. The products enlarge these by 1%."""
    codes = from_words(block + 4 + run * 8, quad)
    flipped = (codes >> 7 ^ shared_bits(block + 68, run, quad) ^ ONES) & ONES
    return bits(block + run % 4, run // 4 * 4, 4) * 1.01, (codes ^ flipped * 255) + flipped, 128, 0.0


def iq4_kt(block: Address, run: int, quad: Quad) -> Run:
    """A word for each run, 64 index bytes, 32 of their nibbles

    A word has the 16th bit of all its indices, 7 bits of scale, and 3 more bits for each index.
    """
    packed = aligned_word(block + run * 4)
    index = eight_bytes(block + 32 + run * 8, quad) | (packed >> 8 + quad * 3 & 7) << 12 | (packed & 1) << 15
    index = index | (eight_bytes(block + 96 + run % 4 * 8, quad) >> run // 4 * 4 & 15) << 8
    return (packed >> 1 & 127) - 64, four_steps(index + FIRST_STATE), 128, 0.0
