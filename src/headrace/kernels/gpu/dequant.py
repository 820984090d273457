"""Dequantizes tiles of weights, into registers for a GEMM or into memory.

Device functions describe a matrix by these arguments: the type's `BLOCK`, its `DEQUANT` function and codebook
`grid` (or None), the row `WIDTH`, and the `STEP` of columns in a tile.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels.gpu.context import GpuContext
from headrace.kernels.gpu.int8 import store_quantized
from headrace.kernels.gpu.launcher import INTERPRETED, cdiv, kernel, pdl_wait, sm_major
from headrace.kernels.gpu.primitives import aligned_word, as_float, as_half, half, permute
from headrace.kernels.gpu.tiles import Block
from headrace.kernels.operands import ExpertMatrices, Layout, Matrix


def dequantize(ctx: GpuContext, matrix: Matrix, out: Tensor) -> None:
    _dequantize(ctx, matrix.layout, 1, (matrix.data, None, 0, None), out)


def dequantize_experts(ctx: GpuContext, matrices: ExpertMatrices, counts: Tensor, out: Tensor) -> None:
    source = matrices.store, matrices.addresses, matrices.addresses.stride(0), counts
    _dequantize(ctx, matrices.layout, counts.numel(), source, out)


def _dequantize(ctx: GpuContext, layout: Layout, count: int, source: tuple[object, ...], out: Tensor) -> None:
    step = layout.group if out.dtype == torch.int8 else math.gcd(layout.width, 256)
    block = 4096 // step
    dequantize_kernel[cdiv(layout.rows, block) * (layout.width // step), count](
        *source, out, layout.rows, *ctx.quant_args(layout), layout.width, out.shape[-1], block, step
    )


@triton.constexpr_function
def row_bytes(block: Block, width: int) -> int:
    return block.header + width // block.values * block.nbytes


@triton.jit
def terms_of(
    rows: tensor, run: tensor,
    grid: tensor, DEQUANT: constexpr, BLOCK: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tl.tuple:  # fmt: skip
    """The dequantizer's (scale, codes, zero, minimum) for each row's `run` of 32 values.

    `rows` are byte pointers. The runs form a flat list, which is distributed over the threads.
    """
    start, run = tl.reshape(rows, (run.shape[0], 1)), run[:, None]
    if WIDTH % STEP:
        run = tl.minimum(run, WIDTH // 32 - 1)
    header, more = start, () if grid is None else (grid,)
    if BLOCK.rows > 1:  # see `row_starts`
        place = start.to(tl.int64).to(tl.int32) & (BLOCK.rows - 1)
        start -= place
        header, more = start + place * BLOCK.header, (place,) + more  # noqa: RUF005
    block = start + BLOCK.rows * (BLOCK.header + run // (BLOCK.values // 32) * BLOCK.nbytes)
    scale, codes, zero, minimum = DEQUANT(block, run % (BLOCK.values // 32), tl.arange(0, 8)[None, :], *more)
    if BLOCK.header:
        scale *= half(header) if BLOCK.header == 2 else as_float(aligned_word(header))
    return scale, codes, zero, minimum


@triton.jit
def load_runs(
    rows: tensor, run: tensor, DTYPE: constexpr,
    grid: tensor, DEQUANT: constexpr, BLOCK: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """The 32 dequantized values of each run."""
    terms = terms_of(rows, run, grid, DEQUANT, BLOCK, WIDTH, STEP)
    if tl.float16 == DTYPE and not INTERPRETED:
        # Triton 3.9 gives a thread four adjacent columns only if float32 is joined. LLVM removes the casts.
        a, b, c, d = to_float16(terms)
        a, b, c, d = a.to(tl.float32), b.to(tl.float32), c.to(tl.float32), d.to(tl.float32)
    else:
        a, b, c, d = value_of(terms, 0), value_of(terms, 1), value_of(terms, 2), value_of(terms, 3)
    return interleave4(a, b, c, d).to(DTYPE)


@triton.jit
def interleave4(a: tensor, b: tensor, c: tensor, d: tensor) -> tensor:
    """Joins four tensors along two new axes, which stay within a thread."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def level_of(terms: tl.tuple, byte: constexpr) -> tensor:
    """A code minus the zero point. Placed in the low byte of float32 2^23, it converts by a subtraction."""
    _, codes, zero, _ = terms
    return as_float(permute(0x4B000000, codes, 0x3004 + byte)) - (2**23 + zero)


@triton.jit
def value_of(terms: tl.tuple, byte: constexpr) -> tensor:
    scale, _, _, minimum = terms
    return scale * level_of(terms, byte) - minimum


@triton.jit
def to_float16(terms: tl.tuple) -> tl.tuple:
    """`value_of` for all four bytes in float16, with 1,024 for 2^23 and two values per instruction."""
    scale, codes, zero, minimum = terms
    return tl.inline_asm_elementwise(
        """{.reg .b32 scales, offsets, first, second;
        cvt.rn.f16x2.f32 scales, $6, $6;        cvt.rn.f16x2.f32 offsets, $7, $7;
        prmt.b32 first, 0x64, $4, 0x0504;       prmt.b32 second, 0x64, $4, 0x0706;
        sub.f16x2 first, first, $5;             sub.f16x2 second, second, $5;
        fma.rn.f16x2 first, first, scales, offsets; fma.rn.f16x2 second, second, scales, offsets;
        mov.b32 {$0, $1}, first;                mov.b32 {$2, $3}, second;}""",
        "=h,=h,=h,=h,r,r,r,r", [codes, (0x6400 + zero) * 0x10001, scale, -minimum],
        (tl.float16, tl.float16, tl.float16, tl.float16), True, 1,
    )  # fmt: skip


@triton.jit
def load_columns(at: tensor, column: tensor, WIDTH: constexpr, STEP: constexpr) -> tensor:
    """Loads columns, with zeros where the last step passes the end of a row."""
    return tl.load(at + column, column < WIDTH, 0.0) if WIDTH % STEP else tl.load(at + column)


@triton.jit
def from_e4m3(stored: tensor) -> tensor:
    """Its bits are those of a float16 256 times smaller. A NaN's carry into the exponent's top bit.

    Triton's own conversion needs sm_89.
    """
    byte = stored.to(tl.int8, bitcast=True).to(tl.int32)
    return as_half(byte << 7 & 0xBF80 | (byte & 127) + 1 << 7 & 0x4000) * 256


@triton.jit
def runs_of(rows: tensor, start: tensor, STEP: constexpr) -> tuple[tensor, tensor]:
    """The row pointer and the index of each run in a step, row by row."""
    run = start // 32 + tl.arange(0, rows.shape[0] * STEP // 32) % (STEP // 32)
    return tl.broadcast_to(rows[:, None], (rows.shape[0], STEP // 32)), run


@triton.jit
def load_tile(
    rows: tensor, start: tensor, DTYPE: constexpr,
    grid: tensor, DEQUANT: constexpr, BLOCK: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """Dequantizes [rows, STEP] values from column `start`. Columns past `WIDTH` are undefined.

    For a float type, `DEQUANT` is its dtype. That of F8_E4M3 is uint8.
    """
    ROWS: constexpr = rows.shape[0]
    if BLOCK.values == 1:
        column = start + tl.arange(0, STEP)[None, :]
        values = load_columns(rows.to(tl.pointer_type(DEQUANT))[:, None], column, WIDTH, STEP)
        values = (from_e4m3(values) if tl.uint8 == DEQUANT else values).to(DTYPE)
    else:
        rows, run = runs_of(rows, start, STEP)
        runs = load_runs(rows, run, DTYPE, grid, DEQUANT, BLOCK, WIDTH, STEP)
        values = tl.reshape(runs, (ROWS, STEP))
    return values


@triton.jit
def load_mma_tiles(
    rows: tensor, start: tensor, x: tensor,
    grid: tensor, DEQUANT: constexpr, BLOCK: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """Returns `load_tile` and x [STEP, tokens], with the reduction axis of both permuted for tensor cores.

    In their layout a warp holds 16 rows, a thread two rows that are eight apart, and four threads take a few
    columns each in turn. Interleaving four runs matches that, so no weight leaves the thread that dequantized
    it.
    """
    ROWS: constexpr = rows.shape[0]
    FOURS: constexpr = STEP // 128
    PER_THREAD: constexpr = 2 if sm_major() == 9 else 4  # adjacent columns, in the compiler's layout
    unit = tl.arange(0, ROWS * STEP // 32)
    run = start // 32 + unit // (4 * ROWS) * 4 + unit % 4
    rows = tl.reshape(tl.permute(tl.reshape(rows, (ROWS // 16, 2, 8)), 1, 0, 2), (1, ROWS, 1))
    rows = tl.broadcast_to(rows, (FOURS, ROWS, 4))
    values = load_runs(rows, run, x.dtype, grid, DEQUANT, BLOCK, WIDTH, STEP)
    values = tl.reshape(values, (FOURS, 2, ROWS // 16, 8, 4, 32 // PER_THREAD, PER_THREAD))
    values = tl.permute(values, 2, 1, 3, 0, 5, 4, 6)
    inputs = tl.permute(tl.reshape(x, (FOURS, 4, 32 // PER_THREAD, PER_THREAD, x.shape[1])), 0, 2, 1, 3, 4)
    return tl.reshape(values, (ROWS, STEP)), tl.reshape(inputs, x.shape)


@triton.jit
def row_starts(matrix: tensor, row: tensor, rows: tensor, BLOCK: constexpr, WIDTH: constexpr) -> tensor:
    """Row pointers. Rows past the end repeat the last one, so that dequantizers need no mask.

    Interleaved rows get their group's address, which is aligned, with their place in its lowest bits.
    """
    row = tl.minimum(row, rows - 1)
    place = row % BLOCK.rows if BLOCK.rows > 1 else 0
    return matrix + (row - place).to(tl.int64) * row_bytes(BLOCK, WIDTH) + place


@triton.jit
def expert_base(store: tensor, entry: tensor, ROW_BYTES: constexpr) -> tensor:
    """Looks up an expert's address, and declares it aligned like its rows, which allows wide loads."""
    return store + tl.multiple_of(tl.load(entry), (ROW_BYTES | 16) & -(ROW_BYTES | 16))


@kernel(varying=["rows", "address_stride"], unaligned=["addresses", "counts"])
def dequantize_kernel(
    store: tensor, addresses: tensor, address_stride: tensor, counts: tensor, out: tensor, rows: tensor,
    grid: tensor, DEQUANT: constexpr, BLOCK: constexpr,
    WIDTH: constexpr, OUT_WIDTH: constexpr, ROWS: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: tiles, experts. Without `addresses`, `store` is a single matrix."""
    pdl_wait()
    expert = tl.program_id(1)
    if addresses is not None:
        if tl.load(counts + expert) == 0:
            return
        store = expert_base(store, addresses + expert * address_stride, row_bytes(BLOCK, WIDTH))
    row = tl.program_id(0) // (WIDTH // STEP) * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % (WIDTH // STEP) * STEP
    starts = row_starts(store, row, rows, BLOCK, WIDTH)
    values = load_tile(starts, start, tl.float32, grid, DEQUANT, BLOCK, WIDTH, STEP)
    out += (expert.to(tl.int64) * rows + row)[:, None] * OUT_WIDTH
    if out.dtype.element_ty == tl.int8:
        store_quantized(out, start, values, row[:, None] < rows, WIDTH)
    else:
        tl.store(out + start + tl.arange(0, STEP)[None, :], values, row[:, None] < rows)
