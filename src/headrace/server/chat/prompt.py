"""From a chat to what the engine reads, and to the parser of its reply."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from headrace.errors import ContextError, HeadraceError
from headrace.kv_cache.entry import common_prefix_length
from headrace.server.chat.conversation import Chat, Message
from headrace.server.chat.template_caps import Habits, fit
from headrace.server.json_io import Json
from headrace.server.tokenization import check_context, counted
from headrace.text.chat_format.format import detect_format
from headrace.text.chat_format.parser import ReplyParser

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

_CUT = "\ue000cut\ue000"  # private-use characters, which no template trims
_NOT_VARIABLES = {"self", "messages", "tools", "add_generation_prompt"}


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    parser: ReplyParser
    grammar: str | None
    boundaries: list[int]


class Prompter:
    """A long chat takes seconds, so call this off the event loop."""

    def __init__(self, engine: "Engine") -> None:
        self._engine, self._template, self._tokenizer = engine, engine.template, engine.tokenizer
        self._format = detect_format(engine.template.source)
        self._habits = Habits(engine.template)

    def text(self, chat: Chat) -> str:
        messages, tools = list(chat.messages), chat.toolbox.shown
        if chat.continues:
            last = messages[-1]
            if last.role != "assistant" or last.calls:
                raise HeadraceError("only an assistant's message without tool calls can be continued")
            messages[-1] = replace(last, text=last.text + _CUT)
        shaped = fit(messages, tools, self._habits)
        text = self._template.render(shaped, not chat.continues, tools=tools or None, **self._variables(chat))
        return text.rsplit(_CUT, 1)[0] if chat.continues else text

    def count(self, chat: Chat) -> int:
        text = self.text(chat)
        return len(counted(self._engine, "the prompt", [text], lambda: self._template.tokenize(text)))

    def prompt(self, chat: Chat, context: int | None = None) -> Prompt:
        """Raises if it does not fit `context`, which is the engine's unless given."""
        text, tools, grammar = self.text(chat), chat.toolbox.callable, None
        context = context or self._engine.context
        check_context(self._tokenizer, [text], context)
        ids = self._template.tokenize(text)
        if len(ids) >= context:
            raise ContextError(len(ids), context)
        if chat.has_grammar:
            schema = None if chat.toolbox.choice == "required" else chat.schema
            grammar = self._format.grammar(text, tools=tools, schema=schema, special=self._controls)
        return Prompt(ids, self._format.parser(text, tools), grammar, self._boundaries(chat, text, ids))

    def _boundaries(self, chat: Chat, text: str, ids: list[int]) -> list[int]:
        """Where another conversation would part from this one, and where the user's next turn may.

        Only the template knows, so it is shown both: one that drops old reasoning rewrites many messages.
        """
        system = takewhile(lambda message: message.role == "system", chat.messages)
        question, answer = Message("user", _CUT), Message("assistant", _CUT)
        others = [*system, question], [*chat.messages, answer, question]
        try:
            texts = [self.text(replace(chat, messages=other, continues=False)) for other in others]
        except HeadraceError:
            return []
        ours, *theirs = (np.frombuffer(one.encode(), np.uint8) for one in (text, *texts))
        ends = self._tokenizer.ends(ids)  # a BOS or spaces that it adds make a boundary early, which is safe
        # Less one, since the last token they share may merge with what follows.
        opening, turn = (bisect_right(ends, common_prefix_length(ours, other)) - 1 for other in theirs)
        return [opening, turn] if opening < turn else []  # Mistral's moves the tools to each new turn

    @cached_property
    def _controls(self) -> dict[str, int]:
        """A grammar can name a token like Mistral's `[TOOL_CALLS]` only by its id."""
        texts = filter(None, self._tokenizer.control_texts)
        return {text: self._tokenizer.encode(text, add_special=False)[0] for text in texts}

    def _variables(self, chat: Chat) -> Json:
        if taken := _NOT_VARIABLES & chat.variables.keys():
            raise HeadraceError(f"chat_template_kwargs cannot set {min(taken)}")
        variables: Json = {}
        if chat.effort:
            variables["enable_thinking"] = chat.effort != "none"
            if effort := self._habits.nearest_effort(chat.effort):
                variables["reasoning_effort"] = effort
        if chat.thinking is not None:
            variables["enable_thinking"] = chat.thinking
        return variables | chat.variables
