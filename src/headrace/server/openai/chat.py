"""What /v1/chat/completions and /v1/completions take."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import model_validator

from headrace.errors import HeadraceError
from headrace.server.chat.conversation import Chat, Choice, Effort, Message, Toolbox, function_tool
from headrace.server.chat.custom_tools import custom_tool
from headrace.server.chat.protocol import (
    Arguments,
    Body,
    ChatBody,
    Content,
    Messages,
    Name,
    OutputFormat,
    Shape,
    Tools,
    TopCount,
    spelled_out,
)
from headrace.server.json_io import Items, Json
from headrace.text.parts import ToolCall


class _Flattened(Shape):
    """This dialect puts an object's fields under the name of its type: `{"type": "a", "a": {...}}`."""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        inner = given.get(str(given.get("type", "function"))) if isinstance(given, dict) else None
        return {k: v for k, v in inner.items() if v is not None} | given if isinstance(inner, dict) else given


class _Tool(_Flattened):
    type: Literal["function", "custom"] = "function"
    name: Name
    description: str = ""
    parameters: Json = {}
    format: Json = {}

    def for_model(self) -> Json:
        if self.type == "custom":
            return custom_tool(self.name, self.description, self.format.get("grammar"))
        return function_tool(self.name, self.description, self.parameters)


class _Call(_Flattened):
    id: str = ""
    name: Name
    arguments: Arguments = {}
    input: str | None = None

    def call(self) -> ToolCall:
        return ToolCall(self.name, self.arguments if self.input is None else {"input": self.input}, self.id)


class _ToolChoice(_Flattened):
    mode: Choice = "required"
    name: Name | None = None
    tools: Tools[_Tool] | None = None

    @property
    def only(self) -> list[str] | None:
        if self.name:
            return [self.name]
        return None if self.tools is None else [tool.name for tool in self.tools]


class _Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Items[_Call] = []
    tool_call_id: str = ""

    def message(self) -> Message:
        return Message(
            "system" if self.role == "developer" else self.role,
            self.content or self.refusal,
            self.reasoning_content or self.reasoning,
            tuple(call.call() for call in self.tool_calls),
            self.tool_call_id,
        )


class _StreamOptions(Shape):
    include_usage: bool = False


class ChoiceBody(Body):
    stream_options: _StreamOptions = _StreamOptions()


class TextBody(ChoiceBody):
    refused: ClassVar = {"suffix": "text can only be continued"}

    logprobs: TopCount | None = None
    echo: bool = False
    best_of: Literal[1] = 1

    @model_validator(mode="after")
    def _no_prompt_logprobs(self) -> Self:
        if self.echo and self.logprobs is not None:
            raise HeadraceError("echo with logprobs is not supported: the prompt's tokens are not scored")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class ChatCompletionBody(ChatBody, ChoiceBody):
    refused: ClassVar = {
        "audio": "this server writes only text",
        "functions": "send tools instead",
        "web_search_options": "this server runs no tools",
    }

    messages: Messages[_Message]
    tools: Tools[_Tool] = []
    tool_choice: Annotated[_ToolChoice, spelled_out(lambda mode: {"mode": mode})] = _ToolChoice(mode="auto")
    parallel_tool_calls: bool = True
    response_format: OutputFormat = OutputFormat()
    reasoning_effort: Effort | None = None
    modalities: Items[Literal["text"]] = []
    logprobs: bool = False
    top_logprobs: TopCount = 0
    continue_final_message: bool = False

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def is_custom(self, name: str) -> bool:
        return any(tool.name == name and tool.type == "custom" for tool in self.tools)

    def chat(self) -> Chat:
        tools, choice = [tool.for_model() for tool in self.tools], self.tool_choice
        return Chat(
            [message.message() for message in self.messages],
            Toolbox(tools, choice.mode, choice.only, self.parallel_tool_calls),
            self.response_format.wanted,
            self.reasoning_effort,
            continues=self.continue_final_message,
            variables=self.chat_template_kwargs,
        )
