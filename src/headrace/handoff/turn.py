"""A prompt on its way to the decoder, and the engine's reading of it."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass, field
from typing import TypeVar

from headrace.engine.async_engine import AsyncEngine
from headrace.engine.request import Event, Finished, Request
from headrace.kv_cache.host_state import Frozen

POLL_SECONDS = 0.05  # to notice that the client has left

_Result = TypeVar("_Result")


@dataclass
class Turn:
    prompt: list[int]  # empty if only the decoder can read it
    reuse: bool = True  # what either side has cached
    boundaries: Sequence[int] = ()
    own_tokens: bool = False  # they are from Headrace's tokenizer, and mean nothing to another model
    left: threading.Event = field(default_factory=threading.Event)  # the client has

    # Of a hand-over, as it goes on.
    name: str = ""  # of the file, while it is in the decoder's folder
    floor: int = 0
    checkpoint: int = 0
    restored: bool = False
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def handed(self) -> list[int]:
        """A file holds no logits, so the decoder must have a token left to read."""
        return self.prompt[:-1]

    def result_of(self, work: Future[_Result]) -> _Result:
        """Waits for the engine. Raises `CancelledError` if the client leaves first."""
        while not wait([work], POLL_SECONDS).done:
            if self.left.is_set():
                raise CancelledError
        return work.result()

    def read(self, async_engine: AsyncEngine) -> tuple[Frozen, int]:
        """The state of the tokens to be handed, and how many of them were not cached."""
        ending: Future[Finished] = Future()

        def deliver(event: Event | Exception) -> None:
            if isinstance(event, Finished):
                ending.set_result(event)
            elif isinstance(event, Exception):
                ending.set_exception(event)

        start, total = time.perf_counter(), len(self.handed)
        boundaries = [place for place in self.boundaries if place < total]
        request = Request(self.handed, 0, cache_prompt=self.reuse, boundaries=boundaries, returns_state=True)
        job = async_engine.submit(request, deliver)
        try:
            end = self.result_of(ending)
        finally:
            async_engine.cancel(job)
        assert end.state
        self.seconds |= {
            "read": end.prefill_seconds,
            "saved": time.perf_counter() - start - end.prefill_seconds,
        }
        return end.state, end.prefilled
