"""Reading tiles of weights of any type: `decoders`, compiled by Triton."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from headrace.formats.types import Type
from headrace.kernels import decoders
from headrace.kernels.decoders.codebooks import GRIDS
from headrace.kernels.operands import Layout


@triton.jit
def decode(
    rows: tensor, start: tensor,
    grid: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr, STEP: constexpr,
) -> tensor:  # fmt: skip
    """[rows, STEP] values from column `start` on. `rows` are byte pointers to blocks of `VALUES` in `BYTES`.

    The `DECODER` of a float type is just its dtype. `grid` is None for a type that has none.
    """
    if VALUES == 1:
        values = tl.load(rows.to(tl.pointer_type(DECODER))[:, None] + (start + tl.arange(0, STEP))[None, :])
    else:
        # [rows, runs, 32], so that a scale is decoded once for the 32 values that share it.
        run = (start // 32 + tl.arange(0, STEP // 32))[None, :, None]
        block = rows[:, None, None] + run // (VALUES // 32) * BYTES
        run, lane = run % (VALUES // 32), tl.arange(0, 32)[None, None, :]
        runs = DECODER(block, run, lane) if grid is None else DECODER(block, run, lane, grid)
        values = tl.reshape(runs, (rows.shape[0], STEP))
    return values


@triton.jit
def half(at: tensor) -> tensor:
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def signed(at: tensor) -> tensor:
    return tl.load(at).to(tl.int8, bitcast=True).to(tl.int32)


@triton.jit
def bits(at: tensor, shift: tensor, count: constexpr) -> tensor:
    return (tl.load(at).to(tl.int32) >> shift) & ((1 << count) - 1)


@triton.jit
def word(at: tensor) -> tensor:
    return tl.load(at.to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def as_half(pattern: tensor) -> tensor:
    return pattern.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def as_float(pattern: tensor) -> tensor:
    return pattern.to(tl.float32, bitcast=True)


@triton.jit
def level(levels: constexpr, index: tensor) -> tensor:
    """By a shift of the lower or the upper eight, which touches no memory."""
    lower, upper = tl.full((), levels % 2**64, tl.uint64), tl.full((), levels // 2**64, tl.uint64)
    return (tl.where(index < 8, lower, upper) >> ((index & 7) * 8).to(tl.uint64)).to(tl.int8).to(tl.int32)


@triton.jit
def point(grid: tensor, index: tensor, lane: tensor, size: constexpr) -> tensor:
    """The compiler sees that neighbouring lanes share an index, and reads their point at once."""
    return tl.load(grid + (index * size + lane % size)).to(tl.int32)


@triton.jit
def where(condition: tensor, chosen: tensor, other: tensor) -> tensor:
    return tl.where(condition, chosen, other)


def _for_triton(*primitives: Callable[..., tensor]) -> dict[str, Any]:
    """The functions of `decoders` again, with their global names bound to Triton's versions."""
    names: dict[str, Any] = {
        "__name__": decoders.__name__,
        "tl": tl,
        "Address": tensor,
        "Lane": tensor,
        "Values": tensor,
    }
    names |= {primitive.__name__: primitive for primitive in primitives}
    for module in decoders.MODULES:
        for name, value in vars(module).items():
            if isinstance(value, int):
                names[name] = constexpr(value)
            elif isinstance(value, FunctionType) and value.__module__ == module.__name__:
                assert name not in names, f"the modules share their names, and {name} is taken"
                names[name] = triton.jit(FunctionType(value.__code__, names))
    return names


_COMPILED = _for_triton(half, signed, bits, word, as_half, as_float, level, point, where)
_DECODERS = {Type.F32: tl.float32, Type.F16: tl.float16, Type.BF16: tl.bfloat16} | {
    type: _COMPILED[decoder.__name__] for type, decoder in decoders.DECODERS.items()
}


class Decodings:
    def __init__(self, device: torch.device) -> None:
        self._grids = {type: torch.from_numpy(grid).to(device) for type, grid in GRIDS.items()}

    def of(self, layout: Layout) -> tuple[object, ...]:
        """The four arguments that `decode` needs. An I8 row is one block, which is never decoded."""
        if (type := layout.type) is Type.I8:
            return None, None, layout.width, layout.row_bytes
        return self._grids.get(type), _DECODERS[type], type.block_values, type.block_bytes
