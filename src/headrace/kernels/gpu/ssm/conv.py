"""The causal convolution that precedes a recurrent layer."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.elementwise import silu
from headrace.kernels.gpu.indexing import load_first_state, load_slice, sequence_programs, slice_range
from headrace.kernels.gpu.launcher import cdiv, kernel, next_pow2, pdl_wait
from headrace.kernels.operands import SliceTable

L2_NORM_EPSILON = tl.constexpr(operands.L2_NORM_EPSILON)


def causal_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    l2_heads: int,
    history: Tensor,
    slices: SliceTable,
    out: Tensor,
    silu: bool = True,
) -> None:
    taps, heads, size = weights.shape
    arguments = x, weights, bias, history, out, slices.table, len(slices.table), heads, l2_heads, size, taps
    if slices.longest <= operands.MAX_GEMV_TOKENS:
        conv_update_kernel[heads, 1, sequence_programs(slices)](*arguments, silu, warps=max(1, size // 512))
    else:
        tile = tiles.CONVOLUTION
        causal_conv_kernel[heads, cdiv(slices.longest, tile.rows)](
            *arguments, silu, next_pow2(taps - 1), tile.rows, tile.step, warps=tile.warps
        )


@triton.jit
def activate(total: tensor, bias: tensor, channel: tensor, normalize: tensor, SILU: constexpr) -> tensor:
    """Adds the bias to a head's sums [tokens, size], and perhaps applies SiLU and the L2 norm."""
    if bias is not None:
        total += tl.load(bias + channel)
    if SILU:
        total = silu(total)
    if normalize:
        total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + L2_NORM_EPSILON)
    return total


@kernel(varying=["slice_count"], unaligned=["slices"])
def conv_update_kernel(
    x: tensor, weights: tensor, bias: tensor, history: tensor, out: tensor, slices: tensor,
    slice_count: tensor, HEADS: constexpr, L2_HEADS: constexpr, SIZE: constexpr, TAPS: constexpr,
    SILU: constexpr,
) -> None:  # fmt: skip
    """Token by token, with the history in registers. Grid: heads, 1, sequences."""
    WIDTH: constexpr = HEADS * SIZE
    head = tl.program_id(0)
    channel = head * SIZE + tl.arange(0, SIZE)[None, :]
    earliest, stop = slice_range(slices, slice_count)
    taps, window = (), ()
    for tap in tl.static_range(TAPS):
        taps += (tl.load(weights + tap * WIDTH + channel),)  # type: ignore[assignment]
    for tap in tl.static_range(TAPS - 1):
        at = history + tap * WIDTH + channel
        window += (load_first_state(at, slices, earliest, stop, (TAPS - 1) * WIDTH),)  # type: ignore[assignment]
    pdl_wait()
    for index in range(earliest, stop):
        first, count, _, _, _, target = load_slice(slices, index)
        for token in range(count):
            inputs = window + (tl.load(x + (first + token) * WIDTH + channel).to(tl.float32),)  # noqa: RUF005
            total, window = tl.zeros((1, SIZE), tl.float32), inputs[1:]
            for tap in tl.static_range(TAPS):
                total += inputs[tap] * taps[tap]
            total = activate(total, bias, channel, head < L2_HEADS, SILU)
            tl.store(out + (first + token) * WIDTH + channel, total)
        for tap in tl.static_range(TAPS - 1):
            tl.store(history + (target * (TAPS - 1) + tap) * WIDTH + channel, window[tap])


@triton.jit
def load_inputs(inputs: tensor, token: tensor, count: tensor, WIDTH: constexpr) -> tensor:
    return tl.load(inputs + token * WIDTH, (token >= 0) & (token < count), 0.0).to(tl.float32)


@triton.jit
def load_history(before: tensor, token: tensor, past: tensor, WIDTH: constexpr) -> tensor:
    """The tokens at negative indices, from the history that ends at `before`."""
    return tl.load(before + token * WIDTH, (token < 0) & (past > 0), 0.0)


@kernel(varying=["slice_count"], unaligned=["slices"])
def causal_conv_kernel(
    x: tensor, weights: tensor, bias: tensor, history: tensor, out: tensor, slices: tensor,
    slice_count: tensor, HEADS: constexpr, L2_HEADS: constexpr, SIZE: constexpr, TAPS: constexpr,
    SILU: constexpr, TAP_LANES: constexpr, TOKENS: constexpr, RUN: constexpr,
) -> None:  # fmt: skip
    """Grid: heads, tiles of the longest slice. Only the first tile reads the history.

    A thread takes a `RUN` of consecutive tokens, which share most of their inputs.
    """
    pdl_wait()
    WIDTH: constexpr = HEADS * SIZE
    head, tile = tl.program_id(0), tl.program_id(1)
    channel = head * SIZE + tl.arange(0, SIZE)[None, :]
    first = tile * TOKENS + tl.arange(0, TOKENS // RUN)[:, None] * RUN
    for index in range(slice_count):
        row, count, _, past, source, target = load_slice(slices, index)
        inputs, before = x + row * WIDTH + channel, history + (source + 1) * (TAPS - 1) * WIDTH + channel
        if tile * TOKENS < count:
            taps, window = (), ()
            for tap in tl.static_range(TAPS):
                taps += (tl.load(weights + tap * WIDTH + channel),)  # type: ignore[assignment]
            for step in tl.static_range(1 - TAPS, RUN):
                values = load_inputs(inputs, first + step, count, WIDTH)
                if step < 0:
                    values += load_history(before, first + step, past, WIDTH)
                window += (values,)  # type: ignore[assignment]
            for step in tl.static_range(RUN):
                total = tl.zeros((TOKENS // RUN, SIZE), tl.float32)
                for tap in tl.static_range(TAPS):
                    total += window[step + tap] * taps[tap]
                total = activate(total, bias, channel, head < L2_HEADS, SILU)
                tl.store(out + (row + first + step) * WIDTH + channel, total, first + step < count)
        if tile == 0:
            entry = tl.arange(0, TAP_LANES)[:, None]
            last = count + entry - (TAPS - 1)
            kept = load_inputs(inputs, last, count, WIDTH) + load_history(before, last, past, WIDTH)
            tl.debug_barrier()
            tl.store(history + (target * (TAPS - 1) + entry) * WIDTH + channel, kept, entry < TAPS - 1)
            tl.debug_barrier()
