"""Passes recorded as CUDA graphs.

A short pass takes the card less time than the host needs to launch it. Its size is one of a few, its
addresses follow from its size, and its positions and lengths are on the card. Where the host has experts to
send, a step is cut into several graphs, after each router.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch.cuda import CUDAGraph

from headrace.kernels.gpu import prefix
from headrace.kernels.operands import Stack, Tiling
from headrace.layers.scratch import ALIGNMENT, Scratch
from headrace.models.model import Model
from headrace.offload.drives import Drives
from headrace.offload.feed import Feed
from headrace.planner.footprint import INDEX_BYTES
from headrace.planner.passes import PIECE_TOKENS
from headrace.runner.forward import Pass
from headrace.runner.inputs import Intake


class Recording(NamedTuple):
    graphs: list[CUDAGraph]
    tilings: list[Tiling]  # where the routers' choices are, at each cut


class Cutter:
    """Takes the place of the host's feed in a recording. Each layer's experts must arrive as one group."""

    def __init__(self, feed: Feed, cut: Callable[[], None]) -> None:
        self._feed, self._cut, self.tilings = feed, cut, list[Tiling]()

    def send_ahead(self, layers: Iterable[int]) -> None:
        """That is for each replay to do."""

    def ask(self, layer: int, tiling: Tiling) -> None:
        self.tilings.append(tiling)
        self._cut()

    def take(self, layer: int) -> Iterator[tuple[range, list[Stack]]]:
        experts = range(len(self.tilings[layer].counts))
        yield experts, self._feed.table.stacks(layer, experts)


class Graphs:
    """They begin by copying from fixed places on the host, so one call sets the card to work."""

    def __init__(self, model: Model, drives: Drives) -> None:
        self._model, self._drives = model, drives
        self._by_shape: dict[tuple[object, ...], Recording] = {}

    def record(self, current: Pass, layers: range, *, cut: bool) -> None:
        """Nothing is computed. Unless it is `cut`, the pass's table of addresses must be filled already."""
        graphs, tilings = list[CUDAGraph](), list[Tiling]()
        if cut:
            assert isinstance(current.feed, Feed)
            current.feed = Cutter(current.feed, partial(self._begin, graphs))
            tilings = current.feed.tilings
        with self._staging.scope(), self._capturing(graphs):
            list(current.run(self._intake, layers))
        self._by_shape[current.manifest.shape] = Recording(graphs, tilings)

    def capture(self, launch: Callable[[], None]) -> CUDAGraph:
        with self._capturing(graphs := list[CUDAGraph]()):
            launch()
        return graphs[0]

    def replay(self, current: Pass, *, cut: bool) -> bool:
        """False if there is none of that shape, or the host must hand the sequence's past to cuDNN."""
        manifest = current.manifest
        graphs, tilings = self._by_shape.get(manifest.shape, ((), ()))
        if not graphs or cut != bool(tilings) or (manifest.sole and any(prefix.key_blocks(manifest.sole))):
            return False
        self._replayed.synchronize()  # a cancelled pass may not have taken its bytes yet
        with self._staging.scope():
            self._intake.data(manifest)
            deque(self._intake.embeddings(manifest), 0)
        graphs[0].replay()
        self._replayed.record()
        current.feed.send_ahead(range(len(tilings)))
        for layer, tiling in enumerate(tilings):
            current.feed.ask(layer, tiling)
            for _ in current.feed.take(layer):
                graphs[layer + 1].replay()
        return True

    @contextmanager
    def _capturing(self, graphs: list[CUDAGraph]) -> Iterator[None]:
        with torch.cuda.stream(self._stream):
            self._begin(graphs)
            try:
                yield
            finally:
                graphs[-1].capture_end()

    def _begin(self, graphs: list[CUDAGraph]) -> None:
        """Another graph, where the last of these ends."""
        if graphs:
            graphs[-1].capture_end()
        graphs.append(CUDAGraph())
        graphs[-1].capture_begin(self._pool, "thread_local")

    @cached_property
    def _pool(self) -> "torch.cuda._POOL_HANDLE":
        return torch.cuda.graph_pool_handle()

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
