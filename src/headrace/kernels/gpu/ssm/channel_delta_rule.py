"""The delta rule with a decay for each channel. Its steps are those of the one in `delta.py`."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.launcher import blocks, kernel, take_turn
from headrace.kernels.gpu.slices import crews, own_spans, read_span
from headrace.kernels.gpu.ssm.delta_rule import CHUNK_BITS, inverted
from headrace.kernels.gpu.ssm.mamba2 import CHUNK
from headrace.kernels.gpu.tiles import GpuSpec, Tile
from headrace.kernels.operands import ChannelDecay, SliceTable
from headrace.kernels.reference import RecurrentKernels

CHUNKS = {
    True: Tile(64, operands.SSM_CHUNK, 4, 2),
    False: Tile(32, operands.SSM_CHUNK, 4, 2),
}  # by Hopper or not
SLAB = 32  # channels whose decays registers hold


class CardChannelDeltaRule(RecurrentKernels):
    gpu: GpuSpec

    def channel_delta_rule(
        self,
        qkv: Tensor,
        beta: Tensor,
        decay: ChannelDecay,
        states: Tensor,
        spans: SliceTable,
        notes: tuple[Tensor, Tensor],
        out: Tensor,
    ) -> None:
        (_, heads, size), count = out.shape, len(spans.table)
        inputs: tuple[Tensor | float, ...]
        if spans.longest <= tiles.MOST_DELTA_STEPS:
            rule, inputs, tile = channel_steps, (beta, *decay), tiles.DELTA_STEPS
        else:
            rule, inputs, tile = channel_chunks, (*notes, decay.logits), CHUNKS[self.gpu.hopper]
            channel_solve[heads, blocks(spans.longest, operands.SSM_CHUNK), count](
                qkv, beta, *decay, *notes, spans.table, heads, size, min(size, SLAB), stages=1
            )
        values = min(tile.rows, size)
        rule[size // values, heads, crews(spans)](
            qkv, *inputs, states, out, spans.table, count, heads, size, values,
            warps=tile.warps, stages=tile.stages,
        )  # fmt: skip


@triton.jit
def log_decay(logit: tensor, bias: tensor, rate: tensor, floor: tensor) -> tensor:
    return floor * tl.sigmoid(-rate * (logit + bias))


@kernel(varying=["span_count"], unaligned=["spans"])
def channel_steps(
    qkv: tensor, betas: tensor, logits: tensor, biases: tensor, rates: tensor, floor: tensor,
    states: tensor, out: tensor, spans: tensor, span_count: tensor,
    HEADS: constexpr, SIZE: constexpr, VALUES: constexpr,
) -> None:  # fmt: skip
    """A token at a time. Grid: blocks of a head's values, heads, crews."""
    take_turn()
    WIDTH: constexpr = HEADS * SIZE
    head = tl.program_id(1)
    value = head * SIZE + tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None]
    lane = tl.arange(0, SIZE)[None, :]
    states, channel = states + value * SIZE + lane, head * SIZE + lane
    bias, rate = tl.load(biases + channel), tl.load(rates + head)
    earliest, stop = own_spans(spans, span_count)
    for index in range(earliest, stop):
        first, count, _, past, source, target = read_span(spans, index)
        state = tl.load(states + source * WIDTH * SIZE, past > 0, 0.0)
        for token in range(count):
            row = first + token
            q = tl.load(qkv + 3 * row * WIDTH + channel).to(tl.float32)
            k = tl.load(qkv + (3 * row + 1) * WIDTH + channel).to(tl.float32)
            state *= tl.exp(log_decay(tl.load(logits + row * WIDTH + channel), bias, rate, floor))
            miss = tl.load(qkv + (3 * row + 2) * WIDTH + value) - tl.sum(state * k, 1, keep_dims=True)
            state += miss * tl.sigmoid(tl.load(betas + row * HEADS + head)) * k
            tl.store(out + row * WIDTH + value, tl.sum(state * q, 1, keep_dims=True) * SIZE**-0.5)
        tl.debug_barrier()
        tl.store(states + target * WIDTH * SIZE, state)
        tl.debug_barrier()


@kernel(unaligned=["spans"])
def channel_solve(
    qkv: tensor, betas: tensor, logits: tensor, biases: tensor, rates: tensor, floor: tensor,
    couplings: tensor, lasting_keys: tensor, spans: tensor,
    HEADS: constexpr, SIZE: constexpr, SLAB: constexpr,
) -> None:  # fmt: skip
    """All that a chunk needs but the state. Grid: heads, chunks of the longest span, spans.

    The decay between two tokens must go into the factors of their product, and neither may grow. So the
    chunk is halved again and again, and a pair on both sides of a middle is decayed to it and from it.
    The logits become the decay since the chunk's start, and queries and keys are shrunk by it.
    """
    take_turn()
    WIDTH: constexpr = HEADS * SIZE
    head, start = tl.program_id(0), tl.program_id(1) * CHUNK
    first, count, _, _, _, _ = read_span(spans, tl.program_id(2))
    if start >= count:
        return
    i, j, row = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], first + start
    last, rate = tl.minimum(count - start, CHUNK) - 1, tl.load(rates + head)
    qkv, logits, lasting_keys = qkv + 3 * row * WIDTH, logits + row * WIDTH, lasting_keys + row * WIDTH
    reads, triangle = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for slab in range(0, SIZE, SLAB):
        channel = head * SIZE + slab + tl.arange(0, SLAB)[None, :]
        own, queries = i * WIDTH + channel, qkv + (3 * i * WIDTH + channel)
        steps = log_decay(tl.load(logits + own, i <= last, 0.0), tl.load(biases + channel), rate, floor)
        so_far = tl.cumsum(tl.where(i <= last, steps, 0.0), 0)
        q, k = tl.load(queries, i <= last, 0.0), tl.load(queries + WIDTH, i <= last, 0.0)
        tl.debug_barrier()
        tl.store(logits + own, so_far, i <= last)
        tl.debug_barrier()
        reads += tl.where(i == j, tl.dot(q, tl.trans(k)), 0.0)
        for level in range(CHUNK_BITS):
            middle = tl.minimum((i >> level | 1) << level, last + 1) - 1
            shrink = tl.exp(-tl.abs(so_far - tl.load(logits + (middle * WIDTH + channel))))
            shrunk, across = (k * shrink).to(k.dtype), ((i ^ j) >> level == 1) & (i > j)
            reads += tl.where(across, tl.dot((q * shrink).to(k.dtype), tl.trans(shrunk)), 0.0)
            triangle += tl.where(across, tl.dot(shrunk, tl.trans(shrunk)), 0.0)
        tl.store(lasting_keys + own, k * tl.exp(tl.load(logits + last * WIDTH + channel) - so_far), i <= last)
        tl.store(queries, q * tl.exp(so_far), i <= last)
        tl.store(queries + WIDTH, k * tl.exp(so_far), i <= last)
    token = tl.arange(0, CHUNK)
    beta = tl.sigmoid(tl.load(betas + (row + token) * HEADS + head, token <= last, 0.0))
    couplings += ((row + i) * HEADS + head) * 2 * CHUNK + j
    tl.store(couplings + CHUNK, reads, i <= last)
    tl.store(
        couplings, inverted((triangle * beta[:, None]).to(qkv.dtype.element_ty)) * beta[None, :], i <= last
    )


@kernel(varying=["span_count"], unaligned=["spans"])
def channel_chunks(
    qkv: tensor, couplings: tensor, lasting_keys: tensor, log_decays: tensor,
    states: tensor, out: tensor, spans: tensor, span_count: tensor,
    HEADS: constexpr, SIZE: constexpr, VALUES: constexpr,
) -> None:  # fmt: skip
    """A chunk at a time, after `channel_solve`. Grid: blocks of a head's values, heads, crews."""
    take_turn()
    WIDTH: constexpr = HEADS * SIZE
    head = tl.program_id(1)
    value = head * SIZE + tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None]
    i, j, lane = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], tl.arange(0, SIZE)[None, :]
    own, channel = value * SIZE + lane, head * SIZE + lane
    earliest, stop = own_spans(spans, span_count)
    for index in range(earliest, stop):
        first, count, _, past, source, target = read_span(spans, index)
        state = tl.load(states + source * WIDTH * SIZE + own, past > 0, 0.0)
        for start in range(0, count, CHUNK):
            row, left = first + start, count - start
            q = tl.load(qkv + 3 * row * WIDTH + (3 * i * WIDTH + channel), i < left, 0.0)
            k = tl.load(qkv + (3 * row + 1) * WIDTH + (3 * i * WIDTH + channel), i < left, 0.0)
            v = tl.load(qkv + (3 * row + 2) * WIDTH + (3 * j * WIDTH + value), j < left, 0.0)
            lasting = tl.load(lasting_keys + row * WIDTH + (i * WIDTH + channel), i < left, 0.0)
            coupling = couplings + (row * HEADS + head) * 2 * CHUNK + (i * HEADS * 2 * CHUNK + j)
            solution, reads = tl.load(coupling, i < left, 0.0), tl.load(coupling + CHUNK, i < left, 0.0)
            whole = tl.load(log_decays + (row + tl.minimum(CHUNK, left) - 1) * WIDTH + channel)

            before = state.to(k.dtype)
            misses = v.to(tl.float32) - tl.dot(before, tl.trans(k))
            writes = tl.dot(misses.to(k.dtype), tl.trans(solution)).to(k.dtype)
            answers = tl.dot(writes, tl.trans(reads), tl.dot(before, tl.trans(q)))
            tl.store(out + row * WIDTH + (j * WIDTH + value), answers * SIZE**-0.5, j < left)
            state = tl.dot(writes, lasting, state * tl.exp(whole))
        tl.debug_barrier()
        tl.store(states + target * WIDTH * SIZE + own, state)
        tl.debug_barrier()
