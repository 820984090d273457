"""Reading and writing a residual of several streams."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu.kernel import blocks, kernel, lanes, take_turn
from headrace.kernels.reference import StreamKernels

LEAST_MATCH = tl.constexpr(operands.LEAST_MATCH)
COLUMNS = 512


class CardStreams(StreamKernels):
    def read_streams(self, x: Tensor, gates: Tensor, out: Tensor) -> None:
        tokens, streams, width = x.shape
        read_streams[tokens, blocks(width, COLUMNS)](x, gates, out, streams, width, COLUMNS)

    def write_streams(self, x: Tensor, y: Tensor, gates: Tensor) -> None:
        tokens, streams, width = x.shape
        write_streams[tokens, blocks(width, COLUMNS)](
            x, y, gates, x.stride(1), gates.stride(0), streams, lanes(streams), width, COLUMNS
        )

    def gate_by_match(self, queries: Tensor, keys: Tensor, value: Tensor, out: Tensor) -> None:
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


@kernel()
def write_streams(
    x: tensor, y: tensor, gates: tensor, STRIDE: constexpr, GATE_STRIDE: constexpr,
    STREAMS: constexpr, STREAM_LANES: constexpr, WIDTH: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, blocks of columns."""
    take_turn()
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, STREAM_LANES)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    gain = 2 * tl.sigmoid(tl.load(gates + token * GATE_STRIDE + stream, stream < STREAMS, 0.0))
    added = gain * tl.load(y + token * WIDTH + column, column < WIDTH, 0.0)
    x, inside = x + (token * STREAMS + stream) * STRIDE + column, (stream < STREAMS) & (column < WIDTH)
    tl.store(x, tl.load(x, inside) + added, inside)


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
    root = tl.sqrt(tl.maximum(tl.abs(match), LEAST_MATCH))
    gate = tl.sigmoid(tl.where(match > 0, root, tl.where(match < 0, -root, match)))
    tl.store(out + at, gate * tl.load(value + row // STREAMS * WIDTH + column, inside), inside)
