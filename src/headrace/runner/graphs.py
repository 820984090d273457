"""Short passes, captured once and replayed: launching their kernels from Python takes longer than they do.

A pass's size is one of a few, its addresses follow from its size, and its positions and lengths are tensors.
"""

import gc
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.cuda import CUDAGraph

from headrace.kernels.backend import Backend
from headrace.kernels.cpu.kernels import CpuKernels
from headrace.kernels.cpu.launcher import Call, run_calls
from headrace.kernels.gpu.attention import prefix
from headrace.kernels.operands import MAX_GEMV_TOKENS, ExpertTiling
from headrace.kernels.reference import Kernels
from headrace.layers.scratch import ALIGNMENT, Scratch
from headrace.layers.streams import AuxStream
from headrace.models.model import Model
from headrace.offload.sources import HostStreamer, WeightGroup, WeightSource
from headrace.offload.transfer import Marker, TransferQueue
from headrace.planner.execution import ExecutionPlan, GraphMode
from headrace.planner.footprint import INDEX_BYTES
from headrace.planner.workspace import CHUNK_TOKENS
from headrace.runner.batch import BatchEntry, InputReader
from headrace.runner.forward import Block, ForwardPass, HostStep

log = logging.getLogger(__name__)

LAYERS_AHEAD = 3  # of the GPU: enough to hide the host's hiccups, and few enough to cancel promptly


# The host's work between two graphs. The second is launched when this yields.
_Break = Callable[[ForwardPass], Iterable[object]]


class Graphs(Protocol):
    def backend_for(self, plan: ExecutionPlan) -> Backend:
        """What such a pass must be built on."""

    def run(self, forward: ForwardPass, block: Block) -> Iterator[int]:
        """Replays the block if it was captured, or else runs it. Yields the count of layers launched."""


class _Capture(NamedTuple):
    mode: GraphMode
    graphs: list[CUDAGraph]
    breaks: list[_Break]


class CudaGraphs:
    """They begin by copying their inputs from fixed places on the host."""

    def __init__(
        self, backend: Backend, model: Model, transfers: TransferQueue, blocks: Sequence[Block]
    ) -> None:
        self._backend, self._transfers, self._blocks = backend, transfers, blocks
        self._by_shape: dict[tuple[object, ...], dict[Block, _Capture]] = {}
        # A batch of each shape that has memory set aside, and is captured at first use unless sooner.
        self.deferred: dict[tuple[object, ...], list[BatchEntry]] = {}
        sizes = [INDEX_BYTES, *(table.layout.row_bytes for table in model.embeddings)]
        sizes += [model.ngrams.layout.row_bytes] if model.ngrams else []
        self._input_bytes, self._model = CHUNK_TOKENS * sum(sizes) + len(sizes) * ALIGNMENT, model
        # Graphs share their memory only if they were captured on the same stream.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self.aux = AuxStream(backend.device)
        self._replayed = torch.cuda.Event()

    def backend_for(self, plan: ExecutionPlan) -> Backend:
        return self._backend

    def run(self, forward: ForwardPass, block: Block) -> Iterator[int]:
        shape, sole = forward.batch.shape, forward.batch.sole
        # The host hands a long prefix to cuDNN, in calls that depend on its length.
        can_replay = forward.plan.graph is not GraphMode.EAGER and not (sole and any(prefix.key_blocks(sole)))
        if can_replay and block.first and shape in self.deferred:
            self.capture_deferred(forward)
        capture = self._by_shape.get(shape, {}).get(block) if can_replay else None
        if capture and capture.mode is forward.plan.graph:
            self._replay(forward, block, capture)
            yield len(block.layers)
            return
        marks: deque[Marker] = deque()
        for done in forward.start(block):
            marks.append(self._transfers.mark())
            if len(marks) > LAYERS_AHEAD and (mark := marks.popleft()):
                mark.synchronize()
            yield done

    def capture(self, forward: ForwardPass) -> None:
        """Nothing is computed, and the pass can still be run."""
        self._replayed.synchronize()  # as in `_replay`
        self._by_shape[forward.batch.shape] = {block: self._capture(forward, block) for block in self._blocks}

    def capture_deferred(self, forward: ForwardPass) -> None:
        """Another program may have taken its memory since loading. The passes can do without graphs."""
        try:
            self.capture(forward)
            del self.deferred[forward.batch.shape]
        except RuntimeError as error:
            log.warning("no more graphs are captured, so short prompts are slower: %s", error)
            self.deferred.clear()

    def capture_call(self, launch: Callable[[], None]) -> CUDAGraph:
        with self._capturing(graphs := list[CUDAGraph]()):
            launch()
        return graphs[0]

    def _capture(self, forward: ForwardPass, block: Block) -> _Capture:
        capture, own = (
            _Capture(forward.plan.graph, [], []),
            (forward.inputs, forward.weights, forward.on_host),
        )

        def add_break(work: _Break) -> None:
            capture.breaks.append(work)
            self._begin(capture.graphs)

        forward.inputs = self._inputs
        forward.on_host = lambda _, step: add_break(partial(_take_step, step))
        if isinstance(forward.weights, HostStreamer):
            forward.weights = _GraphBreaks(forward.weights, add_break)
        elif forward.plan.workspace.tokens <= MAX_GEMV_TOKENS and not forward.dispatched:
            forward.buffers.ops.aux = self.aux  # a fork cannot span a break
        try:
            with self._input_memory.scope(), self._capturing(capture.graphs):
                deque(forward.start(block), 0)
        finally:
            (forward.inputs, forward.weights, forward.on_host), forward.buffers.ops.aux = own, None
        return capture

    def _replay(self, forward: ForwardPass, block: Block, capture: _Capture) -> None:
        if block.first:
            self._replayed.synchronize()  # a cancelled pass may not have taken its inputs yet
            with self._input_memory.scope():
                self._inputs.data(forward.batch)
                deque(self._inputs.embeddings(forward.batch), 0)
        capture.graphs[0].replay()
        if block.first:
            self._replayed.record()
        for work, graph in zip(capture.breaks, capture.graphs[1:], strict=True):
            for _ in work(forward):
                graph.replay()

    @contextmanager
    def _capturing(self, graphs: list[CUDAGraph]) -> Iterator[None]:
        # An old engine's finalizers call the driver, which would spoil a capture.
        with torch.cuda.stream(self._stream), _without_collections():
            self._begin(graphs)
            try:
                yield
            finally:
                graphs[-1].capture_end()

    def _begin(self, graphs: list[CUDAGraph]) -> None:
        """Starts another graph, where the last of these ends."""
        if graphs:
            graphs[-1].capture_end()
        graphs.append(CUDAGraph())
        graphs[-1].capture_begin(self._pool, "thread_local")

    @cached_property
    def _input_memory(self) -> Scratch:
        """It is pinned at the first capture, out of the reserve."""
        return Scratch(
            torch.empty(self._input_bytes, dtype=torch.uint8, pin_memory=self._transfers.pinner.on_gpu)
        )

    @cached_property
    def _inputs(self) -> InputReader:
        return InputReader(self._model, self._transfers.drives, memory=self._input_memory)


@contextmanager
def _without_collections() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _take_step(step: HostStep, forward: ForwardPass) -> Iterator[None]:
    step(forward)
    yield


def _send_experts(layer: int, tiling: ExpertTiling, counts: Tensor, forward: ForwardPass) -> Iterable[object]:
    forward.weights.request(layer, tiling, counts)
    return forward.weights.groups(layer)


class _GraphBreaks(WeightSource):
    """Takes the host's place in a capture, and starts a new graph after each router. A layer is one group."""

    def __init__(self, host: HostStreamer, add_break: Callable[[_Break], None]) -> None:
        self._host, self._add_break, self._experts = host, add_break, range(0)

    def request(self, layer: int, tiling: ExpertTiling, counts: Tensor) -> None:
        self._experts = range(len(counts))
        self._add_break(partial(_send_experts, layer, tiling, counts))

    def groups(self, layer: int) -> Iterator[WeightGroup]:
        yield self._experts, self._host.table.matrices(layer, self._experts)


class CpuGraphs:
    """The first pass of each shape records its native calls, and later ones make them without the layers."""

    def __init__(self, backend: Backend) -> None:
        self._backend, kernels = backend, backend.kernels
        self._recorder = _Recorder(kernels) if isinstance(kernels, CpuKernels) else None
        self._by_shape: dict[tuple[object, ...], list[Call]] = {}

    def backend_for(self, plan: ExecutionPlan) -> Backend:
        if self._recorder and plan.graph is GraphMode.FULL:
            return replace(self._backend, kernels=cast(Kernels, self._recorder))
        return self._backend

    def run(self, forward: ForwardPass, block: Block) -> Iterator[int]:
        layers, key = forward.start(block), (*forward.batch.shape, block)
        if not self._recorder or forward.plan.graph is GraphMode.EAGER:
            yield from layers
        elif graph := self._by_shape.get(key):
            run_calls(graph)
            yield len(block.layers)
        else:
            self._by_shape[key] = yield from self._recorder.record(layers)


class _Recorder:
    """Stands in for the kernels."""

    def __init__(self, kernels: CpuKernels) -> None:
        self._kernels = kernels
        self._calls: list[Call] | None = None

    def record(self, layers: Iterator[int]) -> Generator[int, None, list[Call]]:
        try:
            self._calls = calls = list[Call]()
            yield from layers
            return self._kernels.launcher.joined(calls)
        finally:
            self._calls = None

    def __getattr__(self, kernel: str) -> Any:
        calls = self._calls
        return getattr(self._kernels, kernel) if calls is None else partial(self._record, calls, kernel)

    def _record(self, recorded: list[Call], kernel: str, *arguments: Any, **keywords: Any) -> None:
        run_calls(calls := self._kernels.calls_for(kernel, *arguments, **keywords))
        recorded += calls
