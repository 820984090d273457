"""What a tool's JSON schema says of its arguments. Schemas come from clients, and may be anything."""

from collections.abc import Mapping, Sequence
from typing import Any

from headrace import limits

Schema = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]]

_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def parameters_by_name(tools: Tools) -> dict[str, Schema]:
    return {tool["function"]["name"]: as_schema(tool["function"].get("parameters")) for tool in tools}


def as_schema(value: object) -> Schema:
    return value if isinstance(value, Mapping) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def properties(schema: Schema) -> Schema:
    return as_schema(schema.get("properties"))


def kind_of(value: object) -> str:
    return _KINDS.get(type(value), "null")


class Expansion:
    """Counts the work of expanding one request's tool schemas. A step is about one small schema."""

    def __init__(self) -> None:
        self._budget = limits.Budget(limits.TOOL_SCHEMA_STEPS, "steps to expand their schemas")

    def step(self, count: int = 1, size: int = 0) -> None:
        """`count` steps, each of which copies `size` characters or keys."""
        self._budget.spend("tools", count * (1 + size // 64))


def check_expansion(tools: Mapping[str, Schema]) -> None:
    """Raises if finding the types of the arguments, as a reply's parser will, would pass the limit."""
    work = Expansion()
    for parameters in tools.values():
        for shape in alternatives(parameters, parameters, work):
            for schema in properties(shape).values():
                alternatives(schema, parameters, work)


def alternatives(schema: object, root: Schema, work: Expansion | None = None) -> list[Schema]:
    """`schema` as a choice among schemas of at most one type each, with references followed."""
    work = work or Expansion()
    found: list[Schema] = []
    pending, followed = [as_schema(schema)], set()
    while pending:
        one = pending.pop()
        work.step(size=len(one))
        if isinstance(reference := one.get("$ref"), str):
            if reference not in followed:
                work.step(size=len(reference))
                followed.add(reference)
                pending.append(_resolve(reference, root))
        elif key := next((key for key in ("anyOf", "oneOf", "allOf") if _is_choice(one, key)), None):
            work.step(len(one[key]), len(one))
            shared = {name: value for name, value in one.items() if name != key}
            pending += [{**shared, **as_schema(option)} for option in one[key]]
        elif "const" in one or as_list(one.get("enum")):
            values = [one["const"]] if "const" in one else one["enum"]
            work.step(len(values))
            found += [{"type": kind_of(value), "const": value} for value in values]
        elif types := as_list(one.get("type")):
            work.step(len(types), len(one))
            found += [{**one, "type": kind} for kind in types]
        else:
            found.append(one)
    return found


def _is_choice(schema: Schema, key: str) -> bool:
    count = len(as_list(schema.get(key)))
    return count == 1 if key == "allOf" else count > 0


def _resolve(reference: str, root: Schema) -> Schema:
    for step in reference.split("/")[1:]:
        root = as_schema(root.get(step.replace("~1", "/").replace("~0", "~")))
    return root
