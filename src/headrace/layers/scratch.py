"""A stack allocator for the activations of a forward pass."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

ALIGNMENT = 256


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Scratch:
    """Allocates tensors from a slice of the arena.

    Addresses repeat across layers and decode steps, as CUDA graphs require, so each view is cached.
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
        """Frees, on exit, whatever was allocated inside."""
        used = self._used
        try:
            yield
        finally:
            self._used = used
