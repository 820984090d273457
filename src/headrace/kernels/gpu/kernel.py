"""Launching a Triton kernel in about half the usual time.

A prompt of a few thousand tokens makes as many launches, and the card would wait for them.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import triton
from torch import Tensor
from triton.language import constexpr


class Kernel:
    """`kernel[grid](*arguments)`, as in Triton, which is asked only for a kind of call not seen before."""

    def __init__(self, function: Callable[..., None], **options: Sequence[str]) -> None:
        self._compiler = triton.jit(function, **options)
        self._constant = [p.annotation is constexpr for p in inspect.signature(function).parameters.values()]
        self._binaries: dict[tuple[object, ...], Any] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, (*grid, 1, 1)[:3])

    def _launch(self, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int = 3) -> None:
        # All that Triton may specialise a binary on.
        traits: list[object] = [warps, stages]
        values = []
        for value, constant in zip(arguments, self._constant, strict=True):
            if constant or value is None:
                traits.append(value)
            elif type(value) is Tensor:
                traits += value.dtype, value.get_device()
                value = value.data_ptr()
                traits.append(value % 16 == 0)
            elif type(value) is int:
                traits.append((value == 1, value % 16 == 0, value >> 31))
            values.append(value)
        if binary := self._binaries.get(kind := tuple(traits)):
            binary[grid](*values)
        else:  # the interpreter has no binaries, and always comes here
            options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
            self._binaries[kind] = self._compiler[grid](*arguments, **options)


def kernel(*, varying: Sequence[str] = (), unaligned: Sequence[str] = ()) -> Callable[..., Kernel]:
    """No binary is compiled specially for the values of `varying` integers or `unaligned` pointers."""
    return partial(Kernel, do_not_specialize=varying, do_not_specialize_on_alignment=unaligned)


def blocks(count: int, block: int) -> int:
    return -(-count // block)


def lanes(count: int) -> int:
    """Triton's ranges are powers of two."""
    return 1 << (count - 1).bit_length()
