"""This dialect's kinds of tool, as the flat list of functions that a model knows."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import itertools
from collections.abc import Iterable, Iterator

# ruff: noqa: RUF012 (pydantic copies defaults)
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from headrace import limits
from headrace.engine.request import Finished
from headrace.errors import HeadraceError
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
from headrace.server.chat.custom_tools import custom_input, custom_tool
from headrace.server.chat.protocol import (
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
    warn_of_hosted,
)
from headrace.server.chat.writer import Reply, arguments_text, cut_short, fresh_id
from headrace.server.json_io import Items, Json
from headrace.server.llama_cpp.completion import timings
from headrace.text.parts import Part, Text, ToolCall

_OURS = ("function", "custom")


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Tool(Shape):
    type: str
    name: NameOrEmpty = ""
    namespace: NameOrEmpty = ""
    description: str = ""
    parameters: Json = {}
    format: Json = {}
    tools: Tools["Tool"] = []

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.type in (*_OURS, "namespace") and not self.name:
            raise ValueError(f"a tool of type {self.type} needs a name")
        return self

    @property
    def flat_name(self) -> str:
        return flat_name(self.namespace, self.name)

    def leaves(self) -> Iterator["Tool"]:
        if self.type == "namespace":
            yield from (tool.model_copy(update={"namespace": self.name}) for tool in self.tools)
        else:
            yield self

    def for_model(self) -> Json:
        if self.type == "custom":
            return custom_tool(self.flat_name, self.description, self.format)
        return function_tool(self.flat_name, self.description, self.parameters)


class ToolChoice(Tool):
    """One tool, or `allowed_tools`."""

    mode: Choice = "required"

    @property
    def only(self) -> list[str] | None:
        if self.type == "allowed_tools":
            return [leaf.flat_name for tool in self.tools for leaf in tool.leaves() if leaf.type in _OURS]
        return None if self.type == "mode" else [self.flat_name or self.type]


def by_flat_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    leaves = [leaf for tool in tools for leaf in tool.leaves()]
    warn_of_hosted(leaf.type for leaf in leaves if leaf.type not in _OURS)
    named: dict[str, Tool] = {}
    for leaf in leaves:
        if leaf.type in _OURS and named.setdefault(leaf.flat_name, leaf) != leaf:
            raise HeadraceError(f"tools: two are named {leaf.flat_name!r}")
    return named


# MERGED: What /v1/responses takes.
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


# MERGED: A reply as a response with a list of output items.
if TYPE_CHECKING:
    from headrace.engine.engine import Engine


class ResponsesReply(Reply[ResponsesBody]):
    """Events share objects with the growing response, so each must be framed before the next is made."""

    id_prefix = "resp_"

    def __init__(self, engine: "Engine", body: ResponsesBody, prompt: list[int]) -> None:
        super().__init__(engine, body, prompt)
        self._items: list[Json] = []
        self._content: Json | None = None  # the last item's, while it grows
        self._outcome: Json = {
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._numbers = itertools.count()

    def frame(self, event: Json) -> bytes:
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def opening(self) -> Iterator[Json]:
        yield self._state("created")
        yield self.keep_alive()

    def part(self, part: Part) -> Iterator[Json]:
        if isinstance(part, ToolCall):
            yield from self._call(part)
            return
        kind = "output_text" if isinstance(part, Text) else "reasoning_text"
        if self._content is None or self._content["type"] != kind:
            yield from self._open(kind)
        assert self._content is not None
        self._content["text"] += part.text
        scores = {"logprobs": self._logprobs()} if isinstance(part, Text) else {}
        if scores:
            self._content["logprobs"] += scores["logprobs"]
        yield self._within(f"{kind}.delta", content_index=0, delta=part.text, **scores)

    def closing(self, end: Finished) -> Iterator[Json]:
        status = "incomplete" if cut_short(end) else "completed"
        yield from self._close(status)
        usage = {
            "input_tokens": len(self._prompt),
            "input_tokens_details": {"cached_tokens": end.cached, "cache_write_tokens": 0},
            "output_tokens": end.generated,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": len(self._prompt) + end.generated,
        }
        details = {"reason": "max_output_tokens"} if cut_short(end) else None
        self._outcome |= {
            "status": status,
            "incomplete_details": details,
            "usage": usage,
            "timings": timings(end),
        }
        yield self._state(status)

    def whole(self) -> Json:
        body = self._body
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "output": self._items,
            "store": False,
            "tools": body.tools_as_given,
            "tool_choice": body.choice_as_given,
            **body.model_dump(
                include={"instructions", "metadata", "parallel_tool_calls", "temperature", "top_p"}
            ),
            **self._outcome,
        }

    def keep_alive(self) -> Json:
        return self._state("in_progress")

    def failure(self, error: Exception) -> Json:
        message = errors.describe(error)["message"]
        self._outcome |= {"status": "failed", "error": {"code": "server_error", "message": message}}
        return self._state("failed")

    def _open(self, kind: str) -> Iterator[Json]:
        content: Json = {"type": kind, "text": ""}
        if kind == "output_text":
            content |= {"annotations": [], "logprobs": []}
            yield from self._add("msg_", {"type": "message", "role": "assistant", "content": []})
        else:
            yield from self._add("rs_", {"type": "reasoning", "summary": [], "content": []})
        self._content = content
        self._items[-1]["content"].append(content)
        yield self._within("content_part.added", content_index=0, part=content)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if content := self._content:
            self._content = None
            final = {name: content[name] for name in ("text", "logprobs") if name in content}
            yield self._within(f"{content['type']}.done", content_index=0, **final)
            yield self._within("content_part.done", content_index=0, part=content)
            yield self._done(status)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        tool = self._body.named_tools.get(call.name)
        if tool and tool.type == "custom":
            prefix, kind, field, value = "ctc_", "custom_tool_call", "input", custom_input(call)
        else:
            prefix, kind, field, value = "fc_", "function_call", "arguments", arguments_text(call)
        name = tool.name if tool else call.name
        namespace = {"namespace": tool.namespace} if tool and tool.namespace else {}
        yield from self._add(
            prefix, {"type": kind, "call_id": public_id(call), "name": name, **namespace, field: ""}
        )
        self._items[-1][field] = value
        yield self._within(f"{kind}_{field}.delta", delta=value)
        yield self._within(f"{kind}_{field}.done", name=name, **{field: value})
        yield self._done("completed")

    def _add(self, prefix: str, item: Json) -> Iterator[Json]:
        yield from self._close()
        self._items.append({"id": fresh_id(prefix), "status": "in_progress", **item})
        yield self._event("output_item.added", item=self._items[-1])

    def _done(self, status: str) -> Json:
        self._items[-1]["status"] = status
        return self._event("output_item.done", item=self._items[-1])

    def _state(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self.whole()}

    def _within(self, event: str, /, **fields: object) -> Json:
        return self._event(event, item_id=self._items[-1]["id"], **fields)

    def _event(self, event: str, /, **fields: object) -> Json:
        return {"type": f"response.{event}", "output_index": len(self._items) - 1, **fields}
