"""Keeps the residual of a long prefill in pinned RAM, when the device cannot hold it."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress

import numpy as np
import torch
from torch import Tensor

from headrace.offload.pinning import Pinner
from headrace.offload.transfer import Marker
from headrace.planner.workspace import ACTIVATION_BUFFERS
from headrace.platforms.cuda import PinError


class HostActivations:
    """The host memory. Each device buffer has a stream, so one chunk can come while another goes."""

    def __init__(self, nbytes: int, device: torch.device, pinner: Pinner) -> None:
        self._device, memory = device, np.zeros(nbytes, np.uint8)
        self._memory, self._streams = torch.from_numpy(memory), list[torch.cuda.Stream]()
        if nbytes and device.type == "cuda":
            self._streams = [torch.cuda.Stream(device) for _ in range(ACTIVATION_BUFFERS)]
            with suppress(PinError):  # copies are then only slower
                pinner.pin(memory)

    def rows(self, count: int, buffers: Tensor) -> Tensor:
        """So many, shaped like those of `buffers` [buffers, tokens, ...]."""
        return (
            self._memory[: count * buffers[0, 0].nbytes].view(buffers.dtype).view(count, *buffers.shape[2:])
        )

    def mark(self) -> Marker:
        return torch.cuda.current_stream(self._device).record_event() if self._streams else None

    def wait(self, marker: Marker) -> None:
        if marker:
            torch.cuda.current_stream(self._device).wait_event(marker)

    def copy(self, buffer: int, source: Tensor, target: Tensor, after: Marker) -> Marker:
        with torch.cuda.stream(self._streams[buffer]) if self._streams else nullcontext():
            self.wait(after)
            target.copy_(source, non_blocking=True)
            return self.mark()

    def synchronize(self) -> None:
        for stream in self._streams:
            stream.synchronize()


class OffloadedResidual:
    """Chunks take the device's buffers in turn. One that leaves makes room for the next in line."""

    def __init__(self, host: HostActivations, buffers: Tensor, chunks: Sequence[slice]) -> None:
        assert len(chunks) > ACTIVATION_BUFFERS
        self._host, self._buffers, self._rows = host, buffers, host.rows(chunks[-1].stop, buffers)
        self._chunks, self._turn = [self._rows[chunk] for chunk in chunks], 0
        self._loaded: list[Marker] = [None] * ACTIVATION_BUFFERS  # by buffer
        self._stored: dict[int, Marker] = {}  # by chunk

    def chunks(self) -> Iterator[Tensor]:
        """Each on the device, to be changed in place. The first time, it holds anything."""
        host, chunks = self._host, self._chunks
        for index, chunk in enumerate(chunks):
            buffer, following = self._turn % ACTIVATION_BUFFERS, (index + ACTIVATION_BUFFERS) % len(chunks)
            host.wait(self._loaded[buffer])
            yield (x := self._buffers[buffer, : len(chunk)])
            self._loaded[buffer] = self._stored[index] = host.copy(buffer, x, chunk, host.mark())
            if following in self._stored:
                place = self._buffers[buffer, : len(chunks[following])]
                self._loaded[buffer] = host.copy(buffer, chunks[following], place, self._stored[following])
            self._turn += 1

    def select(self, rows: Tensor, out: Tensor) -> None:
        self._host.synchronize()
        out.copy_(self._rows[rows])
