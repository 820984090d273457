"""Forwards each request to a free slot of the decode server, after a handoff if that is faster."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress

import httpx
import pydantic_core
from starlette.requests import ClientDisconnect, Request

from headrace.engine.async_engine import UnavailableError
from headrace.errors import HeadraceError
from headrace.handoff.policy import RemoteSlot
from headrace.handoff.prefiller import Handoff, Prefiller
from headrace.server.admission import Limiter, result_of
from headrace.server.json_io import Json

_log = logging.getLogger(__name__)

CONCURRENT_TOKENIZATIONS = 4
SLOT_POLL_SECONDS = 0.02
STOP_POLL_SECONDS = 0.25  # to notice that the server is stopping
_EVENT_END = b"\n\n"


class Dispatcher:
    def __init__(self, prefiller: Prefiller) -> None:
        self.prefiller, self.connector = prefiller, prefiller.connector
        self._client = self.connector.client.streaming_client()
        self._free = set(prefiller.slots)
        self._slot_queue, self._tokenize_queue = Limiter(len(self._free)), Limiter(CONCURRENT_TOKENIZATIONS)
        # One for each admitted task. They wait on the decode server, and must not hold up other routes.
        self._threads = ThreadPoolExecutor(len(self._free) + CONCURRENT_TOKENIZATIONS, "handoff")
        self._start_lock = asyncio.Lock()

    async def prompt_tokens(self, body: Json, chat: bool) -> list[int]:
        """Returns the tokens that the decode server will make of a request. Empty if only it can prefill."""
        async with self._tokenize_queue:
            try:
                return await result_of(self._threads.submit(self.connector.client.prompt_tokens, body, chat))
            except HeadraceError as error:
                _log.warning("the decode server prefills the prompt itself: %s", error)
                return []

    @asynccontextmanager
    async def forward(
        self, route: str, body: Json, handoff: Handoff
    ) -> AsyncIterator[tuple[httpx.Response, RemoteSlot]]:
        """Yields the decode server's response once its headers have come. Leaving early aborts it."""
        async with self._acquire_slot(handoff) as slot, AsyncExitStack() as stack:
            stack.push_async_callback(self._delete_file, handoff)
            await self._run_step(self.prefiller.send, slot, handoff)
            async with self._start_lock if self._has_unified_cache else nullcontext():
                if handoff.filename:
                    await self._run_step(self.prefiller.restore, slot, handoff)
                if handoff.local_tokens and self.connector.mismatch:
                    raise UnavailableError(self.connector.mismatch)
                reuse = slot.begin(handoff.prompt, handoff.cache_prompt or handoff.restored)
                body = body | {"id_slot": slot.id, "cache_prompt": reuse}
                request = self._client.build_request("POST", route, json=body)
                sending = asyncio.create_task(self._client.send(request, stream=True))
                stack.push_async_callback(_abort, sending)
                if self._has_unified_cache:
                    await self._wait_until_started(slot, sending)
            deleting = asyncio.create_task(self._delete_file(handoff))
            stack.push_async_callback(asyncio.wait, [deleting])
            yield await sending, slot

    @property
    def _has_unified_cache(self) -> bool:
        """If so, starting a request clears every idle slot, even one that has just been restored."""
        return len(self.prefiller.slots) > 1 and self.connector.layout.streams == 1

    @asynccontextmanager
    async def _acquire_slot(self, handoff: Handoff) -> AsyncIterator[RemoteSlot]:
        async with self._slot_queue:
            slot = max(self._free, key=lambda slot: slot.priority(handoff.prompt))
            self._free.remove(slot)
            try:
                yield slot
            finally:
                self._free.add(slot)

    async def _run_step(
        self, step: Callable[[RemoteSlot, Handoff], None], slot: RemoteSlot, handoff: Handoff
    ) -> None:
        """Runs `step` on a thread. If the client leaves, it is told to stop, and holds the slot till then."""
        await result_of(self._threads.submit(step, slot, handoff), interrupt=handoff.cancelled.set)

    async def _wait_until_started(self, slot: RemoteSlot, sending: "asyncio.Task[httpx.Response]") -> None:
        """Polls /slots, since a response that is not streamed has no headers until its end."""
        for idle in self._free:
            idle.set_tokens([])
        with suppress(httpx.HTTPError, ValueError, LookupError):
            while not (await asyncio.wait([sending], timeout=SLOT_POLL_SECONDS))[0]:
                if (await self._client.get("/slots")).json()[slot.id]["is_processing"]:
                    return

    async def _delete_file(self, handoff: Handoff) -> None:
        name, handoff.filename = handoff.filename, ""
        if name:
            await asyncio.wrap_future(self._threads.submit(self.connector.delete, name))


async def _abort(sending: "asyncio.Task[httpx.Response]") -> None:
    sending.cancel()
    with suppress(httpx.HTTPError, asyncio.CancelledError):
        await (await sending).aclose()


class Relay:
    """One forwarded request. It runs as its own task, so it is cancelled only once and can then clean up."""

    def __init__(
        self, dispatcher: Dispatcher, http: Request, route: str, body: Json, handoff: Handoff
    ) -> None:
        self._dispatcher = dispatcher
        self._head: asyncio.Future[httpx.Response | Exception] = asyncio.Future()
        self._frames: asyncio.Queue[bytes | Exception | None] = asyncio.Queue()
        task = asyncio.create_task(self._forward(route, body, handoff))
        self._watcher = asyncio.create_task(self._cancel_on_disconnect(http, task))

    async def head(self) -> httpx.Response:
        """Waits for the status and headers."""
        if isinstance(head := await asyncio.shield(self._head), Exception):
            raise head
        return head

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Yields whole server-sent events, or the one body of a response that is not streamed."""
        while (frame := await self._frames.get()) is not None:
            if isinstance(frame, Exception):
                raise frame
            yield frame

    async def _forward(self, route: str, body: Json, handoff: Handoff) -> None:
        try:
            async with self._dispatcher.forward(route, body, handoff) as (response, slot):
                self._head.set_result(response)
                last = b""
                async for frame in _split_frames(response):
                    last = frame if b'"timings"' in frame else last
                    self._frames.put_nowait(frame)
                with suppress(ValueError, LookupError, TypeError):  # the client may have asked for none
                    self._dispatcher.prefiller.finish(slot, handoff, parse_frame(last)["timings"])
            self._frames.put_nowait(None)
        except httpx.HTTPError as error:
            self._fail(UnavailableError(self._dispatcher.connector.client.record_outage(error)))
        except Exception as error:
            self._fail(error)

    async def _cancel_on_disconnect(self, http: Request, task: "asyncio.Task[None]") -> None:
        message = asyncio.ensure_future(http.receive())  # comes when the client leaves or all is sent
        try:
            while not (await asyncio.wait([message], timeout=STOP_POLL_SECONDS))[0]:
                self._dispatcher.prefiller.async_engine.check_ready()
            self._fail(ClientDisconnect())
        except UnavailableError as error:
            self._fail(error)
        task.cancel()
        await asyncio.wait([task])

    def _fail(self, error: Exception) -> None:
        if not self._head.done():
            self._head.set_result(error)
        self._frames.put_nowait(error)


def parse_frame(frame: bytes) -> Json:
    return dict(pydantic_core.from_json(frame.removeprefix(b"data:")))


async def _split_frames(response: httpx.Response) -> AsyncIterator[bytes]:
    rest = b""
    async for chunk in response.aiter_bytes():
        *whole, rest = (rest + chunk).split(_EVENT_END)
        for frame in whole:
            yield frame + _EVENT_END
    if rest:
        yield rest
