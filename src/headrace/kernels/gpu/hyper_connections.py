"""Hyper-connections: reading, writing and mixing a residual of several streams."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu.launcher import cdiv, kernel, next_pow2, pdl_wait

MIN_SIMILARITY = tl.constexpr(operands.MIN_SIMILARITY)
COLUMNS = 512


def hc_read(x: Tensor, gates: Tensor, out: Tensor) -> None:
    tokens, streams, width = x.shape
    hc_read_kernel[tokens, cdiv(width, COLUMNS)](x, gates, out, streams, width, COLUMNS)


def hc_write(x: Tensor, y: Tensor, gates: Tensor, gain: float = 2.0, floor: float = 0.0) -> None:
    tokens, streams, width = x.shape
    hc_write_kernel[tokens, cdiv(width, COLUMNS)](
        x, y, gates, gain, floor, *x.stride()[:2], gates.stride(0),
        streams, next_pow2(streams), width, COLUMNS,
    )  # fmt: skip


def hc_weights(
    logits: Tensor, scales: Tensor, biases: Tensor, streams: int, epsilon: float, iterations: int, out: Tensor
) -> None:
    hc_weights_kernel[(len(out),)](
        logits, scales, biases, epsilon, out, out.stride(0), logits.shape[1], streams, next_pow2(streams),
        iterations, warps=1,
    )  # fmt: skip


def hc_mix(x: Tensor, pre: Tensor, matrix: Tensor | None, out: Tensor) -> None:
    tokens, streams, width = x.shape
    hc_mix_kernel[tokens, cdiv(width, COLUMNS)](
        x, pre, matrix, out, *x.stride()[:2], pre.stride(0),
        0 if matrix is None else matrix.stride(0), streams, next_pow2(streams), width, COLUMNS,
    )  # fmt: skip


def depth_attention(x: Tensor, query: Tensor, epsilon: float, out: Tensor) -> None:
    tokens, streams, width = x.shape
    lanes = next_pow2(width)
    depth_attention_kernel[(tokens,)](
        x, query, out, streams, epsilon, x.stride(0), width, lanes, warps=min(16, max(4, lanes // 512))
    )


def similarity_gate(queries: Tensor, keys: Tensor, value: Tensor, out: Tensor) -> None:
    tokens, streams, width = out.shape
    similarity_gate_kernel[(tokens * streams,)](queries, keys, value, out, streams, width, next_pow2(width))


@kernel()
def hc_read_kernel(
    x: tensor, gates: tensor, out: tensor, STREAMS: constexpr, WIDTH: constexpr, COLUMNS: constexpr
) -> None:
    """Grid: tokens, blocks of columns."""
    pdl_wait()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for stream in tl.static_range(STREAMS):
        at = (token * STREAMS + stream) * WIDTH + column
        gate = tl.sigmoid(tl.load(gates + at, column < WIDTH, 0.0).to(tl.float32))
        total += gate * tl.load(x + at, column < WIDTH, 0.0)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


@kernel(unaligned=["gates"])
def hc_write_kernel(
    x: tensor, y: tensor, gates: tensor, gain: tensor, floor: tensor,
    TOKEN_STRIDE: constexpr, STRIDE: constexpr, GATE_STRIDE: constexpr,
    STREAMS: constexpr, STREAM_LANES: constexpr, WIDTH: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, blocks of columns."""
    pdl_wait()
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, STREAM_LANES)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    gate = tl.sigmoid(tl.load(gates + token * GATE_STRIDE + stream, stream < STREAMS, 0.0))
    added = (gain * gate + floor) * tl.load(y + token * WIDTH + column, column < WIDTH, 0.0)
    x, inside = x + token * TOKEN_STRIDE + stream * STRIDE + column, (stream < STREAMS) & (column < WIDTH)
    tl.store(x, tl.load(x, inside) + added, inside)


@triton.jit
def affine(logits: tensor, scales: tensor, biases: tensor, at: tensor, mask: tensor) -> tensor:
    return tl.load(logits + at, mask, 0.0) * tl.load(scales + at, mask, 0.0) + tl.load(biases + at, mask, 0.0)


@kernel(unaligned=["out"])
def hc_weights_kernel(
    logits: tensor, scales: tensor, biases: tensor, epsilon: tensor, out: tensor,
    OUT_STRIDE: constexpr, WIDTH: constexpr, STREAMS: constexpr, LANES: constexpr, ITERATIONS: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens."""
    pdl_wait()
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, 2 * LANES)
    logits, out, valid = logits + token * WIDTH, out + token * OUT_STRIDE, lane < min(WIDTH, 2 * STREAMS)
    logit = affine(logits, scales, biases, lane, valid)
    tl.store(out + lane, tl.where(lane < STREAMS, tl.sigmoid(logit) + epsilon, logit), valid)
    if WIDTH > 2 * STREAMS:
        row, column = tl.arange(0, LANES)[:, None], tl.arange(0, LANES)[None, :]
        at, inside = (2 + row) * STREAMS + column, (row < STREAMS) & (column < STREAMS)
        matrix = tl.where(column < STREAMS, affine(logits, scales, biases, at, inside), float("-inf"))
        matrix = tl.exp(matrix - tl.max(matrix, 1, keep_dims=True))
        matrix = tl.where(inside, matrix / tl.sum(matrix, 1, keep_dims=True) + epsilon, 0.0)
        matrix /= tl.sum(matrix, 0, keep_dims=True) + epsilon
        for _ in range(1, ITERATIONS):
            matrix /= tl.sum(matrix, 1, keep_dims=True) + epsilon
            matrix /= tl.sum(matrix, 0, keep_dims=True) + epsilon
        tl.store(out + at, matrix, inside)


@kernel(unaligned=["pre", "matrix"])
def hc_mix_kernel(
    x: tensor, pre: tensor, matrix: tensor, out: tensor,
    TOKEN_STRIDE: constexpr, STRIDE: constexpr, PRE_STRIDE: constexpr, MATRIX_STRIDE: constexpr,
    STREAMS: constexpr, STREAM_LANES: constexpr, WIDTH: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, blocks of columns."""
    pdl_wait()
    token, target = tl.program_id(0).to(tl.int64), tl.arange(0, STREAM_LANES)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x += token * TOKEN_STRIDE + column
    total, mixed = tl.zeros((1, COLUMNS), tl.float32), tl.zeros((STREAM_LANES, COLUMNS), tl.float32)
    for stream in tl.static_range(STREAMS):
        values = tl.load(x + stream * STRIDE, column < WIDTH, 0.0)
        total += values * tl.load(pre + token * PRE_STRIDE + stream)
        if matrix is not None:
            mixed += values * tl.load(
                matrix + token * MATRIX_STRIDE + stream * STREAMS + target, target < STREAMS, 0.0
            )
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
    if matrix is not None:
        tl.debug_barrier()
        tl.store(x + target * STRIDE, mixed, (target < STREAMS) & (column < WIDTH))


@kernel(varying=["streams"])
def depth_attention_kernel(
    x: tensor, query: tensor, out: tensor, streams: tensor, epsilon: tensor,
    TOKEN_STRIDE: constexpr, WIDTH: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """An online softmax, which reads each stream once. Grid: tokens."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    q = tl.load(query + column, column < WIDTH, 0.0)
    pdl_wait()
    total = tl.zeros((LANES,), tl.float32)
    best, mass = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    for stream in range(streams):
        values = tl.load(x + token * TOKEN_STRIDE + stream * WIDTH + column, column < WIDTH, 0.0)
        score = tl.sum(values * q, 0) * tl.rsqrt(tl.sum(values * values, 0) / WIDTH + epsilon)
        new_best = tl.maximum(best, score)
        p, decay = tl.exp(score - new_best), tl.exp(best - new_best)
        total, mass, best = total * decay + p * values, mass * decay + p, new_best
    tl.store(out + token * WIDTH + column, total / mass, column < WIDTH)


@kernel()
def similarity_gate_kernel(
    queries: tensor, keys: tensor, value: tensor, out: tensor,
    STREAMS: constexpr, WIDTH: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens x streams."""
    pdl_wait()
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    at, inside = row * WIDTH + column, column < WIDTH
    products = tl.load(queries + at, inside, 0.0).to(tl.float32) * tl.load(keys + at, inside, 0.0)
    similarity = tl.sum(products, 0) * WIDTH**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(similarity), MIN_SIMILARITY))
    gate = tl.sigmoid(tl.where(similarity > 0, root, tl.where(similarity < 0, -root, similarity)))
    tl.store(out + at, gate * tl.load(value + row // STREAMS * WIDTH + column, inside), inside)
