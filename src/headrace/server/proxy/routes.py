"""The routes that the decode server answers: relayed as they are, or translated to its /completion."""

from collections.abc import AsyncIterator
from contextlib import suppress

from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse

from headrace.engine.async_engine import AsyncEngine, UnavailableError
from headrace.errors import HeadraceError
from headrace.handoff.prefiller import Handoff
from headrace.server.admission import in_thread
from headrace.server.anthropic import messages
from headrace.server.choices import respond_together
from headrace.server.errors import error_details
from headrace.server.json_io import Json, JsonBudget, parsed_body, post, validate, without_nulls
from headrace.server.openai import responses
from headrace.server.openai.chat import ChatCompletionWriter, ChatHandler
from headrace.server.openai.chat_body import ChatCompletionBody
from headrace.server.options import ServerOptions
from headrace.server.proxy.dispatcher import Dispatcher, Relay
from headrace.server.proxy.generation import RemoteGeneration
from headrace.server.sse import sse_frame

# For these the decode server tells its tokens beforehand, so a request can go to it as it came.
RELAYED = ("/completion", "/completions", "/v1/completions", "/chat/completions", "/v1/chat/completions")


class _AnyBody(BaseModel, extra="allow"):
    cache_prompt: bool = True


class Proxy:
    dispatcher: Dispatcher  # set before the engine is ready

    def __init__(self, async_engine: AsyncEngine) -> None:
        self._async_engine = async_engine
        self._handler = ChatHandler(async_engine, lambda *rest: RemoteGeneration(self.dispatcher, *rest))
        self.routes = [post(path, self._complete) for path in RELAYED]
        self.routes += responses.routes(self._handler) + messages.routes(self._handler)

    async def _complete(self, http: HttpRequest) -> Response:
        self._async_engine.check_ready()
        async with parsed_body(http, _AnyBody) as given:
            body = without_nulls(given.model_dump())
            own = await in_thread(lambda: self._own_chat(body)) if "chat" in http.scope["path"] else None
            submitted = own and await self._handler.submit(own, ChatCompletionWriter, http)
        return await (respond_together(*submitted) if submitted else self._relay(http, body))

    def _own_chat(self, body: Json) -> ChatCompletionBody | None:
        """The parsed body, if Headrace is to make the prompt.

        The decode server would find control tokens in users' text, which it never may, and stop strings in
        the reasoning, which it may if only it can do what the request asks.
        """
        if self._spells_tokens(body):
            return validate(
                body, ChatCompletionBody, JsonBudget(images=bool(self._async_engine.engine.images))
            )
        with suppress(HeadraceError):
            if body.get("stop"):
                own = validate(body, ChatCompletionBody, JsonBudget())
                return None if _has_media(body["messages"]) else own
        return None

    def _spells_tokens(self, body: Json) -> bool:
        messages = body.get("messages")
        if body.get("parse_special") is True or not isinstance(messages, list):
            return False
        variables = {name: body.get(name) for name in ("tools", "chat_template_kwargs")}
        template = self._async_engine.engine.template
        return template.present and template.spells_tokens(
            [one for one in messages if isinstance(one, dict)], variables
        )

    async def _relay(self, http: HttpRequest, body: Json) -> Response:
        route, body = http.scope["path"], _with_flags(body, ServerOptions.of(http))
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


def _has_media(chat: list[Json]) -> bool:
    """Whether there is a part that only the decode server may be able to read."""
    parts = (
        part for message in chat if isinstance(message.get("content"), list) for part in message["content"]
    )
    return any(isinstance(part, dict) and part.get("type") != "text" for part in parts)


def _with_flags(body: Json, options: ServerOptions) -> Json:
    """Adds what our flags set. The decode server has its own defaults for the rest."""
    flags = options.sampling | options.fields
    for names in (
        ("n_predict", "max_tokens", "max_completion_tokens"),
        ("reasoning_budget_tokens", "thinking_budget_tokens"),
    ):
        if not body.keys().isdisjoint(names):
            flags.pop(names[0], None)
    if options.template_kwargs and isinstance(own := body.get("chat_template_kwargs", {}), dict):
        body = body | {"chat_template_kwargs": options.template_kwargs | own}
    return flags | body


async def _stream(relay: Relay) -> AsyncIterator[bytes]:
    try:
        async for frame in relay:
            yield frame
    except (UnavailableError, ClientDisconnect) as error:  # the status has been sent
        yield sse_frame({"error": error_details(error)})
