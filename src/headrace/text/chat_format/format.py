"""How a family of models writes a reply."""

from abc import ABC, abstractmethod
from collections.abc import Collection

# ruff: noqa: RUF001 (DeepSeek's markers are written with full-width bars)
from dataclasses import dataclass

from headrace.errors import HeadraceError
from headrace.text.chat_format import grammar
from headrace.text.chat_format.lark import Lark, either
from headrace.text.chat_format.parser import HarmonyParser, MarkedParser, ReplyParser, open_header
from headrace.text.chat_format.schemas import Schema, Tools, check_expansion, parameters_by_name
from headrace.text.chat_format.syntax import (
    REASONING_TAGS,
    THINK_TAGS,
    TOOL_CALL_SYNTAXES,
    Calls,
    Tags,
    Thinking,
)


class Format(ABC):
    @abstractmethod
    def parser(self, prompt: str, tools: Tools) -> ReplyParser:
        """The end of `prompt` tells whether reasoning is open. With no `tools`, no calls are looked for."""

    def grammar(
        self, prompt: str, *, tools: Tools = (), schema: Schema | None = None, special: Collection[str] = ()
    ) -> str:
        """For llguidance: the whole reply as calls to `tools` or an answer that fits `schema`; given both,
        as either. `special` has the texts of the control tokens. Only a mapping from those to their ids
        serves for one that is not in angle brackets, such as Mistral's.
        """
        if not tools and schema is None:
            raise HeadraceError("a reply can be forced only to tools or to a schema, and neither was given")
        lark = Lark(special)
        try:
            endings = [self._calls(lark, tools)] if tools else []
            if schema is not None:
                endings.append(self._answer(lark, schema))
        except (TypeError, AttributeError, RecursionError) as error:
            raise HeadraceError(f"a schema is malformed or nested too deeply: {error}") from error
        return lark.source(f"{self._reasoning(lark, prompt)} {either(endings)}")

    @abstractmethod
    def _reasoning(self, lark: Lark, prompt: str) -> str: ...

    @abstractmethod
    def _calls(self, lark: Lark, tools: Tools) -> str: ...

    @abstractmethod
    def _answer(self, lark: Lark, schema: Schema) -> str: ...


@dataclass(frozen=True)
class Marked(Format):
    calls: Calls | None
    thinking: Thinking
    reasons: bool  # by its template; a model that reasons all the same is still understood

    def parser(self, prompt: str, tools: Tools) -> ReplyParser:
        schemas = parameters_by_name(tools)
        if self.calls and any(isinstance(element, Tags) for element in self.calls.call):
            check_expansion(schemas)
        return MarkedParser(self.thinking, self.calls, prompt, schemas)

    def _reasoning(self, lark: Lark, prompt: str) -> str:
        if not (self.reasons or self.thinking.is_open(prompt)):
            return ""
        return grammar.reasoning(lark, self.thinking, prompt, self.calls.triggers if self.calls else ())

    def _calls(self, lark: Lark, tools: Tools) -> str:
        if self.calls is None:
            raise HeadraceError("a tool call cannot be forced: the chat template has no known form for one")
        return grammar.calls(lark, self.calls, parameters_by_name(tools))

    def _answer(self, lark: Lark, schema: Schema) -> str:
        return lark.json(schema)


class Harmony(Format):
    def parser(self, prompt: str, tools: Tools) -> ReplyParser:
        return HarmonyParser(prompt, parameters_by_name(tools))

    def _reasoning(self, lark: Lark, prompt: str) -> str:
        if open_header(prompt):
            raise HeadraceError("a reply cannot be forced once the prompt has begun its message")
        return grammar.harmony_reasoning(lark)

    def _calls(self, lark: Lark, tools: Tools) -> str:
        return grammar.harmony_call(lark, parameters_by_name(tools))

    def _answer(self, lark: Lark, schema: Schema) -> str:
        return grammar.harmony_answer(lark, schema)


def detect_format(template_source: str) -> Format:
    """A template of no known family gets a format that knows `<think>` and no calls."""
    if "<|channel|>" in template_source and "<|message|>" in template_source:
        return Harmony()
    calls = next(
        (calls for signs, calls in TOOL_CALL_SYNTAXES if all(sign in template_source for sign in signs)), None
    )
    for thinking in REASONING_TAGS:
        if thinking.opening in template_source or thinking.closing in template_source:
            return Marked(calls, thinking, reasons=True)
    return Marked(calls, THINK_TAGS, reasons=False)
