"""The turns that /v1/messages takes, and their blocks."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import json
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import model_validator

from headrace import limits
from headrace.server.chat.bodies import NameOrEmpty, Shape, spelled_out, text_of
from headrace.server.chat.conversation import Message
from headrace.server.wire import Items, Json
from headrace.text.parts import ToolCall

_VENDORS_OWN = re.compile(r"redacted_thinking|\w+_tool_(use|result)")
_NEEDED = {"thinking": ["thinking"], "tool_use": ["id", "name"], "tool_result": ["tool_use_id"]}

_Blocks = Annotated[Items["_Block"], spelled_out(lambda text: [text])]


class Definitions:
    """Spells out the tools that one request refers to. Each reference repeats a whole definition."""

    def __init__(self, tools: Iterable[Json]) -> None:
        self._tools = {tool["function"]["name"]: tool for tool in tools}
        self._texts: dict[str, str] = {}
        self._size = limits.Budget(limits.TEXT_CHARACTERS, "characters of tool definitions")

    def text(self, name: str) -> str:
        if name not in self._texts:
            self._texts[name] = json.dumps(self._tools.get(name, name), ensure_ascii=False)
        self._size.spend("tool_reference", len(self._texts[name]))
        return self._texts[name]


class _Block(Shape):
    type: str
    text: str = ""
    thinking: str = ""

    id: str = ""  # of a call
    name: NameOrEmpty = ""
    input: Json = {}

    content: _Blocks = []  # of a result
    tool_use_id: str = ""

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        match given:
            case {"type": "tool_reference", "tool_name": name} | {
                "type": "tool_addition",
                "tool": {"name": name},
            }:
                return {"type": "reference", "name": name}
            case {"type": "tool_removal", "tool": {"name": name}}:
                return {"type": "text", "text": f"The tool {name} is no longer available."}
            case {"type": str(kind)} if _VENDORS_OWN.fullmatch(kind):
                return {"type": "skipped"}
            case {"type": str(kind)} if kind in _NEEDED:
                for name in _NEEDED[kind]:
                    if given.get(name) is None:
                        raise ValueError(f"a block of type {kind} needs {name!r}")
                return given
        return {"type": "text", "text": text_of(given)}


class Turn(Shape):
    role: Literal["user", "assistant", "system"]
    content: _Blocks

    def messages(self, tools: Definitions) -> Iterator[Message]:
        results = self._blocks("tool_result")
        for result in results:
            yield Message("tool", _text(result.content, tools), answers=result.tool_use_id)
        text = _text(self.content, tools)
        reasoning = "\n".join(block.thinking for block in self._blocks("thinking"))
        calls = tuple(ToolCall(block.name, block.input, block.id) for block in self._blocks("tool_use"))
        if text or not results:
            yield Message(self.role, text, reasoning, calls)

    def _blocks(self, kind: str) -> list[_Block]:
        return [block for block in self.content if block.type == kind]


def _text(blocks: list[_Block], tools: Definitions) -> str:
    """A tool is defined where it is referred to, so that loading one leaves the prompt's beginning alone."""
    return "\n".join(
        block.text if block.type == "text" else tools.text(block.name)
        for block in blocks
        if block.type in ("text", "reference")
    )
