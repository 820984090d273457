"""Runs forward passes. Every token of a ragged batch goes through a layer before any goes through the next.

Prefill, decode and the verification of draft tokens differ only in their batch entries.
"""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Generic, TypeVar

from headrace.errors import HeadraceError
from headrace.kernels.backend import Backend
from headrace.kv_cache.storage import open_storage
from headrace.kv_cache.store import DeviceStore, StateStore
from headrace.models.model import Model
from headrace.offload.activations import HostActivations
from headrace.offload.arena import Arena, Workspace
from headrace.offload.copier import Copier, CudaCopier
from headrace.offload.cpu_workers import CpuWorkers
from headrace.offload.sources import WeightSource
from headrace.offload.stats import ExpertUses, Tiers
from headrace.offload.streamer import WeightStreamer
from headrace.planner.execution import Capabilities, ExecutionPlan, GraphMode, plan_execution
from headrace.planner.memory import SHORT_PASS, MemoryPlan
from headrace.runner.batch import BatchEntry, InputReader
from headrace.runner.batch_images import BatchImages, needs_images
from headrace.runner.forward import Block, ForwardPass
from headrace.runner.graphs import CpuGraphs, CudaGraphs, Graphs
from headrace.runner.image_encoder import ImageEncoder
from headrace.runner.logits import HiddenStates, Logits

_Outputs = TypeVar("_Outputs", Logits, HiddenStates)
_Result = TypeVar("_Result")


class ForwardHandle(Generic[_Outputs]):
    """A forward pass under way. It owns its workspace and weights until it ends or is cancelled."""

    def __init__(self, layers: int, run: Generator[int, None, _Outputs]) -> None:
        self.layers, self.done = layers, 0
        self._run: Generator[int, None, _Outputs] = run

    def advance(self) -> None:
        """Launches the next layer, or all that are left if they are one graph."""
        self.done = next(self._run)

    def result(self) -> _Outputs:
        """Launches the rest, and waits for the outputs of the rows that the entries asked for."""
        try:
            while True:
                self.advance()
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

    def cancel(self) -> None:
        self._run.close()


class ModelRunner:
    """A model on one device. A short pass may run between two layers of a long one; nothing else overlaps."""

    def __init__(
        self, model: Model, backend: Backend, arena: Arena, streamer: WeightStreamer, workers: CpuWorkers,
        *, blocks: Sequence[Block] = (), dispatched: Collection[int] = (),
    ) -> None:  # fmt: skip
        """By default all the layers are one block. For `dispatched`, see `ForwardPass`."""
        self.layers, self._dispatched = range(len(model.layers)), dispatched
        self.blocks = blocks or [Block(self.layers)]
        self.model, self.backend, self.arena, self.memory_plan = model, backend, arena, arena.plan
        self.streamer, self.workers, transfers = streamer, workers, streamer.transfers
        self._on_gpu = backend.device.type == "cuda"
        self._inputs = InputReader(model, transfers.drives, pinned=self._on_gpu)
        self._activations = HostActivations(
            arena.plan.activation_offload_bytes, backend.device, transfers.pinner
        )
        self.graphs: Graphs = (
            CudaGraphs(backend, model, transfers, self.blocks) if self._on_gpu else CpuGraphs(backend)
        )
        self._plan_for = lru_cache(256)(partial(_plan_for, arena.plan))
        self.kv = open_storage(arena, model.loader.states, transfers.pinner)
        self.copier = CudaCopier(backend.device) if self._on_gpu else Copier()
        arrays = {state: arena.places.arrays[state] for state in model.loader.states}
        self.store: StateStore = DeviceStore(self.kv, arrays, self.copier)
        self.image_encoder: ImageEncoder | None = None
        self._active: list[ForwardPass] = []

    @property
    def is_split(self) -> bool:
        """Whether other devices compute some of the model."""
        return bool(self.model.part or self._dispatched)

    @property
    def local_runners(self) -> list["ModelRunner"]:
        """This one, and those that it drives on this machine's other devices."""
        return [self]

    @property
    def tiers(self) -> Tiers:
        cache, placement, transfers = self.arena.cache, self.streamer.placement, self.streamer.transfers
        sizes, on_cpu = (placement.gpu_bytes, placement.ram_bytes, placement.disk_bytes), self.workers.experts
        uses = ExpertUses(cache.hits, cache.misses, on_cpu.computed if on_cpu else 0)
        return Tiers(*sizes, transfers.drives.bytes_read, transfers.limit, transfers.drives.limit, uses)

    def whole_store(self) -> StateStore:
        """That of all the layers, of which `store` has this device's."""
        return self.store

    def forward(self, entries: Sequence[BatchEntry], *, top_k_only: bool = False) -> ForwardHandle[Logits]:
        """The entries must have an `Allocation`. With `top_k_only`, only the highest logits are returned."""
        return ForwardHandle(
            len(self.model.whole.layers), self._run(entries, lambda own: own.logits(top_k_only))
        )

    def encode(self, entries: Sequence[BatchEntry]) -> ForwardHandle[HiddenStates]:
        """The same pass as `forward`, up to the final norm."""
        return ForwardHandle(len(self.model.whole.layers), self._run(entries, ForwardPass.hidden_states))

    def plan(self, entries: Sequence[BatchEntry], *, interleaved: bool = False) -> ExecutionPlan:
        workers = self.workers
        machine = Capabilities(
            gpu=self._on_gpu,
            device_fetch=bool(self.streamer.fetch),
            staged=bool(workers.stager),
            cpu_expert_tokens=workers.max_tokens,
            cpu_rates=workers.rates if self.streamer.placement.diskless else None,
        )
        tokens = sum(len(entry.tokens) for entry in entries)
        return self._plan_for(machine, tokens, _is_decode(entries), interleaved)

    @contextmanager
    def open(
        self,
        entries: Sequence[BatchEntry],
        images: BatchImages | None = None,
        *,
        read_only_cache: bool = False,
    ) -> Iterator[ForwardPass]:
        """Plans a pass, and gives it its threads, its workspace and the source of its weights."""
        self.backend.activate()
        outer = self._active[-1] if self._active else None
        self.streamer.check_files(idle=not outer)
        if not outer:
            self.workers.review()
        if not (outer and outer.plan.cpu_experts):
            self.workers.clear_timeout()
        plan = self.plan(entries, interleaved=read_only_cache or bool(outer))
        if outer and not plan.workspace.tokens <= SHORT_PASS < outer.plan.workspace.tokens:
            raise RuntimeError("another pass is under way")
        staged = self.kv.prepare(plan.workspace, decode=_is_decode(entries), interleaved=bool(outer))
        if self.image_encoder and needs_images(entries, self.model.lookback):
            images = BatchImages.of(entries, self.image_encoder.projector, self.model.lookback)
        if staged or images or (self._dispatched and not self._on_gpu):  # a CPU's graphs have no breaks
            plan = replace(plan, graph=GraphMode.EAGER)
        with self.resources(plan, outer.weights if outer else None) as (workspace, weights):
            executor = self.workers.experts if plan.cpu_experts else None
            backend = self.graphs.backend_for(plan)
            kv = self.kv if staged else None
            parts = workspace.scratch, weights, executor, self._inputs, self._activations, kv, images
            with closing(ForwardPass(self.model, backend, self.arena, entries, plan, *parts)) as forward:
                forward.dispatched = self._dispatched
                self._active.append(forward)
                try:
                    yield forward
                finally:
                    self._active.remove(forward)

    @contextmanager
    def resources(
        self, plan: ExecutionPlan, outer: WeightSource | None = None
    ) -> Iterator[tuple[Workspace, WeightSource]]:
        """The threads, workspace and weights of a pass, or of an MTP head's call."""
        with (
            self.backend.forward_scope(plan.workspace.tokens),
            self.workers.serving(plan),
            self.arena.workspace(plan.workspace) as workspace,
            self.streamer.open(plan, workspace, outer) as weights,
        ):
            yield workspace, weights

    def finish(self, forward: ForwardPass, read: Callable[[ForwardPass], _Result]) -> _Result:
        """Reads the outputs of a pass whose layers are launched. Its counts and status come with them."""
        self.streamer.read_back(forward.plan)
        self.workers.read_back(forward.plan)
        outputs = read(forward)
        self.streamer.count(forward.plan)
        self.workers.check(forward.plan)
        return outputs

    def close(self) -> None:
        if self.image_encoder:
            self.image_encoder.close()
        self.copier.close()
        self.workers.close()
        self.streamer.transfers.close()

    def _run(
        self, entries: Sequence[BatchEntry], read: Callable[[ForwardPass], _Outputs]
    ) -> Generator[int, None, _Outputs]:
        with self.open(entries) as forward:
            yield from self._launch(forward)
            outputs = self.finish(forward, read)
        if not outputs.finite:
            path, what = (
                self.model.loader.file.path,
                "logits" if isinstance(outputs, Logits) else "embeddings",
            )
            raise HeadraceError(f"{path} gave {what} that are not finite; its weights may be damaged")
        return outputs

    def _launch(self, forward: ForwardPass) -> Iterator[int]:
        """Yields the count of layers that have been launched."""
        forward.weights.prefetch(self.layers)
        return self.graphs.run(forward, self.blocks[0])


def _is_decode(entries: Sequence[BatchEntry]) -> bool:
    return all(len(entry.tokens) == 1 + entry.num_drafts for entry in entries)


def _plan_for(
    memory: MemoryPlan, machine: Capabilities, tokens: int, decode: bool, interleaved: bool
) -> ExecutionPlan:
    return plan_execution(
        memory, machine, memory.workspace_for(tokens), decode=decode, interleaved=interleaved
    )
