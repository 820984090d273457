"""Passes recorded as CUDA graphs, where the host has no experts to send.

A short pass takes the card less time than the host needs to launch it. Its size is one of a few, its
addresses follow from its size, and its positions and lengths are on the card.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch.cuda import CUDAGraph

from headrace.engine.one_pass import Pass
from headrace.kernels.gpu import prefix


class Graphs:
    def __init__(self) -> None:
        self._by_shape: dict[tuple[int, ...], CUDAGraph] = {}

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """Graphs share their memory only if they were recorded on the same one."""
        return torch.cuda.Stream()

    def record(self, current: Pass, layers: range) -> None:
        """Nothing is computed. The pass's table of addresses must be filled already."""

        def launch() -> None:
            current.feed.send_ahead(layers)
            list(current.layers(layers))

        self._by_shape[_shape(current)] = self.capture(launch)

    def capture(self, launch: Callable[[], None]) -> CUDAGraph:
        graph, other = CUDAGraph(), next(iter(self._by_shape.values()), None)
        with torch.cuda.stream(self._stream):
            graph.capture_begin(other.pool() if other else None, "thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        return graph

    def find(self, current: Pass) -> CUDAGraph | None:
        """There is none if the host must hand the sequence's past to cuDNN."""
        sole = current.pieces[0].batch.spans.sole
        return None if sole and any(prefix.key_blocks(sole)) else self._by_shape.get(_shape(current))


def _shape(current: Pass) -> tuple[int, ...]:
    """All that its launches depend on."""
    spans, legs = current.pieces[0].batch.spans, current.pieces[0].batch.legs
    sizes = spans.table.shape[0], spans.longest, legs.table.shape[0], legs.longest
    return current.plan.tokens, len(current.pieces), *sizes
