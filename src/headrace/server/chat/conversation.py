"""The one chat request that every dialect becomes."""

import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from headrace import limits
from headrace.errors import HeadraceError
from headrace.server.json_io import Json
from headrace.text.parts import ToolCall

Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Choice = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Message:
    role: Role
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    answers: str = ""  # the id of the call whose result this is


@dataclass(frozen=True)
class Toolbox:
    tools: Sequence[Json] = ()  # made by `function_tool`
    choice: Choice = "auto"
    only: Sequence[str] | None = None  # the names that the choice is among
    parallel: bool = True
    deferred: Collection[str] = ()  # the names of tools that a message introduces, if anything does

    def __post_init__(self) -> None:
        limits.check("tools", len(self.tools), limits.TOOLS, "tools")
        names = {tool["function"]["name"] for tool in self.tools}
        for name in self.only or ():
            if name not in names:
                raise HeadraceError(f"tool_choice names {name!r}, which is not among the usable tools")
        if self.choice == "required" and not self.callable:
            raise HeadraceError("tool_choice asks for a call, but there is no usable tool")

    @property
    def callable(self) -> list[Json]:
        tools = [] if self.choice == "none" else self.tools
        only = None if self.only is None else set(self.only)
        return [tool for tool in tools if only is None or tool["function"]["name"] in only]

    @property
    def shown(self) -> list[Json]:
        """A grammar holds a forced call to its tools, so the prompt can list them all and stay cached."""
        tools = self.tools if self.choice == "required" else self.callable
        return [tool for tool in tools if tool["function"]["name"] not in self.deferred]


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    toolbox: Toolbox = Toolbox()
    schema: Json | None = None  # that the reply's text must fit
    effort: Effort | None = None
    thinking: bool | None = None  # None: as the effort implies, or else as the template likes
    continues: bool = False  # the reply carries on from the last message's text
    variables: Json = field(default_factory=dict)  # for the template

    @property
    def has_grammar(self) -> bool:
        return self.toolbox.choice == "required" or self.schema is not None


def function_tool(name: str, description: str, parameters: Json) -> Json:
    """With every key that a template may take for granted."""
    parameters = {"type": "object", **parameters}
    parameters.setdefault("properties", {})
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def merged(messages: Sequence[Message]) -> Message:
    """One message in the role of the first."""
    if len(messages) == 1:
        return messages[0]
    return replace(
        messages[0],
        text=paragraphs(*(message.text for message in messages)),
        reasoning=paragraphs(*(message.reasoning for message in messages)),
        calls=tuple(call for message in messages for call in message.calls),
    )


def gathered(pieces: Sequence[Message]) -> list[Message]:
    """Makes one turn of an assistant's pieces, for dialects that list reasoning, text and calls apart."""
    messages: list[Message] = []
    for role, run in groupby(pieces, lambda piece: piece.role):
        turn = list(run)
        messages += [merged(turn)] if role == "assistant" else turn
    return messages


def public_id(call: ToolCall) -> str:
    """Clients need ids that never repeat. The model's own rides along, so the next prompt can match."""
    return f"call_{secrets.token_hex(8)}" + (f"_{call.id}" if call.id else "")


def own_id(public: str) -> str:
    return re.sub(r"\Acall_[0-9a-f]{16}_", "", public)
