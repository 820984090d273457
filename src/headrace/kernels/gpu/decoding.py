"""Reading tiles of weights of any type: `decoders.py`, compiled by Triton."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from headrace.kernels import decoders
from headrace.kernels.operands import Type


@triton.jit
def decode(
    rows: tensor, start: tensor, DECODER: constexpr, VALUES: constexpr, BYTES: constexpr, STEP: constexpr
) -> tensor:
    """[rows, STEP] values from column `start` on. `rows` are byte pointers to blocks of `VALUES` in `BYTES`.

    The `DECODER` of a float type is just its dtype.
    """
    if VALUES == 1:
        values = tl.load(rows.to(tl.pointer_type(DECODER))[:, None] + (start + tl.arange(0, STEP))[None, :])
    else:
        # [rows, runs, 32], so that a scale is decoded once for the 32 values that share it.
        run = (start // 32 + tl.arange(0, STEP // 32))[None, :, None]
        block = rows[:, None, None] + run // (VALUES // 32) * BYTES
        runs = DECODER(block, run % (VALUES // 32), tl.arange(0, 32)[None, None, :])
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
def where(condition: tensor, chosen: tensor, other: tensor) -> tensor:
    return tl.where(condition, chosen, other)


def _for_triton(*primitives: Callable[..., tensor]) -> dict[str, Any]:
    """The functions of `decoders.py` again, with their global names bound to Triton's versions."""
    names: dict[str, Any] = {
        "__name__": decoders.__name__,
        "tl": tl,
        "Address": tensor,
        "Lane": tensor,
        "Values": tensor,
    }
    names |= {primitive.__name__: primitive for primitive in primitives}
    for name, function in vars(decoders).items():
        if isinstance(function, FunctionType) and function.__module__ == decoders.__name__:
            names[name] = triton.jit(FunctionType(function.__code__, names))
    return names


_COMPILED = _for_triton(half, signed, bits, where)
DECODERS = {Type.F32: tl.float32, Type.F16: tl.float16, Type.BF16: tl.bfloat16} | {
    type: _COMPILED[decoder.__name__] for type, decoder in decoders.DECODERS.items()
}
