"""The parts of a parsed chat reply."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class ToolCall:
    """Emitted only once it is complete."""

    name: str
    arguments: dict[str, Any]
    id: str | None = None  # if the model wrote one


Part = Text | Reasoning | ToolCall
