"""One function for each weight type, shared by every kernel that reads weights.

A decoder takes byte pointers to the starts of N rows, and returns `STEP` values of each from column
`start` on. Quantised types answer [N, STEP / 32, 32] in float32, so that a scale is decoded once for
the 32 values that share it; callers reshape.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from headrace.kernels.operands import Type


@triton.jit
def floats(rows: tensor, start: tensor, STEP: constexpr, DTYPE: constexpr) -> tensor:
    return tl.load(rows.to(tl.pointer_type(DTYPE))[:, None] + (start + tl.arange(0, STEP))[None, :])


@triton.jit
def f32(rows: tensor, start: tensor, STEP: constexpr) -> tensor:
    return floats(rows, start, STEP, tl.float32)


@triton.jit
def f16(rows: tensor, start: tensor, STEP: constexpr) -> tensor:
    return floats(rows, start, STEP, tl.float16)


@triton.jit
def bf16(rows: tensor, start: tensor, STEP: constexpr) -> tensor:
    return floats(rows, start, STEP, tl.bfloat16)


@triton.jit
def locate(
    rows: tensor, start: tensor, STEP: constexpr, VALUES: constexpr, BYTES: constexpr
) -> tuple[tensor, tensor, tensor]:
    """For each run of 32 values: its block [N, runs, 1], its number in the block, and the lanes 0..31."""
    run = (start // 32 + tl.arange(0, STEP // 32))[None, :, None]
    block = rows[:, None, None] + run // (VALUES // 32) * BYTES
    return block, run % (VALUES // 32), tl.arange(0, 32)[None, None, :]


@triton.jit
def half(at: tensor) -> tensor:
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def signed(at: tensor) -> tensor:
    return tl.load(at).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def bits(at: tensor, shift: tensor, COUNT: constexpr) -> tensor:
    return (tl.load(at).to(tl.int32) >> shift) & ((1 << COUNT) - 1)


@triton.jit
def q8_0(rows: tensor, start: tensor, STEP: constexpr) -> tensor:
    """scale f16, 32 signed bytes"""
    block, _, lane = locate(rows, start, STEP, 32, 34)
    return half(block) * signed(block + 2 + lane)


@triton.jit
def q4_0(rows: tensor, start: tensor, STEP: constexpr) -> tensor:
    """scale f16, 16 bytes: the low nibbles, then the high ones"""
    block, _, lane = locate(rows, start, STEP, 32, 18)
    return half(block) * (bits(block + 2 + lane % 16, lane // 16 * 4, 4) - 8)


@triton.jit
def k_scales(block: tensor, run: tensor) -> tuple[tensor, tensor]:
    """A run's scale and minimum: six bits each, packed in 12 bytes after the two f16 that they multiply."""
    at = block + 4 + run % 4
    scale, minimum, rest = bits(at, 0, 8), bits(at + 4, 0, 8), bits(at + 8, 0, 8)
    scale = tl.where(run < 4, scale & 63, (rest & 15) | (scale >> 6 << 4))
    minimum = tl.where(run < 4, minimum & 63, (rest >> 4) | (minimum >> 6 << 4))
    return half(block) * scale, half(block + 2) * minimum


@triton.jit
def q4_k(rows: tensor, start: tensor, STEP: constexpr) -> tensor:
    """16 bytes of scales, 128 of nibbles: two runs share 32 bytes"""
    block, run, lane = locate(rows, start, STEP, 256, 144)
    scale, minimum = k_scales(block, run)
    return scale * bits(block + 16 + run // 2 * 32 + lane, run % 2 * 4, 4) - minimum


@triton.jit
def q5_k(rows: tensor, start: tensor, STEP: constexpr) -> tensor:
    """As Q4_K, with 32 bytes of fifth bits before the nibbles"""
    block, run, lane = locate(rows, start, STEP, 256, 176)
    scale, minimum = k_scales(block, run)
    low = bits(block + 48 + run // 2 * 32 + lane, run % 2 * 4, 4)
    return scale * (low | bits(block + 16 + lane, run, 1) << 4) - minimum


@triton.jit
def q6_k(rows: tensor, start: tensor, STEP: constexpr) -> tensor:
    """128 bytes of nibbles, 64 of upper bit pairs, a signed scale for each 16 values, scale f16"""
    block, run, lane = locate(rows, start, STEP, 256, 210)
    low = bits(block + run // 4 * 64 + run % 2 * 32 + lane, run % 4 // 2 * 4, 4)
    high = bits(block + 128 + run // 4 * 32 + lane, run % 4 * 2, 2)
    scales, unit = block + 192 + run * 2, half(block + 208)
    return tl.where(lane < 16, unit * signed(scales), unit * signed(scales + 1)) * ((low | high << 4) - 32)


DECODERS = {
    Type.F32: f32,
    Type.F16: f16,
    Type.BF16: bf16,
    Type.Q8_0: q8_0,
    Type.Q4_0: q4_0,
    Type.Q4_K: q4_k,
    Type.Q5_K: q5_k,
    Type.Q6_K: q6_k,
}
