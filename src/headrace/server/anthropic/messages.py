"""The turns that /v1/messages takes, and their blocks."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import json
import re
from collections.abc import Iterable, Iterator

# ruff: noqa: RUF012 (pydantic copies defaults)
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from headrace import limits
from headrace.engine.request import Finished
from headrace.server import errors
from headrace.server.chat.conversation import (
    Chat,
    Choice,
    Effort,
    Message,
    Toolbox,
    function_tool,
    gathered,
    public_id,
)
from headrace.server.chat.protocol import (
    ChatBody,
    Content,
    Messages,
    Name,
    NameOrEmpty,
    OutputFormat,
    Shape,
    Tools,
    spelled_out,
    text_of,
    warn_of_hosted,
)
from headrace.server.chat.writer import Reply, arguments_text
from headrace.server.json_io import Items, Json
from headrace.server.llama_cpp.completion import timings
from headrace.server.protocol import Stops
from headrace.text.parts import Part, Text, ToolCall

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


# MERGED: What /v1/messages takes.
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


# MERGED: A reply as a message of content blocks.
if TYPE_CHECKING:
    from headrace.engine.engine import Engine

_STOP_REASONS = {
    "stop_token": "end_turn",
    "stop_string": "stop_sequence",
    "max_tokens": "max_tokens",
    "context": "model_context_window_exceeded",
}
_SIGNATURE = "unsigned"  # the API promises one, and nothing here checks it
_PING_CYCLE = 24  # four minutes; only so rare a wait meets an event that a client might take for the end


class MessagesReply(Reply[MessagesBody]):
    id_prefix = "msg_"

    def __init__(self, engine: "Engine", body: MessagesBody, prompt: list[int]) -> None:
        super().__init__(engine, body, prompt)
        self._blocks: list[Json] = []
        self._fillers = 0
        self._open: str | None = None  # the type of the last block, until it is stopped
        self._outcome: Json = {"stop_reason": None, "stop_sequence": None, "usage": self._usage(0, 0)}

    def opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def part(self, part: Part) -> Iterator[Json]:
        if isinstance(part, ToolCall):
            yield from self._start(
                {"type": "tool_use", "id": public_id(part), "name": part.name, "input": {}}
            )
            self._blocks[-1]["input"] = part.arguments
            yield self._delta("input_json", partial_json=arguments_text(part))
            yield from self._stop()
            return
        kind = "text" if isinstance(part, Text) else "thinking"
        if self._open != kind:
            yield from self._start({"type": kind, kind: ""} | ({} if kind == "text" else {"signature": ""}))
        self._blocks[-1][kind] += part.text
        yield self._delta(kind, **{kind: part.text})

    def closing(self, end: Finished) -> Iterator[Json]:
        yield from self._stop()
        reason = "tool_use" if self._called and end.reason == "stop_token" else _STOP_REASONS[end.reason]
        stop = {"stop_reason": reason, "stop_sequence": end.stop_string}
        totals = {"usage": self._usage(end.cached, end.generated), "timings": timings(end)}
        self._outcome = stop | totals
        yield {"type": "message_delta", "delta": stop, **totals}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        heading = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
        return heading | {"content": self._blocks} | self._outcome

    def keep_alive(self) -> Json:
        """Claude Code gives up after ten minutes of nothing but pings, so now and then it is more."""
        self._fillers += 1
        if self._fillers % _PING_CYCLE:
            return {"type": "ping"}
        if self._open:
            return self._delta(self._open, **{self._open: ""})
        stop = {"stop_reason": None, "stop_sequence": None}
        return {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 0}}

    def failure(self, error: Exception) -> Json:
        return errors.for_anthropic(error)

    def _usage(self, cached: int, written: int) -> Json:
        """Here the input leaves out what was cached."""
        return {
            "input_tokens": len(self._prompt) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": written,
        }

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop()
        self._blocks.append(dict(block))
        self._open = block["type"]
        yield self._event("start", content_block=block)

    def _stop(self) -> Iterator[Json]:
        if self._open == "thinking":
            self._blocks[-1]["signature"] = _SIGNATURE
            yield self._delta("signature", signature=_SIGNATURE)
        if self._open:
            self._open = None
            yield self._event("stop")

    def _delta(self, kind: str, **fields: str) -> Json:
        return self._event("delta", delta={"type": f"{kind}_delta", **fields})

    def _event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}
