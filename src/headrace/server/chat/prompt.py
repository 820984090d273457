"""Renders and tokenizes a `Chat`, and makes the parser and grammar for its reply."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from headrace import limits
from headrace.errors import ContextError, HeadraceError
from headrace.kv_cache.entry import common_prefix_length
from headrace.server.chat.conversation import Chat, Message
from headrace.server.chat.history import adapt_messages
from headrace.server.chat.json_answer import is_looping, with_instruction
from headrace.server.chat.template_caps import TemplateCaps
from headrace.server.json_io import Json
from headrace.server.tokenization import check_context, encode_within, token_limit
from headrace.text.chat_format.format import ChatFormat, Turn, detect_format
from headrace.text.chat_format.parser import ReplyParser
from headrace.text.escaping import unescape
from headrace.text.reasoning import Phase, ReasoningMarkers
from headrace.text.template import ChatTemplate

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

_SENTINEL = "\ue000cut\ue000"  # private-use characters, which no template trims
_RESERVED_KWARGS = {"self", "messages", "tools", "add_generation_prompt"}
_FORMATS_KEPT = 4
_SAMPLE_MESSAGES = 32  # of the user's last turn, that are rendered again to find a boundary
_TAIL_BYTES = 256  # more than a template's generation prompt


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    new_parser: Callable[[], ReplyParser]  # each is for one reply
    reasoning: ReasoningMarkers
    grammar: str | None
    boundaries: list[int]


class PromptBuilder:
    """Builds prompts for one model. A long chat takes seconds, so call it off the event loop."""

    def __init__(self, engine: "Engine", template_kwargs: Json | None = None) -> None:
        """`template_kwargs` are the server's defaults."""
        self._tokenizer, self._context = engine.tokenizer, engine.context
        templates = engine.template, engine.template.for_tools
        renderers = {template: _Renderer(template, template_kwargs or {}) for template in set(templates)}
        self._plain, self._for_tools = (renderers[template] for template in templates)

    def build(self, chat: Chat, context: int | None = None) -> ChatPrompt:
        """Raises if the prompt does not fit `context`, which defaults to the engine's."""
        renderer = self._renderer(chat)
        text, format, context = renderer.render(chat), renderer.format(chat), context or self._context
        check_context(self._tokenizer, [unescape(text)], context)
        ids = renderer.template.tokenize(text)
        if len(ids) >= context:
            raise ContextError(len(ids), context)
        schema = None if chat.toolset.mode == "required" else chat.schema
        tools = [] if schema is not None and is_looping(chat.messages) else chat.toolset.callable
        turn = Turn(text, tools, schema, _continued_part(chat, text))
        grammar = format.grammar(turn, self._control_ids) if chat.has_grammar else None
        new_parser, reasoning = partial(format.parser, turn), format.reasoning_markers(turn)
        return ChatPrompt(ids, new_parser, reasoning, grammar, self._boundaries(chat, text, ids))

    def render(self, chat: Chat) -> str:
        return unescape(self._renderer(chat).render(chat))

    def count_tokens(self, chat: Chat) -> int:
        renderer = self._renderer(chat)
        text, limit = renderer.render(chat), token_limit(self._context)
        encode = partial(renderer.template.tokenize, text)
        return len(encode_within(limit, "the prompt", self._tokenizer, [unescape(text)], encode))

    def _renderer(self, chat: Chat) -> "_Renderer":
        return self._for_tools if chat.toolset.listed else self._plain

    def _boundaries(self, chat: Chat, text: str, ids: list[int]) -> list[int]:
        """Finds where another conversation would diverge from this one, and where the user's next turn may.

        Only the template knows: one that drops old reasoning rewrites many messages. It is asked about the
        start of the user's last turn alone, since a long history can take seconds to render.
        """
        system = list(takewhile(lambda message: message.role == "system", chat.messages))
        start = max((n for n, one in enumerate(chat.messages) if one.role == "user"), default=len(system))
        end = start + _SAMPLE_MESSAGES
        results = takewhile(lambda message: message.role == "tool", chat.messages[end:])
        sample = [*system, *chat.messages[start:end], *results]
        question, answer = Message("user", _SENTINEL), Message("assistant", _SENTINEL)

        def render(messages: list[Message]) -> bytes:
            return self.render(replace(chat, messages=messages, continue_final=False)).encode()

        whole = unescape(text).encode()
        try:
            other, later = render([*system, question]), render([*sample, answer, question])
            short = whole if len(sample) == len(chat.messages) else render(sample)
        except HeadraceError:
            return []
        system_end, kept = _shared_bytes(whole, other), _shared_bytes(short, later)
        unchanged = short[system_end:kept]
        if len(short) - kept < _TAIL_BYTES and whole.endswith(short[kept:]) and unchanged:
            turn = len(whole) - len(short) + kept
        elif unchanged and (found := whole.rfind(unchanged)) >= 0:
            turn = found + len(unchanged)
        else:  # Mistral's moves the tools to each new turn
            return []
        ends = self._tokenizer.ends(ids)  # an added BOS or space makes a boundary early, which is safe
        # Minus one, since the last common token may merge with what follows.
        return sorted({bisect_right(ends, offset) - 1 for offset in (system_end, turn)})

    @cached_property
    def _control_ids(self) -> dict[str, int]:
        """Control tokens by their text. A grammar can name one like Mistral's `[TOOL_CALLS]` only by id."""
        texts = filter(None, self._tokenizer.control_texts)
        return {text: self._tokenizer.encode(text, add_special=False)[0] for text in texts}


def _continued_part(chat: Chat, prompt: str) -> Phase | None:
    """The part of the last message that the prompt ends in. A template may not show its reasoning."""
    if not chat.continues:
        return None
    if (last := chat.messages[-1]).text:
        return "answer"
    return "reasoning" if last.reasoning and unescape(prompt).endswith(last.reasoning.lstrip()) else None


def _shared_bytes(first: bytes, second: bytes) -> int:
    return common_prefix_length(np.frombuffer(first, np.uint8), np.frombuffer(second, np.uint8))


class _Renderer:
    """One of a model's templates, with what is known of it."""

    def __init__(self, template: ChatTemplate, defaults: Json) -> None:
        self.template, self._defaults = template, defaults
        self._detect_format = lru_cache(_FORMATS_KEPT)(partial(detect_format, template))
        self._caps = TemplateCaps(template)

    def format(self, chat: Chat) -> ChatFormat:
        """A variable may choose among formats, as K2-Horizon's `tool_call_format` does."""
        choices = {
            name: value
            for name, value in (self._defaults | chat.template_kwargs).items()
            if "format" in name and name in self.template.source and isinstance(value, str)
        }
        return self._detect_format(**choices)

    def render(self, chat: Chat) -> str:
        """Returns the prompt, escaped."""
        size = sum(len(message.text) for message in chat.messages)
        limits.check("the prompt", size, limits.TEXT_CHARACTERS, "characters")  # escaping would be slow
        if not chat.continues:
            return self._render(chat, chat.messages, chat.add_generation_prompt)
        *earlier, last = chat.messages
        if last.text or last.reasoning:
            field = "text" if last.text else "reasoning"
            marked = replace(last, **{field: getattr(last, field) + _SENTINEL})
            text, found, _ = self._render(chat, [*earlier, marked], False).rpartition(_SENTINEL)
            if found:
                return text
        text = self._render(chat, earlier, True)
        if last.text or not last.reasoning or (opening := self.format(chat).reasoning_opening(text)) is None:
            return text
        # The template shows no reasoning without an answer, so it goes where the model wrote it.
        reasoning = last.reasoning if chat.parse_special else self.template.escape_reply(last.reasoning)
        return f"{text}{opening}{reasoning}"

    def _render(self, chat: Chat, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        def render(tools: list[Json]) -> str:
            variables = self._variables(chat) | {"tools": tools or self._caps.no_tools}
            return self.template.prompt(adapted, variables, add_generation_prompt, chat.parse_special)

        tools = chat.toolset.listed
        if tools and chat.schema is not None:
            messages = with_instruction(messages, chat.schema)
        adapted = adapt_messages(messages, tools, self._caps)
        try:
            return render(tools)
        except HeadraceError:
            if (plainer := list(map(self._caps.adapt_tool, tools))) == tools:
                raise
        return render(plainer)

    def _variables(self, chat: Chat) -> Json:
        """A request's own kwargs come before its fields, and those before the server's defaults."""
        given = chat.template_kwargs
        if reserved := _RESERVED_KWARGS & given.keys():
            raise HeadraceError(f"chat_template_kwargs cannot set {min(reserved)}")
        implied = None if chat.effort is None else chat.effort != "none"
        switches = (_switch(given), chat.thinking, implied, _switch(self._defaults))
        thinking = next((switch for switch in switches if switch is not None), None)
        defaults = dict(self._defaults)
        variables: Json = {}
        if thinking is not None:
            defaults.pop("thinking", None)
            variables["enable_thinking"] = thinking
        if effort := self._caps.effort_name(chat.effort, thinking):
            variables["reasoning_effort"] = effort
        return defaults | variables | given


def _switch(kwargs: Json) -> bool | None:
    """Reads the switch for thinking, under Qwen's name or DeepSeek's."""
    if not isinstance(switch := kwargs.get("enable_thinking"), bool | None):
        raise HeadraceError("chat_template_kwargs: enable_thinking must be true or false")
    other = kwargs.get("thinking")
    return other if switch is None and isinstance(other, bool) else switch
