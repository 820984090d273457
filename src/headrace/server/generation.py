"""Submits one request to the engine's thread, and yields its events until the client leaves."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from headrace.engine.async_engine import AsyncEngine, UnavailableError
from headrace.engine.output import RequestState
from headrace.engine.request import Event, Finished, PrefillProgress, Request, Token
from headrace.server.admission import in_thread
from headrace.server.protocol import CompletionBody
from headrace.server.request_log import ReplyMeter
from headrace.text.grammar import check_compile_cost

TOKENS_PER_WAKEUP = 16  # if the response is not streamed


class Generation:
    """One request in flight. The HTTP thread shares the GIL with the engine's, so it is woken sparingly."""

    def __init__(self, async_engine: AsyncEngine, http: HttpRequest, body: CompletionBody) -> None:
        self._async_engine, self._http = async_engine, http
        self._tokens_per_wakeup = 1 if body.stream else TOKENS_PER_WAKEUP
        self._wants_progress = body.stream and body.return_progress
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event | Exception] = deque()
        self._wakeup = asyncio.Event()
        self.prefilled = asyncio.Event()  # set once the first token has come, or the end
        self._wants_first_token = body.n > 1
        self._reported = -1  # the latest progress

    def context(self, has_grammar: bool) -> int:
        """Returns the context size of the server that will decode."""
        return self._async_engine.context

    async def submit(self, request: Request) -> None:
        """Raises for a request that is refused, before any of the response is sent."""
        meter = ReplyMeter(self._async_engine.engine)

        def submit() -> RequestState:
            state = self._async_engine.submit(request, partial(self._deliver, meter))
            meter.attach(self._http)
            return state

        if (grammar := request.grammar) is None:
            self._start_watcher(submit())
            return
        await in_thread(lambda: check_compile_cost(grammar))
        # Compiling is slow. The thread starts the watcher, since a disconnection would cancel this task.
        await in_thread(lambda: self._loop.call_soon_threadsafe(self._start_watcher, submit()))

    async def __aiter__(self) -> AsyncIterator[Event]:
        """Ends after `Finished`, or raises."""
        event = None
        while not isinstance(event, Finished):
            while not self._events:
                await self._wakeup.wait()
                self._wakeup.clear()
            event = self._events.popleft()
            if isinstance(event, UnavailableError | ClientDisconnect):
                raise event
            if isinstance(event, Exception):  # the request was accepted, so the fault is not the client's
                raise HTTPException(500, str(event))
            if not isinstance(event, PrefillProgress):
                self.prefilled.set()
            yield event

    def _deliver(self, meter: ReplyMeter, event: Event | Exception) -> None:
        """Runs on the engine's thread."""
        meter.observe(event)
        match event:
            case PrefillProgress() if event.done == self._reported:  # a few tokens, through many layers
                return
            case PrefillProgress():  # at the last one, the GPU is busy and the engine's thread is not
                self._reported = event.done
                wake = self._wants_progress or event.done == event.total
            case Token():
                wake = self._wants_first_token or len(self._events) + 1 >= self._tokens_per_wakeup
                self._wants_first_token = False
            case _:
                wake = True
        self._events.append(event)
        if wake:
            self._loop.call_soon_threadsafe(self._wakeup.set)

    def _start_watcher(self, state: RequestState) -> None:
        self._watcher = asyncio.create_task(self._cancel_on_disconnect(state))

    async def _cancel_on_disconnect(self, state: RequestState) -> None:
        try:
            await self._http.receive()  # after the body, this returns when the client leaves or all is sent
        finally:
            self._async_engine.cancel(state)
            self._events.append(ClientDisconnect())
            self._wakeup.set()
