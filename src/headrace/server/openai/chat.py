"""/v1/chat/completions: turns the body into a `Request`, submits it, and formats the reply.

The Responses and Messages APIs reuse `ChatHandler`, each with its own body and writer.
"""

from collections.abc import AsyncIterable, Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, ClassVar, TypeVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.engine.request import Event, Request
from headrace.errors import HeadraceError
from headrace.server.admission import in_thread
from headrace.server.chat.conversation import Chat
from headrace.server.chat.prompt import ChatPrompt, PromptBuilder
from headrace.server.chat.protocol import ChatBody
from headrace.server.chat.writer import PartWriter
from headrace.server.choices import Choice, respond_together, submit_choices
from headrace.server.generation import Generation
from headrace.server.json_io import Json, json_response, parsed_body, post
from headrace.server.openai.chat_body import ChatCompletionBody
from headrace.server.openai.completions import ChoiceWriter
from headrace.server.options import ServerOptions
from headrace.server.protocol import as_probabilities
from headrace.text.parts import Reasoning, Text
from headrace.text.tokenizer import Tokenizer
from headrace.vision.tokens import Prompt

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

_Body = TypeVar("_Body", bound=ChatBody)

_CALL_TEXT_KEYS = {"function": "arguments", "custom": "input"}


class ChatHandler:
    def __init__(
        self,
        async_engine: AsyncEngine,
        new_generation: Callable[[AsyncEngine, HttpRequest, ChatBody], Generation] = Generation,
    ) -> None:
        self._async_engine, self._new_generation = async_engine, new_generation
        # Made at first use, once the engine has loaded.
        self._builders = cache(lambda engine, options: PromptBuilder(engine, options.template_kwargs))

    @property
    def engine(self) -> "Engine":
        return self._async_engine.engine

    async def generate(
        self, body_type: type[_Body], writer_type: type[PartWriter[_Body]], http: HttpRequest
    ) -> Response:
        async with parsed_body(http, body_type, images=bool(self.engine.images)) as body:
            writers, replies = await self.submit(body, writer_type, http)
        return await respond_together(writers, replies)

    async def submit(
        self, body: _Body, writer_type: type[PartWriter[_Body]], http: HttpRequest
    ) -> tuple[list[PartWriter[_Body]], list[AsyncIterable[Event]]]:
        """Returns a writer and a reply for each choice."""
        engine, options = self.engine, ServerOptions.of(http)

        def prepare() -> tuple[Request, list[PartWriter[_Body]]]:
            chat = body.chat()
            prompt = self._builder(http).build(chat, first.context(chat.has_grammar or body.has_grammar))
            request = chat_request(body, chat, prompt, engine.tokenizer)
            new_writer = partial(writer_type, engine, body, prompt.ids, parallel_calls=chat.toolset.parallel)
            return request, [new_writer(prompt.new_parser()) for _ in range(body.n)]

        if body.n > 1 and not issubclass(writer_type, Choice):
            raise HeadraceError("n must be 1: this API has no place for several replies")
        body.set_defaults(options.model_name(engine), options.defaults(engine))
        new_generation = partial(self._new_generation, self._async_engine, http, body)
        first = new_generation()
        request, writers = await in_thread(prepare)
        return writers, await submit_choices(first, request, body.n, new_generation)

    async def count_tokens(self, body_type: type[ChatBody], http: HttpRequest) -> Response:
        async with parsed_body(http, body_type, images=bool(self.engine.images)) as body:
            count = await in_thread(lambda: self._builder(http).count_tokens(body.chat()))
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def apply_template(self, http: HttpRequest) -> Response:
        async with parsed_body(http, ChatCompletionBody, images=bool(self.engine.images)) as body:
            return await in_thread(lambda: json_response({"prompt": self._builder(http).render(body.chat())}))

    def _builder(self, http: HttpRequest) -> PromptBuilder:
        return self._builders(self.engine, ServerOptions.of(http))


def chat_request(body: ChatBody, chat: Chat, prompt: ChatPrompt, tokenizer: Tokenizer) -> Request:
    """The engine's request for a chat whose prompt has been built."""
    if chat.reasoning_budget is not None:
        body.reasoning_budget_tokens = chat.reasoning_budget
    (request,) = body.requests([Prompt(prompt.ids, prompt.images)], tokenizer)
    grammar = prompt.grammar or request.grammar
    return replace(
        request, special=True, grammar=grammar, reasoning=prompt.reasoning, boundaries=prompt.boundaries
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
        entries = self._logprobs[start:]
        if self.body.post_sampling_probs:
            entries = list(map(as_probabilities, entries))
        return {"content": entries, "refusal": None}
