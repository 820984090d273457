"""The primitives that dequantizers are written in, for Triton. `cpu/jit/primitives.py` has the same names.

One thread handles a run of 32 values, and holds its quads (four codes in an int32) in registers. Each quad's
index is then a compile-time constant, and the compiler folds whatever depends only on it.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from headrace.kernels.gpu.launcher import INTERPRETED


@triton.jit
def permute(low: tensor, high: tensor, choices: tensor) -> tensor:
    """PTX's `prmt`: four of these eight bytes, indexed by the four lowest nibbles of `choices`."""
    if INTERPRETED:
        both = tl.cast(high, tl.int64) << 32 | tl.cast(low, tl.int64) & 0xFFFFFFFF
        selected = both >> (choices & 7) * 8 & 255
        for byte in tl.static_range(1, 4):
            selected |= (both >> (choices >> 4 * byte & 7) * 8 & 255) << 8 * byte
        return selected.to(tl.int32)
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choices], tl.int32, True, 1
    )


@triton.jit
def half(at: tensor) -> tensor:
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def bits(at: tensor, shift: tensor, count: constexpr) -> tensor:
    """Inline PTX, since a plain byte load makes the compiler choose another tensor core layout."""
    if INTERPRETED:
        byte = tl.load(at).to(tl.int32)
    else:
        byte = tl.inline_asm_elementwise("ld.global.u8 $0, [$1];", "=r,l", [at], tl.int32, True, 1)
    return (byte >> shift) & ((1 << count) - 1)


@triton.jit
def word(at: tensor) -> tensor:
    return tl.load(at.to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def two_words(at: tensor) -> tensor:
    return word(at) | word(at + 2) << 16


@triton.jit
def aligned_word(at: tensor) -> tensor:
    return tl.load(at.to(tl.pointer_type(tl.int32)))


@triton.jit
def aligned_words(at: tensor) -> tl.tuple:
    words = tl.multiple_of(at.to(tl.pointer_type(tl.int32)), [16, 16]) + tl.arange(0, 4)[None, :]
    even, odd = tl.split(tl.reshape(tl.load(words), (at.shape[0], 1, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _select(words: tl.tuple, index: tensor) -> tensor:
    selected = words[0]
    for number in tl.static_range(1, len(words)):
        selected = tl.where(index == number, words[number], selected)
    return selected


@triton.jit
def _shift_words(words: tl.tuple, condition: tensor, by: constexpr, count: constexpr) -> tl.tuple:
    shifted = (tl.where(condition, words[by], words[0]),)
    for number in tl.static_range(1, count):
        shifted += (tl.where(condition, words[number + by], words[number]),)  # type: ignore[assignment]
    return shifted


@triton.jit
def quads(at: tensor, index: tensor, count: constexpr) -> tensor:
    """Unaligned quads, shifted out of aligned 16-byte loads: the L1 cache serves many narrow loads slowly."""
    address = at.to(tl.int64)
    skew, words = address.to(tl.int32), aligned_words(address & -16)
    if count > 4:
        words += aligned_words((address & -16) + 16)
    words += aligned_words(address + (4 * count - 1) & -16)
    words = _shift_words(_shift_words(words, skew & 8 > 0, 2, count + 2), skew & 4 > 0, 1, count + 1)
    return permute(_select(words[:-1], index), _select(words[1:], index), 0x3210 + 0x1111 * (skew & 3))


@triton.jit
def aligned_quads(at: tensor, quad: tensor) -> tensor:
    return _select(aligned_words(at) + aligned_words(at + 16), quad)


@triton.jit
def interleaved_quads(at: tensor, index: tensor, count: constexpr) -> tensor:
    words = (aligned_word(at),)
    for number in tl.static_range(1, count):
        words += (aligned_word(at + 16 * number),)  # type: ignore[assignment]
    return _select(words, index)


@triton.jit
def as_half(pattern: tensor) -> tensor:
    return pattern.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def as_float(pattern: tensor) -> tensor:
    return pattern.to(tl.float32, bitcast=True)


@triton.jit
def four_levels(levels: constexpr, within: tensor, side: tensor) -> tensor:
    lower = permute(_word_of(levels, 0), _word_of(levels, 1), within)
    return permute(lower, permute(_word_of(levels, 2), _word_of(levels, 3), within), side)


@triton.jit
def _word_of(number: constexpr, index: constexpr) -> tensor:
    return tl.full((), (number >> 32 * index) % 2**32, tl.uint32).to(tl.int32)


@triton.jit
def level(levels: constexpr, packed: tensor, upper: tensor) -> tensor:
    """Looks up all eight nibbles, once for the two quads that share them."""
    within, side = packed & 0x77777777, packed >> 1 & 0x44444444 | 0x32103210
    first, last = four_levels(levels, within, side), four_levels(levels, within >> 16, side >> 16)
    return permute(first, last, 0x6420 + 0x1111 * upper)


@triton.jit
def _as_nibbles(four_bytes: tensor) -> tensor:
    """The low three bits of each byte, as `permute` takes them."""
    low = four_bytes & 0x07070707
    return permute(low | low >> 4, 0, 0x4420)


@triton.jit
def _search(levels: constexpr, first: constexpr, count: constexpr, within: tensor, page: tensor) -> tensor:
    """A page is the eight levels that one `permute` reaches."""
    if count <= 8:
        return permute(_word_of(levels, first // 4), _word_of(levels, first // 4 + 1), within)
    else:
        lower = _search(levels, first, count // 2, within, page)
        upper = _search(levels, first + count // 2, count // 2, within, page)
        return permute(lower, upper, page * (64 // count) & 0x4444 | 0x3210)


@triton.jit
def lookup(levels: constexpr, count: constexpr, indices: tensor) -> tensor:
    return _search(levels, 0, count, _as_nibbles(indices), _as_nibbles(indices >> 3))


@triton.jit
def point(grid: tensor, index: tensor) -> tensor:
    """Inline PTX, since a plain load makes the compiler spread a run's quads over threads."""
    if INTERPRETED:
        return tl.load(grid + index)
    return tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [grid + index], tl.int32, True, 1)


@triton.jit
def wide_point(grid: tensor, index: tensor, quad: tensor) -> tensor:
    """Two quads issue the same load, which the compiler merges."""
    at = grid + index * 2
    if INTERPRETED:
        return tl.load(at + quad % 2)
    first, second = tl.inline_asm_elementwise(
        "ld.global.nc.v2.b32 {$0, $1}, [$2];", "=r,=r,l", [at], (tl.int32, tl.int32), True, 1
    )
    return tl.where(quad % 2 == 0, first, second)


@triton.jit
def with_signs(magnitudes: tensor, signs: tensor, quad: tensor) -> tensor:
    """No magnitude is 0, so negation never carries into the next byte."""
    negative = (signs >> quad * 4 & 15) * 0x204081 & 0x01010101
    return (magnitudes ^ negative * 255 ^ -0x7F7F7F80) + negative


@triton.jit
def where(condition: tensor, selected: tensor, other: tensor) -> tensor:
    return tl.where(condition, selected, other)


PRIMITIVES = (
    half, bits, word, two_words, aligned_word, aligned_words, quads, aligned_quads, interleaved_quads,
    as_half, as_float, level, lookup, point, wide_point, with_signs, where,
)  # fmt: skip
