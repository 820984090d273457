"""What a chat reply is made of."""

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
    """Given once it is whole."""

    name: str
    arguments: dict[str, Any]
    id: str | None = None  # if the model wrote one


Part = Text | Reasoning | ToolCall
