"""Takes a request's inputs through the engine, a batch at a time."""

import asyncio
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest

from headrace import limits
from headrace.config import MAX_SLOTS, Pooling
from headrace.engine.async_engine import AsyncEngine, UnavailableError
from headrace.engine.output import check_prompt
from headrace.engine.pooling import file_pooling
from headrace.engine.request import Deliver, Event, Finished, Request
from headrace.errors import HeadraceError
from headrace.server.admission import Limiter
from headrace.server.options import ServerOptions
from headrace.server.request_log import ReplyMeter
from headrace.server.tokenization import check_context, token_limit

Input = Sequence[int | str]


class Encoder:
    """Batches queue with all other requests, so a long list of inputs holds up nobody for long."""

    def __init__(self, async_engine: AsyncEngine) -> None:
        self.async_engine = async_engine
        self._batches = Limiter(MAX_SLOTS)  # enough to fill a pass if each has one input

    def pooling(self, http: HttpRequest) -> Pooling | None:
        """That of `--pooling`, or else the one that the model's file names."""
        given = cast(Pooling | None, ServerOptions.of(http).pooling)
        return given or file_pooling(self.async_engine.engine.file.metadata)

    def requests(
        self, pooling: Pooling, field: str, inputs: Sequence[Input], encode: Callable[[Input], list[int]]
    ) -> list[Request]:
        """Tokenizes and checks every input, so that a bad one is refused before any work."""
        tokenizer, context = self.async_engine.engine.tokenizer, self.async_engine.context
        requests, tokens = [], limits.Budget(token_limit(context), "tokens in one request")
        for index, parts in enumerate(inputs):
            try:
                check_context(tokenizer, parts, context)
                request = Request(encode(parts), max_tokens=0, cache_prompt=False, pooling=pooling)
                check_prompt(request, tokenizer, context)
            except HeadraceError as error:
                error.args = (f"{field}.{index}: {error}",)  # its type decides the response's
                raise
            tokens.spend(field, len(request.prompt))
            requests.append(request)
        return requests

    async def run(self, http: HttpRequest, requests: list[Request]) -> list[np.ndarray]:
        """Returns each request's embedding. If one fails or the client leaves, the rest are cancelled."""
        embeddings: list[np.ndarray] = []
        for first in range(0, len(requests), MAX_SLOTS):
            async with self._batches:
                embeddings += await self._run_batch(http, requests[first : first + MAX_SLOTS])
        return embeddings

    async def _run_batch(self, http: HttpRequest, requests: list[Request]) -> list[np.ndarray]:
        loop = asyncio.get_running_loop()
        ends = [asyncio.Queue[Finished | Exception]() for _ in requests]

        def delivering_to(end: asyncio.Queue[Finished | Exception]) -> Deliver:
            (meter := ReplyMeter(self.async_engine.engine)).attach(http)

            def deliver(event: Event | Exception) -> None:
                if isinstance(event, Finished | Exception):
                    meter.observe(event)
                    loop.call_soon_threadsafe(end.put_nowait, event)

            return deliver

        states = self.async_engine.submit_together(zip(requests, map(delivering_to, ends), strict=True))
        try:
            return [_embedding(await end.get()) for end in ends]
        finally:
            for state in states:
                self.async_engine.cancel(state)


def usage(requests: list[Request]) -> dict[str, int]:
    tokens = sum(len(request.prompt) for request in requests)
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _embedding(end: Finished | Exception) -> np.ndarray:
    if isinstance(end, UnavailableError):
        raise end
    if isinstance(end, Exception):  # the input was accepted, so the fault is not the client's
        raise HTTPException(500, str(end))
    assert end.embedding is not None
    return end.embedding
