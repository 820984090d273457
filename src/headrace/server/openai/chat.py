"""/v1/chat/completions: turns the body into a `Request`, submits it, and formats the reply.

The Responses and Messages APIs reuse `ChatHandler`, each with its own body and writer.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import ClassVar, TypeVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.engine.request import Request
from headrace.server.admission import in_thread
from headrace.server.chat.prompt import PromptBuilder
from headrace.server.chat.protocol import ChatBody
from headrace.server.chat.writer import PartWriter
from headrace.server.generation import Generation
from headrace.server.json_io import Json, json_response, parsed_body, post
from headrace.server.openai.chat_body import ChatCompletionBody
from headrace.server.openai.completions import ChoiceWriter
from headrace.text.parts import Reasoning, Text

_Body = TypeVar("_Body", bound=ChatBody)

_CALL_TEXT_KEYS = {"function": "arguments", "custom": "input"}


class ChatHandler:
    def __init__(
        self,
        async_engine: AsyncEngine,
        new_generation: Callable[[AsyncEngine, HttpRequest, ChatBody], Generation] = Generation,
    ) -> None:
        self._async_engine, self._new_generation = async_engine, new_generation
        self._builder = cache(PromptBuilder)  # made at first use, once the engine has loaded

    async def generate(
        self, body_type: type[_Body], writer_type: type[PartWriter[_Body]], http: HttpRequest
    ) -> Response:
        engine = self._async_engine.engine

        def prepare() -> tuple[Request, PartWriter[_Body]]:
            chat = body.chat()
            context = generation.context(chat.has_grammar or body.has_grammar)
            prompt = self._builder(engine).build(chat, context)
            request = body.request(prompt.ids)
            grammar = prompt.grammar or request.grammar
            request = replace(request, special=True, grammar=grammar, boundaries=prompt.boundaries)
            return request, writer_type(engine, body, prompt.ids, prompt.new_parser(), chat.toolset.parallel)

        async with parsed_body(http, body_type) as body:
            generation = self._new_generation(self._async_engine, http, body)
            request, writer = await in_thread(prepare)
            await generation.submit(request)
        return await writer.respond(generation)

    async def count_tokens(self, body_type: type[ChatBody], http: HttpRequest) -> Response:
        engine = self._async_engine.engine
        async with parsed_body(http, body_type) as body:
            count = await in_thread(lambda: self._builder(engine).count_tokens(body.chat()))
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def apply_template(self, http: HttpRequest) -> Response:
        engine = self._async_engine.engine
        async with parsed_body(http, ChatCompletionBody) as body:
            return await in_thread(
                lambda: json_response({"prompt": self._builder(engine).render(body.chat())})
            )


def routes(handler: ChatHandler) -> list[Route]:
    table = [post("/apply-template", handler.apply_template)]
    for path in ("/v1/chat/completions", "/chat/completions"):
        table.append(post(path, partial(handler.generate, ChatCompletionBody, ChatCompletionWriter)))
        table.append(post(f"{path}/input_tokens", partial(handler.count_tokens, ChatCompletionBody)))
    return table


@dataclass
class ChatCompletionWriter(ChoiceWriter[ChatCompletionBody]):
    id_prefix, result_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    empty_delta: ClassVar = {"delta": {}}

    _reasoning: str = ""
    _calls: list[Json] = field(default_factory=list)

    def on_start(self) -> Iterator[Json]:
        yield self._chunk({"delta": {"role": "assistant", "content": None}})

    def on_part(self, part: Text | Reasoning) -> Iterator[Json]:
        if isinstance(part, Text):
            self._text += part.text
            yield self._chunk({"delta": {"content": part.text}})
        else:
            self._reasoning += part.text
            yield self._chunk({"delta": {"reasoning_content": part.text}})

    def on_call_start(self, name: str, id: str) -> Iterator[Json]:
        kind = "custom" if self.is_custom(name) else "function"
        self._calls.append({"id": id, "type": kind, kind: {"name": name, _CALL_TEXT_KEYS[kind]: ""}})
        yield self._call_chunk(deepcopy(self._calls[-1]))

    def on_call_delta(self, text: str) -> Iterator[Json]:
        kind = self._calls[-1]["type"]
        self._calls[-1][kind][_CALL_TEXT_KEYS[kind]] += text
        yield self._call_chunk({kind: {_CALL_TEXT_KEYS[kind]: text}})

    def is_custom(self, name: str) -> bool:
        return any(tool.name == name and tool.type == "custom" for tool in self.body.tools)

    def _call_chunk(self, fields: Json) -> Json:
        return self._chunk({"delta": {"tool_calls": [{"index": len(self._calls) - 1, **fields}]}})

    def _full_choice(self) -> Json:
        message: Json = {"role": "assistant", "content": self._text, "refusal": None}
        if self._reasoning:
            message["reasoning_content"] = self._reasoning
        if self._calls:
            message |= {"content": self._text or None, "tool_calls": self._calls}
        return {"message": message}

    def _format_logprobs(self, start: int) -> Json:
        return {"content": self._logprobs[start:], "refusal": None}
