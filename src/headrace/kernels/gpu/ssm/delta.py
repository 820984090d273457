"""The gated delta rule, with a decay for each head or for each channel: recurrent or chunked."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu import tiles
from headrace.kernels.gpu.context import GpuContext
from headrace.kernels.gpu.elementwise import softplus
from headrace.kernels.gpu.indexing import load_first_state, load_slice, sequence_programs, slice_range
from headrace.kernels.gpu.launcher import cdiv, kernel, pdl_wait
from headrace.kernels.gpu.ssm.mamba2 import CHUNK, decay_between, log_decay
from headrace.kernels.gpu.tiles import Tile
from headrace.kernels.operands import ChannelDecay, Decay, SliceTable

CHUNK_BITS = tl.constexpr(operands.SSM_CHUNK.bit_length() - 1)
# By whether the GPU is a Hopper.
CHANNEL_TILES = {True: Tile(64, operands.SSM_CHUNK, 4, 2), False: Tile(32, operands.SSM_CHUNK, 4, 2)}
CHANNELS = 32  # whose decays fit in registers at once


def delta_rule(
    ctx: GpuContext,
    qkv: Tensor,
    beta: Tensor,
    decay: Decay,
    grouped: bool,
    states: Tensor,
    slices: SliceTable,
    workspace: tuple[Tensor, Tensor],
    out: Tensor,
) -> None:
    (_, heads, size), count = out.shape, slices.table.shape[0]
    shape = (qkv.shape[1] - heads) // 2, heads, grouped, size
    inputs: tuple[Tensor, ...]
    if slices.longest <= operands.MAX_GEMV_TOKENS:
        rule, inputs, tile = delta_recurrent_kernel, (beta, *decay), tiles.DELTA_STEPS
    else:
        rule, inputs, tile = delta_chunked_kernel, workspace, tiles.DELTA_CHUNKS[ctx.gpu.hopper]
        delta_solve_kernel[heads, cdiv(slices.longest, operands.SSM_CHUNK), count](
            qkv, beta, *decay, *workspace, slices.table, *shape
        )
    values = min(tile.rows, size)
    rule[size // values, heads, sequence_programs(slices)](
        qkv, *inputs, states, out, slices.table, count, *shape, values, warps=tile.warps, stages=tile.stages
    )


def channel_delta_rule(
    ctx: GpuContext,
    qkv: Tensor,
    beta: Tensor,
    decay: ChannelDecay,
    states: Tensor,
    slices: SliceTable,
    workspace: tuple[Tensor, Tensor],
    out: Tensor,
) -> None:
    (_, heads, size), count = out.shape, len(slices.table)
    inputs: tuple[Tensor | float | None, ...]
    if slices.longest <= operands.MAX_GEMV_TOKENS:
        rule, inputs, tile = channel_recurrent_kernel, (beta, *decay), tiles.DELTA_STEPS
    else:
        rule, inputs, tile = channel_chunked_kernel, (*workspace, decay.logits), CHANNEL_TILES[ctx.gpu.hopper]
        channel_solve_kernel[heads, cdiv(slices.longest, operands.SSM_CHUNK), count](
            qkv, beta, *decay, *workspace, slices.table, heads, size, min(size, CHANNELS), stages=1
        )
    values = min(tile.rows, size)
    rule[size // values, heads, sequence_programs(slices)](
        qkv, *inputs, states, out, slices.table, count, heads, size, values,
        warps=tile.warps, stages=tile.stages,
    )  # fmt: skip


@triton.jit
def key_head(head: tensor, KEY_HEADS: constexpr, HEADS: constexpr, GROUPED: constexpr) -> tensor:
    return head // (HEADS // KEY_HEADS) if GROUPED else head % KEY_HEADS


@kernel(varying=["slice_count"], unaligned=["slices"])
def delta_recurrent_kernel(
    qkv: tensor, betas: tensor, alphas: tensor, biases: tensor, rates: tensor,
    states: tensor, out: tensor, slices: tensor, slice_count: tensor,
    KEY_HEADS: constexpr, HEADS: constexpr, GROUPED: constexpr, SIZE: constexpr, VALUES: constexpr,
) -> None:  # fmt: skip
    """The delta rule, token by token. Grid: blocks of a head's values, heads, sequences."""
    WIDTH: constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    head = tl.program_id(1)
    value, lane = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None], tl.arange(0, SIZE)[None, :]
    queries = qkv + key_head(head, KEY_HEADS, HEADS, GROUPED) * SIZE + lane
    values = qkv + (2 * KEY_HEADS + head) * SIZE + value
    states += (head * SIZE + value) * SIZE + lane
    bias, rate = tl.load(biases + head), tl.load(rates + head)
    earliest, stop = slice_range(slices, slice_count)
    state = load_first_state(states, slices, earliest, stop, HEADS * SIZE * SIZE)
    pdl_wait()
    for index in range(earliest, stop):
        first, count, _, _, _, target = load_slice(slices, index)
        for token in range(count):
            row = first + token
            q = tl.load(queries + row * WIDTH).to(tl.float32)
            k = tl.load(queries + row * WIDTH + KEY_HEADS * SIZE).to(tl.float32)
            state *= tl.exp(log_decay(softplus(tl.load(alphas + row * HEADS + head) + bias), rate))
            error = tl.load(values + row * WIDTH).to(tl.float32) - tl.sum(state * k, 1, keep_dims=True)
            state += error * tl.sigmoid(tl.load(betas + row * HEADS + head)) * k
            output = tl.sum(state * q, 1, keep_dims=True) * SIZE**-0.5
            tl.store(out + (row * HEADS + head) * SIZE + value, output)
        tl.store(states + target * HEADS * SIZE * SIZE, state)


@triton.jit
def invert_triangle(triangle: tensor) -> tensor:
    """(1 + A)^-1 for a lower triangular A whose diagonal is ignored, from diagonal blocks of doubling size.

    Every partial result is part of the inverse, and so stays small; a power series in A would exceed 1e17 on
    a run of equal keys.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -triangle.to(tl.float32), 0.0))
    for level in range(1, CHUNK_BITS):
        known = inverse.to(triangle.dtype)
        corners = tl.where((i ^ j) >> level == 1, -triangle, tl.zeros_like(triangle))
        inverse = tl.dot(tl.dot(known, corners).to(triangle.dtype), known, inverse)
    return inverse


@kernel(unaligned=["slices"])
def delta_solve_kernel(
    qkv: tensor, betas: tensor, alphas: tensor, biases: tensor, rates: tensor,
    couplings: tensor, log_decays: tensor, slices: tensor,
    KEY_HEADS: constexpr, HEADS: constexpr, GROUPED: constexpr, SIZE: constexpr,
) -> None:  # fmt: skip
    """Precomputes all of a chunk that is independent of the state. Grid: heads, chunks, slices.

    A token's write changes what each later key reads. With that as a strictly lower triangular A, the writes
    are (1 + A)^-1 beta (v - S k), where S is the state at the chunk's start.
    """
    pdl_wait()
    WIDTH: constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    head, start = tl.program_id(0), tl.program_id(1) * CHUNK
    first, count, _, _, _, _ = load_slice(slices, tl.program_id(2))
    if start >= count:
        return
    token = tl.arange(0, CHUNK)
    i, j, inside = token[:, None], token[None, :], start + token < count
    gate = (first + start + token) * HEADS + head
    beta = tl.sigmoid(tl.load(betas + gate, inside, 0.0))
    dt = softplus(tl.load(alphas + gate, inside, 0.0) + tl.load(biases + head))
    cumsum = tl.cumsum(log_decay(dt, tl.load(rates + head)), 0)
    tl.store(log_decays + gate, cumsum, inside)
    decay = decay_between(cumsum)

    queries = qkv + (first + start) * WIDTH + key_head(head, KEY_HEADS, HEADS, GROUPED) * SIZE
    at = i * WIDTH + tl.arange(0, SIZE)[None, :]
    q = tl.load(queries + at, inside[:, None], 0.0)
    k = tl.load(queries + KEY_HEADS * SIZE + at, inside[:, None], 0.0)
    couplings += gate[:, None] * 2 * CHUNK + j
    tl.store(couplings + CHUNK, tl.dot(q, tl.trans(k)) * decay, inside[:, None])
    triangle = (tl.dot(k, tl.trans(k)) * decay * beta[:, None]).to(k.dtype)
    tl.store(couplings, invert_triangle(triangle) * beta[None, :], inside[:, None])


@kernel(varying=["slice_count"], unaligned=["slices"])
def delta_chunked_kernel(
    qkv: tensor, couplings: tensor, log_decays: tensor,
    states: tensor, out: tensor, slices: tensor, slice_count: tensor,
    KEY_HEADS: constexpr, HEADS: constexpr, GROUPED: constexpr, SIZE: constexpr, VALUES: constexpr,
) -> None:  # fmt: skip
    """The delta rule by chunks, after `delta_solve_kernel`. Grid: blocks of values, heads, sequences.

    Tiles are [VALUES, tokens], so all that depends on the state is a left operand, and stays in registers.
    """
    pdl_wait()
    WIDTH: constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    head = tl.program_id(1)
    value, lane = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None], tl.arange(0, SIZE)[None, :]
    token = tl.arange(0, CHUNK)
    i, j = token[:, None], token[None, :]
    queries = qkv + key_head(head, KEY_HEADS, HEADS, GROUPED) * SIZE
    values = qkv + (2 * KEY_HEADS + head) * SIZE
    at = (head * SIZE + value) * SIZE + lane
    earliest, stop = slice_range(slices, slice_count)
    for index in range(earliest, stop):
        first, count, _, past, source, target = load_slice(slices, index)
        state = tl.load(states + source * HEADS * SIZE * SIZE + at, past > 0, 0.0)
        for start in range(0, count, CHUNK):
            row, left = first + start, count - start
            gate = row * HEADS + head
            q = tl.load(queries + row * WIDTH + (i * WIDTH + lane), i < left, 0.0)
            k = tl.load(queries + row * WIDTH + KEY_HEADS * SIZE + (i * WIDTH + lane), i < left, 0.0)
            v = tl.load(values + row * WIDTH + (j * WIDTH + value), j < left, 0.0)
            coupling = couplings + gate * 2 * CHUNK + (i * HEADS * 2 * CHUNK + j)
            solution, reads = tl.load(coupling, i < left, 0.0), tl.load(coupling + CHUNK, i < left, 0.0)
            cumsum = tl.load(log_decays + gate + tl.minimum(token, left - 1) * HEADS)
            total = tl.load(log_decays + gate + (tl.minimum(CHUNK, left) - 1) * HEADS)

            before, decay = state.to(k.dtype), tl.exp(cumsum)[None, :]
            errors = v.to(tl.float32) - tl.dot(before, tl.trans(k)) * decay
            writes = tl.dot(errors.to(k.dtype), tl.trans(solution))
            outputs = tl.dot(writes.to(k.dtype), tl.trans(reads), tl.dot(before, tl.trans(q)) * decay)
            tl.store(out + gate * SIZE + (j * HEADS * SIZE + value), outputs * SIZE**-0.5, j < left)
            state = tl.dot((writes * tl.exp(total - cumsum)[None, :]).to(k.dtype), k, state * tl.exp(total))
        tl.debug_barrier()
        tl.store(states + target * HEADS * SIZE * SIZE + at, state)
        tl.debug_barrier()


@triton.jit
def channel_log_decay(logit: tensor, bias: tensor, rate: tensor, floor: tensor) -> tensor:
    if floor is None:
        step = log_decay(softplus(logit + bias), rate)
    else:
        step = floor * tl.sigmoid(-rate * (logit + bias))
    return step


@kernel(varying=["slice_count"], unaligned=["slices"])
def channel_recurrent_kernel(
    qkv: tensor, betas: tensor, logits: tensor, biases: tensor, rates: tensor, floor: tensor,
    states: tensor, out: tensor, slices: tensor, slice_count: tensor,
    HEADS: constexpr, SIZE: constexpr, VALUES: constexpr,
) -> None:  # fmt: skip
    """The per-channel rule, token by token. Grid: blocks of a head's values, heads, sequences."""
    WIDTH: constexpr = HEADS * SIZE
    head = tl.program_id(1)
    value = head * SIZE + tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None]
    lane = tl.arange(0, SIZE)[None, :]
    states, channel = states + value * SIZE + lane, head * SIZE + lane
    bias, rate = tl.load(biases + channel), tl.load(rates + head)
    earliest, stop = slice_range(slices, slice_count)
    state = load_first_state(states, slices, earliest, stop, WIDTH * SIZE)
    pdl_wait()
    for index in range(earliest, stop):
        first, count, _, _, _, target = load_slice(slices, index)
        for token in range(count):
            row = first + token
            q = tl.load(qkv + 3 * row * WIDTH + channel).to(tl.float32)
            k = tl.load(qkv + (3 * row + 1) * WIDTH + channel).to(tl.float32)
            state *= tl.exp(channel_log_decay(tl.load(logits + row * WIDTH + channel), bias, rate, floor))
            error = tl.load(qkv + (3 * row + 2) * WIDTH + value) - tl.sum(state * k, 1, keep_dims=True)
            state += error * tl.sigmoid(tl.load(betas + row * HEADS + head)) * k
            tl.store(out + row * WIDTH + value, tl.sum(state * q, 1, keep_dims=True) * SIZE**-0.5)
        tl.store(states + target * WIDTH * SIZE, state)


@kernel(unaligned=["slices"])
def channel_solve_kernel(
    qkv: tensor, betas: tensor, logits: tensor, biases: tensor, rates: tensor, floor: tensor,
    couplings: tensor, decayed_keys: tensor, slices: tensor,
    HEADS: constexpr, SIZE: constexpr, CHANNELS: constexpr,
) -> None:  # fmt: skip
    """Like `delta_solve_kernel`, for the per-channel rule. Grid: heads, chunks, slices.

    The decay between two tokens must be folded into the operands of their dot product, and neither may grow.
    So the chunk is halved recursively, and a pair that straddles a midpoint is decayed to it and from it. In
    place, the logits become the log decay since the chunk's start, and queries and keys are decayed by it.
    """
    pdl_wait()
    WIDTH: constexpr = HEADS * SIZE
    head, start = tl.program_id(0), tl.program_id(1) * CHUNK
    first, count, _, _, _, _ = load_slice(slices, tl.program_id(2))
    if start >= count:
        return
    i, j, row = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], first + start
    last, rate = tl.minimum(count - start, CHUNK) - 1, tl.load(rates + head)
    qkv, logits, decayed_keys = qkv + 3 * row * WIDTH, logits + row * WIDTH, decayed_keys + row * WIDTH
    reads, triangle = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for first_channel in range(0, SIZE, CHANNELS):
        channel = head * SIZE + first_channel + tl.arange(0, CHANNELS)[None, :]
        at, queries = i * WIDTH + channel, qkv + (3 * i * WIDTH + channel)
        steps = channel_log_decay(
            tl.load(logits + at, i <= last, 0.0), tl.load(biases + channel), rate, floor
        )
        cumsum = tl.cumsum(tl.where(i <= last, steps, 0.0), 0)
        q, k = tl.load(queries, i <= last, 0.0), tl.load(queries + WIDTH, i <= last, 0.0)
        tl.debug_barrier()
        tl.store(logits + at, cumsum, i <= last)
        tl.debug_barrier()
        reads += tl.where(i == j, tl.dot(q, tl.trans(k)), 0.0)
        for level in range(CHUNK_BITS):
            middle = tl.minimum((i >> level | 1) << level, last + 1) - 1
            shrink = tl.exp(-tl.abs(cumsum - tl.load(logits + (middle * WIDTH + channel))))
            shrunk, across = (k * shrink).to(k.dtype), ((i ^ j) >> level == 1) & (i > j)
            reads += tl.where(across, tl.dot((q * shrink).to(k.dtype), tl.trans(shrunk)), 0.0)
            triangle += tl.where(across, tl.dot(shrunk, tl.trans(shrunk)), 0.0)
        tl.store(decayed_keys + at, k * tl.exp(tl.load(logits + last * WIDTH + channel) - cumsum), i <= last)
        tl.store(queries, q * tl.exp(cumsum), i <= last)
        tl.store(queries + WIDTH, k * tl.exp(cumsum), i <= last)
    token = tl.arange(0, CHUNK)
    beta = tl.sigmoid(tl.load(betas + (row + token) * HEADS + head, token <= last, 0.0))
    couplings += ((row + i) * HEADS + head) * 2 * CHUNK + j
    tl.store(couplings + CHUNK, reads, i <= last)
    tl.store(
        couplings,
        invert_triangle((triangle * beta[:, None]).to(qkv.dtype.element_ty)) * beta[None, :],
        i <= last,
    )


@kernel(varying=["slice_count"], unaligned=["slices"])
def channel_chunked_kernel(
    qkv: tensor, couplings: tensor, decayed_keys: tensor, log_decays: tensor,
    states: tensor, out: tensor, slices: tensor, slice_count: tensor,
    HEADS: constexpr, SIZE: constexpr, VALUES: constexpr,
) -> None:  # fmt: skip
    """The per-channel rule by chunks, after `channel_solve_kernel`. Grid: value blocks, heads, sequences."""
    pdl_wait()
    WIDTH: constexpr = HEADS * SIZE
    head = tl.program_id(1)
    value = head * SIZE + tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None]
    i, j, lane = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], tl.arange(0, SIZE)[None, :]
    at, channel = value * SIZE + lane, head * SIZE + lane
    earliest, stop = slice_range(slices, slice_count)
    for index in range(earliest, stop):
        first, count, _, past, source, target = load_slice(slices, index)
        state = tl.load(states + source * WIDTH * SIZE + at, past > 0, 0.0)
        for start in range(0, count, CHUNK):
            row, left = first + start, count - start
            q = tl.load(qkv + 3 * row * WIDTH + (3 * i * WIDTH + channel), i < left, 0.0)
            k = tl.load(qkv + (3 * row + 1) * WIDTH + (3 * i * WIDTH + channel), i < left, 0.0)
            v = tl.load(qkv + (3 * row + 2) * WIDTH + (3 * j * WIDTH + value), j < left, 0.0)
            decayed = tl.load(decayed_keys + row * WIDTH + (i * WIDTH + channel), i < left, 0.0)
            coupling = couplings + (row * HEADS + head) * 2 * CHUNK + (i * HEADS * 2 * CHUNK + j)
            solution, reads = tl.load(coupling, i < left, 0.0), tl.load(coupling + CHUNK, i < left, 0.0)
            total = tl.load(log_decays + (row + tl.minimum(CHUNK, left) - 1) * WIDTH + channel)

            before = state.to(k.dtype)
            errors = v.to(tl.float32) - tl.dot(before, tl.trans(k))
            writes = tl.dot(errors.to(k.dtype), tl.trans(solution)).to(k.dtype)
            outputs = tl.dot(writes, tl.trans(reads), tl.dot(before, tl.trans(q)))
            tl.store(out + row * WIDTH + (j * WIDTH + value), outputs * SIZE**-0.5, j < left)
            state = tl.dot(writes, decayed, state * tl.exp(total))
        tl.debug_barrier()
        tl.store(states + target * WIDTH * SIZE + at, state)
        tl.debug_barrier()
