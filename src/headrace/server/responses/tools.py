"""This dialect's kinds of tool, as the flat list of functions that a model knows."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from collections.abc import Iterable, Iterator
from typing import Self

from pydantic import model_validator

from headrace.errors import HeadraceError
from headrace.server.chat.bodies import NameOrEmpty, Shape, Tools, warn_of_hosted
from headrace.server.chat.conversation import Choice, function_tool
from headrace.server.chat.custom_tools import custom_tool
from headrace.server.wire import Json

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
