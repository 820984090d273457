"""Mamba-2, a chunk at a time."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.launcher import blocks, kernel, lanes
from headrace.kernels.gpu.slices import crews, own_spans, read_span
from headrace.kernels.operands import Decay, SliceTable
from headrace.kernels.reference import RecurrentKernels

CHUNK = tl.constexpr(operands.SSM_CHUNK)

# A decay of e^-32 erases a float32. A harsher one would only cost the sums of logarithms their digits.
LEAST_LOG_DECAY = tl.constexpr(-32.0)


class CardScan(RecurrentKernels):
    def scan(
        self, xbc: Tensor, decay: Decay, skip: Tensor, states: Tensor, spans: SliceTable, out: Tensor
    ) -> None:
        (_, heads, size, state_size), tile = states.shape, tiles.SCAN
        groups, values = (
            (xbc.shape[1] - heads * size) // (2 * state_size),
            min(tile.rows, max(16, lanes(size))),
        )
        scan[blocks(size, values), heads, crews(spans)](
            xbc, *decay, skip, states, out, spans.table, spans.table.shape[0],
            heads, size, groups, state_size, values, warps=tile.warps, stages=tile.stages,
        )  # fmt: skip


@triton.jit
def softplus(x: tensor) -> tensor:
    """The series keeps the digits that 1 + small would lose."""
    small = tl.exp(-tl.abs(x))
    tail = tl.where(small < 1 / 128, small * (1 - small * (1 / 2 - small / 3)), tl.log(1 + small))
    return tl.where(x < 0, 0.0, x) + tail


@triton.jit
def log_decay(step: tensor, rate: tensor) -> tensor:
    return tl.maximum(rate * step, LEAST_LOG_DECAY)


@triton.jit
def decay_between(so_far: tensor) -> tensor:
    """[reader, writer]: what is left of each token's write, from the running sum of log decays."""
    token = tl.arange(0, CHUNK)
    return tl.exp(
        tl.where(token[:, None] >= token[None, :], so_far[:, None] - so_far[None, :], float("-inf"))
    )


@kernel(varying=["span_count"], unaligned=["spans"])
def scan(
    xbc: tensor, logits: tensor, biases: tensor, rates: tensor, skips: tensor,
    states: tensor, out: tensor, spans: tensor, span_count: tensor,
    HEADS: constexpr, SIZE: constexpr, GROUPS: constexpr, STATE: constexpr, VALUES: constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of a head's values, heads, crews.

    Nothing bounds the state, so products with it take float32 operands, whose exponents tensor cores keep.
    """
    WIDTH: constexpr = HEADS * SIZE + 2 * GROUPS * STATE
    head, token, lane = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, STATE)
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    own = (head * SIZE + value[None, :]) * STATE + lane[:, None]  # the state is held [STATE, VALUES]
    b_columns = HEADS * SIZE + head // (HEADS // GROUPS) * STATE + lane[None, :]
    bias, rate, skip = tl.load(biases + head), tl.load(rates + head), tl.load(skips + head)
    earliest, stop = own_spans(spans, span_count)
    for index in range(earliest, stop):
        first, count, _, past, source, target = read_span(spans, index)
        state = tl.load(
            states + source * HEADS * SIZE * STATE + own, (value[None, :] < SIZE) & (past > 0), 0.0
        )
        for start in range(0, count, CHUNK):
            row, inside = first + start + token, start + token < count
            inputs, real = xbc + row[:, None] * WIDTH, inside[:, None] & (value[None, :] < SIZE)
            x = tl.load(inputs + head * SIZE + value[None, :], real, 0.0).to(tl.float32)
            b = tl.load(inputs + b_columns, inside[:, None], 0.0)
            c = tl.load(inputs + b_columns + GROUPS * STATE, inside[:, None], 0.0)
            step = tl.where(inside, softplus(tl.load(logits + row * HEADS + head, inside, 0.0) + bias), 0.0)
            so_far = tl.cumsum(log_decay(step, rate), 0)
            whole, writes = tl.min(so_far, 0), x * step[:, None]

            answers = tl.dot(c.to(tl.float32), state) * tl.exp(so_far)[:, None]
            answers = tl.dot(tl.dot(c, tl.trans(b)) * decay_between(so_far), writes, answers)
            tl.store(out + (row[:, None] * HEADS + head) * SIZE + value[None, :], answers + skip * x, real)
            lasting = writes * tl.exp(whole - so_far)[:, None]
            state = tl.dot(tl.trans(b).to(tl.float32), lasting, state * tl.exp(whole))
        tl.debug_barrier()
        tl.store(states + target * HEADS * SIZE * STATE + own, state, value[None, :] < SIZE)
        tl.debug_barrier()
