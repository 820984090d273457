"""Copies conversations' state between the device and ordinary RAM."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from headrace.layers.scratch import Scratch, aligned
from headrace.offload.pinning import transfer_buffer
from headrace.offload.transfer import enter_context
from headrace.platforms.cpu import usable_cores
from headrace.platforms.cuda import Driver
from headrace.sizes import MIB

BUFFER_BYTES, MAX_THREADS = 4 * MIB, 8  # the buffers are pinned out of the `Pinner`'s reserve

_Key = TypeVar("_Key")
Pair = tuple[Tensor, Tensor]  # a source and its target, contiguous and alike in shape and type
_Part = tuple[np.ndarray, int]  # bytes on the host, and their address on the device


class Copier:
    """A copy follows the computation that has been launched. This class serves the CPU device."""

    def download(self, arrays: Mapping[_Key, Tensor]) -> dict[_Key, Tensor]:
        """Returns copies on the host."""
        copies = _empty_like(arrays)
        self.copy(zip(arrays.values(), copies.values(), strict=True), to_host=True)
        return copies

    def download_later(self, arrays: Mapping[_Key, Tensor]) -> Future[dict[_Key, Tensor]] | None:
        """As `download`, beside the computation that follows. None if that would gain nothing."""
        return None

    def copy(self, pairs: Iterable[Pair], *, to_host: bool = False) -> None:
        for source, target in pairs:
            target.copy_(source)

    def close(self) -> None:
        """Waits for the copies that are under way."""


class CudaCopier(Copier):
    """The driver would copy such RAM on one thread, and take its page faults there, at a fraction of the
    link's rate. Here several threads each carry a part, through a pinned buffer and a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._driver, self._own = device, Driver(), threading.local()
        self._threads = ThreadPoolExecutor(min(MAX_THREADS, usable_cores()), "headrace-copier")
        # Only one, since it takes its core from the CPU experts.
        self._background = ThreadPoolExecutor(1, "headrace-backup")

    def download_later(self, arrays: Mapping[_Key, Tensor]) -> Future[dict[_Key, Tensor]]:
        def download() -> dict[_Key, Tensor]:
            copies = _empty_like(arrays)
            for parts in _packed(zip(copies.values(), arrays.values(), strict=True)):
                self._download(parts, launched)
            return copies

        launched = self._mark()
        return self._background.submit(download)

    def copy(self, pairs: Iterable[Pair], *, to_host: bool = False) -> None:
        crossing = []
        for source, target in pairs:
            host, device = (target, source) if to_host else (source, target)
            if device.is_cuda and host.device.type == "cpu":
                crossing.append((host, device))
            else:  # as within the GPU, or with KV entries that have overflowed into RAM
                target.copy_(source)
        if not crossing:
            return
        carry: Callable[[list[_Part], torch.cuda.Event], None] = self._download if to_host else self._upload
        launched = self._mark()
        jobs = [self._threads.submit(carry, parts, launched) for parts in _packed(crossing)]
        wait(jobs)  # for all, even if one fails
        for job in jobs:
            job.result()

    def close(self) -> None:
        self._background.shutdown(cancel_futures=True)
        self._threads.shutdown()

    def _download(self, parts: list[_Part], after: torch.cuda.Event) -> None:
        stream, places = self._prepare(parts, after)
        for (_, address), place in zip(parts, places, strict=True):
            self._driver.download(address, place.ctypes.data, len(place), stream)
        stream.synchronize()
        for (host, _), place in zip(parts, places, strict=True):
            np.copyto(host, place)

    def _upload(self, parts: list[_Part], after: torch.cuda.Event) -> None:
        stream, places = self._prepare(parts, after)
        for (host, address), place in zip(parts, places, strict=True):
            np.copyto(place, host)
            self._driver.upload(place.ctypes.data, address, len(place), stream)
        stream.synchronize()

    def _prepare(
        self, parts: list[_Part], after: torch.cuda.Event
    ) -> tuple[torch.cuda.Stream, list[np.ndarray]]:
        """This thread's stream, and each part's place in its buffer."""
        own = self._own
        if not hasattr(own, "buffer"):
            own.stream = torch.cuda.Stream(self._device)
            enter_context(own.stream)
            own.buffer = transfer_buffer(BUFFER_BYTES, dtype=torch.uint8, pinned=True).numpy()
        own.stream.wait_event(after)
        return own.stream, np.split(own.buffer, np.cumsum([len(host) for host, _ in parts]))[:-1]

    def _mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self._device))
        return event


def _empty_like(arrays: Mapping[_Key, Tensor]) -> dict[_Key, Tensor]:
    """They share one allocation, for which NumPy asks for huge pages."""
    nbytes = sum(aligned(array.nbytes) for array in arrays.values())
    memory = Scratch(torch.from_numpy(np.empty(max(1, nbytes), np.uint8)))
    return {key: memory.alloc(array.dtype, *array.shape) for key, array in arrays.items()}


def _packed(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[list[_Part]]:
    """The bytes of host and device arrays, in lists that fill a buffer, but for the last."""
    parts, room = list[_Part](), BUFFER_BYTES
    for host, device in pairs:
        assert (host.shape, host.dtype) == (device.shape, device.dtype) and device.is_contiguous()
        rest, address = host.reshape(-1).view(torch.uint8).numpy(), device.data_ptr()
        while taken := min(len(rest), room):
            parts.append((rest[:taken], address))
            rest, address, room = rest[taken:], address + taken, room - taken
            if not room:
                yield parts
                parts, room = [], BUFFER_BYTES
    if parts:
        yield parts
