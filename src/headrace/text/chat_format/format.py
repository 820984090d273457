"""A model's chat format: the parser of its replies, and the grammar that forces a tool call or JSON."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from headrace.errors import HeadraceError
from headrace.text.chat_format.derive import derive_syntax
from headrace.text.chat_format.grammar import harmony_call, harmony_json, marker_calls
from headrace.text.chat_format.harmony import CHANNEL, END, MESSAGE, START, HarmonyParser, open_header
from headrace.text.chat_format.lark import LarkBuilder, either, optional
from headrace.text.chat_format.parser import MarkerParser, ReplyParser
from headrace.text.chat_format.syntax import THINK_TAGS, CallSyntax, ReasoningTags, ReplySyntax
from headrace.text.reasoning import Phase, ReasoningMarkers
from headrace.text.schemas import Schema, Tools, check_expansion, parameters_by_name
from headrace.text.template import ChatTemplate

_NEWLINES = '("\\n" "\\n"?)?'
_ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"


@dataclass(frozen=True)
class Turn:
    """What one reply follows, and what it may be."""

    prompt: str
    tools: Tools = ()
    schema: Schema | None = None  # of the answer
    continued: Phase | None = None  # the part of its own message that the prompt ends in


class ChatFormat(ABC):
    @abstractmethod
    def parser(self, turn: Turn) -> ReplyParser:
        """A new parser for the reply. Raises if there are tools, and calls to them could not be parsed."""

    @abstractmethod
    def reasoning_markers(self, turn: Turn) -> ReasoningMarkers:
        """How the reply's reasoning begins and ends."""

    @abstractmethod
    def reasoning_opening(self, prompt: str) -> str | None:
        """What the model would write after `prompt` to begin reasoning, or None if it would not reason."""

    def grammar(self, turn: Turn, control_ids: Mapping[str, int]) -> str:
        """A grammar for optional reasoning, and then calls to the tools or JSON that matches the schema."""
        if not turn.tools and turn.schema is None:
            raise HeadraceError("a reply can be forced only to tools or to a schema, and neither was given")
        lark = LarkBuilder(control_ids)
        endings = [self._calls(lark, turn)] if turn.tools else []
        if turn.schema is not None:
            endings.append(self._answer(lark, turn.schema))
        return lark.source(f"{self._reasoning(lark, turn)} {either(endings)}")

    @abstractmethod
    def _reasoning(self, lark: LarkBuilder, turn: Turn) -> str: ...

    @abstractmethod
    def _calls(self, lark: LarkBuilder, turn: Turn) -> str: ...

    @abstractmethod
    def _answer(self, lark: LarkBuilder, schema: Schema) -> str: ...


@dataclass(frozen=True)
class MarkerFormat(ChatFormat):
    syntax: ReplySyntax

    def parser(self, turn: Turn) -> ReplyParser:
        schemas = parameters_by_name(turn.tools)
        check_expansion(schemas)
        syntax = replace(
            self.syntax, calls=self._call_syntax() if schemas else None, reasoning=self._tags(turn)
        )
        return MarkerParser(syntax, turn.prompt, self._phase(turn), schemas, turn.schema is not None)

    def reasoning_markers(self, turn: Turn) -> ReasoningMarkers:
        tags, phase, header = self._tags(turn), self._phase(turn), self.syntax.header
        opening = tags.opening if phase != "markup" or turn.prompt.endswith(header) else header + tags.opening
        return ReasoningMarkers(opening, tags.closing, phase, self._triggers(turn))

    def reasoning_opening(self, prompt: str) -> str | None:
        markers = self.reasoning_markers(Turn(prompt))
        if markers.phase == "reasoning":
            return ""
        if self.syntax.reasoning is None or self.syntax.reasoning.is_over(prompt):
            return None
        return markers.opening if markers.opening.endswith((">", "]")) else f"{markers.opening}\n"

    def _reasoning(self, lark: LarkBuilder, turn: Turn) -> str:
        tags, phase = self._tags(turn), self._phase(turn)
        if phase == "answer":
            return ""
        start = f"{_NEWLINES} {optional(lark.literal(self.syntax.header))}"
        if phase == "markup" and (self.syntax.reasoning is None or tags.is_over(turn.prompt)):
            return start
        rest = f"{lark.text_until(tags.closing, without=self._triggers(turn))} {start}"
        if phase == "reasoning":
            return rest
        # MiniMax-M3 writes the closing tag alone when it does not reason.
        return f"{start} ({lark.literal(tags.opening)} {rest} | {lark.literal(tags.closing)} {start})?"

    def _calls(self, lark: LarkBuilder, turn: Turn) -> str:
        return marker_calls(lark, self._call_syntax(), parameters_by_name(turn.tools), turn.prompt)

    def _answer(self, lark: LarkBuilder, schema: Schema) -> str:
        opening = " | ".join(map(lark.literal, self.syntax.answer_openings))
        return f"{optional(opening)} {lark.json(schema)}"

    def _call_syntax(self) -> CallSyntax:
        if self.syntax.calls is None:
            raise HeadraceError("tools: this model's chat template does not show how it would call them")
        return self.syntax.calls

    def _triggers(self, turn: Turn) -> tuple[str, ...]:
        return self._call_syntax().triggers if turn.tools else ()

    def _tags(self, turn: Turn) -> ReasoningTags:
        """A model may reason though its template does not. A prompt may open a variant, as `<think_fast>`."""
        tags = self.syntax.reasoning or THINK_TAGS
        if variant := re.search(rf"<({re.escape(tags.opening[1:-1])}_\w+>)\s*\Z", turn.prompt[-100:]):
            return ReasoningTags(f"<{variant[1]}", f"</{variant[1]}", (tags.closing,))
        return tags

    def _phase(self, turn: Turn) -> Phase:
        return turn.continued or ("reasoning" if self._tags(turn).is_open(turn.prompt) else "markup")


class HarmonyFormat(ChatFormat):
    def parser(self, turn: Turn) -> ReplyParser:
        return HarmonyParser(turn.prompt, parameters_by_name(turn.tools))

    def reasoning_markers(self, turn: Turn) -> ReasoningMarkers:
        return ReasoningMarkers(_ANALYSIS, END, self._phase(turn), header_end=MESSAGE)

    def reasoning_opening(self, prompt: str) -> str:
        return _ANALYSIS

    def _reasoning(self, lark: LarkBuilder, turn: Turn) -> str:
        if (phase := self._phase(turn)) == "answer":
            raise HeadraceError("a reply cannot be forced once the prompt has begun its message")
        rest = (
            f"{lark.text_until(END, without=(START, CHANNEL, MESSAGE))} {lark.literal(START + 'assistant')}"
        )
        return rest if phase == "reasoning" else optional(f"{lark.literal(_ANALYSIS)} {rest}")

    def _calls(self, lark: LarkBuilder, turn: Turn) -> str:
        return harmony_call(lark, parameters_by_name(turn.tools))

    def _answer(self, lark: LarkBuilder, schema: Schema) -> str:
        return f"{lark.literal(CHANNEL + 'final')} {harmony_json(lark, schema)}"

    def _phase(self, turn: Turn) -> Phase:
        header = open_header(turn.prompt)
        return "reasoning" if (header + MESSAGE).endswith(_ANALYSIS) else "answer" if header else "markup"


def detect_format(template: ChatTemplate, **variables: Any) -> ChatFormat:
    """Only gpt-oss's format is not derived: its models order a header's parts otherwise than its template."""
    if CHANNEL in template.source and MESSAGE in template.source:
        return HarmonyFormat()
    return MarkerFormat(derive_syntax(template, variables))
