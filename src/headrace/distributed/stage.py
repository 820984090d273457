"""A further device with its part of the model: what the engine asks of it, and how a local one does it."""

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from headrace.config import MAX_DRAFT_TOKENS, ModelConfig, OffloadConfig, SpeculativeConfig
from headrace.errors import BudgetError
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import Backend
from headrace.kv_cache.storage import Move
from headrace.kv_cache.store import Arrays, StateStore
from headrace.layers.expert_parallel import ExpertsOnlyLayer
from headrace.layers.moe import Routing
from headrace.layers.weights import State
from headrace.models.model import Model
from headrace.models.registry import build
from headrace.offload.budgets import budgets, host_memory
from headrace.planner.fit import HostMemory, fit
from headrace.planner.memory import MemoryPlan
from headrace.planner.split import Share, runs
from headrace.progress import Progress
from headrace.runner.batch import BatchEntry
from headrace.runner.batch_images import BatchImages
from headrace.runner.forward import Block, ForwardPass
from headrace.runner.model_runner import ModelRunner
from headrace.runner.startup import log_offload, open_drives, start_runner
from headrace.sizes import MIB

PIECE_BYTES = 8 * MIB


class Assignment(NamedTuple):
    """A part of the model, and those of `ModelConfig`'s settings that all parts must have alike."""

    share: Share
    context: int | None
    cache_type_k: str
    cache_type_v: str
    slots: int
    experts_used: int | None
    drafts: bool  # whether steps may verify draft tokens
    deterministic: bool  # so the CPU may compute no experts for a GPU

    @staticmethod
    def of(share: Share, options: ModelConfig, *, deterministic: bool = False) -> "Assignment":
        types, drafts = (options.cache_type_k, options.cache_type_v), options.speculation.max_drafts > 0
        return Assignment(
            share, options.context, *types, options.slots, options.experts_used, drafts, deterministic
        )

    def model(self, file: GgufFile, backend: Backend) -> Model:
        """The drafts are made on the first device, so any kind of them will do here."""
        drafts = SpeculativeConfig(ngram=True, max_drafts=MAX_DRAFT_TOKENS, explicit=True)
        options = ModelConfig(
            self.context,
            self.cache_type_k,
            self.cache_type_v,
            self.slots,
            self.experts_used,
            drafts if self.drafts else SpeculativeConfig(),
        )
        return self.share.of(build(file, options), backend)


class Capacity(NamedTuple):
    """What a device's memory allows."""

    context: int
    slots: int
    longest_pass: int
    draft_tokens: int
    state_count: int

    @staticmethod
    def of(model: Model, plan: MemoryPlan) -> "Capacity":
        slots, footprint = model.loader.options.slots, plan.footprint
        return Capacity(plan.context, slots, plan.longest_pass, footprint.draft_tokens, footprint.state_count)

    @staticmethod
    def least(capacities: Iterable["Capacity"]) -> "Capacity":
        return Capacity(*map(min, zip(*capacities, strict=True)))


class LayersPass(Protocol):
    """A forward pass on a device that has whole layers."""

    def residual(self, *, incoming: bool = False) -> Iterator[Tensor]:
        """As that of a `ForwardPass`."""

    def run(self, block: int) -> Iterator[int]:
        """Runs its next block, and yields how many of that block's layers have been launched."""


class ExpertsPass(Protocol):
    """A forward pass on a device that has experts. Each `submit` is followed by a `collect`."""

    def submit(self, layer: int, routing: Routing) -> None:
        """`layer` and the experts are counted within its part."""

    def collect(self, out: Tensor) -> None:
        """Adds their weighted outputs to `out` [tokens, width]."""


class Stage(Protocol):
    """`model` is valid after `plan`, and the rest after `start`."""

    name: str
    model: Model
    store: StateStore
    runner: ModelRunner | None = None  # if it is in this process

    def has_answered_since(self, moment: float) -> bool:
        """And is still there. The `moment` is by `time.monotonic`."""
        return True

    def plan(self, assignment: Assignment) -> Capacity:
        """Raises if it does not fit. A later call replaces it."""

    def start(self, needed: Capacity, progress: Progress) -> None:
        """Loads what was planned, of which the engine will use so much."""

    def open_layers(self, forward: ForwardPass) -> AbstractContextManager[LayersPass]:
        """Its side of the first device's pass."""

    def open_experts(self, tokens: int) -> AbstractContextManager[ExpertsPass]: ...

    def close(self) -> None: ...


class LocalStage(Stage):
    """It maps the file anew, since the driver would not pin a page of one mapping for two devices.

    In an engine's process it has a `parent`: the first device, and its own part of the RAM. A worker's has
    none, and gets each block as a pass of its own.
    """

    def __init__(
        self, name: str, path: Path, backend: Backend, offload: OffloadConfig,
        parent: tuple[Backend, HostMemory] | None = None,
    ) -> None:  # fmt: skip
        self.name, self.file, self.backend, self._offload = name, GgufFile(path), backend, offload
        self._caller = parent[0] if parent else backend
        self._host = parent[1] if parent else None
        self._planned: tuple[MemoryPlan, HostMemory, OffloadConfig]

    def plan(self, assignment: Assignment) -> Capacity:
        backend = self.backend
        offload = replace(self._offload, cpu_share=0) if assignment.deterministic else self._offload
        self.unload()
        host = self._host or host_memory(backend.device, offload)
        try:
            with backend.current():
                limits = partial(budgets, backend.device, offload.vram, offload.ram)
                self.model, plan = fit(assignment.model(self.file, backend), backend, limits, host)
        except BudgetError as error:
            raise BudgetError(f"on {self.name}, {error}") from None
        self._planned = plan, host, offload
        return Capacity.of(self.model, plan)

    def start(self, needed: Capacity, progress: Progress) -> None:
        (plan, host, offload), model, backend = self._planned, self.model, self.backend
        each = [range(n, n + 1) for n in range(len(model.layers))]
        parts = each if isinstance(model.layers[0], ExpertsOnlyLayer) else runs(model.layer_indices)
        blocks = [Block(layers, first=not self._host or not layers.start) for layers in parts]
        with ExitStack() as on_failure, backend.current():
            drives, (placement, _) = open_drives(self.file, offload, on_failure, progress), host(model, plan)
            log_offload(plan, placement, drives, offload, backend)
            make = partial(ModelRunner, blocks=blocks)
            runner = start_runner(
                model, plan, placement, backend, drives, offload, on_failure, progress, make
            )
            on_failure.pop_all()
        self.runner, self.store = runner, _OnItsDevice(runner.store, backend)

    def open_layers(self, forward: ForwardPass) -> AbstractContextManager["LocalPass"]:
        return self.open(forward.batch.entries, forward.images)

    def open_experts(self, tokens: int) -> AbstractContextManager["LocalPass"]:
        return self.open([BatchEntry.stateless(tokens)])

    @contextmanager
    def open(
        self, entries: Sequence[BatchEntry], images: BatchImages | None = None, block: int | None = None
    ) -> Iterator["LocalPass"]:
        """Starts to fetch the experts of one block, or of all. Its device is current only while it works."""
        runner, backend = self.runner, self.backend
        assert runner
        with backend.current(), runner.open(entries, images and images.without_embeddings()) as forward:
            forward.weights.prefetch(runner.layers if block is None else runner.blocks[block].layers)
            with self._caller.current():
                yield LocalPass(runner, forward)
            runner.finish(forward, lambda _: None)

    def unload(self) -> None:
        if self.runner:
            with self.backend.current():
                self.runner.close()
            self.runner = None
            del self.store
            gc.collect()
            torch.cuda.empty_cache()

    def close(self) -> None:
        self.unload()
        self.file.close()


class LocalPass(LayersPass, ExpertsPass):
    def __init__(self, runner: ModelRunner, forward: ForwardPass) -> None:
        self._runner, self._forward = runner, forward
        self._layer: ExpertsOnlyLayer

    def residual(self, *, incoming: bool = False) -> Iterator[Tensor]:
        return self._forward.residual(incoming=incoming)

    def chunks(self, *, incoming: bool = False) -> Iterator[tuple[slice, Tensor]]:
        """As `residual`, with each chunk's rows in the pass."""
        return zip(self._forward.batch.chunk_rows, self.residual(incoming=incoming), strict=True)

    def run(self, block: int) -> Iterator[int]:
        runner = self._runner
        with runner.backend.current():
            layers = runner.graphs.run(self._forward, runner.blocks[block])
        while True:
            with runner.backend.current():  # other passes may run between two layers
                done = next(layers, None)
            if done is None:
                return
            yield done

    def submit(self, layer: int, routing: Routing) -> None:
        own = self._runner.model.layers[layer]
        assert isinstance(own, ExpertsOnlyLayer)
        self._layer = own
        for rows, x in self.chunks(incoming=True):
            (inputs, *choices), places = routing[rows].parts, own.routing_in(x).parts
            for part in pieces(places[0]):
                copy_across(inputs[part], places[0][part])
            for source, target in zip(choices, places[1:], strict=True):
                copy_across(source, target)
        for _ in self.run(layer):
            pass

    def collect(self, out: Tensor) -> None:
        for rows, x in self.chunks():
            outputs, sums = self._layer.routing_in(x).inputs, out[rows]
            for part in pieces(outputs):
                sums[part] += outputs[part].to(out.device)


class _OnItsDevice(StateStore):
    """Makes its GPU current for each call, since events are recorded on the current one."""

    def __init__(self, store: StateStore, backend: Backend) -> None:
        self.states, self.sizes, self._store, self._current = (
            store.states,
            store.sizes,
            store,
            backend.current,
        )

    def rearrange(self, rows: int, moves: Sequence[Move]) -> None:
        with self._current():
            self._store.rearrange(rows, moves)

    def read_kv(self, rows: slice) -> Arrays:
        with self._current():
            return self._store.read_kv(rows)

    def write_kv(self, rows: slice, arrays: Mapping[State, Tensor]) -> None:
        with self._current():
            self._store.write_kv(rows, arrays)

    def copy_kv(self, move: Move) -> None:
        with self._current():
            self._store.copy_kv(move)

    def read_state(self, index: int) -> Arrays:
        with self._current():
            return self._store.read_state(index)

    def read_state_later(self, index: int) -> Future[Arrays] | None:
        with self._current():
            return self._store.read_state_later(index)

    def write_state(self, index: int, arrays: Mapping[State, Tensor]) -> None:
        with self._current():
            self._store.write_state(index, arrays)


def pieces(rows: Tensor) -> Iterator[slice]:
    """Slices to copy it by. A strided or converting copy makes temporaries, which lie outside the arenas."""
    step = max(1, PIECE_BYTES // rows[0].nbytes)
    return (slice(start, start + step) for start in range(0, len(rows), step))


def copy_across(source: Tensor, target: Tensor) -> None:
    """Between two GPUs, PyTorch orders it with both streams, and goes through RAM if they are not peers."""
    target.copy_(source, non_blocking=source.is_cuda and target.is_cuda)
