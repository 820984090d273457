"""Mamba-2's selective scan: recurrent or chunked."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.elementwise import softplus
from headrace.kernels.gpu.indexing import load_first_state, load_slice, sequence_programs, slice_range
from headrace.kernels.gpu.launcher import cdiv, kernel, next_pow2, pdl_wait
from headrace.kernels.operands import Decay, SliceTable

CHUNK = tl.constexpr(operands.SSM_CHUNK)

# A decay of e^-32 already erases a float32. A stronger one would only cost the cumulative sums precision.
MIN_LOG_DECAY = tl.constexpr(-32.0)


def scan(xbc: Tensor, decay: Decay, skip: Tensor, states: Tensor, slices: SliceTable, out: Tensor) -> None:
    _, heads, size, state_size = states.shape
    groups = (xbc.shape[1] - heads * size) // (2 * state_size)
    if slices.longest <= operands.MAX_GEMV_TOKENS:
        rule, tile = scan_recurrent_kernel, tiles.DELTA_STEPS
        values = math.gcd(size, tile.rows)
    else:
        rule, tile = scan_chunked_kernel, tiles.SCAN
        values = min(tile.rows, max(16, next_pow2(size)))
    rule[cdiv(size, values), heads, sequence_programs(slices)](
        xbc, *decay, skip, states, out, slices.table, slices.table.shape[0],
        heads, size, groups, state_size, values, warps=tile.warps, stages=tile.stages,
    )  # fmt: skip


@triton.jit
def log_decay(dt: tensor, rate: tensor) -> tensor:
    return tl.maximum(rate * dt, MIN_LOG_DECAY)


@triton.jit
def decay_between(cumsum: tensor) -> tensor:
    """The decay from each token to each later one, [reader, writer], from the cumulative log decay."""
    token = tl.arange(0, CHUNK)
    return tl.exp(
        tl.where(token[:, None] >= token[None, :], cumsum[:, None] - cumsum[None, :], float("-inf"))
    )


@kernel(varying=["slice_count"], unaligned=["slices"])
def scan_recurrent_kernel(
    xbc: tensor, logits: tensor, biases: tensor, rates: tensor, skips: tensor,
    states: tensor, out: tensor, slices: tensor, slice_count: tensor,
    HEADS: constexpr, SIZE: constexpr, GROUPS: constexpr, STATE: constexpr, VALUES: constexpr,
) -> None:  # fmt: skip
    """Token by token. Grid: blocks of a head's values, heads, sequences."""
    WIDTH: constexpr = HEADS * SIZE + 2 * GROUPS * STATE
    head, lane = tl.program_id(1), tl.arange(0, STATE)[None, :]
    value = head * SIZE + tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None]
    states, b_columns = states + value * STATE + lane, HEADS * SIZE + head // (HEADS // GROUPS) * STATE + lane
    bias, rate, skip = tl.load(biases + head), tl.load(rates + head), tl.load(skips + head)
    earliest, stop = slice_range(slices, slice_count)
    state = load_first_state(states, slices, earliest, stop, HEADS * SIZE * STATE)
    pdl_wait()
    for index in range(earliest, stop):
        first, count, _, _, _, target = load_slice(slices, index)
        for token in range(count):
            row = first + token
            x = tl.load(xbc + row * WIDTH + value).to(tl.float32)
            b = tl.load(xbc + row * WIDTH + b_columns).to(tl.float32)
            c = tl.load(xbc + row * WIDTH + b_columns + GROUPS * STATE).to(tl.float32)
            dt = softplus(tl.load(logits + row * HEADS + head) + bias)
            state = state * tl.exp(log_decay(dt, rate)) + x * dt * b
            tl.store(out + row * HEADS * SIZE + value, tl.sum(state * c, 1, keep_dims=True) + skip * x)
        tl.store(states + target * HEADS * SIZE * STATE, state)


@kernel(varying=["slice_count"], unaligned=["slices"])
def scan_chunked_kernel(
    xbc: tensor, logits: tensor, biases: tensor, rates: tensor, skips: tensor,
    states: tensor, out: tensor, slices: tensor, slice_count: tensor,
    HEADS: constexpr, SIZE: constexpr, GROUPS: constexpr, STATE: constexpr, VALUES: constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of a head's values, heads, sequences.

    The state is unbounded, so dot products with it take float32 operands, whose range tensor cores preserve.
    """
    WIDTH: constexpr = HEADS * SIZE + 2 * GROUPS * STATE
    head, token, lane = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, STATE)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    offsets = (head * SIZE + value[None, :]) * STATE + lane[:, None]  # the state is held [STATE, VALUES]
    b_columns = HEADS * SIZE + head // (HEADS // GROUPS) * STATE + lane[None, :]
    bias, rate, skip = tl.load(biases + head), tl.load(rates + head), tl.load(skips + head)
    earliest, stop = slice_range(slices, slice_count)
    for index in range(earliest, stop):
        first, count, _, past, source, target = load_slice(slices, index)
        state = tl.load(
            states + source * HEADS * SIZE * STATE + offsets, (value[None, :] < SIZE) & (past > 0), 0.0
        )
        for start in range(0, count, CHUNK):
            row, inside = first + start + token, start + token < count
            inputs, valid = xbc + row[:, None] * WIDTH, inside[:, None] & (value[None, :] < SIZE)
            x = tl.load(inputs + head * SIZE + value[None, :], valid, 0.0).to(tl.float32)
            b = tl.load(inputs + b_columns, inside[:, None], 0.0)
            c = tl.load(inputs + b_columns + GROUPS * STATE, inside[:, None], 0.0)
            dt = tl.where(inside, softplus(tl.load(logits + row * HEADS + head, inside, 0.0) + bias), 0.0)
            cumsum = tl.cumsum(log_decay(dt, rate), 0)
            chunk_decay, writes = tl.min(cumsum, 0), x * dt[:, None]

            outputs = tl.dot(c.to(tl.float32), state) * tl.exp(cumsum)[:, None]
            outputs = tl.dot(tl.dot(c, tl.trans(b)) * decay_between(cumsum), writes, outputs)
            tl.store(out + (row[:, None] * HEADS + head) * SIZE + value[None, :], outputs + skip * x, valid)
            decayed = writes * tl.exp(chunk_decay - cumsum)[:, None]
            state = tl.dot(tl.trans(b).to(tl.float32), decayed, state * tl.exp(chunk_decay))
        tl.debug_barrier()
        tl.store(states + target * HEADS * SIZE * STATE + offsets, state, value[None, :] < SIZE)
        tl.debug_barrier()
