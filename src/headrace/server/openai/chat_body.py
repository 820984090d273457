"""The body of a request to /v1/chat/completions."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated, Any, ClassVar, Literal

from pydantic import model_validator

from headrace.server.chat import conversation, protocol
from headrace.server.chat.conversation import Chat, Message, ToolMode, ToolSet
from headrace.server.chat.protocol import ChatBody, Messages, Name, Nested, OutputFormat, Tools, shorthand
from headrace.server.json_io import Items, Json, without_nulls
from headrace.server.openai.completions import ChoiceBody
from headrace.text.parts import ToolCall


class _Flattened(Nested):
    """Lifts the fields that this API nests under an object's type: `{"type": "a", "a": {...}}`."""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        inner = given.get(str(given.get("type", "function"))) if isinstance(given, dict) else None
        return without_nulls(inner) | given if isinstance(inner, dict) else given


class _Tool(_Flattened):
    type: Literal["function", "custom"] = "function"
    name: Name
    description: str = ""
    parameters: Json = {}
    format: Json = {}

    def definition(self) -> Json:
        if self.type == "custom":
            return conversation.custom_tool(self.name, self.description, self.format.get("grammar"))
        return conversation.function_tool(self.name, self.description, self.parameters)


class _Call(_Flattened):
    id: str = ""
    name: Name
    arguments: protocol.Arguments = {}
    input: str | None = None

    def call(self) -> ToolCall:
        return ToolCall(self.name, self.arguments if self.input is None else {"input": self.input}, self.id)


class _ToolChoice(_Flattened):
    mode: ToolMode = "required"
    name: Name | None = None
    tools: Tools[_Tool] | None = None

    @property
    def allowed(self) -> list[str] | None:
        if self.name:
            return [self.name]
        return None if self.tools is None else [tool.name for tool in self.tools]


class _Message(Nested):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: protocol.Content = ""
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


class ChatCompletionBody(ChatBody, ChoiceBody):
    unsupported: ClassVar = {
        "audio": "this server writes only text",
        "functions": "send tools instead",
        "web_search_options": "this server runs no tools",
    }

    messages: Messages[_Message]
    tools: Tools[_Tool] = []
    tool_choice: Annotated[_ToolChoice, shorthand(lambda mode: {"mode": mode})] = _ToolChoice(mode="auto")
    parallel_tool_calls: bool = True
    response_format: OutputFormat = OutputFormat()
    modalities: Items[Literal["text"]] = []
    logprobs: bool = False
    top_logprobs: protocol.TopCount = 0

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def chat(self) -> Chat:
        tools, choice = [tool.definition() for tool in self.tools], self.tool_choice
        toolset = ToolSet(tools, choice.mode, choice.allowed, self.parallel_tool_calls)
        return self._chat([message.message() for message in self.messages], toolset, self.response_format)
