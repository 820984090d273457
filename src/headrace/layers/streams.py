"""A second CUDA stream. A decode step's small kernels leave the GPU half idle, so two can run at once."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from headrace.layers.scratch import Scratch


class AuxStream:
    """For use while a graph is captured, where a fork and a join cost nothing."""

    def __init__(self, device: torch.device) -> None:
        self.scratch = _GraphScratch(torch.empty(0, device=device))
        self._stream, self._forked = torch.cuda.Stream(device, priority=-1), False

    @contextmanager
    def fork(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        self._forked = True
        with torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        if self._forked:
            torch.cuda.current_stream().wait_stream(self._stream)
        self._forked = False


class _GraphScratch(Scratch):
    """Allocates from the graphs' pool, which never gives one stream what another has freed."""

    def alloc(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self._memory.new_empty(shape, dtype=dtype)
