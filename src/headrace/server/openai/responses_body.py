"""The body of a request to /v1/responses."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import logging
import re
import reprlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic_core
from pydantic import AliasChoices, AliasPath, BeforeValidator, Field, ValidationInfo, model_validator

from headrace import limits
from headrace.errors import HeadraceError
from headrace.server.chat import conversation, protocol
from headrace.server.chat.conversation import Chat, Effort, Message, ToolMode, ToolSet
from headrace.server.chat.images import as_parts
from headrace.server.chat.protocol import Content, Messages, NameOrEmpty, Nested, Tools, shorthand
from headrace.server.json_io import Items, Json, JsonBudget, without_nulls
from headrace.server.openai.response_store import ResponseStore
from headrace.text.parts import ToolCall

_log = logging.getLogger(__name__)

_CLIENT_TOOLS = ("function", "custom")  # the others run at the vendor
_VENDOR_ITEMS = re.compile(r"(?!function_|custom_tool_)\w+_call(_output)?|mcp_\w+|\w*compaction\w*")

# What a response repeats of its request, and says of a field that was not given.
_ECHOED: Json = {
    **dict.fromkeys(("conversation", "max_output_tokens", "max_tool_calls", "previous_response_id", "user")),
    **dict.fromkeys(
        ("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier")
    ),
    "background": False,
    "reasoning": {"effort": None, "summary": None},
    "service_tier": "default",
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
_ECHOED_AS_READ = {"metadata", "parallel_tool_calls", "store", "temperature", "top_logprobs", "top_p"}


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
    status: str = ""
    effort: Effort | None = Field(
        None, validation_alias=AliasChoices(AliasPath("reasoning", "effort"), "effort")
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_vendor_fields(cls, given: Any) -> Any:
        """Those of an item that is skipped may have other types."""
        match given:
            case {"type": str(kind)} if _VENDOR_ITEMS.fullmatch(kind):
                return {"type": kind}
        return given

    def message(self) -> Message | None:
        match self.type:
            case "message":
                if not self.role:
                    raise HeadraceError("input: a message needs a role")
                return Message("system" if self.role == "developer" else self.role, self.content)
            case "agent_message":  # from another of Codex's agents
                return Message("user", self.content)
            case "reasoning":
                reasoning = self.content or self.summary
                return Message("assistant", reasoning=reasoning) if reasoning else None
            case "function_call" | "custom_tool_call" if self.status == "incomplete":
                return None  # what the model wrote of it follows as text
            case "function_call" | "custom_tool_call":
                if not self.name:
                    raise HeadraceError(f"input: a {self.type} needs a name")
                arguments = self.arguments if self.type == "function_call" else {"input": self.input}
                call = ToolCall(_flat_name(self.namespace, self.name), arguments, self.call_id)
                return Message("assistant", calls=(call,))
            case "function_call_output" | "custom_tool_call_output":
                return Message("tool", self.output, call_id=self.call_id)
            case "additional_tools" | "tool_search_output" | "configuration_update":
                return None
            case kind if _VENDOR_ITEMS.fullmatch(kind):
                return None
        raise HeadraceError(f"input: an item of type {self.type!r} is not supported")


class _Text(Nested):
    format: protocol.OutputFormat = protocol.OutputFormat()


def _is_reference(item: object) -> bool:
    """The type of an `item_reference` may be left out, like that of a message."""
    if not isinstance(item, dict):
        return False
    return item.get("type") == "item_reference" or (
        "id" in item and not (item.get("type") or item.get("role"))
    )


def _limit_entries(metadata: object) -> object:
    if isinstance(metadata, dict):
        limits.check("metadata", len(metadata), limits.METADATA_ENTRIES, "entries")
    return metadata


class ResponsesBody(protocol.ChatBody):
    unsupported: ClassVar = {
        "background": "stream the response instead",
        "conversation": "send previous_response_id, or the whole conversation as input",
        "prompt": "send its text as instructions",
    }
    responses: ClassVar[ResponseStore]  # each server sets its own, on a subclass

    input: Messages[_Item]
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
    store: bool = True
    given: Json  # the fields to echo, as they came

    @model_validator(mode="before")
    @classmethod
    def _resolve(cls, given: Json, info: ValidationInfo) -> Json:
        """Puts stored items in place of the references to them. They count towards the request's limits."""
        budget: JsonBudget = info.context or JsonBudget()
        size = limits.Budget(limits.BODY_BYTES, "bytes of stored items")

        def load(field: str, id: object) -> Any:
            size.spend(field, len(data := cls.responses.get(field, id)))
            return budget.parse_string(field, data.decode())

        def resolve(items: list[Any]) -> Iterator[object]:
            if previous := given.get("previous_response_id"):
                yield from load("previous_response_id", previous)
            for item in items:
                yield from load("item_reference", item.get("id")) if _is_reference(item) else [item]

        items = given.get("input", [] if given.get("previous_response_id") else None)
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        resolved = {"input": list(resolve(items))} if isinstance(items, list) else {}
        return given | resolved | {"given": {name: given[name] for name in _ECHOED if name in given}}

    @cached_property
    def echo(self) -> Json:
        """The fields that a response repeats."""
        fields = _ECHOED | self.given
        for name in ("reasoning", "text"):
            fields[name] = _ECHOED[name] | without_nulls(
                fields[name] if isinstance(fields[name], dict) else {}
            )
        return (
            fields
            | self.model_dump(include=_ECHOED_AS_READ)
            | {"instructions": as_parts(self.instructions) or None}
        )

    def remember(self, response_id: str, output: list[Json]) -> None:
        """Stores each item of a response, and the conversation that it ends, without `instructions`."""
        if not self.store:
            return
        # As they were read, so that an image takes no room unless the model sees it.
        said = [_Item.model_validate(item).model_dump(exclude_defaults=True) for item in output]
        asked = [item.model_dump(exclude_defaults=True) for item in self.input]
        self.responses.add(response_id, pydantic_core.to_json(asked + said))
        for item, stored in zip(output, said, strict=True):
            self.responses.add(item["id"], pydantic_core.to_json([stored]))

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
        if skipped := sorted({item.type for item in self.input if _VENDOR_ITEMS.fullmatch(item.type)}):
            _log.warning("Skipped input items that only the API's vendor can read: %s", reprlib.repr(skipped))
        messages = filter(None, map(_Item.message, self.input))
        updates = (item.effort for item in reversed(self.input) if item.type == "configuration_update")
        tools, choice = [tool.definition() for tool in self.tools_by_name.values()], self.tool_choice
        chat = self._chat(
            conversation.merge_assistant_turns([Message("system", self.instructions), *messages]),
            ToolSet(tools, choice.mode, choice.allowed, self.parallel_tool_calls),
            self.text.format,
        )
        return replace(chat, effort=next(filter(None, updates), chat.effort))
