"""`LLM`, the engine that `headrace.load` returns."""

import difflib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any

from headrace.api.reply import DeltaWriter, Reply
from headrace.engine.engine import Engine
from headrace.engine.pooling import file_pooling
from headrace.engine.request import Request
from headrace.engine.sampler import SamplingParams
from headrace.errors import HeadraceError
from headrace.formats.image import ImageFile
from headrace.progress import Progress, silent
from headrace.server.chat.prompt import PromptBuilder
from headrace.server.json_io import Json, JsonBudget, validate
from headrace.server.openai.chat import chat_request
from headrace.server.openai.chat_body import ChatCompletionBody
from headrace.server.options import ServerOptions
from headrace.server.tokenization import check_context
from headrace.text.grammar import check_compile_cost
from headrace.vision.tokens import Prompt

# Fields of a request to the server, which ignores unknown ones. Here a misspelled name is an error.
_SETTINGS = {field.name for field in fields(SamplingParams)}
_SETTINGS |= {"max_tokens", "stop", "ignore_eos", "logit_bias", "grammar", "cache_prompt"}
_CHAT_SETTINGS = _SETTINGS | {
    *("tools", "tool_choice", "parallel_tool_calls"),
    *("enable_thinking", "reasoning_effort", "reasoning_budget_tokens"),
    *("chat_template_kwargs", "continue_final_message", "parse_special"),
}


class LLM(Engine):
    """An engine that also takes and gives text. Each call reuses what its prompt shares with the last."""

    def __init__(self, loaded: Engine) -> None:
        """Takes over an engine from the loader, which is below the server and so cannot make this class."""
        vars(self).update(vars(loaded))

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        images: Sequence[str | os.PathLike[str] | bytes] = (),
        schema: Json | None = None,
        stream: bool = False,
        progress: Progress = silent,
        **settings: Any,
    ) -> Reply:
        """Answers OpenAI's `messages`, or a user's one message, as /v1/chat/completions does.

        `images` are files or their bytes, which go before the last message's text.
        The reply's text is JSON that matches `schema`. With `stream`, it is generated as it is iterated over.
        `settings` are fields of that route, such as tools, stop, max_tokens, temperature and enable_thinking.
        """
        _check_names(settings, _CHAT_SETTINGS)
        if schema is not None:
            settings["response_format"] = {"type": "json_schema", "schema": schema}
        body = self._body(self.with_images(messages, images) if images else messages, settings)
        prompt = self._prompts.build(chat := body.chat())
        writer = DeltaWriter(self, body, prompt.ids, prompt.new_parser(), chat.toolset.parallel)
        return self._reply(chat_request(body, chat, prompt, self.tokenizer), writer, stream, progress)

    def complete(
        self,
        prompt: str,
        *,
        schema: Json | None = None,
        stream: bool = False,
        progress: Progress = silent,
        **settings: Any,
    ) -> Reply:
        """As `chat`, but continues `prompt` with no template. Special tokens' spellings are those tokens."""
        _check_names(settings, _SETTINGS)
        if not isinstance(prompt, str):
            raise HeadraceError(f"the prompt must be a string, not {type(prompt).__name__}")
        body = self._body(prompt, settings | {"json_schema": schema})
        check_context(self.tokenizer, [text := body.messages[0].content], self.context)
        (request,) = body.requests([Prompt(self.tokenizer.encode(text))], self.tokenizer)
        return self._reply(request, DeltaWriter(self, body, request.prompt), stream, progress)

    def with_images(
        self, messages: str | Sequence[Mapping[str, Any]], images: Sequence[str | os.PathLike[str] | bytes]
    ) -> list[Mapping[str, Any]]:
        """The messages with the images in the last one, as a conversation must keep them for later turns."""
        if not self.images:
            raise HeadraceError(f"{self.file.path.name} has no vision projector; give one with --mmproj")
        if isinstance(images, str | bytes | os.PathLike):
            images = [images]
        *earlier, last = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        files = [
            ImageFile(f"image {n}", x) if isinstance(x, bytes) else ImageFile.read(x)
            for n, x in enumerate(images, 1)
        ]
        content = last.get("content") or []
        parts = [{"type": "image_url", "image_url": {"url": file.url}} for file in files]
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [*earlier, {**last, "content": parts}]

    @cached_property
    def _prompts(self) -> PromptBuilder:
        return PromptBuilder(self)

    @cached_property
    def _defaults(self) -> Json:
        return ServerOptions().defaults(self)

    def _body(self, messages: object, settings: Json) -> ChatCompletionBody:
        """The arguments go through JSON, so that they are read and limited exactly as a request is."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        budget = JsonBudget(images=bool(self.images))
        try:
            given: Any = budget.parse_body(json.dumps({"messages": messages, **settings}).encode())
        except (TypeError, ValueError, RecursionError) as error:
            raise HeadraceError(f"messages and settings must be values that JSON has: {error}") from error
        body = validate(given, ChatCompletionBody, budget)
        body.set_defaults(self.file.path.name, self._defaults)
        return body

    def _reply(self, request: Request, writer: DeltaWriter, stream: bool, progress: Progress) -> Reply:
        if file_pooling(self.file.metadata) == "rank":  # its output head may be gone
            raise HeadraceError(f"{self.file.path.name} is a reranker, and cannot generate")
        if request.grammar:
            check_compile_cost(request.grammar)
        reply = Reply(writer, self.answer(request, progress))
        if not stream:
            for _ in reply:
                pass
        return reply


def _check_names(settings: Json, known: Collection[str]) -> None:
    for name in settings.keys() - known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(sorted(known))}"
        raise HeadraceError(f"there is no setting {name}; {hint}")
