"""The routes of OpenAI's and Anthropic's APIs."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.engine import request as engine_request
from headrace.engine.async_engine import AsyncEngine
from headrace.errors import HeadraceError
from headrace.server.admission import in_thread
from headrace.server.anthropic.messages import MessagesBody, MessagesReply
from headrace.server.chat.conversation import Chat
from headrace.server.chat.prompt import Prompt, Prompter
from headrace.server.chat.protocol import Body, ChatBody
from headrace.server.chat.writer import Reply
from headrace.server.generation import Exchange
from headrace.server.json_io import Json, json_response, post, preparing
from headrace.server.llama_cpp.tokenize import request_of
from headrace.server.openai.chat import ChatCompletionBody, TextBody
from headrace.server.openai.completions import ChatCompletionReply, TextReply
from headrace.server.openai.responses import ResponsesBody, ResponsesReply

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

_Body = TypeVar("_Body", bound=ChatBody)


def routes(
    async_engine: AsyncEngine, exchange: Callable[[AsyncEngine, Request, Body], Exchange] = Exchange
) -> list[Route]:
    prompter_of = cache(Prompter)
    started = int(time.time())

    async def from_chat(
        http: Request, shape: type[_Body], step: Callable[[Prompter, Chat], Json]
    ) -> Response:
        engine = async_engine.engine
        async with preparing(http, shape) as body:
            return await in_thread(lambda: json_response(step(prompter_of(engine), body.chat())))

    def chat_routes(
        path: str,
        counter: str,
        shape: type[_Body],
        reply: Callable[["Engine", _Body, list[int]], Reply[_Body]],
    ) -> list[Route]:
        async def answer(http: Request) -> Response:
            engine = async_engine.engine
            async with preparing(http, shape) as body:
                events = exchange(async_engine, http, body)
                prompt, request, parallel = await in_thread(
                    lambda: _chat_request(body, prompter_of(engine), events)
                )
                await events.submit(request)
            return await reply(engine, body, prompt.ids).respond(events, prompt.parser, parallel)

        async def count(http: Request) -> Response:
            return await from_chat(http, shape, _input_tokens)

        return [post(path, answer), post(f"{path}/{counter}", count)]

    async def apply_template(http: Request) -> Response:
        return await from_chat(
            http, ChatCompletionBody, lambda prompter, chat: {"prompt": prompter.text(chat)}
        )

    async def complete(http: Request) -> Response:
        engine = async_engine.engine
        async with preparing(http, TextBody) as body:
            if len(body.prompt) > 1 and str in set(map(type, body.prompt)):
                raise HeadraceError("prompt: give text or token ids, not both")
            events = exchange(async_engine, http, body)
            request = await request_of(body, engine.tokenizer, events.context(body.has_grammar))
            await events.submit(request)
        return await TextReply(engine, body, list(request.prompt)).respond(events)

    async def models(_: Request) -> Response:
        model = _model(async_engine.engine, started)
        paging = {"has_more": False, "first_id": model["id"], "last_id": model["id"]}
        return json_response({"object": "list", "data": [model], **paging})

    async def model(http: Request) -> Response:
        name, model = http.path_params["name"], _model(async_engine.engine, started)
        if name != model["id"]:
            raise HTTPException(404, f"there is no model {name!r} here, only {model['id']!r}")
        return json_response(model)

    table = chat_routes("/v1/messages", "count_tokens", MessagesBody, MessagesReply)
    for root in ("/v1", ""):
        table += chat_routes(
            f"{root}/chat/completions", "input_tokens", ChatCompletionBody, ChatCompletionReply
        )
        table += chat_routes(f"{root}/responses", "input_tokens", ResponsesBody, ResponsesReply)
        table.append(Route(f"{root}/models", models))
    return [
        *table,
        post("/apply-template", apply_template),
        post("/v1/completions", complete),
        Route("/v1/models/{name:path}", model),
    ]


def _chat_request(
    body: ChatBody, prompter: Prompter, events: Exchange
) -> tuple[Prompt, engine_request.Request, bool]:
    """Also gives whether the reply may make several calls."""
    chat = body.chat()
    prompt = prompter.prompt(chat, events.context(chat.has_grammar or body.has_grammar))
    plain = body.request(prompt.ids)
    grammar = prompt.grammar or plain.grammar
    request = replace(plain, special=True, grammar=grammar, boundaries=prompt.boundaries)
    return prompt, request, chat.toolbox.parallel


def _input_tokens(prompter: Prompter, chat: Chat) -> Json:
    return {"object": "response.input_tokens", "input_tokens": prompter.count(chat)}


def _model(engine: "Engine", created: int) -> Json:
    """With the fields of both APIs, since they share the route."""
    name = engine.file.path.name
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "headrace",
        "type": "model",
        "display_name": name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
        "meta": {"n_ctx": engine.context, "n_vocab": engine.tokenizer.size},
    }
