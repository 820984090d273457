"""Weights times 1, 4 or 8 tokens, in float32. Each token gets the bits that it would get alone.

These run out of instructions before they run out of bandwidth. So a thread takes the same run of several
rows, reads that run's inputs for itself, and keeps its own sums to the end: it waits for no other thread.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.extra.cuda import num_threads

from headrace.kernels.gpu.dequantize import decode, in_order, level_of, runs_of, terms_of
from headrace.kernels.gpu.launcher import INTERPRETED


@triton.jit
def eight_inputs(at: tensor, inside: tensor) -> tensor:
    return tl.load(tl.multiple_of(at[:, None], [16, 16]) + tl.arange(0, 8)[None, :], inside[:, None], 0.0)


@triton.jit
def run_inputs(inputs: tensor, start: tensor, ROWS: constexpr, WIDTH: constexpr, STEP: constexpr) -> tensor:
    """[ROWS x runs, 2, 16]: a token's inputs, which are aligned to 16 bytes. Past the `WIDTH`, zeros."""
    UNITS: constexpr = ROWS * STEP // 32
    THREADS: constexpr = UNITS if INTERPRETED else min(UNITS, max(STEP // 32, num_threads()))
    run = start // 32 + tl.arange(0, THREADS) % (STEP // 32)
    at, inside = inputs + run * 32, (run < WIDTH // 32) | (WIDTH % STEP == 0)
    a, b = eight_inputs(at, inside), eight_inputs(at + 8, inside)
    c, d = eight_inputs(at + 16, inside), eight_inputs(at + 24, inside)
    x = tl.reshape(tl.permute(in_order(a, b, c, d), 0, 2, 3, 1), (1, THREADS, 2, 16)).to(tl.float32)
    return tl.reshape(tl.broadcast_to(x, (UNITS // THREADS, THREADS, 2, 16)), (UNITS, 2, 16))


@triton.jit
def by_half(term: tensor) -> tensor:
    """No type's scale or minimum changes within 16 values."""
    return tl.max(tl.reshape(tl.broadcast_to(term, (term.shape[0], 8)), (term.shape[0], 2, 4)), 2)


@triton.jit
def times_runs(terms: tl.tuple, x: tensor) -> tensor:
    """Scales and minimums are applied to sums, not to each value."""
    scale, _, _, minimum = terms
    levels = in_order(level_of(terms, 0), level_of(terms, 1), level_of(terms, 2), level_of(terms, 3))
    total = by_half(scale) * tl.sum(tl.reshape(levels, x.shape) * x, 2)
    if len(tl.cast(minimum, tl.float32).shape):
        total = tl.fma(-by_half(minimum), tl.sum(x, 2), total)
    return tl.sum(total, 1)


@triton.jit
def apart(inputs: tensor) -> tl.tuple:
    """Each of 1, 2, 4 or 8 as a tensor of its own."""
    if inputs.shape[0] == 1:
        return (inputs,)
    else:
        first, second = tl.split(tl.trans(tl.reshape(inputs, (2, inputs.shape[0] // 2))))
        return apart(first) + apart(second)


@triton.jit
def times_vectors(
    starts: tensor, inputs: tensor, start: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """A step's parts of the sums: [rows, parts, tokens]."""
    ROWS: constexpr = starts.shape[0]
    tokens, sums = apart(inputs), ()
    if VALUES == 1:
        values = decode(starts, start, tl.float32, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
        for token in tl.static_range(len(tokens)):
            column = start + tl.arange(0, STEP)[None, :]
            at = tl.multiple_of(tokens[token][:, None] + column, [2, 2 if WIDTH % 8 else 16])
            x = tl.load(at, (column < WIDTH) | (WIDTH % STEP == 0), 0.0)
            sums += (tl.sum(values * x, 1),)  # type: ignore[assignment]
    else:
        rows, run = runs_of(starts, start, STEP)
        terms = terms_of(rows, run, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
        for token in tl.static_range(len(tokens)):
            x = run_inputs(tokens[token], start, ROWS, WIDTH, STEP)
            sums += (times_runs(terms, x),)  # type: ignore[assignment]
    if len(sums) == 1:
        parts = sums[0]
    elif len(sums) == 4:
        parts = in_order(*sums)
    else:
        parts = tl.join(in_order(*sums[::2]), in_order(*sums[1::2]))
    return tl.reshape(parts, (ROWS, 1 if VALUES == 1 else STEP // 32, len(sums)))
