"""Carries one request to the engine's thread and its events back, for as long as the client stays."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as Http

from headrace.engine.async_engine import AsyncEngine, UnavailableError
from headrace.engine.output import RequestState
from headrace.engine.request import Event, Finished, PrefillProgress, Request, Token
from headrace.server.admission import in_thread
from headrace.server.protocol import CompletionBody
from headrace.text.grammar import check_compile_cost

TOKENS_AT_ONCE = 16  # that are worded together, where the client waits for the whole reply


class Exchange:
    """The HTTP thread takes turns with the engine's at the interpreter, so it is woken only for news."""

    def __init__(self, async_engine: AsyncEngine, http: Http, body: CompletionBody) -> None:
        self._async_engine, self._http = async_engine, http
        self._backlog = 1 if body.stream else TOKENS_AT_ONCE
        self._wants_progress = body.stream and body.return_progress
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event | Exception] = deque()
        self._news = asyncio.Event()

    def context(self, has_grammar: bool) -> int:
        """That of whoever will write the reply."""
        return self._async_engine.engine.context

    async def submit(self, request: Request) -> None:
        """A refusal is raised here, before any of the reply is sent. Compiling a grammar may be slow."""
        submit, grammar = partial(self._async_engine.submit, request, self._deliver), request.grammar
        if grammar is None:
            self._follow(submit())
            return
        await in_thread(lambda: check_compile_cost(grammar))
        # The thread starts the watcher, since this task is cancelled if the client leaves meanwhile.
        await in_thread(lambda: self._loop.call_soon_threadsafe(self._follow, submit()))

    def _follow(self, state: RequestState) -> None:
        self._watcher = asyncio.create_task(self._watch(state))

    async def __aiter__(self) -> AsyncIterator[Event]:
        """Ends after `Finished`, or raises."""
        event = None
        while not isinstance(event, Finished):
            while not self._events:
                await self._news.wait()
                self._news.clear()
            event = self._events.popleft()
            if isinstance(event, UnavailableError | ClientDisconnect):
                raise event
            if isinstance(event, Exception):  # the request was accepted, so the fault is not the client's
                raise HTTPException(500, str(event))
            yield event

    def _deliver(self, event: Event | Exception) -> None:
        self._events.append(event)
        match event:
            case PrefillProgress():  # at the last one, the GPU is busy and the engine's thread is not
                is_news = self._wants_progress or event.done == event.total
            case Token():
                is_news = len(self._events) >= self._backlog
            case _:
                is_news = True
        if is_news:
            self._loop.call_soon_threadsafe(self._news.set)

    async def _watch(self, state: RequestState) -> None:
        """The body has been read, so the next message comes when the client leaves or the reply ends."""
        try:
            await self._http.receive()
        finally:
            self._async_engine.cancel(state)
            self._events.append(ClientDisconnect())
            self._news.set()
