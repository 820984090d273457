"""What /v1/messages takes."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import re
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from headrace.server.chat.bodies import (
    ChatBody,
    Content,
    Messages,
    Name,
    NameOrEmpty,
    OutputFormat,
    Shape,
    Tools,
    warn_of_hosted,
)
from headrace.server.chat.conversation import Chat, Choice, Effort, Message, Toolbox, function_tool, gathered
from headrace.server.messages.turns import Definitions, Turn
from headrace.server.native_requests import Stops
from headrace.server.wire import Json

# Claude Code opens its system prompt with this. Its `cch=` changes every time, which would defeat the cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\n]*;?)*+\s*")
_CHOICES: dict[str, Choice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class _Tool(Shape):
    type: str = "custom"
    name: NameOrEmpty = ""
    description: str = ""
    input_schema: Json = {}
    defer_loading: bool = False

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.type == "custom" and not self.name:
            raise ValueError("a tool needs a name")
        return self


class _ToolChoice(Shape):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: NameOrEmpty = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Shape):
    type: Name


class _OutputConfig(Shape):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(ChatBody):
    refused: ClassVar = {"mcp_servers": "this server runs no tools", "container": "this server runs no tools"}

    messages: Messages[Turn]
    system: Content = ""
    stop: Stops = Field([], validation_alias="stop_sequences")
    tools: Tools[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: OutputFormat = OutputFormat()

    def chat(self) -> Chat:
        toolbox = self._toolbox()
        tools = Definitions(toolbox.tools)
        system = Message("system", _BILLING_HEADER.sub("", self.system))
        messages = gathered(
            [system, *(message for turn in self.messages for message in turn.messages(tools))]
        )
        return Chat(
            messages,
            toolbox,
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
        # The vendor's own search is skipped, and what it would have found must not be lost with it.
        unsearchable = any(tool.type.startswith("tool_search") for tool in self.tools)
        deferred = {tool.name for tool in self.tools if tool.defer_loading and not unsearchable}
        return Toolbox(tools, _CHOICES[choice.type], only, not choice.disable_parallel_tool_use, deferred)
