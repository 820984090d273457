"""The way from the file into the arena. On a CPU it is a copy that expands weights as it goes."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from headrace.formats.gguf import StoredTensor

VALUES_AT_ONCE = 1 << 18  # small enough for the decoder's temporaries to stay in the CPU's cache

Marker = torch.cuda.Event | None
"""A point in a stream of work. A CPU has none, as its work is done by the time a call returns."""

Arrival = Future[Marker]


class Copy(NamedTuple):
    tensor: StoredTensor
    start: int  # bytes into the tensor
    nbytes: int  # in the file
    target: int  # address in the arena


class Note(NamedTuple):
    """A few host bytes that travel with copies, such as their addresses."""

    values: np.ndarray
    target: Tensor


class Link:
    """Sends arrive in the order in which they were made."""

    def __init__(self, arena: Tensor, *, expands: bool) -> None:
        self._arena = arena
        self._expands = expands
        self._threads = ThreadPoolExecutor(torch.get_num_threads(), "headrace-link")

    def mark(self) -> Marker:
        """The point that the computation will reach once all launched so far is done."""
        return None

    def send(self, copies: Sequence[Copy], notes: Sequence[Note] = (), after: Sequence[Marker] = ()) -> None:
        """Start copying, once the computation has passed the markers."""
        parts = [part for copy in copies for part in _parts(copy)] if self._expands else copies
        list(self._threads.map(self._copy, parts))
        for values, target in notes:
            target.copy_(torch.from_numpy(values))

    def latest(self) -> Arrival | None:
        """The arrival of all that has been sent, unless the computation already waits for it."""
        return None

    def wait(self, arrival: Arrival | None) -> None:
        """Hold back the computation, but not the host, until then. Raises if a copy failed."""

    def upload(self, blocks: np.ndarray, type: gguf.GGMLQuantizationType, out: Tensor) -> None:
        """Bring rows of weights that the host has gathered, in line with the computation."""
        out.copy_(torch.from_numpy(self._held(blocks, type)).flatten(), non_blocking=True)

    def close(self) -> None:
        self._threads.shutdown()

    def _held(self, blocks: np.ndarray, type: gguf.GGMLQuantizationType) -> np.ndarray:
        return gguf.dequantize(blocks, type).view(np.uint8) if self._expands else blocks

    def _copy(self, copy: Copy) -> None:
        held = self._held(copy.tensor.bytes[copy.start : copy.start + copy.nbytes], copy.tensor.type)
        self._arena.numpy()[copy.target : copy.target + len(held)] = held


def _parts(copy: Copy) -> list[Copy]:
    values, size = gguf.GGML_QUANT_SIZES[copy.tensor.type]
    step = VALUES_AT_ONCE // values * size
    return [
        Copy(copy.tensor, copy.start + at, min(step, copy.nbytes - at), copy.target + at // size * values * 4)
        for at in range(0, copy.nbytes, step)
    ]
