"""Reading tiles of weights of any type: `decoders`, compiled by Triton."""

from types import FunctionType
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from headrace.formats.types import Type
from headrace.kernels import quant
from headrace.kernels.gpu.launcher import INTERPRETED, generation
from headrace.kernels.gpu.primitives import PRIMITIVES, as_float, permute
from headrace.kernels.operands import Layout


@triton.jit
def terms_of(
    rows: tensor, run: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tl.tuple:  # fmt: skip
    """The decoder's terms for each row's `run`. The runs are dealt to the threads in turn, as a flat list.

    `rows` are byte pointers to blocks of `VALUES` in `BYTES`. `grid` is None for a type that has none.
    """
    block, run = tl.reshape(rows, (run.shape[0], 1)), run[:, None]
    if WIDTH % STEP:
        run = tl.minimum(run, WIDTH // 32 - 1)
    block += run // (VALUES // 32) * BYTES
    run, quad = run % (VALUES // 32), tl.arange(0, 8)[None, :]
    return DECODER(block, run, quad) if grid is None else DECODER(block, run, quad, grid)


@triton.jit
def runs(
    rows: tensor, run: tensor, FORMAT: constexpr,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """The 32 values of each."""
    terms = terms_of(rows, run, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
    if tl.float16 == FORMAT and not INTERPRETED:
        a, b, c, d = halves_of(terms)
    else:
        a, b, c, d = value_of(terms, 0), value_of(terms, 1), value_of(terms, 2), value_of(terms, 3)
    return in_order(a, b, c, d).to(FORMAT)


@triton.jit
def in_order(a: tensor, b: tensor, c: tensor, d: tensor) -> tensor:
    """Along two more axes, which stay within a thread."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def level_of(terms: tl.tuple, byte: constexpr) -> tensor:
    """As the lowest byte of a float32 that is 2^23 without it, a code converts at the cost of an addition."""
    _, codes, zero, _ = terms
    return as_float(permute(0x4B000000, codes, 0x3004 + byte)) - (2**23 + zero)


@triton.jit
def value_of(terms: tl.tuple, byte: constexpr) -> tensor:
    scale, _, _, minimum = terms
    return scale * level_of(terms, byte) - minimum


@triton.jit
def halves_of(terms: tl.tuple) -> tl.tuple:
    """The same for float16, where the number is 1,024, and an instruction takes two values at once."""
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
def columns(at: tensor, column: tensor, WIDTH: constexpr, STEP: constexpr) -> tensor:
    """Zeros, where the last step passes the end of a row."""
    return tl.load(at + column, column < WIDTH, 0.0) if WIDTH % STEP else tl.load(at + column)


@triton.jit
def runs_of(rows: tensor, start: tensor, STEP: constexpr) -> tuple[tensor, tensor]:
    """A step's runs, row by row, with the row of each."""
    run = start // 32 + tl.arange(0, rows.shape[0] * STEP // 32) % (STEP // 32)
    return tl.broadcast_to(rows[:, None], (rows.shape[0], STEP // 32)), run


@triton.jit
def decode(
    rows: tensor, start: tensor, FORMAT: constexpr,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """[rows, STEP] values from column `start` on. Columns past the `WIDTH` hold no particular values.

    The `DECODER` of a float type is just its dtype.
    """
    ROWS: constexpr = rows.shape[0]
    if VALUES == 1:
        column = start + tl.arange(0, STEP)[None, :]
        values = columns(rows.to(tl.pointer_type(DECODER))[:, None], column, WIDTH, STEP).to(FORMAT)
    else:
        rows, run = runs_of(rows, start, STEP)
        values = tl.reshape(runs(rows, run, FORMAT, grid, DECODER, VALUES, BYTES, WIDTH, STEP), (ROWS, STEP))
    return values


@triton.jit
def decode_for_tensor_cores(
    rows: tensor, start: tensor, x: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr, WIDTH: constexpr, STEP: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """The same tile and x [STEP, tokens], with the terms of their product in another order.

    Tensor cores want a warp to hold 16 rows, a thread two of them eight apart, and four threads a few columns
    in turn. So four runs are interleaved, and no weight leaves the thread that decodes it.
    """
    ROWS: constexpr = rows.shape[0]
    FOURS: constexpr = STEP // 128
    FEW: constexpr = 2 if generation() == 9 else 4  # as the compiler deals them
    unit = tl.arange(0, ROWS * STEP // 32)
    run = start // 32 + unit // (4 * ROWS) * 4 + unit % 4
    rows = tl.reshape(tl.permute(tl.reshape(rows, (ROWS // 16, 2, 8)), 1, 0, 2), (1, ROWS, 1))
    rows = tl.broadcast_to(rows, (FOURS, ROWS, 4))
    values = runs(rows, run, x.dtype, grid, DECODER, VALUES, BYTES, WIDTH, STEP)
    values = tl.permute(tl.reshape(values, (FOURS, 2, ROWS // 16, 8, 4, 32 // FEW, FEW)), 2, 1, 3, 0, 5, 4, 6)
    inputs = tl.permute(tl.reshape(x, (FOURS, 4, 32 // FEW, FEW, x.shape[1])), 0, 2, 1, 3, 4)
    return tl.reshape(values, (ROWS, STEP)), tl.reshape(inputs, x.shape)


def _for_triton() -> dict[str, Any]:
    """The functions of `decoders` again, with their global names bound to Triton's versions."""
    names: dict[str, Any] = {
        "__name__": quant.__name__,
        "tl": tl,
        "Address": tensor,
        "Quad": tensor,
        "Run": tl.tuple,
        "Values": tensor,
    }
    names |= {primitive.__name__: primitive for primitive in PRIMITIVES}
    for module in quant.MODULES:
        for name, value in vars(module).items():
            if isinstance(value, int):
                names[name] = constexpr(value)
            elif isinstance(value, FunctionType) and value.__module__ == module.__name__:
                assert name not in names, f"the modules share their names, and {name} is taken"
                names[name] = triton.jit(FunctionType(value.__code__, names))
    return names


_COMPILED = _for_triton()
_DECODERS = {Type.F32: tl.float32, Type.F16: tl.float16, Type.BF16: tl.bfloat16} | {
    type: _COMPILED[format.dequantize.__name__] for type, format in quant.QUANT_FORMATS.items()
}


class Decodings:
    def __init__(self, device: torch.device) -> None:
        self._grids = {
            type: torch.from_numpy(format.codebook).to(device)
            for type, format in quant.QUANT_FORMATS.items()
            if format.codebook is not None
        }

    def of(self, layout: Layout) -> tuple[object, ...]:
        """The four arguments that `decode` needs. An I8 row is one block, which is never decoded."""
        if (type := layout.type) is Type.I8:
            return None, None, layout.width, layout.row_bytes
        return self._grids.get(type), _DECODERS[type], type.block_values, type.block_bytes
