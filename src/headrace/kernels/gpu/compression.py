"""Making one entry of a block of tokens."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu.launcher import blocks, kernel, lanes, take_turn
from headrace.kernels.gpu.slices import read_span
from headrace.kernels.operands import CompressedKV, NormRope, SliceTable
from headrace.kernels.reference import CompressionKernels


class CardCompression(CompressionKernels):
    def compress(
        self,
        x: Tensor,
        pooling: tuple[Tensor, Tensor] | None,
        finish: NormRope,
        spans: SliceTable,
        out: CompressedKV,
        unrotated: Tensor | None,
    ) -> None:
        size, length = out.values.shape[1], pooling[0].shape[1] if pooling else 0
        compress[blocks(spans.longest, out.block), len(spans.table)](
            x, *(pooling or (None, None)), *finish, out.values, unrotated, spans.table, length,
            out.values.stride(0), out.block, x.shape[1] // 2, size, lanes(size), len(finish.frequencies),
        )  # fmt: skip


@triton.jit
def recent_rows(
    fresh: tensor, ring: tensor, span: tl.tuple, position: tensor, RING: constexpr, WIDTH: constexpr
) -> tensor:
    """Where a span's sequence has the tokens at these positions."""
    row, _, _, past, source, _ = span
    earlier = ring + (source * RING + position % RING) * WIDTH
    return tl.where(position < past, earlier, fresh + (row + position - past) * WIDTH)


@kernel(unaligned=["spans"])
def compress(
    fresh: tensor, ring: tensor, biases: tensor, weight: tensor, epsilon: tensor, frequencies: tensor,
    out: tensor, unrotated: tensor, spans: tensor, RING: constexpr, STRIDE: constexpr, BLOCK: constexpr,
    WIDTH: constexpr, SIZE: constexpr, LANES: constexpr, PAIRS: constexpr,
) -> None:  # fmt: skip
    """Grid: blocks that the longest span may finish, spans."""
    take_turn()
    span = read_span(spans, tl.program_id(1))
    row, count, cell, past, _, _ = span
    start, lane = (past // BLOCK + tl.program_id(0)) * BLOCK, tl.arange(0, LANES)
    if start + BLOCK > past + count:
        return
    last = (row + start + BLOCK - 1 - past) * SIZE + lane
    if ring is None:
        total = tl.load(fresh + last, lane < SIZE, 0.0).to(tl.float32)
    else:
        peak = tl.full((LANES,), float("-inf"), tl.float32)
        total, mass = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
        first = tl.maximum(start - BLOCK, 0) if WIDTH > SIZE else start
        for position in tl.range(first, start + BLOCK, loop_unroll_factor=4):
            column = lane + tl.where(position < start, 0, WIDTH - SIZE)
            token = recent_rows(fresh, ring, span, position, RING, 2 * WIDTH) + column
            logit = tl.load(token + WIDTH, lane < SIZE, 0.0).to(tl.float32)
            logit += tl.load(biases + position % BLOCK * WIDTH + column, lane < SIZE, 0.0)
            new_peak = tl.maximum(peak, logit)
            share, decay = tl.exp(logit - new_peak), tl.exp(peak - new_peak)
            total = total * decay + share * tl.load(token, lane < SIZE, 0.0)
            peak, mass = new_peak, mass * decay + share
        total /= mass
    total *= tl.rsqrt(tl.sum(total * total, 0) / SIZE + epsilon) * tl.load(weight + lane, lane < SIZE, 0.0)
    if unrotated is not None:
        tl.store(unrotated + last, total, lane < SIZE)

    pair = tl.arange(0, LANES // 2) - (SIZE // 2 - PAIRS)  # those before the rotated ones turn by nothing
    angle = start.to(tl.float32) * tl.load(frequencies + pair, (pair >= 0) & (pair < PAIRS), 0.0)
    a, b = tl.split(tl.reshape(total, (LANES // 2, 2)))
    cos, sin = tl.cos(angle), tl.sin(angle)
    tl.store(
        out + (cell + start) * STRIDE + lane, tl.interleave(a * cos - b * sin, a * sin + b * cos), lane < SIZE
    )
