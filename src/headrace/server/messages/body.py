"""What /v1/messages takes."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from headrace.server.chat.bodies import (
    ChatBody,
    Content,
    Name,
    OutputFormat,
    Shape,
    spelled_out,
    text_of,
    warn_of_hosted,
)
from headrace.server.chat.conversation import Chat, Choice, Effort, Message, Toolbox, function_tool, gathered
from headrace.server.wire import Json
from headrace.text.parts import ToolCall

# Claude Code opens its system prompt with this. Its `cch=` changes every time, which would defeat the cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\n]*;?)*\s*")
_VENDORS_OWN = re.compile(r"redacted_thinking|\w+_tool_(use|result)")
_CHOICES: dict[str, Choice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_NEEDED = {"thinking": ["thinking"], "tool_use": ["id", "name"], "tool_result": ["tool_use_id"]}


class _Block(Shape):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Content = ""

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        kind = str(given.get("type")) if isinstance(given, dict) else ""
        if _VENDORS_OWN.fullmatch(kind):
            return {"type": "skipped"}
        if kind not in _NEEDED:
            return {"type": "text", "text": text_of(given)}
        for name in _NEEDED[kind]:
            if given.get(name) is None:
                raise ValueError(f"a block of type {kind} needs {name!r}")
        return given


class _Turn(Shape):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], spelled_out(lambda text: [text])]

    def messages(self) -> Iterator[Message]:
        results = self._blocks("tool_result")
        yield from (Message("tool", block.content, answers=block.tool_use_id) for block in results)
        text = "\n".join(block.text for block in self._blocks("text"))
        reasoning = "\n".join(block.thinking for block in self._blocks("thinking"))
        calls = tuple(ToolCall(block.name, block.input, block.id) for block in self._blocks("tool_use"))
        if text or not results:
            yield Message(self.role, text, reasoning, calls)

    def _blocks(self, kind: str) -> list[_Block]:
        return [block for block in self.content if block.type == kind]


class _Tool(Shape):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json = {}

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.type == "custom" and not self.name:
            raise ValueError("a tool needs a name")
        return self


class _ToolChoice(Shape):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Shape):
    type: Name


class _OutputConfig(Shape):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(ChatBody):
    refused: ClassVar = {"mcp_servers": "this server runs no tools", "container": "this server runs no tools"}

    messages: list[_Turn] = Field(min_length=1)
    system: Content = ""
    stop: list[str] = Field([], max_length=256, validation_alias="stop_sequences")
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: OutputFormat = OutputFormat()

    def chat(self) -> Chat:
        system = Message("system", _BILLING_HEADER.sub("", self.system))
        messages = gathered([system, *(message for turn in self.messages for message in turn.messages())])
        return Chat(
            messages,
            self._toolbox(),
            (self.output_config.format or self.output_format).wanted,
            self.output_config.effort,
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            continues=messages[-1].role == "assistant",
            variables=self.chat_template_kwargs,
        )

    def _toolbox(self) -> Toolbox:
        warn_of_hosted(tool.type for tool in self.tools if tool.type != "custom")
        tools = [
            function_tool(t.name, t.description, t.input_schema) for t in self.tools if t.type == "custom"
        ]
        choice = self.tool_choice
        only = [choice.name] if choice.type == "tool" else None
        return Toolbox(tools, _CHOICES[choice.type], only, not choice.disable_parallel_tool_use)
