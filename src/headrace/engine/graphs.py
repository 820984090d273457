"""Passes recorded as CUDA graphs, where the host has no experts to send.

A short pass takes the card less time than the host needs to launch it. Its size is one of a few, its
addresses follow from its size, and its positions and lengths are on the card.
"""

from collections import deque
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch.cuda import CUDAGraph

from headrace.blocks.scratch import ALIGNMENT, Scratch
from headrace.engine.batching import Manifest
from headrace.engine.intake import Intake
from headrace.engine.one_pass import Pass
from headrace.kernels.gpu import prefix
from headrace.models.model import Model
from headrace.plan.footprint import INDEX_BYTES
from headrace.plan.passes import PIECE_TOKENS
from headrace.tiers.drives import Drives


class Graphs:
    """They begin by copying from fixed places on the host, so one call sets the card to work."""

    def __init__(self, model: Model, drives: Drives) -> None:
        self._model, self._drives = model, drives
        self._by_shape: dict[tuple[object, ...], CUDAGraph] = {}

    def record(self, current: Pass, layers: range) -> None:
        """Nothing is computed. The pass's table of addresses must be filled already."""

        def launch() -> None:
            list(current.run(self._intake, layers))

        with self._staging.scope():
            self._by_shape[current.manifest.shape] = self.capture(launch)

    def capture(self, launch: Callable[[], None]) -> CUDAGraph:
        graph, other = CUDAGraph(), next(iter(self._by_shape.values()), None)
        with torch.cuda.stream(self._stream):
            graph.capture_begin(other.pool() if other else None, "thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        return graph

    def replay(self, manifest: Manifest) -> bool:
        """False if there is none of that shape, or the host must hand the sequence's past to cuDNN."""
        graph, sole = self._by_shape.get(manifest.shape), manifest.sole
        if not graph or (sole and any(prefix.key_blocks(sole))):
            return False
        self._replayed.synchronize()  # a cancelled pass may not have taken its bytes yet
        with self._staging.scope():
            self._intake.data(manifest)
            deque(self._intake.embeddings(manifest), 0)
        graph.replay()
        self._replayed.record()
        return True

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """Graphs share their memory only if they were recorded on the same one."""
        return torch.cuda.Stream()

    @cached_property
    def _replayed(self) -> torch.cuda.Event:
        return torch.cuda.Event()

    @cached_property
    def _staging(self) -> Scratch:
        sizes = [INDEX_BYTES, *(table.layout.row_bytes for table in self._model.tables)]
        sizes += [self._model.ngrams.layout.row_bytes] if self._model.ngrams else []
        nbytes = PIECE_TOKENS * sum(sizes) + len(sizes) * ALIGNMENT
        return Scratch(torch.empty(nbytes, dtype=torch.uint8, pin_memory=True))

    @cached_property
    def _intake(self) -> Intake:
        return Intake(self._model, self._drives, partial(self._staging.take, torch.uint8))
