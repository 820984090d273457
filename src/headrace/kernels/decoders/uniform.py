"""Types with evenly spaced levels and one scale for the whole block."""

from headrace.kernels.cpu.tracing import Address, Lane, Values, bits, half, signed, where, word


def nibbles(at: Address, lane: Lane) -> Values:
    """16 bytes: the low nibbles, then the high ones"""
    return bits(at + lane % 16, lane // 16 * 4, 4)


def two_words(at: Address) -> Values:
    """32 bits, read in halves because blocks are aligned to only two bytes"""
    return word(at) | word(at + 2) << 16


def flags(at: Address, lane: Lane) -> Values:
    """4 bytes: a bit for each lane"""
    return two_words(at) >> lane & 1


def q8_0(block: Address, run: int, lane: Lane) -> Values:
    """scale f16, 32 signed bytes"""
    return half(block) * signed(block + 2 + lane)


def q5_1(block: Address, run: int, lane: Lane) -> Values:
    """scale f16, minimum f16, 4 bytes of fifth bits, 16 of nibbles"""
    return half(block) * (nibbles(block + 8, lane) | flags(block + 4, lane) << 4) + half(block + 2)


def q5_0(block: Address, run: int, lane: Lane) -> Values:
    """scale f16, 4 bytes of fifth bits, 16 of nibbles"""
    return half(block) * ((nibbles(block + 6, lane) | flags(block + 2, lane) << 4) - 16)


def q4_1(block: Address, run: int, lane: Lane) -> Values:
    """scale f16, minimum f16, 16 bytes of nibbles"""
    return half(block) * nibbles(block + 4, lane) + half(block + 2)


def q4_0(block: Address, run: int, lane: Lane) -> Values:
    """scale f16, 16 bytes of nibbles"""
    return half(block) * (nibbles(block + 2, lane) - 8)


def q2_0(block: Address, run: int, lane: Lane) -> Values:
    """scale f16, 16 bytes of bit pairs, in order"""
    return half(block) * (bits(block + 2 + run * 8 + lane // 4, lane % 4 * 2, 2) - 1)


def q1_0(block: Address, run: int, lane: Lane) -> Values:
    """scale f16, 16 bytes of bits, set for a positive value"""
    return half(block) * (flags(block + 2 + run * 4, lane) * 2 - 1)


def tq2_0(block: Address, run: int, lane: Lane) -> Values:
    """64 bytes of bit pairs, of which four runs share 32, scale f16"""
    return half(block + 64) * (bits(block + run // 4 * 32 + lane, run % 4 * 2, 2) - 1)


def tq1_0(block: Address, run: int, lane: Lane) -> Values:
    """Groups of 32, 16 and 4 bytes, scale f16. A byte is a fraction of 256 with five ternary digits.

    A group gives the first digit of each of its bytes, then the second, and so on. The last gives four.
    """
    value = run * 32 + lane
    byte = where(value < 160, lane, where(value < 240, 32 + lane % 16, 48 + lane % 4))
    digit = where(value < 160, run, where(value < 240, value // 16 - 10, value // 4 - 60))
    power = where(digit == 4, 81, where(digit < 2, 1, 9) * where(digit % 2 == 0, 1, 3))
    fraction: Values = bits(block + byte, 0, 8) * power & 255
    return half(block + 52) * ((fraction * 3 >> 8) - 1)
