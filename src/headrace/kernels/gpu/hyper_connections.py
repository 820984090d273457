"""Reading and writing a residual of several streams."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu.launcher import blocks, kernel, lanes, take_turn
from headrace.kernels.reference import StreamKernels

MIN_SIMILARITY = tl.constexpr(operands.MIN_SIMILARITY)
COLUMNS = 512


class CardStreams(StreamKernels):
    def hc_read(self, x: Tensor, gates: Tensor, out: Tensor) -> None:
        tokens, streams, width = x.shape
        read_streams[tokens, blocks(width, COLUMNS)](x, gates, out, streams, width, COLUMNS)

    def hc_write(self, x: Tensor, y: Tensor, gates: Tensor) -> None:
        tokens, streams, width = x.shape
        write_streams[tokens, blocks(width, COLUMNS)](
            x, y, gates, *x.stride()[:2], gates.stride(0), streams, lanes(streams), width, COLUMNS
        )

    def hc_weights(
        self,
        logits: Tensor,
        scales: Tensor,
        biases: Tensor,
        streams: int,
        epsilon: float,
        rounds: int,
        out: Tensor,
    ) -> None:
        weigh_streams[(len(out),)](
            logits, scales, biases, epsilon, out, out.stride(0), logits.shape[1], streams, lanes(streams),
            rounds, warps=1,
        )  # fmt: skip

    def hc_mix(self, x: Tensor, shares: Tensor, matrix: Tensor | None, out: Tensor) -> None:
        tokens, streams, width = x.shape
        mix_streams[tokens, blocks(width, COLUMNS)](
            x, shares, matrix, out, *x.stride()[:2], shares.stride(0),
            0 if matrix is None else matrix.stride(0), streams, lanes(streams), width, COLUMNS,
        )  # fmt: skip

    def similarity_gate(self, queries: Tensor, keys: Tensor, value: Tensor, out: Tensor) -> None:
        tokens, streams, width = out.shape
        gate_by_match[(tokens * streams,)](queries, keys, value, out, streams, width, lanes(width))


@kernel()
def read_streams(
    x: tensor, gates: tensor, out: tensor, STREAMS: constexpr, WIDTH: constexpr, COLUMNS: constexpr
) -> None:
    """Grid: tokens, blocks of columns."""
    take_turn()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for stream in tl.static_range(STREAMS):
        at = (token * STREAMS + stream) * WIDTH + column
        gate = tl.sigmoid(tl.load(gates + at, column < WIDTH, 0.0).to(tl.float32))
        total += gate * tl.load(x + at, column < WIDTH, 0.0)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


@kernel(unaligned=["gates"])
def write_streams(
    x: tensor, y: tensor, gates: tensor, TOKEN_STRIDE: constexpr, STRIDE: constexpr, GATE_STRIDE: constexpr,
    STREAMS: constexpr, STREAM_LANES: constexpr, WIDTH: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, blocks of columns."""
    take_turn()
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, STREAM_LANES)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    gain = 2 * tl.sigmoid(tl.load(gates + token * GATE_STRIDE + stream, stream < STREAMS, 0.0))
    added = gain * tl.load(y + token * WIDTH + column, column < WIDTH, 0.0)
    x, inside = x + token * TOKEN_STRIDE + stream * STRIDE + column, (stream < STREAMS) & (column < WIDTH)
    tl.store(x, tl.load(x, inside) + added, inside)


@triton.jit
def affine(logits: tensor, scales: tensor, biases: tensor, at: tensor, real: tensor) -> tensor:
    return tl.load(logits + at, real, 0.0) * tl.load(scales + at, real, 0.0) + tl.load(biases + at, real, 0.0)


@kernel(unaligned=["out"])
def weigh_streams(
    logits: tensor, scales: tensor, biases: tensor, epsilon: tensor, out: tensor,
    OUT_STRIDE: constexpr, WIDTH: constexpr, STREAMS: constexpr, LANES: constexpr, ROUNDS: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens."""
    take_turn()
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, 2 * LANES)
    logits, out, real = logits + token * WIDTH, out + token * OUT_STRIDE, lane < min(WIDTH, 2 * STREAMS)
    logit = affine(logits, scales, biases, lane, real)
    tl.store(out + lane, tl.where(lane < STREAMS, tl.sigmoid(logit) + epsilon, logit), real)
    if WIDTH > STREAMS:
        row, column = tl.arange(0, LANES)[:, None], tl.arange(0, LANES)[None, :]
        at, inside = (2 + row) * STREAMS + column, (row < STREAMS) & (column < STREAMS)
        matrix = tl.where(column < STREAMS, affine(logits, scales, biases, at, inside), float("-inf"))
        matrix = tl.exp(matrix - tl.max(matrix, 1, keep_dims=True))
        matrix = tl.where(inside, matrix / tl.sum(matrix, 1, keep_dims=True) + epsilon, 0.0)
        matrix /= tl.sum(matrix, 0, keep_dims=True) + epsilon
        for _ in range(1, ROUNDS):
            matrix /= tl.sum(matrix, 1, keep_dims=True) + epsilon
            matrix /= tl.sum(matrix, 0, keep_dims=True) + epsilon
        tl.store(out + at, matrix, inside)


@kernel(unaligned=["shares", "matrix"])
def mix_streams(
    x: tensor, shares: tensor, matrix: tensor, out: tensor,
    TOKEN_STRIDE: constexpr, STRIDE: constexpr, SHARE_STRIDE: constexpr, MATRIX_STRIDE: constexpr,
    STREAMS: constexpr, STREAM_LANES: constexpr, WIDTH: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, blocks of columns."""
    take_turn()
    token, target = tl.program_id(0).to(tl.int64), tl.arange(0, STREAM_LANES)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x += token * TOKEN_STRIDE + column
    total, mixed = tl.zeros((1, COLUMNS), tl.float32), tl.zeros((STREAM_LANES, COLUMNS), tl.float32)
    for stream in tl.static_range(STREAMS):
        values = tl.load(x + stream * STRIDE, column < WIDTH, 0.0)
        total += values * tl.load(shares + token * SHARE_STRIDE + stream)
        if matrix is not None:
            mixed += values * tl.load(
                matrix + token * MATRIX_STRIDE + stream * STREAMS + target, target < STREAMS, 0.0
            )
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
    if matrix is not None:
        tl.debug_barrier()
        tl.store(x + target * STRIDE, mixed, (target < STREAMS) & (column < WIDTH))


@kernel()
def gate_by_match(
    queries: tensor, keys: tensor, value: tensor, out: tensor,
    STREAMS: constexpr, WIDTH: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens x streams."""
    take_turn()
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    at, inside = row * WIDTH + column, column < WIDTH
    products = tl.load(queries + at, inside, 0.0).to(tl.float32) * tl.load(keys + at, inside, 0.0)
    match = tl.sum(products, 0) * WIDTH**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(match), MIN_SIMILARITY))
    gate = tl.sigmoid(tl.where(match > 0, root, tl.where(match < 0, -root, match)))
    tl.store(out + at, gate * tl.load(value + row // STREAMS * WIDTH + column, inside), inside)
