"""The steps of a handoff: prefill the prompt here, send its state, and have the decode server restore it."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from headrace.engine.async_engine import AsyncEngine
from headrace.engine.request import Event, Finished, Request
from headrace.errors import HeadraceError
from headrace.handoff.client import Json
from headrace.handoff.connector import Connector
from headrace.handoff.files import temporary_name
from headrace.handoff.policy import WINDOW_REWIND, HandoffPolicy, RemoteSlot, TokenCounts
from headrace.kv_cache.entry import Imported
from headrace.kv_cache.host_state import HostState
from headrace.sizes import format_size

_log = logging.getLogger(__name__)

POLL_SECONDS = 0.05  # to notice that the client has left
MIN_TIMED_TOKENS = 32  # a shorter prompt shows the decode server's time for a step, and not its rate

_Result = TypeVar("_Result")


@dataclass
class Handoff:
    """One request on its way to the decode server."""

    prompt: list[int]  # empty if only the decode server can prefill it
    cache_prompt: bool = True  # reuse what either side has cached
    boundaries: Sequence[int] = ()
    local_tokens: bool = False  # they are from Headrace's tokenizer, and mean nothing to another model
    cancelled: threading.Event = field(default_factory=threading.Event)

    # Filled in by the steps.
    filename: str = ""  # while the file is in the decode server's directory
    min_length: int = 0
    checkpoint: int = 0
    restored: bool = False
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def tokens(self) -> list[int]:
        """Those in the file. It holds no logits, so the decode server must have a token left to compute."""
        return self.prompt[:-1]

    def wait_for(self, work: Future[_Result]) -> _Result:
        """Waits for the engine. Raises `CancelledError` if the client leaves first."""
        while not wait([work], POLL_SECONDS).done:
            if self.cancelled.is_set():
                raise CancelledError
        return work.result()


class Prefiller:
    """The steps block, and never raise: after a failure the decode server prefills. Callers own the slot."""

    def __init__(
        self,
        async_engine: AsyncEngine,
        connector: Connector,
        prefill_seconds: Callable[[int, int], float],
        min_tokens: int | None,
    ) -> None:
        self.async_engine, self.connector = async_engine, connector
        rates, sections = (connector.prefill_rate, connector.transfer_rate), connector.codec.sections
        self._policy = HandoffPolicy(prefill_seconds, connector.file_size, *rates, min_tokens)
        max_rewind = 0 if sections.recurrent else WINDOW_REWIND if sections.window else math.inf
        self.slots = [RemoteSlot(id, max_rewind, connector.stop_tokens) for id in range(connector.info.slots)]

    def send(self, slot: RemoteSlot, handoff: Handoff) -> None:
        """If that is faster, prefills the prompt and puts its state in the decode server's directory."""
        with _fall_back_on_error():
            if not ((faster := self._should_hand_off(slot, handoff)) or handoff.local_tokens):
                return
            if self.connector.needs_handshake():
                slot.set_tokens([])
                self.connector.handshake(slot.id)
            if not faster:
                return
            if self._policy.should_fetch(self._counts(slot, handoff, optimistic=True)):
                self._fetch(slot, handoff)
            state = self._prefill(handoff)

            start, codec, layout = time.perf_counter(), self.connector.codec, self.connector.layout
            handoff.min_length = codec.min_length(state, layout)
            handoff.checkpoint = codec.checkpoint_length(state, layout)
            self.connector.send(name := temporary_name(), state)
            handoff.filename, handoff.seconds["delivered"] = name, time.perf_counter() - start

    def restore(self, slot: RemoteSlot, handoff: Handoff) -> None:
        with _fall_back_on_error():
            start = time.perf_counter()
            self.connector.check_unchanged()
            slot.set_tokens([])
            slot.min_length = handoff.min_length
            self.connector.restore(slot.id, handoff.filename)
            slot.set_tokens(handoff.tokens)
            slot.checkpoint, handoff.restored = handoff.checkpoint, True
            handoff.seconds["restored"] = time.perf_counter() - start
            seconds = handoff.seconds["delivered"] + handoff.seconds["restored"]
            self.connector.transfer_rate.observe(self.connector.file_size(len(handoff.tokens)), seconds)

    def finish(self, slot: RemoteSlot, handoff: Handoff, timings: Json) -> None:
        """Records the reply's timings. Only they show success: the decode server starts over silently."""
        slot.end(handoff.prompt, timings)
        if timings["prompt_n"] >= MIN_TIMED_TOKENS:
            self.connector.prefill_rate.observe(timings["prompt_n"], timings["prompt_ms"] / 1e3)
        if not handoff.restored:
            return
        sent, reused = len(handoff.tokens), timings["cache_n"]
        if reused == sent:
            steps = ", ".join(f"{step} in {seconds:.3f} s" for step, seconds in handoff.seconds.items())
            _log.info(
                "Handed over %d tokens (%s): %s", sent, format_size(self.connector.file_size(sent)), steps
            )
        else:
            message = "the decode server restored %d tokens but reused %d. Is another client using it?"
            _log.warning(message, sent, reused)

    def _prefill(self, handoff: Handoff) -> HostState:
        finished: Future[Finished] = Future()

        def deliver(event: Event | Exception) -> None:
            if isinstance(event, Finished):
                finished.set_result(event)
            elif isinstance(event, Exception):
                finished.set_exception(event)

        start, tokens, reuse = time.perf_counter(), handoff.tokens, handoff.cache_prompt
        boundaries = [boundary for boundary in handoff.boundaries if boundary < len(tokens)]
        request = Request(tokens, 0, cache_prompt=reuse, boundaries=boundaries, returns_state=True)
        submitted = self.async_engine.submit(request, deliver)
        try:
            end = handoff.wait_for(finished)
        finally:
            self.async_engine.cancel(submitted)
        assert end.state
        handoff.seconds["read"] = end.prefill_seconds
        handoff.seconds["saved"] = time.perf_counter() - start - end.prefill_seconds
        _log.info("Prefilled %d of %d tokens for the decode server", end.prefilled, len(handoff.prompt))
        return end.state

    def _fetch(self, slot: RemoteSlot, handoff: Handoff) -> None:
        """Brings the decode server's state into the prefix cache."""
        state, _ = self.connector.fetch(slot.id)
        self.connector.check_unchanged()
        imported = Imported(None, len(state.tokens))  # a light fine-tune can pass the handshake
        adoption = self.async_engine.schedule(lambda scheduler: scheduler.cache.adopt(state, imported))
        try:
            handoff.wait_for(adoption)
        finally:
            adoption.cancel()
        _log.info("Fetched the decode server's state of %d tokens", len(state.tokens))

    def _should_hand_off(self, slot: RemoteSlot, handoff: Handoff) -> bool:
        faster = self._policy.should_hand_off(self._counts(slot, handoff))
        if not faster or self._policy.should_hand_off(self._counts(slot, handoff, optimistic=True)):
            return faster
        # It depends on whether the prompt repeats the last reply.
        slot.set_tokens(self.connector.fetch_tokens(slot.id))
        return self._policy.should_hand_off(self._counts(slot, handoff))

    def _counts(self, slot: RemoteSlot, handoff: Handoff, optimistic: bool = False) -> TokenCounts:
        prompt, total = handoff.prompt, len(handoff.tokens)
        if not handoff.cache_prompt:
            return TokenCounts(total)
        local = self.async_engine.scheduler.cache.cached_length(handoff.tokens)
        remote, fetchable = slot.reusable(prompt, optimistic), slot.fetchable(prompt, optimistic)
        return TokenCounts(total, local, remote, fetchable, slot.length)


@contextmanager
def _fall_back_on_error() -> Iterator[None]:
    try:
        yield
    except CancelledError:
        pass
    except Exception as error:
        expected = isinstance(error, HeadraceError)
        _log.warning("the decode server prefills the prompt itself: %s", error, exc_info=not expected)
