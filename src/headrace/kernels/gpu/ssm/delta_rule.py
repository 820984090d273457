"""The gated delta rule: a token at a time for decode, and a chunk at a time for prompts."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.launcher import blocks, kernel, take_turn
from headrace.kernels.gpu.slices import crews, own_spans, read_span
from headrace.kernels.gpu.ssm.mamba2 import CHUNK, decay_between, log_decay, softplus
from headrace.kernels.gpu.tiles import GpuSpec
from headrace.kernels.operands import Decay, SliceTable
from headrace.kernels.reference import RecurrentKernels

CHUNK_BITS = tl.constexpr(operands.SSM_CHUNK.bit_length() - 1)


class CardDeltaRule(RecurrentKernels):
    gpu: GpuSpec

    def delta_rule(
        self,
        qkv: Tensor,
        beta: Tensor,
        decay: Decay,
        grouped: bool,
        states: Tensor,
        spans: SliceTable,
        notes: tuple[Tensor, Tensor],
        out: Tensor,
    ) -> None:
        (_, heads, size), count = out.shape, spans.table.shape[0]
        shape = (qkv.shape[1] - heads) // 2, heads, grouped, size
        inputs: tuple[Tensor, ...]
        if spans.longest <= tiles.MOST_DELTA_STEPS:
            rule, inputs, tile = delta_steps, (beta, *decay), tiles.DELTA_STEPS
        else:
            rule, inputs, tile = delta_chunks, notes, tiles.DELTA_CHUNKS[self.gpu.hopper]
            delta_solve[heads, blocks(spans.longest, operands.SSM_CHUNK), count](
                qkv, beta, *decay, *notes, spans.table, *shape
            )
        values = min(tile.rows, size)
        rule[size // values, heads, crews(spans)](
            qkv,
            *inputs,
            states,
            out,
            spans.table,
            count,
            *shape,
            values,
            warps=tile.warps,
            stages=tile.stages,
        )


@triton.jit
def key_head(head: tensor, KEY_HEADS: constexpr, HEADS: constexpr, GROUPED: constexpr) -> tensor:
    return head // (HEADS // KEY_HEADS) if GROUPED else head % KEY_HEADS


@kernel(varying=["span_count"], unaligned=["spans"])
def delta_steps(
    qkv: tensor, betas: tensor, alphas: tensor, biases: tensor, rates: tensor,
    states: tensor, out: tensor, spans: tensor, span_count: tensor,
    KEY_HEADS: constexpr, HEADS: constexpr, GROUPED: constexpr, SIZE: constexpr, VALUES: constexpr,
) -> None:  # fmt: skip
    """The delta rule, a token at a time. Grid: blocks of a head's values, heads, crews."""
    take_turn()
    WIDTH: constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    head = tl.program_id(1)
    value, lane = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None], tl.arange(0, SIZE)[None, :]
    queries = qkv + key_head(head, KEY_HEADS, HEADS, GROUPED) * SIZE + lane
    values = qkv + (2 * KEY_HEADS + head) * SIZE + value
    states += (head * SIZE + value) * SIZE + lane
    bias, rate = tl.load(biases + head), tl.load(rates + head)
    earliest, stop = own_spans(spans, span_count)
    for index in range(earliest, stop):
        first, count, _, past, source, target = read_span(spans, index)
        state = tl.load(states + source * HEADS * SIZE * SIZE, past > 0, 0.0)
        for token in range(count):
            row = first + token
            q = tl.load(queries + row * WIDTH).to(tl.float32)
            k = tl.load(queries + row * WIDTH + KEY_HEADS * SIZE).to(tl.float32)
            state *= tl.exp(log_decay(softplus(tl.load(alphas + row * HEADS + head) + bias), rate))
            miss = tl.load(values + row * WIDTH).to(tl.float32) - tl.sum(state * k, 1, keep_dims=True)
            state += miss * tl.sigmoid(tl.load(betas + row * HEADS + head)) * k
            answer = tl.sum(state * q, 1, keep_dims=True) * SIZE**-0.5
            tl.store(out + (row * HEADS + head) * SIZE + value, answer)
        tl.debug_barrier()
        tl.store(states + target * HEADS * SIZE * SIZE, state)
        tl.debug_barrier()


@triton.jit
def inverted(triangle: tensor) -> tensor:
    """(1 + A)^-1 for a lower triangle A, whose diagonal does not count, by diagonal blocks of doubling size.

    Every partial result is part of the inverse, and so is small; a series in A would pass 1e17 on a run of
    equal keys.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -triangle.to(tl.float32), 0.0))
    for level in range(1, CHUNK_BITS):
        known = inverse.to(triangle.dtype)
        corners = tl.where((i ^ j) >> level == 1, -triangle, tl.zeros_like(triangle))
        inverse = tl.dot(tl.dot(known, corners).to(triangle.dtype), known, inverse)
    return inverse


@kernel(unaligned=["spans"])
def delta_solve(
    qkv: tensor, betas: tensor, alphas: tensor, biases: tensor, rates: tensor,
    couplings: tensor, log_decays: tensor, spans: tensor,
    KEY_HEADS: constexpr, HEADS: constexpr, GROUPED: constexpr, SIZE: constexpr,
) -> None:  # fmt: skip
    """All that a chunk needs but the state. Grid: heads, chunks of the longest span, spans.

    A token's write changes what each later key recalls. With that as a strictly lower triangle A, the writes
    are (1 + A)^-1 beta times what the keys miss in the state that the chunk began with.
    """
    take_turn()
    WIDTH: constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    head, start = tl.program_id(0), tl.program_id(1) * CHUNK
    first, count, _, _, _, _ = read_span(spans, tl.program_id(2))
    if start >= count:
        return
    token = tl.arange(0, CHUNK)
    i, j, inside = token[:, None], token[None, :], start + token < count
    gate = (first + start + token) * HEADS + head
    beta = tl.sigmoid(tl.load(betas + gate, inside, 0.0))
    step = softplus(tl.load(alphas + gate, inside, 0.0) + tl.load(biases + head))
    so_far = tl.cumsum(log_decay(step, tl.load(rates + head)), 0)
    tl.store(log_decays + gate, so_far, inside)
    decay = decay_between(so_far)

    queries = qkv + (first + start) * WIDTH + key_head(head, KEY_HEADS, HEADS, GROUPED) * SIZE
    offsets = i * WIDTH + tl.arange(0, SIZE)[None, :]
    q = tl.load(queries + offsets, inside[:, None], 0.0)
    k = tl.load(queries + KEY_HEADS * SIZE + offsets, inside[:, None], 0.0)
    couplings += gate[:, None] * 2 * CHUNK + j
    tl.store(couplings + CHUNK, tl.dot(q, tl.trans(k)) * decay, inside[:, None])
    triangle = (tl.dot(k, tl.trans(k)) * decay * beta[:, None]).to(k.dtype)
    tl.store(couplings, inverted(triangle) * beta[None, :], inside[:, None])


@kernel(varying=["span_count"], unaligned=["spans"])
def delta_chunks(
    qkv: tensor, couplings: tensor, log_decays: tensor,
    states: tensor, out: tensor, spans: tensor, span_count: tensor,
    KEY_HEADS: constexpr, HEADS: constexpr, GROUPED: constexpr, SIZE: constexpr, VALUES: constexpr,
) -> None:  # fmt: skip
    """The delta rule, a chunk at a time, after `delta_solve`. Grid: blocks of a head's values, heads, crews.

    Tiles are [VALUES, tokens], so all that depends on the state is a left operand, and stays in registers.
    """
    take_turn()
    WIDTH: constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    head = tl.program_id(1)
    value, lane = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None], tl.arange(0, SIZE)[None, :]
    token = tl.arange(0, CHUNK)
    i, j = token[:, None], token[None, :]
    queries = qkv + key_head(head, KEY_HEADS, HEADS, GROUPED) * SIZE
    values = qkv + (2 * KEY_HEADS + head) * SIZE
    own = (head * SIZE + value) * SIZE + lane
    earliest, stop = own_spans(spans, span_count)
    for index in range(earliest, stop):
        first, count, _, past, source, target = read_span(spans, index)
        state = tl.load(states + source * HEADS * SIZE * SIZE + own, past > 0, 0.0)
        for start in range(0, count, CHUNK):
            row, left = first + start, count - start
            gate = row * HEADS + head
            q = tl.load(queries + row * WIDTH + (i * WIDTH + lane), i < left, 0.0)
            k = tl.load(queries + row * WIDTH + KEY_HEADS * SIZE + (i * WIDTH + lane), i < left, 0.0)
            v = tl.load(values + row * WIDTH + (j * WIDTH + value), j < left, 0.0)
            coupling = couplings + gate * 2 * CHUNK + (i * HEADS * 2 * CHUNK + j)
            solution, reads = tl.load(coupling, i < left, 0.0), tl.load(coupling + CHUNK, i < left, 0.0)
            so_far = tl.load(log_decays + gate + tl.minimum(token, left - 1) * HEADS)
            whole = tl.load(log_decays + gate + (tl.minimum(CHUNK, left) - 1) * HEADS)

            before, decay = state.to(k.dtype), tl.exp(so_far)[None, :]
            misses = v.to(tl.float32) - tl.dot(before, tl.trans(k)) * decay
            writes = tl.dot(misses.to(k.dtype), tl.trans(solution))
            answers = tl.dot(writes.to(k.dtype), tl.trans(reads), tl.dot(before, tl.trans(q)) * decay)
            tl.store(out + gate * SIZE + (j * HEADS * SIZE + value), answers * SIZE**-0.5, j < left)
            state = tl.dot((writes * tl.exp(whole - so_far)[None, :]).to(k.dtype), k, state * tl.exp(whole))
        tl.debug_barrier()
        tl.store(states + target * HEADS * SIZE * SIZE + own, state)
        tl.debug_barrier()
