"""The parts of a parsed chat reply."""

import json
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
    name: str
    arguments: dict[str, Any]
    id: str | None = None  # if the model wrote one


@dataclass(frozen=True)
class PartialCall:
    """More of a call that is still being written. Its `ToolCall` follows, or its `Text` if it is malformed.

    The pieces add up to a prefix of the arguments as `json_text` writes them. None splits an escape.
    """

    name: str
    text: str
    id: str | None = None


Part = Text | Reasoning | ToolCall | PartialCall


def json_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
