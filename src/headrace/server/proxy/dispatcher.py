"""Sends requests on to the decoder, each in a slot of its own, after a hand-over if that pays."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress

import httpx

from headrace.engine.async_engine import UnavailableError
from headrace.errors import HeadraceError
from headrace.handoff.policy import Seat
from headrace.handoff.prefiller import Handover, Turn
from headrace.server.json_io import Json
from headrace.server.waiting import Limiter, result_of

_log = logging.getLogger(__name__)

TOKENIZERS = 4  # requests whose tokens the decoder is asked for at once
POLL_SECONDS = 0.02


class Front:
    def __init__(self, handover: Handover) -> None:
        self.handover, self._peer = handover, handover.peer
        self._client = self._peer.decoder.client_for_replies()
        self._free = set(handover.seats)
        self._seating, self._tokenizing = Limiter(len(self._free)), Limiter(TOKENIZERS)
        # One for each that the limiters let in: these wait on the decoder, and must not hold up other routes.
        self._threads = ThreadPoolExecutor(len(self._free) + TOKENIZERS, "hand-over")
        self._starting = asyncio.Lock()

    async def prompt_of(self, body: Json, chat: bool) -> list[int]:
        """The tokens that the decoder will make of a request. Empty if only it can read them."""
        async with self._tokenizing:
            try:
                return await result_of(self._threads.submit(self._peer.decoder.prompt_of, body, chat))
            except HeadraceError as error:
                _log.warning("the decoder reads the prompt alone: %s", error)
                return []

    @asynccontextmanager
    async def forwarded(
        self, route: str, body: Json, turn: Turn
    ) -> AsyncIterator[tuple[httpx.Response, Seat]]:
        """The decoder's reply, once its headers have come. Leaving early stops the decoder."""
        async with self._seated(turn) as seat, AsyncExitStack() as stack:
            stack.push_async_callback(self._clear_away, turn)
            await self._step(self.handover.deliver, seat, turn)
            async with self._starting if self._shares_cells else nullcontext():
                if turn.name:
                    await self._step(self.handover.restore, seat, turn)
                if turn.own_tokens and self._peer.mismatch:
                    raise UnavailableError(self._peer.mismatch)
                choices = {
                    "id_slot": seat.id,
                    "cache_prompt": seat.begin(turn.prompt, turn.reuse or turn.restored),
                }
                request = self._client.build_request("POST", route, json=body | choices)
                sending = asyncio.create_task(self._client.send(request, stream=True))
                stack.push_async_callback(_abandon, sending)
                if self._shares_cells:
                    await self._until_started(seat, sending)
            clearing = asyncio.create_task(self._clear_away(turn))
            stack.push_async_callback(asyncio.wait, [clearing])
            yield await sending, seat

    @property
    def _shares_cells(self) -> bool:
        """Then starting a request empties every idle slot, also one that has just been restored."""
        return len(self.handover.seats) > 1 and self._peer.layout.streams == 1

    @asynccontextmanager
    async def _seated(self, turn: Turn) -> AsyncIterator[Seat]:
        async with self._seating:
            seat = max(self._free, key=lambda seat: seat.appeal(turn.prompt))
            self._free.remove(seat)
            try:
                yield seat
            finally:
                self._free.add(seat)

    async def _step(self, step: Callable[[Seat, Turn], None], seat: Seat, turn: Turn) -> None:
        """A thread cannot be cancelled, so it is asked to hurry, and keeps the seat until it ends."""
        await result_of(self._threads.submit(step, seat, turn), hurry=turn.left.set)

    async def _until_started(self, seat: Seat, sending: "asyncio.Task[httpx.Response]") -> None:
        """A reply that is not streamed has no headers until its end, so the slot is watched."""
        for idle in self._free:
            idle.hold([])
        with suppress(httpx.HTTPError, ValueError, LookupError):
            while not (await asyncio.wait([sending], timeout=POLL_SECONDS))[0]:
                if (await self._client.get("/slots")).json()[seat.id]["is_processing"]:
                    return

    async def _clear_away(self, turn: Turn) -> None:
        name, turn.name = turn.name, ""
        if name:
            await asyncio.wrap_future(self._threads.submit(self._peer.delete, name))


async def _abandon(sending: "asyncio.Task[httpx.Response]") -> None:
    sending.cancel()
    with suppress(httpx.HTTPError, asyncio.CancelledError):
        await (await sending).aclose()
