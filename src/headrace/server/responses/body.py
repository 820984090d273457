"""What /v1/responses takes."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from headrace import limits
from headrace.errors import HeadraceError
from headrace.server.chat.bodies import (
    Arguments,
    ChatBody,
    Content,
    Messages,
    NameOrEmpty,
    OutputFormat,
    Shape,
    Tools,
    TopCount,
    spelled_out,
)
from headrace.server.chat.conversation import Chat, Effort, Message, Toolbox, gathered
from headrace.server.responses.tools import Tool, ToolChoice, by_flat_name, flat_name
from headrace.server.wire import Items
from headrace.text.parts import ToolCall

_STATELESS = "nothing is stored, so send the whole conversation as input"
_HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "tool_search_call")


def _few_entries(metadata: object) -> object:
    if isinstance(metadata, dict):
        limits.check("metadata", len(metadata), limits.METADATA_ENTRIES, "entries")
    return metadata


class _Item(Shape):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    name: NameOrEmpty = ""
    namespace: NameOrEmpty = ""
    arguments: Arguments = {}
    input: str = ""
    output: Content = ""
    tools: Tools[Tool] = []

    def message(self) -> Message | None:
        match self.type:
            case "message":
                if not self.role:
                    raise HeadraceError("input: a message needs a role")
                return Message("system" if self.role == "developer" else self.role, self.content)
            case "reasoning":
                reasoning = self.content or self.summary
                return Message("assistant", reasoning=reasoning) if reasoning else None
            case "function_call" | "custom_tool_call":
                if not self.name:
                    raise HeadraceError(f"input: a {self.type} needs a name")
                arguments = self.arguments if self.type == "function_call" else {"input": self.input}
                call = ToolCall(flat_name(self.namespace, self.name), arguments, self.call_id)
                return Message("assistant", calls=(call,))
            case "function_call_output" | "custom_tool_call_output":
                return Message("tool", self.output, answers=self.call_id)
            case kind if kind in (*_HOSTED_CALLS, "additional_tools", "tool_search_output"):
                return None
            case "item_reference":
                raise HeadraceError(f"input: an item_reference is not supported: {_STATELESS}")
        raise HeadraceError(f"input: an item of type {self.type!r} is not supported")


class _Reasoning(Shape):
    effort: Effort | None = None


class _Text(Shape):
    format: OutputFormat = OutputFormat()


class ResponsesBody(ChatBody):
    refused: ClassVar = dict.fromkeys(
        ("previous_response_id", "conversation", "prompt", "background"), _STATELESS
    )

    input: Annotated[Messages[_Item], spelled_out(lambda text: [{"role": "user", "content": text}])]
    instructions: Content = ""
    n_predict: int = Field(-1, ge=-1, validation_alias="max_output_tokens")
    tools: Tools[Tool] = []
    tool_choice: Annotated[ToolChoice, spelled_out(lambda mode: {"type": "mode", "mode": mode})] = ToolChoice(
        type="mode", mode="auto"
    )
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    text: _Text = _Text()
    include: Items[str] = []
    top_logprobs: TopCount = 0
    metadata: Annotated[dict[str, str], BeforeValidator(_few_entries)] = {}
    tools_as_given: object = Field([], validation_alias="tools")  # a response repeats these two
    choice_as_given: object = Field("auto", validation_alias="tool_choice")

    @property
    def alternatives(self) -> int | None:
        wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if wanted else None

    @cached_property
    def named_tools(self) -> dict[str, Tool]:
        return by_flat_name([*self.tools, *(tool for item in self.input for tool in item.tools)])

    def chat(self) -> Chat:
        pieces = filter(None, map(_Item.message, self.input))
        tools, choice = [tool.for_model() for tool in self.named_tools.values()], self.tool_choice
        return Chat(
            gathered([Message("system", self.instructions), *pieces]),
            Toolbox(tools, choice.mode, choice.only, self.parallel_tool_calls),
            self.text.format.wanted,
            self.reasoning.effort,
            variables=self.chat_template_kwargs,
        )
