"""A loaded model."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, reduce
from typing import NamedTuple, Self

import torch
from torch import Tensor

from headrace.engine.request import Event, Request
from headrace.engine.scheduler import Scheduler
from headrace.engine.session import Session
from headrace.errors import HeadraceError
from headrace.kv_cache.manager import KVCacheManager, Sequence
from headrace.kv_cache.prefix_cache import PrefixCache
from headrace.models.model import Model
from headrace.offload.stats import Tiers
from headrace.planner.memory import MemoryPlan
from headrace.progress import Progress, silent
from headrace.runner.model_runner import ModelRunner
from headrace.runner.warmup import capture_deferred_graph
from headrace.spec_decode.proposer import Proposer
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer


class _Parts(NamedTuple):
    """All that refers to the device's memory."""

    runner: ModelRunner
    kv_cache: KVCacheManager
    proposer: Proposer
    scheduler: Scheduler  # of the sessions
    cached: Sequence  # the prompt and reply of the latest `answer`


class Engine:
    """Made by `headrace.load`. Use it from one thread at a time, and close it to free its memory."""

    def __init__(
        self,
        runner: ModelRunner,
        kv_cache: KVCacheManager,
        proposer: Proposer,
        tokenizer: Tokenizer,
        threads: int,
        spare_ram: int,
    ) -> None:
        loader = runner.model.loader
        self.file, self.tokenizer = loader.file, tokenizer
        self.template = ChatTemplate(self.file.metadata, tokenizer)
        self.context, self.vocabulary_size = kv_cache.context, runner.model.vocabulary_size
        self.slots, self.experts_used = loader.options.slots, loader.options.experts_used
        self.backend, self.device, self.drafts = (
            runner.backend,
            runner.backend.device,
            proposer.max_step_tokens > 0,
        )
        self.images = runner.image_encoder.processor if runner.image_encoder else None
        self.spare_ram = spare_ram  # bytes that the weights and buffers left of what was free at load
        scheduler = Scheduler(runner, kv_cache, proposer, PrefixCache(kv_cache, 1, 0, None), slots=0)
        self._open: _Parts | None = _Parts(runner, kv_cache, proposer, scheduler, kv_cache.open())
        self._answering: Request | None = None  # the request that may write the cached sequence
        self._threads = threads

    @property
    def runner(self) -> ModelRunner:
        return self._parts.runner

    @property
    def kv_cache(self) -> KVCacheManager:
        return self._parts.kv_cache

    @property
    def scheduler(self) -> Scheduler:
        return self._parts.scheduler

    @property
    def model(self) -> Model:
        return self.runner.model.whole

    @property
    def plan(self) -> MemoryPlan:
        return self.runner.memory_plan

    @property
    def closed(self) -> bool:
        return self._open is None

    @cached_property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"

    @property
    def device_bytes(self) -> int:
        """What PyTorch holds on this machine's GPUs, the arenas included. Any thread may ask."""
        devices = {own.backend.device for own in self.runner.local_runners}
        return sum(torch.cuda.memory_reserved(device) for device in devices if device.type == "cuda")

    @property
    def bytes_moved(self) -> int:
        """Bytes of experts that have been sent to the device since loading."""
        return sum(own.arena.cache.bytes_moved for own in self.runner.local_runners)

    @property
    def tiers(self) -> Tiers:
        """Where the experts are, what has been read from disk, and any limits. Any thread may ask."""
        return reduce(Tiers.plus, (own.tiers for own in self.runner.local_runners))

    @property
    def threads(self) -> int:
        """Those that compute on the CPU. Set it only between passes."""
        pool = self.runner.workers.pool
        return pool.size if pool else self._threads

    @threads.setter
    def threads(self, count: int) -> None:
        self._threads = count
        self.runner.workers.set_threads(count)

    def using_threads(self) -> AbstractContextManager[None]:
        return torch_threads(self._threads)

    def waited(self) -> float:
        """Seconds that the device has stood still for experts since the last call. Ignore the first."""
        return sum(own.streamer.transfers.stalled() for own in self.runner.local_runners)

    def warm_up_further(self) -> bool:
        """Does a little of the work that loading left for first use. Returns False if none is left."""
        return any(map(capture_deferred_graph, self.runner.local_runners))

    def session(self) -> Session:
        return Session(self)

    def answer(self, request: Request, progress: Progress = silent) -> Generator[Event, None, None]:
        """As `Session.answer`, in the sequence that the previous call has left. That call ends."""
        self._answering = request
        for event in Session(self, self._parts.cached).answer(request, progress):
            yield event
            if self._answering is not request:
                raise HeadraceError(
                    "this reply has lost its context to a later call; read it to its end first"
                )

    def clear_cache(self, unless: Sequence) -> None:
        """Frees the part of the context that `answer` holds."""
        if (cached := self._parts.cached) is not unless:
            self._answering = None
            self.kv_cache.rewind(cached, 0)

    def serving(self, cache: PrefixCache) -> Scheduler:
        """A scheduler with slots and this prefix cache, for a server."""
        return Scheduler(self.runner, self.kv_cache, self._parts.proposer, cache, self.slots)

    def logits(self, ids: Iterable[int], first: int = 0) -> Tensor:
        """float32 [len(ids) - first, vocabulary], on the host: what follows each token from `first` on."""
        ids = list(ids)
        if ids and not 0 <= first < len(ids):
            raise HeadraceError(f"there is no position {first} in {len(ids)} tokens")
        with self.session() as session:
            return session.logits(ids, len(ids) - first)

    def close(self) -> None:
        if self._open:
            self.runner.close()
            self._open.proposer.close()
            self._open = None
            self.file.close()
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _parts(self) -> _Parts:
        if self._open is None:
            raise HeadraceError("the engine is closed")
        return self._open


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """PyTorch's count of threads is the whole process's, so the engine sets it only while it works."""
    before = torch.get_num_threads()
    try:
        if count != before:
            torch.set_num_threads(count)
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)
