"""A prompt on its way to the decoder, and the engine's reading of it."""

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
from headrace.handoff.connector import Peer
from headrace.handoff.files import passing_name
from headrace.handoff.policy import FEWEST_TIMED, WINDOW_REWIND, Costs, Lengths, Seat
from headrace.kv_cache.entry import Imported
from headrace.kv_cache.host_state import HostState
from headrace.sizes import format_size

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

    def read(self, async_engine: AsyncEngine) -> tuple[HostState, int]:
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


# MERGED: The steps of a hand-over. They block, and none raises: after a failure the decoder reads the prompt.
_log = logging.getLogger(__name__)


class Handover:
    """Whoever calls a step has the seat to itself."""

    def __init__(
        self,
        async_engine: AsyncEngine,
        peer: Peer,
        prefill_seconds: Callable[[int, int], float],
        min_tokens: int | None,
    ) -> None:
        self.async_engine, self.peer = async_engine, peer
        self._costs = Costs(prefill_seconds, peer.size, peer.reading, peer.transfer, min_tokens)
        sections = peer.codec.sections
        rewind = 0 if sections.recurrent else WINDOW_REWIND if sections.window else math.inf
        self.seats = [Seat(id, rewind, peer.stop_tokens) for id in range(peer.description.slots)]

    def deliver(self, seat: Seat, turn: Turn) -> None:
        """If that pays, reads the prompt and puts its state in the decoder's folder."""
        with self._or_alone():
            if not ((pays := self._pays(seat, turn)) or turn.own_tokens):
                return
            if self.peer.needs_greeting():
                seat.hold([])
                self.peer.greet(seat.id)
            if not pays:
                return
            if self._costs.brings_back(self._lengths(seat, turn, hopeful=True)):
                self._bring_back(seat, turn)
            state, read = turn.read(self.async_engine)
            _log.info("Read %d of the prompt's %d tokens for the decoder", read, len(turn.prompt))

            start, codec, layout = time.perf_counter(), self.peer.codec, self.peer.layout
            turn.floor, turn.checkpoint = codec.floor(state, layout), codec.checkpoint(state, layout)
            self.peer.deliver(name := passing_name(), state)
            turn.name, turn.seconds["delivered"] = name, time.perf_counter() - start

    def restore(self, seat: Seat, turn: Turn) -> None:
        with self._or_alone():
            start = time.perf_counter()
            self.peer.check_unchanged()
            seat.hold([])
            seat.floor = turn.floor
            self.peer.restore(seat.id, turn.name)
            seat.hold(turn.handed)
            seat.checkpoint, turn.restored = turn.checkpoint, True
            turn.seconds["restored"] = time.perf_counter() - start
            seconds = turn.seconds["delivered"] + turn.seconds["restored"]
            self.peer.transfer.observe(self.peer.size(len(turn.handed)), seconds)

    def settle(self, seat: Seat, turn: Turn, timings: Json) -> None:
        """Only the reply's timings show that a hand-over took: the decoder starts again without a word."""
        seat.end(turn.prompt, timings)
        if timings["prompt_n"] >= FEWEST_TIMED:
            self.peer.reading.observe(timings["prompt_n"], timings["prompt_ms"] / 1e3)
        if not turn.restored:
            return
        handed = len(turn.handed)
        if timings["cache_n"] == handed:
            steps = ", ".join(f"{step} in {seconds:.3f} s" for step, seconds in turn.seconds.items())
            _log.info("Handed over %d tokens (%s): %s", handed, format_size(self.peer.size(handed)), steps)
        else:
            _log.warning(
                "the decoder restored %d tokens but reused %d. Is another client using it?",
                *(handed, timings["cache_n"]),
            )

    def _bring_back(self, seat: Seat, turn: Turn) -> None:
        state, _ = self.peer.fetch(seat.id)
        self.peer.check_unchanged()
        imported = Imported(
            None, len(state.tokens)
        )  # a greeting cannot tell a light fine-tune from the model
        adoption = self.async_engine.schedule(lambda slots: slots.cache.adopt(state, imported))
        try:
            turn.result_of(adoption)
        finally:
            adoption.cancel()
        _log.info("Brought back the decoder's state of %d tokens", len(state.tokens))

    def _pays(self, seat: Seat, turn: Turn) -> bool:
        verdict = self._costs.pays(self._lengths(seat, turn))
        if not verdict or self._costs.pays(self._lengths(seat, turn, hopeful=True)):
            return verdict
        seat.hold(self.peer.tokens(seat.id))  # it hangs on whether the prompt repeats the last reply
        return self._costs.pays(self._lengths(seat, turn))

    def _lengths(self, seat: Seat, turn: Turn, hopeful: bool = False) -> Lengths:
        prompt, total = turn.prompt, len(turn.handed)
        if not turn.reuse:
            return Lengths(total)
        ours = self.async_engine.scheduler.cache.cached_length(turn.handed)
        return Lengths(
            total, ours, seat.reusable(prompt, hopeful), seat.returnable(prompt, hopeful), seat.held
        )

    @contextmanager
    def _or_alone(self) -> Iterator[None]:
        try:
            yield
        except CancelledError:
            pass
        except Exception as error:
            expected = isinstance(error, HeadraceError)
            _log.warning("the decoder reads the prompt alone: %s", error, exc_info=not expected)
