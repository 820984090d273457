"""Writing keys and values where attention will find them."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu.launcher import blocks, kernel, take_turn
from headrace.kernels.gpu.slices import read_span
from headrace.kernels.operands import KVTensor, SliceTable
from headrace.kernels.reference import AttentionKernels

RUN = tl.constexpr(operands.KV_QUANT_BLOCK)


class CardCaches(AttentionKernels):
    def store_kv(self, x: Tensor, cells: Tensor, out: KVTensor) -> None:
        tokens, heads, size = x.shape
        store[tokens, blocks(heads * size, 1024)](
            x, cells, *out, heads * size, 1024 // operands.KV_QUANT_BLOCK
        )

    def gather_kv(self, out: Tensor, values: Tensor, cells: Tensor, positions: Tensor, back: int) -> None:
        tokens, width = out.shape
        gather[tokens, blocks(width, 1024)](out, values, cells, positions, back, out.stride(0), width, 1024)

    def store_sliding_window(self, x: Tensor, ring: Tensor, spans: SliceTable) -> None:
        _, length, heads, size = ring.shape
        remember[blocks(length, 32), blocks(heads * size, 128)](
            x, ring, spans.table, spans.table.shape[0], length, heads * size, 32, 128
        )


@kernel(unaligned=["cells"])
def store(x: tensor, cells: tensor, out: tensor, scales: tensor, WIDTH: constexpr, RUNS: constexpr) -> None:
    """Grid: tokens, blocks of runs."""
    take_turn()
    token, run = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]
    cell, column = tl.load(cells + token), run * RUN + tl.arange(0, RUN)[None, :]
    if cell < 0:  # padding
        return
    values = tl.load(x + token * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    if scales is not None:
        scale = tl.div_rn(tl.max(tl.abs(values), 1, keep_dims=True), 127.0)
        tl.store(scales + cell * (WIDTH // RUN) + run, scale, run < WIDTH // RUN)
        values *= tl.div_rn(1.0, tl.where(scale > 0, scale, 1.0))
        values += tl.where(values < 0, -0.5, 0.5)  # the store cuts the fraction off
    tl.store(out + cell * WIDTH + column, values, column < WIDTH)


@kernel(varying=["back"], unaligned=["cells", "positions"])
def gather(
    out: tensor, values: tensor, cells: tensor, positions: tensor, back: tensor,
    STRIDE: constexpr, WIDTH: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, blocks of columns."""
    take_turn()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cell = tl.load(cells + token)
    present = (cell >= 0) & (tl.load(positions + token) >= back)
    row = tl.load(values + (cell - back) * WIDTH + column, (column < WIDTH) & present, 0.0)
    tl.store(out + token * STRIDE + column, row, column < WIDTH)


@kernel(varying=["span_count"], unaligned=["spans"])
def remember(
    x: tensor, ring: tensor, spans: tensor, span_count: tensor,
    LENGTH: constexpr, WIDTH: constexpr, PLACES: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Grid: blocks of places, blocks of columns."""
    take_turn()
    place = tl.program_id(0) * PLACES + tl.arange(0, PLACES)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (place < LENGTH) & (column < WIDTH)
    ring += place * WIDTH + column
    for index in range(span_count):
        row, count, _, past, source, target = read_span(spans, index)
        age = (past + count - 1 + LENGTH - place) % LENGTH  # of the latest token whose place this is
        new, moved = inside & (age < count), inside & (age >= count) & ((source != target) & (past > 0))
        values = tl.load(x + (row + count - 1 - age) * WIDTH + column, new)
        values = tl.where(new, values, tl.load(ring + source * LENGTH * WIDTH, moved))
        tl.store(ring + target * LENGTH * WIDTH, values, new | moved)
        tl.debug_barrier()
