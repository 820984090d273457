"""How a family of models writes a reply."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from headrace.text.replies.harmony import HarmonyParser
from headrace.text.replies.marked import MarkedParser
from headrace.text.replies.parser import Parser
from headrace.text.replies.schemas import Tools, parameters_by_name
from headrace.text.replies.syntax import Calls, Thinking


class Format(ABC):
    @abstractmethod
    def parser(self, prompt: str, tools: Tools) -> Parser:
        """The end of `prompt` tells whether reasoning is open. With no `tools`, no calls are looked for."""


@dataclass(frozen=True)
class Marked(Format):
    calls: Calls | None
    thinking: Thinking
    reasons: bool  # by its template; a model that reasons all the same is still understood

    def parser(self, prompt: str, tools: Tools) -> Parser:
        return MarkedParser(self.thinking, self.calls, prompt, parameters_by_name(tools))


class Harmony(Format):
    def parser(self, prompt: str, tools: Tools) -> Parser:
        return HarmonyParser(prompt, parameters_by_name(tools))
