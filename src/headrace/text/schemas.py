"""Reads the types in a JSON schema, which a client sent and may be malformed."""

from collections.abc import Mapping, Sequence
from typing import Any

from headrace import limits

Schema = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]]

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def parameters_by_name(tools: Tools) -> dict[str, Schema]:
    return {tool["function"]["name"]: as_schema(tool["function"].get("parameters")) for tool in tools}


def as_schema(value: object) -> Schema:
    return value if isinstance(value, Mapping) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def properties(schema: Schema) -> Schema:
    return as_schema(schema.get("properties"))


def json_type(value: object) -> str:
    return _JSON_TYPES.get(type(value), "null")


class ExpansionBudget:
    """Limits the work of expanding one request's schemas. A step is about one small schema."""

    def __init__(self, field: str = "tools") -> None:
        self._field = field
        self._budget = limits.Budget(limits.TOOL_SCHEMA_STEPS, "steps to expand their schemas")

    def spend(self, count: int = 1, size: int = 0) -> None:
        """Spends `count` steps, each of which copies `size` characters or keys."""
        self._budget.spend(self._field, count * (1 + size // 64))

    def spend_seconds(self, seconds: float) -> None:
        """Spends CPU time, for work that cannot be counted. All the steps are worth one compilation."""
        self.spend(int(seconds / limits.COMPILE_SECONDS * limits.TOOL_SCHEMA_STEPS))


def check_expansion(tools: Mapping[str, Schema]) -> None:
    """Raises if finding the arguments' types, as the reply parser will, would exceed the budget."""
    budget = ExpansionBudget()
    for parameters in tools.values():
        for variant in alternatives(parameters, parameters, budget):
            for schema in properties(variant).values():
                alternatives(schema, parameters, budget)


def alternatives(schema: object, root: Schema, budget: ExpansionBudget | None = None) -> list[Schema]:
    """Flattens `schema` into alternatives of at most one type each, following references."""
    budget = budget or ExpansionBudget()
    found: list[Schema] = []
    pending, followed = [as_schema(schema)], set()
    while pending:
        current = pending.pop()
        budget.spend(size=len(current))
        if isinstance(reference := current.get("$ref"), str):
            if reference not in followed:
                budget.spend(size=len(reference))
                followed.add(reference)
                pending.append(_resolve(reference, root))
        elif key := next((key for key in ("anyOf", "oneOf", "allOf") if _is_choice(current, key)), None):
            budget.spend(len(current[key]), len(current))
            shared = {name: value for name, value in current.items() if name != key}
            pending += [{**shared, **as_schema(option)} for option in current[key]]
        elif "const" in current or as_list(current.get("enum")):
            values = [current["const"]] if "const" in current else current["enum"]
            budget.spend(len(values))
            found += [{"type": json_type(value), "const": value} for value in values]
        elif types := as_list(current.get("type")):
            budget.spend(len(types), len(current))
            found += [{**current, "type": kind} for kind in types]
        else:
            found.append(current)
    return found


def _is_choice(schema: Schema, key: str) -> bool:
    count = len(as_list(schema.get(key)))
    return count == 1 if key == "allOf" else count > 0


def _resolve(reference: str, root: Schema) -> Schema:
    for key in reference.split("/")[1:]:
        root = as_schema(root.get(key.replace("~1", "/").replace("~0", "~")))
    return root
