"""Gives the device to one of a pipeline's models at a time, and streams the matrices that do not fit.

A model's first call streams them all, and so shows what its activations need. Then a denoiser, which is
called again, keeps as many as fit in the rest. The others' copies hide behind their arithmetic.
"""

import logging
import mmap
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import as_strided
from torch import Tensor, nn

from headrace.diffusion.weights import StreamedLinear
from headrace.kernels.backend import Backend
from headrace.layers.scratch import Scratch, aligned
from headrace.offload.pinning import Pinner
from headrace.offload.transfer import Marker
from headrace.platforms.cuda import PinError
from headrace.sizes import MIB, format_size

log = logging.getLogger(__name__)

RING_BUFFERS = 6  # about a transformer block's matrices
ALLOCATOR_SLACK = 128 * MIB  # for later steps, whose activations may be placed less well


class _Buffer(NamedTuple):
    memory: Tensor
    ready: Marker  # for its next use, once the device has passed this


class Streamer:
    """`budget` bounds what PyTorch allocates. On a CPU it counts weights alone, to stand in for a GPU's."""

    def __init__(self, backend: Backend, budget: int | None) -> None:
        self.backend, self.budget, self._device = backend, budget, backend.device
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._pinner = Pinner(self._device)
        self.bytes_moved = 0
        self._model: nn.Module | None = None  # that has the device
        self._on_host: list[tuple[Tensor, Tensor]] = []  # its other tensors, each with its values
        self._following: dict[StreamedLinear, StreamedLinear] = {}  # as last seen
        self._latest: StreamedLinear | None = None
        self._resident: dict[StreamedLinear, Tensor] = {}
        self._free, self._arriving = deque[_Buffer](), deque[tuple[StreamedLinear, _Buffer]]()
        if self._stream and budget:
            total = torch.cuda.get_device_properties(self._device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, budget / total), self._device)

    def adopt(self, model: nn.Module) -> None:
        """From now on, calling it brings it to the device."""
        linears = _linears(model)
        self._following |= dict(pairwise([*linears, *linears[:1]]))
        for linear in linears:
            linear.multiply = self._multiply
        model.register_forward_pre_hook(lambda own, _: self.bring(own))

    def pin(self, model: nn.Module, limit: int) -> None:
        """Pins up to so many bytes of its matrices where they lie. The others move more slowly."""
        for data in page_runs([linear.stored.data for linear in _linears(model)]):
            if (limit := limit - data.nbytes) < 0:
                return
            try:
                self._pinner.pin(data)
            except PinError as error:
                log.info("Not all weights are pinned, because %s", error)
                return

    def bring(self, model: nn.Module) -> None:
        if model is self._model:
            return
        self.release()
        self._model, self._on_host = (
            model,
            [(own, own.data) for own in chain(model.parameters(), model.buffers())],
        )
        for own, values in self._on_host:
            own.data = values.to(self._device)
        if (linears := _linears(model)) and self.budget is not None:
            size = max(linear.stored.data.nbytes for linear in linears)
            self._free += (_Buffer(self._allocate(size), self._mark()) for _ in range(RING_BUFFERS))

    def settle(self) -> None:
        """After the model's first call, fills the memory that it left with evenly spread matrices."""
        if self.budget is None or not self._model or self._resident:
            return
        sizes = {linear: aligned(linear.stored.data.nbytes) for linear in _linears(self._model)}
        room, total, chosen = self.budget - self._peak(), sum(sizes.values()), list[StreamedLinear]()
        credit = 0
        for linear, size in sizes.items():
            if (credit := credit + size * min(room, total)) >= size * total:
                chosen.append(linear)
                credit -= size * total
        scratch = Scratch(self._allocate(nbytes := sum(map(sizes.__getitem__, chosen))))
        for linear in chosen:
            self._resident[linear] = self._copy(linear, scratch.alloc(torch.uint8, linear.stored.data.nbytes))
        log.debug("%s of %s stay on the device", format_size(nbytes), format_size(total))

    def release(self) -> None:
        if self._stream:
            torch.cuda.synchronize(self._device)
        for own, values in self._on_host:
            own.data = values
        self._model, self._on_host, self._latest = None, [], None
        for held in (self._resident, self._free, self._arriving):
            held.clear()
        if self._stream:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)

    def close(self) -> None:
        self.release()
        self._pinner.close()
        if self._stream:
            torch.cuda.set_per_process_memory_fraction(1.0, self._device)

    def _multiply(self, linear: StreamedLinear, x: Tensor) -> Tensor:
        if self._latest:
            self._following[self._latest] = linear
        self._latest = linear
        with self._bytes_of(linear) as data:
            return F.linear(x, linear.stored.expand(data, x.dtype, self.backend.kernels), linear.bias)

    @contextmanager
    def _bytes_of(self, linear: StreamedLinear) -> Iterator[Tensor]:
        if self.budget is None or linear in self._resident:
            yield self._resident.get(linear, linear.stored.tensor)
            return
        while self._arriving and self._arriving[0][0] is not linear:  # it was foreseen wrongly
            self._free.append(self._arriving.popleft()[1])
        if not self._arriving:
            self._send(linear)
        memory, arrived = self._arriving.popleft()[1]
        if arrived:
            arrived.wait()
        try:
            yield memory[: linear.stored.data.nbytes]
        finally:
            self._free.append(_Buffer(memory, self._mark()))
        for later in islice(
            self._after(self._arriving[-1][0] if self._arriving else linear), len(self._free)
        ):
            self._send(later)

    def _after(self, linear: StreamedLinear) -> Iterator[StreamedLinear]:
        """The streamed ones that should come next."""
        for _ in self._following:
            if (linear := self._following[linear]) not in self._resident:
                yield linear

    def _send(self, linear: StreamedLinear) -> None:
        memory, unused = self._free.popleft()
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            if unused:
                unused.wait()
            self._copy(linear, memory[: linear.stored.data.nbytes])
            self._arriving.append((linear, _Buffer(memory, self._mark())))

    def _copy(self, linear: StreamedLinear, out: Tensor) -> Tensor:
        self.bytes_moved += len(out)
        return out.copy_(linear.stored.tensor, non_blocking=True)

    def _allocate(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self._device)

    def _mark(self) -> Marker:
        return torch.cuda.current_stream(self._device).record_event() if self._stream else None

    def _peak(self) -> int:
        if self._stream:
            return torch.cuda.max_memory_reserved(self._device) + ALLOCATOR_SLACK
        buffers = chain(self._free, (buffer for _, buffer in self._arriving))
        return sum(len(buffer.memory) for buffer in buffers) + sum(own.nbytes for _, own in self._on_host)


def page_runs(arrays: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Views that join the arrays which share a page, since the driver refuses to pin any page twice."""
    runs: list[tuple[np.ndarray, int]] = []  # the first array of each, and the address of its end
    for array in sorted(arrays, key=lambda array: array.ctypes.data):
        start, stop = array.ctypes.data, array.ctypes.data + array.nbytes
        if runs and start // mmap.PAGESIZE <= (runs[-1][1] - 1) // mmap.PAGESIZE:
            runs[-1] = runs[-1][0], max(stop, runs[-1][1])
        else:
            runs.append((array, stop))
    return (as_strided(first, [stop - first.ctypes.data]) for first, stop in runs)


def _linears(model: nn.Module) -> list[StreamedLinear]:
    return [own for own in model.modules() if isinstance(own, StreamedLinear)]
