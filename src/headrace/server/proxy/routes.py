"""The routes that the decode server answers: relayed as they are, or translated to its /completion."""

import logging
from collections.abc import AsyncIterator
from dataclasses import asdict

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse

from headrace.engine.async_engine import AsyncEngine, UnavailableError
from headrace.engine.request import Event, Finished, Reason, Request, Token
from headrace.errors import ContextError
from headrace.handoff.prefiller import Handoff
from headrace.server.anthropic import messages
from headrace.server.errors import error_details
from headrace.server.generation import Generation
from headrace.server.json_io import Json, post, read_body, without_nulls
from headrace.server.openai import responses
from headrace.server.openai.chat import ChatHandler
from headrace.server.protocol import CompletionBody
from headrace.server.proxy.dispatcher import Dispatcher, Relay, parse_frame
from headrace.server.sse import sse_frame

_log = logging.getLogger(__name__)

# For these the decode server tells its tokens beforehand, so the request goes to it as it came.
RELAYED = ("/completion", "/completions", "/v1/completions", "/chat/completions", "/v1/chat/completions")
_REASONS: dict[str, Reason] = {"eos": "stop_token", "word": "stop_string"}


class _AnyBody(BaseModel, extra="allow"):
    cache_prompt: bool = True


class Proxy:
    dispatcher: Dispatcher  # set before the engine is ready

    def __init__(self, async_engine: AsyncEngine) -> None:
        self._async_engine = async_engine
        handler = ChatHandler(async_engine, lambda *rest: _RemoteGeneration(self.dispatcher, *rest))
        self.routes = [post(path, self._relay) for path in RELAYED]
        self.routes += responses.routes(handler) + messages.routes(handler)

    async def _relay(self, http: HttpRequest) -> Response:
        self._async_engine.check_ready()
        route, body = http.scope["path"], (await read_body(http, _AnyBody)).model_dump()
        prompt = await self.dispatcher.prompt_tokens(body, "chat" in route)
        fits = len(prompt) < self.dispatcher.connector.info.context  # or the decode server will refuse it
        relay = Relay(
            self.dispatcher, http, route, body, Handoff(prompt if fits else [], body["cache_prompt"])
        )
        head = await relay.head()
        kind = head.headers.get("content-type", "")
        if kind.startswith("text/event-stream"):
            return StreamingResponse(_stream(relay), head.status_code, {"X-Accel-Buffering": "no"}, kind)
        return Response(b"".join([frame async for frame in relay]), head.status_code, media_type=kind)


async def _stream(relay: Relay) -> AsyncIterator[bytes]:
    try:
        async for frame in relay:
            yield frame
    except (UnavailableError, ClientDisconnect) as error:  # the status has been sent
        yield sse_frame({"error": error_details(error)})


class _RemoteGeneration(Generation):
    """Generates through the decode server's /completion, for APIs whose prompt it will not show."""

    def __init__(
        self, dispatcher: Dispatcher, async_engine: AsyncEngine, http: HttpRequest, body: CompletionBody
    ) -> None:
        super().__init__(async_engine, http, body)
        self._dispatcher, self._tokenizer = dispatcher, async_engine.engine.tokenizer
        self._relay: Relay | None = None

    def context(self, has_grammar: bool) -> int:
        return super().context(True) if has_grammar else self._dispatcher.connector.info.context

    async def submit(self, request: Request) -> None:
        if request.grammar is not None:
            _log.info("Headrace decodes this reply itself: the decode server cannot follow its grammar")
            await super().submit(request)
            return
        if len(request.prompt) >= (context := self.context(False)):
            raise ContextError(len(request.prompt), context)
        handoff = Handoff(list(request.prompt), request.cache_prompt, request.boundaries, local_tokens=True)
        self._relay = Relay(self._dispatcher, self._http, "/completion", self._body(request), handoff)

    def __aiter__(self) -> AsyncIterator[Event]:
        return _parse_events(self._relay) if self._relay else super().__aiter__()

    def _body(self, request: Request) -> Json:
        stop_texts = {self._tokenizer.decode([id], special=True) for id in self._tokenizer.stop_tokens}
        preserved = set(self._tokenizer.control_texts) - stop_texts
        return {
            **without_nulls(asdict(request.sampling)),
            "prompt": request.prompt,
            "n_predict": -1 if request.max_tokens is None else request.max_tokens,
            "stop": request.stop,
            "ignore_eos": request.ignore_eos,
            "n_probs": request.n_probs,
            "preserved_tokens": sorted(filter(None, preserved)) if request.special else [],
            "stream": True,
        }


async def _parse_events(relay: Relay) -> AsyncIterator[Event]:
    end = None
    async for frame in relay:
        if frame.startswith(b":"):  # a keep-alive comment
            continue
        match chunk := parse_frame(frame):
            case {"error": {"code": 503, "message": message}}:  # as it loads; clients then try again
                raise UnavailableError(f"the decode server is not ready: {message}")
            case {"error": {"message": message}}:
                raise HTTPException(500, f"the decode server failed: {message}")
            case {"stop": True}:
                end = _parse_finished(chunk)
            case {"tokens": [*_, id], "content": text, "completion_probabilities": [*_, last]}:
                top_logprobs = [(top["id"], top["logprob"]) for top in last["top_logprobs"]]
                yield Token(id, text, last["logprob"], top_logprobs)
            case {"tokens": [*_, id], "content": text}:
                yield Token(id, text)
    if end is None:
        raise UnavailableError("the decode server broke off its reply")
    yield end


def _parse_finished(chunk: Json) -> Finished:
    timings = chunk["timings"]
    return Finished(
        _REASONS.get(chunk["stop_type"], "context" if chunk["truncated"] else "max_tokens"),
        chunk["stopping_word"] or None,
        cached=timings["cache_n"],
        prefilled=timings["prompt_n"],
        generated=timings["predicted_n"],
        held=chunk["tokens_cached"],
        prefill_seconds=timings["prompt_ms"] / 1e3,
        decode_seconds=timings["predicted_ms"] / 1e3,
        drafted=timings.get("draft_n", 0),
        accepted=timings.get("draft_n_accepted", 0),
    )
