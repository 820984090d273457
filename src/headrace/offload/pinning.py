"""Pinned host memory, of which Windows and WSL2 grant only so much."""

import math
import mmap
import threading
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from headrace.platforms.cuda import Driver, PinError
from headrace.sizes import MIB, format_size

RESERVE_BYTES = 128 * MIB  # for what PyTorch and the driver pin after loading: inputs, logits and graphs


class Pinner:
    """Pins memory for a device, up to `limit` bytes in all. Any thread may call it.

    It holds a reserve until `release_reserve`, so that experts cannot take all that the system grants.
    On a CPU nothing is pinned, but the limit applies alike.
    """

    def __init__(self, device: torch.device, limit: int | None = None) -> None:
        self._driver = Driver() if device.type == "cuda" else None
        self.on_gpu = device.type == "cuda"
        self._limit, self._taken, self._lock = limit, 0, threading.Lock()
        self._pinned: dict[int, np.ndarray] = {}  # by address; keeps each mapping alive until it is unpinned
        self._reserve: np.ndarray | None = None

    def hold_reserve(self) -> None:
        if self._driver:
            try:
                self.pin(reserve := anonymous_memory(RESERVE_BYTES))
                self._reserve = reserve
            except PinError:
                self._taken, self._limit = RESERVE_BYTES, self._limit or 0

    def release_reserve(self) -> None:
        """Returns it to the system. It still counts towards the limit."""
        if self._reserve is not None:
            self._unregister(self._reserve)
            self._reserve = None

    def pin(self, memory: np.ndarray) -> int:
        """Returns the address at which kernels find it, or raises `PinError`."""
        self._take(memory.nbytes)
        try:
            address = self._driver.register(memory) if self._driver else int(memory.ctypes.data)
        except PinError:
            self._take(-memory.nbytes)
            raise
        self._pinned[memory.ctypes.data] = memory
        return address

    def zeros(self, dtype: torch.dtype, *sizes: int) -> list[Tensor]:
        """New pinned arrays, each with one address for the host and for kernels. Raises `PinError`."""
        nbytes = sum(1 << (size * dtype.itemsize - 1).bit_length() for size in sizes)  # as PyTorch rounds
        self._take(nbytes)
        try:
            return [torch.zeros(size, dtype=dtype, pin_memory=self.on_gpu) for size in sizes]
        except RuntimeError as error:
            self._take(-nbytes)
            raise PinError("the system grants no more") from error

    def close(self) -> None:
        """No copy or kernel may be using the memory."""
        for memory in list(self._pinned.values()):
            self._unregister(memory)
        self._reserve = None

    def _take(self, nbytes: int) -> None:
        with self._lock:
            if nbytes > 0 and self._taken + nbytes > (math.inf if self._limit is None else self._limit):
                raise PinError(over_limit(self._limit))
            self._taken += nbytes

    def _unregister(self, memory: np.ndarray) -> None:
        if self._driver:
            self._driver.unregister(memory)
        del self._pinned[memory.ctypes.data]


def over_limit(limit: int | None) -> str:
    return f"--pin-limit is {format_size(limit)}" if limit else "nothing may be pinned"


def anonymous_memory(nbytes: int) -> np.ndarray:
    """uint8 zeros that begin at a page, and take no RAM until they are touched."""
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError, AttributeError):  # a drive, a copy and the GPU all translate each address
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def transfer_buffer(*shape: int, dtype: torch.dtype, pinned: bool) -> Tensor:
    """Host memory for copies to or from a device. If the system will pin no more, they are only slower."""
    if pinned:
        with suppress(RuntimeError):
            return torch.empty(shape, dtype=dtype, pin_memory=True)
    return torch.empty(shape, dtype=dtype)
