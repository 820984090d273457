"""/v1/responses, without stored state."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from starlette.routing import Route

from headrace import limits
from headrace.engine.request import Finished
from headrace.errors import HeadraceError
from headrace.server.chat import conversation, protocol
from headrace.server.chat.conversation import Chat, Message, ToolMode, ToolSet
from headrace.server.chat.protocol import Content, Messages, NameOrEmpty, Nested, Tools, shorthand
from headrace.server.chat.writer import PartWriter, is_truncated, random_id
from headrace.server.errors import error_details
from headrace.server.json_io import Items, Json, post
from headrace.server.openai.chat import ChatHandler
from headrace.server.protocol import timings
from headrace.text.parts import Reasoning, Text, ToolCall

_STATELESS = "nothing is stored, so send the whole conversation as input"
_CLIENT_TOOLS = ("function", "custom")  # the others run at the vendor
_CALL_TEXT_KEYS = {"function_call": "arguments", "custom_tool_call": "input"}
_HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "tool_search_call")
_ECHOED_FIELDS = {"instructions", "metadata", "parallel_tool_calls", "temperature", "top_p"}
_IN_PROGRESS: Json = {"status": "in_progress", "error": None, "incomplete_details": None, "usage": None}


def routes(handler: ChatHandler) -> list[Route]:
    table = []
    for path in ("/v1/responses", "/responses"):
        table.append(post(path, partial(handler.generate, ResponsesBody, ResponsesWriter)))
        table.append(post(f"{path}/input_tokens", partial(handler.count_tokens, ResponsesBody)))
    return table


def _flat_name(namespace: str, name: str) -> str:
    """Names a tool for the model, which knows no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class _Tool(Nested):
    type: str
    name: NameOrEmpty = ""
    namespace: NameOrEmpty = ""
    description: str = ""
    parameters: Json = {}
    format: Json = {}
    tools: Tools["_Tool"] = []

    @model_validator(mode="after")
    def _require_name(self) -> Self:
        if self.type in (*_CLIENT_TOOLS, "namespace") and not self.name:
            raise ValueError(f"a tool of type {self.type} needs a name")
        return self

    @property
    def flat_name(self) -> str:
        return _flat_name(self.namespace, self.name)

    def leaves(self) -> list["_Tool"]:
        if self.type == "namespace":
            return [tool.model_copy(update={"namespace": self.name}) for tool in self.tools]
        return [self]

    def definition(self) -> Json:
        if self.type == "custom":
            return conversation.custom_tool(self.flat_name, self.description, self.format)
        return conversation.function_tool(self.flat_name, self.description, self.parameters)


class _ToolChoice(_Tool):
    """One tool, `allowed_tools`, or only a mode."""

    mode: ToolMode = "required"

    @property
    def allowed(self) -> list[str] | None:
        if self.type == "allowed_tools":
            leaves = (leaf for tool in self.tools for leaf in tool.leaves())
            return [leaf.flat_name for leaf in leaves if leaf.type in _CLIENT_TOOLS]
        return None if self.type == "mode" else [self.flat_name or self.type]


class _Item(Nested):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    name: NameOrEmpty = ""
    namespace: NameOrEmpty = ""
    arguments: protocol.Arguments = {}
    input: str = ""
    output: Content = ""
    tools: Tools[_Tool] = []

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
                call = ToolCall(_flat_name(self.namespace, self.name), arguments, self.call_id)
                return Message("assistant", calls=(call,))
            case "function_call_output" | "custom_tool_call_output":
                return Message("tool", self.output, call_id=self.call_id)
            case kind if kind in (*_HOSTED_CALLS, "additional_tools", "tool_search_output"):
                return None
            case "item_reference":
                raise HeadraceError(f"input: an item_reference is not supported: {_STATELESS}")
        raise HeadraceError(f"input: an item of type {self.type!r} is not supported")


class _Text(Nested):
    format: protocol.OutputFormat = protocol.OutputFormat()


def _limit_entries(metadata: object) -> object:
    if isinstance(metadata, dict):
        limits.check("metadata", len(metadata), limits.METADATA_ENTRIES, "entries")
    return metadata


class ResponsesBody(protocol.ChatBody):
    unsupported: ClassVar = dict.fromkeys(
        ("previous_response_id", "conversation", "prompt", "background"), _STATELESS
    )

    input: Annotated[Messages[_Item], shorthand(lambda text: [{"role": "user", "content": text}])]
    instructions: Content = ""
    n_predict: int = Field(-1, ge=-1, validation_alias="max_output_tokens")
    tools: Tools[_Tool] = []
    tool_choice: Annotated[_ToolChoice, shorthand(lambda mode: {"type": "mode", "mode": mode})] = _ToolChoice(
        type="mode", mode="auto"
    )
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    include: Items[str] = []
    top_logprobs: protocol.TopCount = 0
    metadata: Annotated[dict[str, str], BeforeValidator(_limit_entries)] = {}
    raw_tools: object = Field([], validation_alias="tools")  # a response echoes these two
    raw_tool_choice: object = Field("auto", validation_alias="tool_choice")

    @property
    def num_top_logprobs(self) -> int | None:
        wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if wanted else None

    @cached_property
    def tools_by_name(self) -> dict[str, _Tool]:
        tools = [*self.tools, *(tool for item in self.input for tool in item.tools)]
        leaves = [leaf for tool in tools for leaf in tool.leaves()]
        protocol.warn_of_hosted_tools(leaf.type for leaf in leaves if leaf.type not in _CLIENT_TOOLS)
        by_name: dict[str, _Tool] = {}
        for leaf in leaves:
            if leaf.type in _CLIENT_TOOLS and by_name.setdefault(leaf.flat_name, leaf) != leaf:
                raise HeadraceError(f"tools: two are named {leaf.flat_name!r}")
        return by_name

    def chat(self) -> Chat:
        messages = filter(None, map(_Item.message, self.input))
        tools, choice = [tool.definition() for tool in self.tools_by_name.values()], self.tool_choice
        return self._chat(
            conversation.merge_assistant_turns([Message("system", self.instructions), *messages]),
            ToolSet(tools, choice.mode, choice.allowed, self.parallel_tool_calls),
            self.text.format,
        )


@dataclass
class ResponsesWriter(PartWriter[ResponsesBody]):
    """Events share objects with the growing response, so each must be serialized before the next is made."""

    _items: list[Json] = field(default_factory=list)
    _content: Json | None = None  # the last item's, while it grows
    _outcome: Json = field(default_factory=_IN_PROGRESS.copy)
    _sequence_numbers: Iterator[int] = field(default_factory=itertools.count)

    def frame(self, event: Json) -> bytes:
        return super().frame(event | {"sequence_number": next(self._sequence_numbers)})

    def on_start(self) -> Iterator[Json]:
        yield self._response_event("created")
        yield self.keep_alive()

    def on_part(self, part: Text | Reasoning) -> Iterator[Json]:
        kind = "output_text" if isinstance(part, Text) else "reasoning_text"
        if self._content is None or self._content["type"] != kind:
            yield from self._open_content(kind)
        assert self._content is not None
        self._content["text"] += part.text
        logprobs = {"logprobs": self._pending_logprobs()} if isinstance(part, Text) else {}
        if logprobs:
            self._content["logprobs"] += logprobs["logprobs"]
        yield self._item_event(f"{kind}.delta", content_index=0, delta=part.text, **logprobs)

    def on_call_start(self, name: str, id: str) -> Iterator[Json]:
        prefix, kind = ("ctc_", "custom_tool_call") if self.is_custom(name) else ("fc_", "function_call")
        tool = self.body.tools_by_name.get(name)
        item = {"type": kind, "call_id": id, "name": tool.name if tool else name, _CALL_TEXT_KEYS[kind]: ""}
        return self._add_item(
            prefix, item | ({"namespace": tool.namespace} if tool and tool.namespace else {})
        )

    def on_call_delta(self, text: str) -> Iterator[Json]:
        item = self._items[-1]
        key = _CALL_TEXT_KEYS[item["type"]]
        item[key] += text
        yield self._item_event(f"{item['type']}_{key}.delta", delta=text)

    def on_call_end(self, call: ToolCall | None) -> Iterator[Json]:
        item = self._items[-1]
        key = _CALL_TEXT_KEYS[item["type"]]
        if call:
            yield self._item_event(f"{item['type']}_{key}.done", name=item["name"], **{key: item[key]})
            yield self._finish_item("completed")
        else:
            item["status"] = "incomplete"  # with no event, since Codex runs any call that is done

    def is_custom(self, name: str) -> bool:
        tool = self.body.tools_by_name.get(name)
        return tool is not None and tool.type == "custom"

    def on_finish(self, end: Finished) -> Iterator[Json]:
        status = "incomplete" if is_truncated(end) else "completed"
        yield from self._close_content(status)
        usage = {
            "input_tokens": len(self.prompt),
            "input_tokens_details": {"cached_tokens": end.cached, "cache_write_tokens": 0},
            "output_tokens": end.generated,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": len(self.prompt) + end.generated,
        }
        details = {"reason": "max_output_tokens"} if is_truncated(end) else None
        self._outcome.update(status=status, incomplete_details=details, usage=usage, timings=timings(end))
        yield self._response_event(status)

    def result(self) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self.engine.file.path.name,
            "output": self._items,
            "store": False,
            "tools": self.body.raw_tools,
            "tool_choice": self.body.raw_tool_choice,
            **self.body.model_dump(include=_ECHOED_FIELDS),
            **self._outcome,
        }

    def keep_alive(self) -> Json:
        return self._response_event("in_progress")

    def error_event(self, error: Exception) -> Json:
        message = error_details(error)["message"]
        self._outcome.update(status="failed", error={"code": "server_error", "message": message})
        return self._response_event("failed")

    def _open_content(self, kind: str) -> Iterator[Json]:
        content: Json = {"type": kind, "text": ""}
        if kind == "output_text":
            content |= {"annotations": [], "logprobs": []}
            yield from self._add_item("msg_", {"type": "message", "role": "assistant", "content": []})
        else:
            yield from self._add_item("rs_", {"type": "reasoning", "summary": [], "content": []})
        self._content = content
        self._items[-1]["content"].append(content)
        yield self._item_event("content_part.added", content_index=0, part=content)

    def _close_content(self, status: str = "completed") -> Iterator[Json]:
        if content := self._content:
            self._content = None
            final = {name: content[name] for name in ("text", "logprobs") if name in content}
            yield self._item_event(f"{content['type']}.done", content_index=0, **final)
            yield self._item_event("content_part.done", content_index=0, part=content)
            yield self._finish_item(status)

    def _add_item(self, id_prefix: str, item: Json) -> Iterator[Json]:
        yield from self._close_content()
        self._items.append({"id": id_prefix + random_id(), "status": "in_progress", **item})
        yield self._event("output_item.added", item=self._items[-1])

    def _finish_item(self, status: str) -> Json:
        self._items[-1]["status"] = status
        return self._event("output_item.done", item=self._items[-1])

    def _response_event(self, event: str) -> Json:
        return {"type": f"response.{event}", "response": self.result()}

    def _item_event(self, event: str, /, **fields: object) -> Json:
        return self._event(event, item_id=self._items[-1]["id"], **fields)

    def _event(self, event: str, /, **fields: object) -> Json:
        return {"type": f"response.{event}", "output_index": len(self._items) - 1, **fields}
