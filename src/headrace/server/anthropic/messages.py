"""/v1/messages."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, model_validator
from starlette.routing import Route

from headrace import limits
from headrace.engine.request import Finished
from headrace.server.chat import conversation, protocol
from headrace.server.chat.conversation import Chat, Message, ToolMode, ToolSet
from headrace.server.chat.protocol import NameOrEmpty, Nested, OutputFormat
from headrace.server.chat.writer import PartWriter
from headrace.server.errors import anthropic_error
from headrace.server.json_io import Items, Json, post
from headrace.server.openai.chat import ChatHandler
from headrace.server.protocol import Stops, timings
from headrace.text.parts import Reasoning, Text, ToolCall, json_text

# Claude Code opens its system prompt with this. Its `cch=` changes every time, which would defeat the cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\n]*;?)*+\s*")
_VENDOR_BLOCKS = re.compile(r"redacted_thinking|\w+_tool_(use|result)")
_REQUIRED_FIELDS = {"thinking": ["thinking"], "tool_use": ["id", "name"], "tool_result": ["tool_use_id"]}
_TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_STOP_REASONS = {
    "stop_token": "end_turn",
    "stop_string": "stop_sequence",
    "max_tokens": "max_tokens",
    "context": "model_context_window_exceeded",
}
_NOT_STOPPED: Json = {"stop_reason": None, "stop_sequence": None}
_SIGNATURE = "unsigned"  # the API promises one, and nothing here checks it
_PING_CYCLE = 24  # four minutes, so only a rare wait gets an event that a client might take for the end

_Blocks = Annotated[Items["_Block"], protocol.shorthand(lambda text: [text])]


def routes(handler: ChatHandler) -> list[Route]:
    return [
        post("/v1/messages", partial(handler.generate, MessagesBody, MessagesWriter)),
        post("/v1/messages/count_tokens", partial(handler.count_tokens, MessagesBody)),
    ]


class _Block(Nested):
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
    def _normalize(cls, given: Any, info: ValidationInfo) -> Any:
        match given:
            case {"type": "tool_reference", "tool_name": name}:
                return {"type": "reference", "name": name}
            case {"type": "tool_addition", "tool": {"name": name}}:
                return {"type": "reference", "name": name}
            case {"type": "tool_removal", "tool": {"name": name}}:
                return {"type": "text", "text": f"The tool {name} is no longer available."}
            case {"type": str(kind)} if _VENDOR_BLOCKS.fullmatch(kind):
                return {"type": "skipped"}
            case {"type": str(kind)} if kind in _REQUIRED_FIELDS:
                for name in _REQUIRED_FIELDS[kind]:
                    if given.get(name) is None:
                        raise ValueError(f"a block of type {kind} needs {name!r}")
                return given
        return {"type": "text", "text": protocol.content_text(given, info)}


class _BlockRenderer:
    """Joins blocks into text. A tool is defined where it is referenced, which keeps the prefix cached."""

    def __init__(self, tools: Iterable[Json]) -> None:
        self._tools = {tool["function"]["name"]: tool for tool in tools}
        self._definitions: dict[str, str] = {}
        self._budget = limits.Budget(limits.TEXT_CHARACTERS, "characters of tool definitions")

    def text(self, blocks: list[_Block]) -> str:
        shown = (block for block in blocks if block.type in ("text", "reference"))
        return "\n".join(block.text if block.type == "text" else self._define(block.name) for block in shown)

    def _define(self, name: str) -> str:
        if name not in self._definitions:
            self._definitions[name] = json_text(self._tools.get(name, name))
        self._budget.spend("tool_reference", len(self._definitions[name]))  # each repeats a whole definition
        return self._definitions[name]


class _Turn(Nested):
    role: Literal["user", "assistant", "system"]
    content: _Blocks

    def messages(self, renderer: _BlockRenderer) -> Iterator[Message]:
        results = self._blocks("tool_result")
        for result in results:
            yield Message("tool", renderer.text(result.content), call_id=result.tool_use_id)
        text = renderer.text(self.content)
        reasoning = "\n".join(block.thinking for block in self._blocks("thinking"))
        calls = tuple(ToolCall(block.name, block.input, block.id) for block in self._blocks("tool_use"))
        if text or not results:
            yield Message(self.role, text, reasoning, calls)

    def _blocks(self, kind: str) -> list[_Block]:
        return [block for block in self.content if block.type == kind]


class _Tool(Nested):
    type: str = "custom"
    name: NameOrEmpty = ""
    description: str = ""
    input_schema: Json = {}
    defer_loading: bool = False

    @model_validator(mode="after")
    def _require_name(self) -> Self:
        if self.type == "custom" and not self.name:
            raise ValueError("a tool needs a name")
        return self


class _ToolChoice(Nested):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: NameOrEmpty = ""
    disable_parallel_tool_use: bool = False


class _OutputConfig(Nested):
    format: OutputFormat | None = None


class MessagesBody(protocol.ChatBody):
    unsupported: ClassVar = dict.fromkeys(("mcp_servers", "container"), "this server runs no tools")

    messages: protocol.Messages[_Turn]
    system: protocol.Content = ""
    stop: Stops = Field([], validation_alias="stop_sequences")
    tools: protocol.Tools[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    output_config: _OutputConfig = _OutputConfig()
    output_format: OutputFormat = OutputFormat()

    def chat(self) -> Chat:
        toolset, system = self._toolset(), Message("system", _BILLING_HEADER.sub("", self.system))
        renderer = _BlockRenderer(toolset.tools)
        messages = [system, *(message for turn in self.messages for message in turn.messages(renderer))]
        output = self.output_config.format or self.output_format
        return self._chat(conversation.merge_assistant_turns(messages), toolset, output)

    def _toolset(self) -> ToolSet:
        protocol.warn_of_hosted_tools(tool.type for tool in self.tools if tool.type != "custom")
        custom, choice = [tool for tool in self.tools if tool.type == "custom"], self.tool_choice
        tools = [conversation.function_tool(one.name, one.description, one.input_schema) for one in custom]
        allowed = [choice.name] if choice.type == "tool" else None
        # The vendor's tool search is skipped, so the tools that it would have found cannot be deferred.
        hosted_search = any(tool.type.startswith("tool_search") for tool in self.tools)
        deferred = {tool.name for tool in self.tools if tool.defer_loading and not hosted_search}
        return ToolSet(
            tools, _TOOL_MODES[choice.type], allowed, not choice.disable_parallel_tool_use, deferred
        )


@dataclass
class MessagesWriter(PartWriter[MessagesBody]):
    _blocks: list[Json] = field(default_factory=list)
    _open_type: str | None = None  # of the last block, until it is stopped
    _keep_alives: int = 0

    def on_start(self) -> Iterator[Json]:
        self._outcome = _NOT_STOPPED | {"usage": self._usage(0, 0)}
        yield {"type": "message_start", "message": self.result()}

    def on_part(self, part: Text | Reasoning) -> Iterator[Json]:
        kind = "text" if isinstance(part, Text) else "thinking"
        if self._open_type != kind:
            signature = {} if kind == "text" else {"signature": ""}
            yield from self._start_block({"type": kind, kind: "", **signature})
        self._blocks[-1][kind] += part.text
        yield self._delta(kind, **{kind: part.text})

    def on_call_start(self, name: str, id: str) -> Iterator[Json]:
        return self._start_block({"type": "tool_use", "id": id, "name": name, "input": {}})

    def on_call_delta(self, text: str) -> Iterator[Json]:
        yield self._delta("input_json", partial_json=text)

    def on_call_end(self, call: ToolCall | None) -> Iterator[Json]:
        if call:
            self._blocks[-1]["input"] = call.arguments
        else:
            self._open_type = None  # with no event, since clients run a call once its block stops
        return self._stop_block()

    def on_finish(self, end: Finished) -> Iterator[Json]:
        yield from self._stop_block()
        reason = "tool_use" if self._has_calls and end.reason == "stop_token" else _STOP_REASONS[end.reason]
        stop = {"stop_reason": reason, "stop_sequence": end.stop_string}
        totals = {"usage": self._usage(end.cached, end.generated), "timings": timings(end)}
        self._outcome = stop | totals
        yield {"type": "message_delta", "delta": stop, **totals}
        yield {"type": "message_stop"}

    def result(self) -> Json:
        header = {"id": f"msg_{self._id}", "type": "message", "role": "assistant"}
        return header | {"model": self.body.model, "content": self._blocks} | self._outcome

    def keep_alive(self) -> Json:
        """Returns a ping, or now and then an empty delta: Claude Code gives up after ten minutes of pings."""
        self._keep_alives += 1
        if self._keep_alives % _PING_CYCLE:
            return {"type": "ping"}
        if self._open_type == "tool_use":
            return self._delta("input_json", partial_json="")
        if self._open_type:
            return self._delta(self._open_type, **{self._open_type: ""})
        return {"type": "message_delta", "delta": _NOT_STOPPED, "usage": {"output_tokens": 0}}

    def error_event(self, error: Exception) -> Json:
        return anthropic_error(error)

    def _usage(self, cached: int, generated: int) -> Json:
        return {
            "input_tokens": len(self.prompt) - cached,  # this API leaves the cached ones out
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
        }

    def _start_block(self, block: Json) -> Iterator[Json]:
        yield from self._stop_block()
        self._blocks.append(dict(block))
        self._open_type = block["type"]
        yield self._block_event("start", content_block=block)

    def _stop_block(self) -> Iterator[Json]:
        if self._open_type == "thinking":
            self._blocks[-1]["signature"] = _SIGNATURE
            yield self._delta("signature", signature=_SIGNATURE)
        if self._open_type:
            self._open_type = None
            yield self._block_event("stop")

    def _delta(self, kind: str, **fields: str) -> Json:
        return self._block_event("delta", delta={"type": f"{kind}_delta", **fields})

    def _block_event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}
