"""A model's chat format: the parser of its replies, and the grammar that forces a tool call or JSON."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

from headrace.errors import HeadraceError
from headrace.text.chat_format.grammar import harmony_call, harmony_json, marker_calls
from headrace.text.chat_format.lark import LarkBuilder, either, optional
from headrace.text.chat_format.parser import (
    CHANNEL,
    END,
    MESSAGE,
    START,
    HarmonyParser,
    MarkerParser,
    ReplyParser,
    open_header,
)
from headrace.text.chat_format.schemas import Schema, Tools, check_expansion, parameters_by_name
from headrace.text.chat_format.syntax import (
    REASONING_TAGS,
    THINK_TAGS,
    TOOL_CALL_SYNTAXES,
    CallSyntax,
    ReasoningTags,
    TaggedArguments,
)
from headrace.text.reasoning import Phase, ReasoningMarkers

_NEWLINES = '("\\n" "\\n"?)?'


class ChatFormat(ABC):
    @abstractmethod
    def parser(self, prompt: str, tools: Tools) -> ReplyParser:
        """A parser for the reply to `prompt`, which may leave reasoning open. Calls need `tools`."""

    @abstractmethod
    def reasoning_markers(self, prompt: str, tools: Tools = ()) -> ReasoningMarkers:
        """How the reasoning in the reply to `prompt` begins and ends."""

    def grammar(
        self, prompt: str, *, tools: Tools = (), schema: Schema | None = None, special: Collection[str] = ()
    ) -> str:
        """A grammar for optional reasoning, followed by calls to `tools` or JSON that matches `schema`.

        `special` has the control tokens' texts. It must map them to their ids if any is not in angle
        brackets, as Mistral's are not.
        """
        if not tools and schema is None:
            raise HeadraceError("a reply can be forced only to tools or to a schema, and neither was given")
        lark = LarkBuilder(special)
        try:
            endings = [self._calls(lark, tools)] if tools else []
            if schema is not None:
                endings.append(self._answer(lark, schema))
        except (TypeError, AttributeError, RecursionError) as error:
            raise HeadraceError(f"a schema is malformed or nested too deeply: {error}") from error
        return lark.source(f"{self._reasoning(lark, prompt)} {either(endings)}")

    @abstractmethod
    def _reasoning(self, lark: LarkBuilder, prompt: str) -> str: ...

    @abstractmethod
    def _calls(self, lark: LarkBuilder, tools: Tools) -> str: ...

    @abstractmethod
    def _answer(self, lark: LarkBuilder, schema: Schema) -> str: ...


@dataclass(frozen=True)
class MarkerFormat(ChatFormat):
    calls: CallSyntax | None
    think_tags: ReasoningTags
    has_reasoning: bool  # by its template; the parser accepts reasoning in any case

    def parser(self, prompt: str, tools: Tools) -> ReplyParser:
        schemas = parameters_by_name(tools)
        if self.calls and any(isinstance(element, TaggedArguments) for element in self.calls.call):
            check_expansion(schemas)
        return MarkerParser(self.think_tags, self.calls, prompt, schemas)

    def reasoning_markers(self, prompt: str, tools: Tools = ()) -> ReasoningMarkers:
        tags, triggers = self.think_tags, self.calls.triggers if self.calls and tools else ()
        return ReasoningMarkers(
            tags.opening, tags.closing, "reasoning" if tags.is_open(prompt) else "markup", triggers
        )

    def _reasoning(self, lark: LarkBuilder, prompt: str) -> str:
        tags = self.think_tags
        if not (self.has_reasoning or tags.is_open(prompt)):
            return ""
        if tags.is_over(prompt):
            return _NEWLINES
        triggers = self.calls.triggers if self.calls else ()  # the parser would end reasoning at these
        rest = f"{lark.text_until(tags.closing, without=triggers)} {_NEWLINES}"
        if tags.is_open(prompt):
            return rest
        return f"{_NEWLINES} {optional(f'{lark.literal(tags.opening)} {rest}')}"

    def _calls(self, lark: LarkBuilder, tools: Tools) -> str:
        if self.calls is None:
            raise HeadraceError("a tool call cannot be forced: the chat template has no known form for one")
        return marker_calls(lark, self.calls, parameters_by_name(tools))

    def _answer(self, lark: LarkBuilder, schema: Schema) -> str:
        return lark.json(schema)


class HarmonyFormat(ChatFormat):
    def parser(self, prompt: str, tools: Tools) -> ReplyParser:
        return HarmonyParser(prompt, parameters_by_name(tools))

    def reasoning_markers(self, prompt: str, tools: Tools = ()) -> ReasoningMarkers:
        phase: Phase = "answer" if open_header(prompt) else "markup"
        return ReasoningMarkers(f"{CHANNEL}analysis{MESSAGE}", END, phase, header_end=MESSAGE)

    def _reasoning(self, lark: LarkBuilder, prompt: str) -> str:
        if open_header(prompt):
            raise HeadraceError("a reply cannot be forced once the prompt has begun its message")
        body = lark.text_until(END, without=(START, CHANNEL, MESSAGE))
        header = lark.literal(f"{CHANNEL}analysis{MESSAGE}")
        return optional(f"{header} {body} {lark.literal(START + 'assistant')}")

    def _calls(self, lark: LarkBuilder, tools: Tools) -> str:
        return harmony_call(lark, parameters_by_name(tools))

    def _answer(self, lark: LarkBuilder, schema: Schema) -> str:
        return f"{lark.literal(CHANNEL + 'final')} {harmony_json(lark, schema)}"


def detect_format(template_source: str) -> ChatFormat:
    """Detects the format from a template's markers. An unknown one gets `<think>` and no tool calls."""
    if "<|channel|>" in template_source and "<|message|>" in template_source:
        return HarmonyFormat()
    found = (calls for markers, calls in TOOL_CALL_SYNTAXES if all(m in template_source for m in markers))
    calls = next(found, None)
    for think_tags in REASONING_TAGS:
        if think_tags.opening in template_source or think_tags.closing in template_source:
            return MarkerFormat(calls, think_tags, has_reasoning=True)
    return MarkerFormat(calls, THINK_TAGS, has_reasoning=False)
