"""Answers one HTTP request with several replies: `n` choices for each of its prompts."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar, cast

from starlette.responses import Response

from headrace.engine.request import Event, Request
from headrace.engine.sampler import RANDOM_SEEDS
from headrace.server.admission import in_thread
from headrace.server.generation import Generation
from headrace.server.json_io import Json, json_response
from headrace.server.protocol import running_timings
from headrace.server.sse import ResponseWriter

_Item = TypeVar("_Item")


class Choice(ABC):
    """A `ResponseWriter` whose reply can share a response with others."""

    index: int = 0
    group: Sequence[Self] = ()  # all the response's writers, if there are several

    @abstractmethod
    def _chunks(self, events: AsyncIterable[Event]) -> AsyncIterator[Json]:
        """Takes in the reply, and yields the events of its stream."""

    @abstractmethod
    def group_result(self) -> object:
        """The whole response, if it is not streamed."""


async def respond_together(
    writers: Sequence[ResponseWriter[Any]], replies: Sequence[AsyncIterable[Event]]
) -> Response:
    """If there are several writers, each must be a `Choice`."""
    body, group = writers[0].body, cast(Sequence[Choice], writers)
    timed = body.stream and body.timings_per_token
    if len(writers) == 1 and not timed:
        return await writers[0].respond(replies[0])
    for index, choice in enumerate(group):
        choice.index, choice.group = index, group
    pairs = zip(group, replies, strict=True)
    streams = [_with_timings(one, events) if timed else one._chunks(events) for one, events in pairs]
    # One stream must not run ahead: the Responses API's events share objects with those that follow.
    chunks = streams[0] if len(streams) == 1 else _interleave(streams)
    if body.stream:
        return writers[0].stream(chunks)
    async for _ in chunks:
        pass
    return await in_thread(lambda: json_response(group[0].group_result()))


async def submit_choices(
    first: Generation, request: Request, count: int, new_generation: Callable[[], Generation]
) -> list[AsyncIterable[Event]]:
    """Submits `request` to `first`. The other choices follow once its prompt is cached, and so reuse it."""
    await first.submit(request)

    async def follow(number: int) -> AsyncIterator[Event]:
        await first.prefilled.wait()
        seed, sampling = request.sampling.seed, request.sampling
        if seed is not None and seed not in RANDOM_SEEDS:
            sampling = replace(sampling, seed=seed + number)  # as in llama-server
        await (generation := new_generation()).submit(replace(request, sampling=sampling))
        async for event in generation:
            yield event

    return [first, *map(follow, range(1, count))]


async def _with_timings(writer: Choice, events: AsyncIterable[Event]) -> AsyncIterator[Json]:
    """Adds to each of a stream's events the timings of the token that caused it."""
    latest: Json = {}

    async def watched() -> AsyncIterator[Event]:
        nonlocal latest
        async for event in events:
            latest = running_timings(event)
            yield event

    async for chunk in writer._chunks(watched()):
        yield chunk | latest


async def _interleave(sources: Sequence[AsyncIterator[_Item]]) -> AsyncIterator[_Item]:
    """Yields items in the order in which they are made. The first error ends all the sources."""
    queue: asyncio.Queue[_Item | Exception | None] = asyncio.Queue()

    async def drain(source: AsyncIterator[_Item]) -> None:
        try:
            async for item in source:
                queue.put_nowait(item)
            queue.put_nowait(None)
        except Exception as error:
            queue.put_nowait(error)

    tasks = [asyncio.create_task(drain(source)) for source in sources]
    try:
        for _ in tasks:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
