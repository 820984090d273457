"""The causal convolution that comes before a recurrent rule."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.elementwise import silu
from headrace.kernels.gpu.launcher import blocks, kernel, lanes, take_turn
from headrace.kernels.gpu.slices import crews, own_spans, read_span
from headrace.kernels.operands import SliceTable
from headrace.kernels.reference import RecurrentKernels

L2_NORM_EPSILON = tl.constexpr(operands.L2_NORM_EPSILON)


class CardConvolution(RecurrentKernels):
    def causal_conv(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        unit_heads: int,
        history: Tensor,
        spans: SliceTable,
        out: Tensor,
    ) -> None:
        taps, heads, size = weights.shape
        tile = tiles.CONVOLUTION if spans.longest > 1 else tiles.CONVOLUTION_STEP
        convolve[heads, blocks(spans.longest, tile.rows), crews(spans)](
            x, weights, bias, history, out, spans.table, spans.table.shape[0],
            heads, unit_heads, size, taps, lanes(taps - 1), tile.rows, warps=tile.warps,
        )  # fmt: skip


@triton.jit
def recall(
    inputs: tensor, before: tensor, token: tensor, count: tensor, reaches_back: tensor, WIDTH: constexpr
) -> tensor:
    """A span's tokens. Negative ones are in the history, which ends at `before`."""
    values = tl.load(inputs + token * WIDTH, (token >= 0) & (token < count), 0.0).to(tl.float32)
    if reaches_back:
        values += tl.load(before + token * WIDTH, token < 0, 0.0)
    return values


@kernel(varying=["span_count"], unaligned=["spans"])
def convolve(
    x: tensor, weights: tensor, bias: tensor, history: tensor, out: tensor, spans: tensor, span_count: tensor,
    HEADS: constexpr, UNIT_HEADS: constexpr, SIZE: constexpr,
    TAPS: constexpr, TAP_LANES: constexpr, TOKENS: constexpr,
) -> None:  # fmt: skip
    """Grid: heads, tiles of the longest span, crews. Only the first tile reaches back into the history."""
    take_turn()
    WIDTH: constexpr = HEADS * SIZE
    head, tile = tl.program_id(0), tl.program_id(1)
    channel = head * SIZE + tl.arange(0, SIZE)[None, :]
    token = tile * TOKENS + tl.arange(0, TOKENS)[:, None]
    earliest, stop = own_spans(spans, span_count)
    for index in range(earliest, stop):
        row, count, _, past, source, target = read_span(spans, index)
        inputs, before = x + row * WIDTH + channel, history + (source + 1) * (TAPS - 1) * WIDTH + channel
        if tile * TOKENS < count:
            total = tl.zeros((TOKENS, SIZE), tl.float32)
            for tap in tl.static_range(TAPS):
                values = recall(
                    inputs, before, token + tap - (TAPS - 1), count, (tile == 0) & (past > 0), WIDTH
                )
                total += values * tl.load(weights + tap * WIDTH + channel)
            if bias is not None:
                total += tl.load(bias + channel)
            total = silu(total)
            if head < UNIT_HEADS:
                total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + L2_NORM_EPSILON)
            tl.store(out + (row + token) * WIDTH + channel, total, token < count)
        if tile == 0:
            slot = tl.arange(0, TAP_LANES)[:, None]
            kept = recall(inputs, before, count + slot - (TAPS - 1), count, past > 0, WIDTH)
            tl.debug_barrier()
            tl.store(history + (target * (TAPS - 1) + slot) * WIDTH + channel, kept, slot < TAPS - 1)
            tl.debug_barrier()
