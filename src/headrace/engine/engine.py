"""A loaded model."""

from collections.abc import Iterable
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from headrace.engine.session import Session
from headrace.errors import HeadraceError
from headrace.models.model import Model
from headrace.offload.status import Tiers
from headrace.planner.memory import MemoryPlan
from headrace.progress import silent
from headrace.runner.model_runner import Walker
from headrace.spec_decode.drafter import Drafter
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer


class Engine:
    """Made by `headrace.load`. Use it from one thread at a time, and close it to free its memory."""

    def __init__(self, walker: Walker, tokenizer: Tokenizer, spare_ram: int) -> None:
        self._open: Walker | None = walker
        self.file = walker.model.source.file
        self.tokenizer = tokenizer
        self.spare_ram = spare_ram  # bytes that the weights and buffers left of what was free at load
        self.template = ChatTemplate(self.file.metadata, tokenizer)
        self.context = walker.store.plan.context
        self.slots = walker.model.source.options.slots
        self.experts_used = walker.model.source.options.experts_used
        self.vocabulary_size = walker.model.vocabulary_size
        self.backend, self.device = walker.backend, walker.backend.device
        self._drafter = Drafter(walker)
        self.drafts = self._drafter.most_tokens > 0

    @cached_property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"

    @property
    def bytes_moved(self) -> int:
        """Bytes of experts that have crossed the link since loading."""
        return self._walker.store.bytes_moved

    @property
    def tiers(self) -> Tiers:
        """Where the experts are, what has been read from disk, and any limits. Any thread may ask."""
        return self._walker.store.tiers

    @property
    def device_bytes(self) -> int:
        """What PyTorch holds on the card, the arena included. Any thread may ask."""
        return torch.cuda.memory_reserved(self.device) if self.device.type == "cuda" else 0

    @property
    def model(self) -> Model:
        return self._walker.model

    @property
    def plan(self) -> MemoryPlan:
        return self._walker.store.plan

    @property
    def threads(self) -> int:
        """That compute on the CPU: the lane's, if there is one. Set it only between passes."""
        pool = self._walker.store.workers.pool
        return pool.size if pool else torch.get_num_threads()

    @threads.setter
    def threads(self, count: int) -> None:
        torch.set_num_threads(count)
        self._walker.store.workers.set_threads(count)

    @property
    def closed(self) -> bool:
        return self._open is None

    def waited(self) -> float:
        """Seconds that the device has stood still for experts since the last call. Ignore the first."""
        return self._walker.store.link.waited()

    def session(self) -> Session:
        return Session(self)

    def logits(self, ids: Iterable[int], first: int = 0) -> Tensor:
        """float32 [len(ids) - first, vocabulary], on the host: what follows each token from `first` on."""
        ids = list(ids)
        if ids and not 0 <= first < len(ids):
            raise HeadraceError(f"there is no position {first} in {len(ids)} tokens")
        with self.session() as session:
            return session._read(ids, len(ids) - first, silent).values

    def close(self) -> None:
        if self._open:
            self._open.store.close()
            self._open = None
            del self._drafter
            self.file.close()
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _walker(self) -> Walker:
        if self._open is None:
            raise HeadraceError("the engine is closed")
        return self._open
