"""`Chat`, the request that every chat API is converted to, with its messages and tools."""

import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from headrace import limits
from headrace.errors import HeadraceError
from headrace.server.json_io import Json
from headrace.text.parts import ToolCall, json_text

Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Message:
    role: Role
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # of the call whose result this is
    name: str = ""  # of that call's tool


@dataclass(frozen=True)
class ToolSet:
    tools: Sequence[Json] = ()  # made by `function_tool`
    mode: ToolMode = "auto"
    allowed: Sequence[str] | None = None  # the names that may be called; None: all
    parallel: bool = True
    deferred: Collection[str] = ()  # names that are defined only where a message refers to them

    def __post_init__(self) -> None:
        limits.check("tools", len(self.tools), limits.TOOLS, "tools")
        names = {tool["function"]["name"] for tool in self.tools}
        for name in self.allowed or ():
            if name not in names:
                raise HeadraceError(f"tool_choice names {name!r}, which is not among the usable tools")
        if self.mode == "required" and not self.callable:
            raise HeadraceError("tool_choice asks for a call, but there is no usable tool")

    @property
    def callable(self) -> list[Json]:
        tools = [] if self.mode == "none" else self.tools
        allowed = None if self.allowed is None else set(self.allowed)
        return [tool for tool in tools if allowed is None or tool["function"]["name"] in allowed]

    @property
    def listed(self) -> list[Json]:
        """Those in the prompt. A grammar constrains a forced call, so all are listed and stay cached."""
        tools = self.tools if self.mode == "required" else self.callable
        return [tool for tool in tools if tool["function"]["name"] not in self.deferred]


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    toolset: ToolSet = ToolSet()
    schema: Json | None = None  # that the reply's text must match
    effort: Effort | None = None
    thinking: bool | None = None  # None: as the effort implies, or else the template's default
    reasoning_budget: int | None = None  # in tokens
    continue_final: bool | None = None  # the reply continues the last message. None: if it can
    add_generation_prompt: bool = True
    parse_special: bool = False  # special tokens' spellings in the input are those tokens, not text
    template_kwargs: Json = field(default_factory=dict)

    @property
    def has_grammar(self) -> bool:
        return self.toolset.mode == "required" or self.schema is not None

    @property
    def continues(self) -> bool:
        """Whether the reply continues the last message. By default, a forced reply is a new one."""
        last = self.messages[-1]
        possible = last.role == "assistant" and not last.calls
        if self.continue_final and not possible:
            raise HeadraceError("only an assistant's message without tool calls can be continued")
        return possible and not self.has_grammar if self.continue_final is None else self.continue_final


def function_tool(name: str, description: str, parameters: Json) -> Json:
    """Defines a tool with every key that a template may take for granted."""
    parameters = {"type": "object", **parameters}
    parameters.setdefault("properties", {})
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def custom_tool(name: str, description: str, grammar: object) -> Json:
    """Defines one of OpenAI's free-text tools as a function of one string, which is all open models know."""
    match grammar:
        case {"syntax": syntax, "definition": rules}:
            description = paragraphs(description, f"The input must match this {syntax} grammar:\n{rules}")
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    return function_tool(name, description, {"properties": {"input": text}, "required": ["input"]})


def custom_tool_input(call: ToolCall) -> str:
    """Returns the text of a call to a `custom_tool`, even if the model has renamed its one argument."""
    match list(call.arguments.values()):
        case [str(text)]:
            return text
    named = call.arguments.get("input")
    return named if isinstance(named, str) else json_text(call.arguments)


def public_call_id(call: ToolCall) -> str:
    """Makes a unique id for clients. It embeds the model's own, so that the next prompt can match."""
    return f"call_{secrets.token_hex(8)}" + (f"_{call.id}" if call.id else "")


def model_call_id(public_id: str) -> str:
    return re.sub(r"\Acall_[0-9a-f]{16}_", "", public_id)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def merge_messages(messages: Sequence[Message]) -> Message:
    """Joins the messages into one, with the role of the first."""
    if len(messages) == 1:
        return messages[0]
    return replace(
        messages[0],
        text=paragraphs(*(message.text for message in messages)),
        reasoning=paragraphs(*(message.reasoning for message in messages)),
        calls=tuple(call for message in messages for call in message.calls),
    )


def merge_assistant_turns(messages: Sequence[Message]) -> list[Message]:
    """Joins consecutive assistant messages, for APIs that list reasoning, text and calls apart."""
    merged: list[Message] = []
    for role, run in groupby(messages, lambda message: message.role):
        turn = list(run)
        merged += [merge_messages(turn)] if role == "assistant" else turn
    return merged
