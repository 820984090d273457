"""Expansion of weights, and products with them.

A product's tile is [ROWS of the matrix, TOKENS]. Weights are the left operand: tensor cores take that
one from registers, where a decoder leaves it, and the right one may be as narrow as 16 tokens.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from headrace.kernels.gpu.decoding import decode
from headrace.kernels.gpu.kernel import kernel

SWIZZLE = tl.constexpr(8)  # token tiles that run side by side, sharing weights through the L2 cache


@triton.jit
def row_starts(matrix: tensor, row: tensor, rows: tensor, ROW_BYTES: constexpr) -> tensor:
    """Rows past the end repeat the last one, so that decoders need no mask."""
    return matrix + tl.minimum(row, rows - 1).to(tl.int64) * ROW_BYTES


@triton.jit
def find(store: tensor, entry: tensor, ROW_BYTES: constexpr) -> tensor:
    """Look an expert up in the table. It is aligned as its rows are, which allows wide loads."""
    return store + tl.multiple_of(tl.load(entry), (ROW_BYTES | 16) & -(ROW_BYTES | 16))


@triton.jit
def product(
    starts: tensor, inputs: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """The rows at `starts` times the tokens at `inputs`."""
    total = tl.zeros((starts.shape[0], inputs.shape[0]), tl.float32)
    for start in range(0, WIDTH, STEP):
        x = tl.load(inputs[None, :] + (start + tl.arange(0, STEP))[:, None])
        total = tl.dot(decode(starts, start, grid, DECODER, VALUES, BYTES, STEP).to(x.dtype), x, total)
    return total


@triton.jit
def window_tiles(
    first_tile: tensor, first: tensor, last: tensor, skip: tensor, tiles: tensor
) -> tuple[tensor, tensor]:
    """A window's first tile, and how many it really has."""
    start = tl.load(first_tile + first) + skip
    return start, tl.minimum(tiles, tl.load(first_tile + last) - start)


@kernel(varying=["rows", "address_stride"], unaligned=["addresses", "counts"])
def expand(
    store: tensor, addresses: tensor, address_stride: tensor, counts: tensor, out: tensor, rows: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr,
    WIDTH: constexpr, ROWS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: tiles, experts. Without `addresses`, `store` is the one matrix."""
    ROW_BYTES: constexpr = WIDTH // VALUES * BYTES
    expert = tl.program_id(1)
    if addresses is not None:
        if tl.load(counts + expert) == 0:
            return
        store = find(store, addresses + expert * address_stride, ROW_BYTES)
    row = tl.program_id(0) // (WIDTH // STEP) * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % (WIDTH // STEP) * STEP
    values = decode(row_starts(store, row, rows, ROW_BYTES), start, grid, DECODER, VALUES, BYTES, STEP)
    out += (expert.to(tl.int64) * rows + row)[:, None] * WIDTH + start + tl.arange(0, STEP)[None, :]
    tl.store(out, values, row[:, None] < rows)


@kernel(varying=["tokens"])
def linear(
    x: tensor, matrix: tensor, out: tensor, out_stride: tensor, tokens: tensor, rows: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr,
    WIDTH: constexpr, ROWS: constexpr, TOKENS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: tiles."""
    ROW_BYTES: constexpr = WIDTH // VALUES * BYTES
    blocks = tl.cdiv(rows, ROWS)
    work = tl.program_id(0)
    tile, block = tl.swizzle2d(work // blocks, work % blocks, tl.cdiv(tokens, TOKENS), blocks, SWIZZLE)
    row = block * ROWS + tl.arange(0, ROWS)
    token = (tile * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    inputs = x + tl.minimum(token, tokens - 1) * WIDTH
    starts = row_starts(matrix, row, rows, ROW_BYTES)
    total = product(starts, inputs, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
    inside = (row[:, None] < rows) & (token[None, :] < tokens)
    tl.store(out + token[None, :] * out_stride + row[:, None], total, inside)


@kernel(varying=["address_stride", "first", "last", "skip", "tiles"], unaligned=["gates", "ups"])
def expert_up(
    x: tensor, store: tensor, gates: tensor, ups: tensor, address_stride: tensor, out: tensor, rows: tensor,
    token_of_row: tensor, expert_of_tile: tensor,
    first_tile: tensor, first: tensor, last: tensor, skip: tensor, tiles: tensor,
    gate_grid: tensor, GATE: constexpr, GATE_VALUES: constexpr, GATE_BYTES: constexpr,
    up_grid: tensor, UP: constexpr, UP_VALUES: constexpr, UP_BYTES: constexpr,
    WIDTH: constexpr, ROWS: constexpr, TOKENS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: any size. Programs share out the work that the window turns out to have."""
    GATE_ROW: constexpr = WIDTH // GATE_VALUES * GATE_BYTES
    UP_ROW: constexpr = WIDTH // UP_VALUES * UP_BYTES
    base, tiles = window_tiles(first_tile, first, last, skip, tiles)
    blocks = tl.cdiv(rows, ROWS)
    for work in range(tl.program_id(0), tiles * blocks, tl.num_programs(0)):
        tile, block = tl.swizzle2d(work // blocks, work % blocks, tiles, blocks, SWIZZLE)
        entry = (tl.load(expert_of_tile + base + tile) - first) * address_stride
        row = block * ROWS + tl.arange(0, ROWS)
        gate_starts = row_starts(find(store, gates + entry, GATE_ROW), row, rows, GATE_ROW)
        up_starts = row_starts(find(store, ups + entry, UP_ROW), row, rows, UP_ROW)
        place = tile * TOKENS + tl.arange(0, TOKENS)
        token = tl.maximum(tl.load(token_of_row + base * TOKENS + place), 0)  # padding repeats token 0
        inputs = x + token.to(tl.int64) * WIDTH
        gate = tl.zeros((ROWS, TOKENS), tl.float32)
        up = tl.zeros((ROWS, TOKENS), tl.float32)
        for start in range(0, WIDTH, STEP):
            gathered = tl.load(inputs[None, :] + (start + tl.arange(0, STEP))[:, None])
            gate_tile = decode(gate_starts, start, gate_grid, GATE, GATE_VALUES, GATE_BYTES, STEP)
            gate = tl.dot(gate_tile.to(gathered.dtype), gathered, gate)
            up_tile = decode(up_starts, start, up_grid, UP, UP_VALUES, UP_BYTES, STEP)
            up = tl.dot(up_tile.to(gathered.dtype), gathered, up)
        hidden = gate * tl.sigmoid(gate) * up
        tl.store(out + place.to(tl.int64)[None, :] * rows + row[:, None], hidden, row[:, None] < rows)


@kernel(varying=["address_stride", "first", "last", "skip", "tiles"], unaligned=["downs"])
def expert_down(
    x: tensor, store: tensor, downs: tensor, address_stride: tensor, out: tensor, rows: tensor,
    expert_of_tile: tensor, first_tile: tensor, first: tensor, last: tensor, skip: tensor, tiles: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr,
    WIDTH: constexpr, ROWS: constexpr, TOKENS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: any size."""
    ROW_BYTES: constexpr = WIDTH // VALUES * BYTES
    base, tiles = window_tiles(first_tile, first, last, skip, tiles)
    blocks = tl.cdiv(rows, ROWS)
    for work in range(tl.program_id(0), tiles * blocks, tl.num_programs(0)):
        tile, block = tl.swizzle2d(work // blocks, work % blocks, tiles, blocks, SWIZZLE)
        entry = (tl.load(expert_of_tile + base + tile) - first) * address_stride
        row = block * ROWS + tl.arange(0, ROWS)
        starts = row_starts(find(store, downs + entry, ROW_BYTES), row, rows, ROW_BYTES)
        place = (tile * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
        total = product(starts, x + place * WIDTH, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
        tl.store(out + place[None, :] * rows + row[:, None], total, row[:, None] < rows)
