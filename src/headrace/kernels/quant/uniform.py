"""Dequantizers for types with evenly spaced levels and one scale per block."""

from headrace.kernels.cpu.jit.primitives import Address, Quad, Run, half, quads, two_words, where
from headrace.kernels.cpu.jit.values import Values

ONES = 0x01010101  # in each byte of a quad
TOP_BITS = -0x7F7F7F80  # 128 in each


def field(packed: Values, shift: int, count: int) -> Values:
    """`count` bits of each byte, from bit `shift` up"""
    return packed >> shift & ((1 << count) - 1) * ONES


def nibbles(at: Address, quad: Quad) -> Values:
    """16 bytes: the low nibbles, then the high ones"""
    return field(quads(at, quad % 4, 4) >> quad // 4 * 4, 0, 4)


def eight_bytes(at: Address, quad: Quad) -> Values:
    """A byte for each quad"""
    byte: Values = quads(at, quad // 4, 2) >> quad % 4 * 8
    return byte & 255


def spread(four: Values) -> Values:
    """The lowest four bits, one to each byte"""
    return (four & 15) * 0x204081 & ONES


def flags(at: Address, quad: Quad) -> Values:
    """4 bytes: a bit for each value"""
    return spread(two_words(at) >> quad * 4)


def q8_0(block: Address, run: int, quad: Quad) -> Run:
    """scale f16, 32 signed bytes"""
    return half(block), quads(block + 2, quad, 8) ^ TOP_BITS, 128, 0.0


def q6_0(block: Address, run: int, quad: Quad) -> Run:
    """scale f16, 8 bytes of upper bit pairs, 16 of nibbles"""
    high = field(quads(block + 2, quad % 2, 2) >> quad // 2 % 2 * 4 + quad // 4 * 2, 0, 2)
    return half(block), nibbles(block + 10, quad) | high << 4, 32, 0.0


def q5_1(block: Address, run: int, quad: Quad) -> Run:
    """scale f16, offset f16, 4 bytes of fifth bits, 16 of nibbles"""
    return half(block), nibbles(block + 8, quad) | flags(block + 4, quad) << 4, 0, half(block + 2) * -1.0


def q5_0(block: Address, run: int, quad: Quad) -> Run:
    """scale f16, 4 bytes of fifth bits, 16 of nibbles"""
    return half(block), nibbles(block + 6, quad) | flags(block + 2, quad) << 4, 16, 0.0


def q4_1(block: Address, run: int, quad: Quad) -> Run:
    """scale f16, offset f16, 16 bytes of nibbles"""
    return half(block), nibbles(block + 4, quad), 0, half(block + 2) * -1.0


def q4_0(block: Address, run: int, quad: Quad) -> Run:
    """scale f16, 16 bytes of nibbles"""
    return half(block), nibbles(block + 2, quad), 8, 0.0


def q2_0(block: Address, run: int, quad: Quad) -> Run:
    """scale f16, 16 bytes of bit pairs, in order"""
    pairs = eight_bytes(block + 2 + run * 8, quad)
    pairs = pairs | pairs << 12
    return half(block), field(pairs | pairs << 6, 0, 2), 1, 0.0


def q1_0(block: Address, run: int, quad: Quad) -> Run:
    """scale f16, 16 bytes of bits, set for a positive value"""
    return half(block), flags(block + 2 + run * 4, quad) * 2, 1, 0.0


def tq2_0(block: Address, run: int, quad: Quad) -> Run:
    """64 bytes of bit pairs, of which four runs share 32, scale f16"""
    return half(block + 64), field(quads(block + run // 4 * 32, quad, 8), run % 4 * 2, 2), 1, 0.0


def trits(fractions: Values, power: Quad) -> Values:
    """A ternary digit of bytes 0 and 2, each with a byte above it to grow into"""
    return ((fractions & 0xFF00FF) * power & 0xFF00FF) * 3 >> 8 & 0x30003


def tq1_0(block: Address, run: int, quad: Quad) -> Run:
    """Groups of 32, 16 and 4 bytes, scale f16. A byte is a fraction of 256 with five ternary digits.

    A group gives the first digit of each of its bytes, then the second, and so on. The last gives four.
    """
    place = run * 8 + quad
    later = where(place < 60, quads(block + 32, quad % 4, 4), two_words(block + 48))
    fractions = where(place < 40, quads(block, quad, 8), later)
    digit = where(place < 40, run, where(place < 60, place // 4 - 10, place - 60))
    power = where(digit == 4, 81, where(digit < 2, 1, 9) * where(digit % 2 == 0, 1, 3))
    return half(block + 52), trits(fractions, power) | trits(fractions >> 8, power) << 8, 1, 0.0
