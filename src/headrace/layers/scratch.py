"""Memory that lasts for a step, or for a pass."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

ALIGNMENT = 256


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Scratch:
    """A stack allocator over part of the arena.

    Addresses repeat from layer to layer and from step to step, as a graph needs. So views are made only once.
    """

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._views: dict[tuple[object, ...], Tensor] = {}
        self._used = 0
        self.peak = 0

    def alloc(self, dtype: torch.dtype, *shape: int) -> Tensor:
        start, stop = self._used, self._used + math.prod(shape) * dtype.itemsize
        if (key := (start, dtype, shape)) not in self._views:
            if stop > len(self._memory):
                raise AssertionError(f"the plan gave {len(self._memory)} bytes, but {stop} are needed")
            self._views[key] = self._memory[start:stop].view(dtype).view(shape)
            self.peak = max(self.peak, aligned(stop))
        self._used = aligned(stop)
        return self._views[key]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Whatever is taken inside is given back at the end."""
        used = self._used
        try:
            yield
        finally:
            self._used = used
