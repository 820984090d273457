"""Renders and tokenizes a `Chat`, and makes the parser and grammar for its reply."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from headrace.errors import ContextError, HeadraceError
from headrace.kv_cache.entry import common_prefix_length
from headrace.server.chat.conversation import Chat, Message
from headrace.server.chat.template_caps import TemplateCaps, adapt_messages
from headrace.server.json_io import Json
from headrace.server.tokenization import check_context, encode_within, token_limit
from headrace.text.chat_format.format import detect_format
from headrace.text.chat_format.parser import ReplyParser

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

_SENTINEL = "\ue000cut\ue000"  # private-use characters, which no template trims
_RESERVED_KWARGS = {"self", "messages", "tools", "add_generation_prompt"}


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    parser: ReplyParser
    grammar: str | None
    boundaries: list[int]


class PromptBuilder:
    """Builds prompts for one model. A long chat takes seconds, so call it off the event loop."""

    def __init__(self, engine: "Engine") -> None:
        self._template, self._tokenizer, self._context = engine.template, engine.tokenizer, engine.context
        self._format = detect_format(engine.template.source)
        self._caps = TemplateCaps(engine.template)

    def build(self, chat: Chat, context: int | None = None) -> ChatPrompt:
        """Raises if the prompt does not fit `context`, which defaults to the engine's."""
        text, tools, grammar = self.render(chat), chat.toolset.callable, None
        context = context or self._context
        check_context(self._tokenizer, [text], context)
        ids = self._template.tokenize(text)
        if len(ids) >= context:
            raise ContextError(len(ids), context)
        if chat.has_grammar:
            schema = None if chat.toolset.mode == "required" else chat.schema
            grammar = self._format.grammar(text, tools=tools, schema=schema, special=self._control_ids)
        return ChatPrompt(ids, self._format.parser(text, tools), grammar, self._boundaries(chat, text, ids))

    def render(self, chat: Chat) -> str:
        messages, tools = list(chat.messages), chat.toolset.listed
        if chat.continue_final:
            last = messages[-1]
            if last.role != "assistant" or last.calls:
                raise HeadraceError("only an assistant's message without tool calls can be continued")
            messages[-1] = replace(last, text=last.text + _SENTINEL)
        adapted, kwargs = adapt_messages(messages, tools, self._caps), self._template_kwargs(chat)
        text = self._template.render(adapted, not chat.continue_final, tools=tools or None, **kwargs)
        return text.rsplit(_SENTINEL, 1)[0] if chat.continue_final else text

    def count_tokens(self, chat: Chat) -> int:
        text = self.render(chat)
        encode = partial(self._template.tokenize, text)
        return len(encode_within(token_limit(self._context), "the prompt", self._tokenizer, [text], encode))

    def _boundaries(self, chat: Chat, text: str, ids: list[int]) -> list[int]:
        """Finds where another conversation would diverge from this one, and where the user's next turn may.

        Only the template knows, so both are rendered: one that drops old reasoning rewrites many messages.
        """
        system = takewhile(lambda message: message.role == "system", chat.messages)
        question, answer = Message("user", _SENTINEL), Message("assistant", _SENTINEL)
        others = [*system, question], [*chat.messages, answer, question]
        try:
            texts = [self.render(replace(chat, messages=other, continue_final=False)) for other in others]
        except HeadraceError:
            return []
        ours, *theirs = (np.frombuffer(one.encode(), np.uint8) for one in (text, *texts))
        ends = self._tokenizer.ends(ids)  # an added BOS or space makes a boundary early, which is safe
        # Minus one, since the last common token may merge with what follows.
        system_end, turn = (bisect_right(ends, common_prefix_length(ours, other)) - 1 for other in theirs)
        return [system_end, turn] if system_end < turn else []  # Mistral's moves the tools to each new turn

    @cached_property
    def _control_ids(self) -> dict[str, int]:
        """Control tokens by their text. A grammar can name one like Mistral's `[TOOL_CALLS]` only by id."""
        texts = filter(None, self._tokenizer.control_texts)
        return {text: self._tokenizer.encode(text, add_special=False)[0] for text in texts}

    def _template_kwargs(self, chat: Chat) -> Json:
        if reserved := _RESERVED_KWARGS & chat.template_kwargs.keys():
            raise HeadraceError(f"chat_template_kwargs cannot set {min(reserved)}")
        kwargs: Json = {}
        if chat.effort:
            kwargs["enable_thinking"] = chat.effort != "none"
            if effort := self._caps.nearest_effort(chat.effort):
                kwargs["reasoning_effort"] = effort
        if chat.thinking is not None:
            kwargs["enable_thinking"] = chat.thinking
        return kwargs | chat.template_kwargs
