"""Rules for arguments that are not JSON, derived from a tool's schema."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from headrace.errors import HeadraceError
from headrace.text.chat_format.lark import LarkBuilder, either, optional, quoted
from headrace.text.chat_format.syntax import GEMMA_QUOTE, TaggedArguments
from headrace.text.chat_format.values import PYTHON_WORDS
from headrace.text.schemas import Schema, alternatives, as_list, properties

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_ANY_KEY = "/[A-Za-z0-9_$.-]+/"
_ANY_QUOTED_KEY = r"""/"[^"\\]*"|'[^'\\]*'/"""

Member = tuple[str, bool]  # its expression, and whether it is required


class _Rules(ABC):
    def __init__(self, lark: LarkBuilder, parameters: Schema) -> None:
        """`parameters` have been through `enforceable`."""
        self._lark, self._root = lark, parameters
        self._definitions = {"$defs": self._root["$defs"]} if "$defs" in self._root else {}

    @abstractmethod
    def arguments(self) -> str: ...

    def _options(self, schema: object) -> list[Schema]:
        """The schema's alternatives, each with a type."""
        options: list[Schema] = []
        for option in alternatives(schema, self._root, self._lark.budget):
            options += [option] if "type" in option else [{**option, "type": kind} for kind in _TYPES]
        if not options:
            raise HeadraceError("a tool's schema refers only to itself")
        return options

    def _properties(self, schema: Schema) -> list[tuple[str, object, bool]]:
        """Each property's key and schema, and whether it is required."""
        self._lark.budget.spend(len(properties(schema)))
        required = set(as_list(schema.get("required")))
        return [
            (key, value, key in required) for key, value in properties(schema).items() if value is not False
        ]

    def _json(self, schema: Schema) -> str:
        """JSON, or Python's word for a constant."""
        words = {"boolean": ["true", "false"], "null": ["null"]}.get(schema["type"])
        if words is None:
            return self._lark.json(
                {**self._definitions, **schema} if "$ref" in json.dumps(schema) else schema
            )
        if "const" in schema:
            words = [json.dumps(schema["const"])]
        python = [python for python, word in PYTHON_WORDS.items() if word in words]
        return self._lark.named(either(map(quoted, words + python)))


class TagRules(_Rules):
    def __init__(self, lark: LarkBuilder, parameters: Schema, tags: TaggedArguments) -> None:
        super().__init__(lark, parameters)
        self._tags = tags

    def arguments(self) -> str:
        return either(" ".join(self._members(variant)) for variant in self._options(self._root))

    def _members(self, variant: Schema) -> Iterator[str]:
        lark = self._lark
        for key, schema, required in self._properties(variant):
            value = lark.named(either(map(self._value, self._options(schema))))
            argument = lark.named(f"{lark.markup(chr(10) + self._tags.opening)} {quoted(key)} {value}")
            yield argument if required else f"{argument}?"

    def _value(self, option: Schema) -> str:
        lark, tags = self._lark, self._tags
        closing = tags.padding + tags.closing
        if option["type"] == "string":
            value = lark.text_until(closing, _string_patterns(option))
        else:
            value = f"{self._json(option)} {lark.literal(closing)}"
        middle = tags.middles.get(option["type"], tags.middles["number"])
        return f"{lark.markup(middle)} {lark.literal(tags.padding)} {value}"


class _RecursiveRules(_Rules):
    """A notation with its own form for strings, arrays and objects at every depth."""

    comma: ClassVar[str]
    braces: ClassVar[tuple[str, str]] = '"{"', '"}"'
    brackets: ClassVar[tuple[str, str]] = '"["', '"]"'

    def arguments(self) -> str:
        return self._value(self._root)

    @abstractmethod
    def _string(self, schema: Schema) -> str: ...

    @abstractmethod
    def _member(self, key: str | None, value: str) -> str:
        """`key` is None for any key."""

    def _item(self, value: str) -> str:
        return value

    def _value(self, schema: object) -> str:
        text = json.dumps(schema)
        key = json.dumps([text, self._definitions if "$ref" in text else None])
        return self._lark.rule(key, lambda: either(map(self._option, self._options(schema))))

    def _option(self, schema: Schema) -> str:
        match schema["type"], schema.get("const"):
            case "string", _:
                return self._string(schema)
            case "array", list(items):
                inner = f" {self.comma} ".join(self._item(self._value({"const": item})) for item in items)
            case "array", _:
                inner = self._items(schema)
            case "object", dict(members):
                listed = {key: {"const": value} for key, value in members.items()}
                inner = self._members({"properties": listed, "required": list(members)})
            case "object", _:
                inner = self._members(schema)
            case _:
                return self._json(schema)
        opening, closing = self.brackets if schema["type"] == "array" else self.braces
        return f"{opening} {inner} {closing}"

    def _items(self, schema: Schema) -> str:
        minimum, maximum = schema.get("minItems", 0), schema.get("maxItems")
        prefix = as_list(schema.get("prefixItems"))[:maximum]
        prefix = prefix[: [*prefix, False].index(False)]
        rest = ""
        if schema.get("items") is not False and maximum != len(prefix):
            item = self._item(self._value(schema.get("items")))
            rest = self._repeated(item, minimum - len(prefix), maximum and maximum - len(prefix))
        tail = [self._item(self._value(one)) for one in prefix] + [rest] * bool(rest)
        expression = ""
        for at in reversed(range(len(tail))):
            expression = f"{self.comma if at else ''} {tail[at]} {expression}"
            expression = expression if at < minimum else self._lark.named(optional(expression))
        return expression

    def _repeated(self, item: str, minimum: int, maximum: int | None) -> str:
        """At least one."""
        counts = f"{{{max(minimum - 1, 0)},{maximum - 1 if maximum else ''}}}"
        return item if maximum == 1 else f"{item} ({self.comma} {item}){counts}"

    def _members(self, schema: Schema) -> str:
        members = [
            (self._member(key, self._value(value)), needed) for key, value, needed in self._properties(schema)
        ]
        if not members and (extra := schema.get("additionalProperties")) is not False:
            member = self._member(None, self._value(extra))
            return member and optional(self._repeated(member, 0, None))
        return self._in_order(members)

    def _in_order(self, members: list[Member]) -> str:
        """Each rule is for one or more of the members from some place on."""
        rest, needed = "", False
        for member, required in reversed(members):
            more = f"({self.comma} {rest}){'' if needed else '?'}" if rest else ""
            rest = self._lark.named(f"{member} {more}" + (f" | {rest}" if rest and not required else ""))
            needed |= required
        return rest if needed else optional(rest)


class GemmaRules(_RecursiveRules):
    comma = '","'

    def _string(self, schema: Schema) -> str:
        text = self._lark.text_until(GEMMA_QUOTE, _string_patterns(schema))
        return f"{self._lark.literal(GEMMA_QUOTE)} {text}"

    def _member(self, key: str | None, value: str) -> str:
        return f'{_ANY_KEY} ":" {value}' if key is None else f"{quoted(key + ':')} {value}"

    def _properties(self, schema: Schema) -> list[tuple[str, object, bool]]:
        return sorted(super()._properties(schema), key=lambda one: one[0].lower())  # as the template does


class PythonRules(_RecursiveRules):
    comma = "/, ?/"

    def arguments(self) -> str:
        def keywords(variant: Schema) -> str:
            members = self._properties(variant)
            return self._in_order(
                [(f"{quoted(key + '=')} {self._value(one)}", needed) for key, one, needed in members]
            )

        return either(f'"(" {keywords(variant)} ")"' for variant in self._options(self._root))

    def _string(self, schema: Schema) -> str:
        """In single quotes, limits would count an escape's characters, so a string with limits has none."""
        patterns = list(_string_patterns(schema))
        terms = [r"/[^'\\]*/", *patterns] if patterns else [r"""/([^'\\]|\\[\\'"nrt])*/"""]
        body = " ".join([quoted("'"), f"({' & '.join(terms)})", quoted("'")])
        return either([self._lark.rule(body, lambda: body, "TEXT{}"), self._json(schema)])

    def _member(self, key: str | None, value: str) -> str:
        name = _ANY_QUOTED_KEY if key is None else either([quoted(quoted(key)), quoted(repr(key))])
        return f"{name} /: ?/ {value}"


class NestedRules(_RecursiveRules):
    comma, braces, brackets = "", ("", ""), ("", "")

    def __init__(self, lark: LarkBuilder, parameters: Schema, prefix: str) -> None:
        super().__init__(lark, parameters)
        self._prefix = prefix

    def _option(self, schema: Schema) -> str:
        """Includes the prefix of the closing tag, which a string's own rule must."""
        expression = super()._option(schema)
        if schema["type"] == "string":
            return expression
        return f"{expression} {self._lark.literal(self._prefix)}"

    def arguments(self) -> str:
        return either(map(self._members, self._options(self._root)))

    def _string(self, schema: Schema) -> str:
        return self._lark.text_until(self._prefix, _string_patterns(schema))

    def _member(self, key: str | None, value: str) -> str:
        """No rule can repeat an unknown key in the closing tag, so an object has only its listed ones."""
        if key is None:
            return ""
        return f"{self._lark.literal(self._prefix)} {quoted(f'<{key}>')} {value} {quoted(f'</{key}>')}"

    def _item(self, value: str) -> str:
        return self._member("item", value)


def _string_patterns(schema: Schema) -> Iterator[str]:
    if "const" in schema:
        yield quoted(schema["const"])
    if "minLength" in schema or "maxLength" in schema:
        yield f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    if pattern := schema.get("pattern"):
        # llguidance matches whole texts, and a schema's pattern matches anywhere but for its anchors.
        escaped = re.sub(r"\\.|/", lambda match: r"\/" if match[0] == "/" else match[0], pattern)
        head = escaped[1:] if escaped.startswith("^") else f"(?s:.*){escaped}"
        whole = head[:-1] if re.search(r"(?<!\\)\$\Z", head) else f"{head}(?s:.*)"
        yield f"/{whole}/"
