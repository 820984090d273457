"""Blocks of 256 values, in which each 4 or 8 are a point of the type's grid, chosen by an index."""

from headrace.kernels.cpu.tracing import Address, Lane, Values, as_half, bits, half, point, where, word
from headrace.kernels.decoders.uniform import flags, two_words


def sign(negative: Values) -> Values:
    return negative * -2 + 1


def even_signs(seven: Values, lane: Lane) -> Values:
    """The signs of 8 lanes from 7 bits: the last makes the number of negatives even."""
    parity = seven ^ seven >> 4
    parity = parity ^ parity >> 2
    parity = parity ^ parity >> 1
    return sign((seven | parity << 7) >> lane % 8 & 1)


def nibble_scales(unit: Values, at: Address, lane: Lane) -> Values:
    """One byte: a scale for each 16 lanes"""
    return where(lane < 16, unit * (bits(at, 0, 4) * 2 + 1), unit * (bits(at, 4, 4) * 2 + 1))


def scale_and_signs(unit: Values, at: Address, lane: Lane) -> Values:
    """32 bits: 7 of signs for each 8 lanes, then 4 of scale"""
    packed = two_words(at)
    return unit * ((packed >> 28 & 15) * 2 + 1) * even_signs(packed >> lane // 8 * 7 & 127, lane)


def iq3_s(block: Address, run: int, lane: Lane, grid: Address) -> Values:
    """scale f16, 64 index bytes, 8 of their ninth bits, 32 of signs, a nibble of scale for each run"""
    index = bits(block + 2 + run * 8 + lane // 4, 0, 8) | bits(block + 66 + run, lane // 4, 1) << 8
    scale = half(block) * (bits(block + 106 + run // 2, run % 2 * 4, 4) * 2 + 1)
    return scale * (point(grid, index, lane, 4) * sign(flags(block + 74 + run * 4, lane)))


def iq3_xxs(block: Address, run: int, lane: Lane, grid: Address) -> Values:
    """scale f16, 64 index bytes, 4 bytes of signs and scale for each run"""
    index = bits(block + 2 + run * 8 + lane // 4, 0, 8)
    return scale_and_signs(half(block) * 0.25, block + 66 + run * 4, lane) * point(grid, index, lane, 4)


def iq2_s(block: Address, run: int, lane: Lane, grid: Address) -> Values:
    """scale f16, 32 index bytes, 32 of signs, 8 of the indices' upper bit pairs, 8 of scales"""
    index = bits(block + 2 + run * 4 + lane // 8, 0, 8) | bits(block + 66 + run, lane // 8 * 2, 2) << 8
    scale = nibble_scales(half(block) * 0.125, block + 74 + run, lane)
    return scale * (point(grid, index, lane, 8) * sign(flags(block + 34 + run * 4, lane)))


def iq2_xs(block: Address, run: int, lane: Lane, grid: Address) -> Values:
    """scale f16, 32 words of a 9-bit index and 7 bits of signs, 8 bytes of scales"""
    code = word(block + 2 + run * 8 + lane // 8 * 2)
    scale = nibble_scales(half(block) * 0.125, block + 66 + run, lane)
    return scale * (point(grid, code & 511, lane, 8) * even_signs(code >> 9, lane))


def iq2_xxs(block: Address, run: int, lane: Lane, grid: Address) -> Values:
    """scale f16, then for each run 4 index bytes and 4 of signs and scale"""
    index = bits(block + 2 + run * 8 + lane // 8, 0, 8)
    return scale_and_signs(half(block) * 0.125, block + 6 + run * 8, lane) * point(grid, index, lane, 8)


def iq1_m(block: Address, run: int, lane: Lane, grid: Address) -> Values:
    """32 index bytes, a nibble for each (3 more bits, and the sign of an offset of 1/8), 4 words of scales

    A word has four scales of 3 bits, each for 16 values, and a quarter of the block's f16.
    """
    unit = word(block + 48) >> 12 | word(block + 50) >> 12 << 4
    unit = unit | word(block + 52) >> 12 << 8 | word(block + 54) >> 12 << 12
    scale: Values = word(block + 48 + run // 2 * 2) >> (run % 2 * 6 + lane // 16 * 3) & 7
    nibble: Values = word(block + 32 + run * 2) >> lane // 8 * 4 & 15
    index = bits(block + run * 4 + lane // 8, 0, 8) | (nibble & 7) << 8
    return as_half(unit) * (scale * 2 + 1) * (point(grid, index, lane, 8) + sign(nibble >> 3) * 0.125)


def iq1_s(block: Address, run: int, lane: Lane, grid: Address) -> Values:
    """scale f16, 32 index bytes, a word for each run

    A word has 3 more bits for each index, 3 of scale, and the sign of an offset of 1/8.
    """
    packed = word(block + 34 + run * 2)
    index = bits(block + 2 + run * 4 + lane // 8, 0, 8) | (packed >> lane // 8 * 3 & 7) << 8
    scale = half(block) * ((packed >> 12 & 7) * 2 + 1)
    return scale * (point(grid, index, lane, 8) + sign(packed >> 15) * 0.125)
