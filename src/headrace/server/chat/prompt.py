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
from headrace.formats.image import ImageFile
from headrace.kv_cache.entry import common_prefix_length
from headrace.server.chat.conversation import Chat, Message
from headrace.server.chat.history import adapt_messages
from headrace.server.chat.images import put_images, take_images
from headrace.server.chat.json_answer import is_looping, with_instruction
from headrace.server.chat.template_caps import TemplateCaps
from headrace.server.json_io import Json
from headrace.server.media import MEDIA_MARKER
from headrace.server.tokenization import check_context, encode_within, token_limit
from headrace.text.chat_format.format import ChatFormat, Turn, detect_format
from headrace.text.chat_format.parser import ReplyParser
from headrace.text.escaping import unescape
from headrace.text.reasoning import Phase, ReasoningMarkers
from headrace.text.template import ChatTemplate
from headrace.vision.tokens import ImageSpan, Prompt, Tile, text_tokens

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
    images: Sequence[ImageSpan]


class PromptBuilder:
    """Builds prompts for one model. A long chat takes seconds, so call it off the event loop."""

    def __init__(self, engine: "Engine", template_kwargs: Json | None = None) -> None:
        """`template_kwargs` are the server's defaults."""
        self._tokenizer, self._context, self._images = engine.tokenizer, engine.context, engine.images
        templates = engine.template, engine.template.for_tools
        renderers = {template: _Renderer(template, template_kwargs or {}) for template in set(templates)}
        self._plain, self._for_tools = (renderers[template] for template in templates)

    def build(self, chat: Chat, context: int | None = None) -> ChatPrompt:
        """Raises if the prompt does not fit `context`, which defaults to the engine's."""
        (chat, images), renderer, context = (
            self._take_images(chat),
            self._renderer(chat),
            context or self._context,
        )
        parts, format = self._parts(chat, images, context), renderer.format(chat)
        check_context(self._tokenizer, [unescape(text := _text_of(parts))], context)
        ids, spans = self._tokenize(parts, renderer.template)
        if len(ids) >= context:
            raise ContextError(len(ids), context)
        schema = None if chat.toolset.mode == "required" else chat.schema
        tools = [] if schema is not None and is_looping(chat.messages) else chat.toolset.callable
        turn = Turn(text, tools, schema, _continued_part(chat, text))
        grammar = format.grammar(turn, self._control_ids) if chat.has_grammar else None
        new_parser, reasoning = partial(format.parser, turn), format.reasoning_markers(turn)
        return ChatPrompt(
            ids, new_parser, reasoning, grammar, self._boundaries(chat, images, text, ids), spans
        )

    def render(self, chat: Chat) -> str:
        """An image shows as the marker that /completion takes."""
        chat, images = self._take_images(chat)
        parts = put_images(self._renderer(chat).render(chat), images)
        return unescape("".join(part if isinstance(part, str) else MEDIA_MARKER for part in parts))

    def count_tokens(self, chat: Chat) -> int:
        parts = self._parts(*self._take_images(chat), limit := token_limit(self._context))
        template, texts = self._renderer(chat).template, [unescape(_text_of(parts))]
        return len(
            encode_within(
                limit, "the prompt", self._tokenizer, texts, lambda: self._tokenize(parts, template).ids
            )
        )

    def _take_images(self, chat: Chat) -> tuple[Chat, list[ImageFile]]:
        return take_images(chat) if self._images else (chat, [])

    def _parts(self, chat: Chat, images: list[ImageFile], most: int) -> list[str | Tile]:
        """The escaped prompt, cut at its images' tiles."""
        text = self._renderer(chat).render(chat)
        return self._images.expand(put_images(text, images), most) if self._images and images else [text]

    def _tokenize(self, parts: list[str | Tile], template: ChatTemplate) -> Prompt:
        if self._images:
            return self._images.tokenize(parts, template.tokenize, self._tokenizer.encode_escaped)
        return Prompt(template.tokenize(_text_of(parts)))

    def _renderer(self, chat: Chat) -> "_Renderer":
        return self._for_tools if chat.toolset.listed else self._plain

    def _boundaries(self, chat: Chat, images: list[ImageFile], text: str, ids: list[int]) -> list[int]:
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
            parts = self._parts(replace(chat, messages=messages, continue_final=False), images, len(ids))
            return unescape(_text_of(parts)).encode()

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
        # An added BOS or space makes a boundary early, which is safe.
        places = [place for place, token in enumerate(ids) if token >= 0] if images else range(len(ids))
        ends = self._tokenizer.ends(text_tokens(ids))
        # Minus one, since the last common token may merge with what follows.
        indices = {bisect_right(ends, offset) - 1 for offset in (system_end, turn)}
        return sorted(places[index] if index > 0 else index for index in indices)

    @cached_property
    def _control_ids(self) -> dict[str, int]:
        """Control tokens by their text. A grammar can name one like Mistral's `[TOOL_CALLS]` only by id."""
        texts = filter(None, self._tokenizer.control_texts)
        return {text: self._tokenizer.encode(text, add_special=False)[0] for text in texts}


def _text_of(parts: list[str | Tile]) -> str:
    return "".join(part for part in parts if isinstance(part, str))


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
