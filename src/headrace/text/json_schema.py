"""Rewrites any JSON schema as one that llguidance compiles.

A keyword that cannot be enforced is dropped from the value that it describes, and from no other. Where a
schema leaves room, the result is as narrow as llama.cpp's: an object has only its listed properties, a tuple
has all of its items and no more, and a missing type follows from the keywords.
"""

import contextlib
import functools
import json
import re
import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal
from urllib.parse import unquote

from headrace.text.grammar_limits import GrammarError, measure_schema, walk_schema
from headrace.text.schemas import ExpansionBudget, Schema, as_list, as_schema, json_type

Simple = dict[str, Any] | Literal[False]  # False is the schema that no value fits
Term = dict[str, Any] | list[Any]  # a schema's own keywords, or the options of its `anyOf` or `oneOf`
Constraints = list[tuple[str, Any]]

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {
    "object": ("properties", "required", "additionalProperties", "patternProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "boolean": (),
    "null": (),
}
_SIZES = ("minProperties", "maxProperties")
_CONDITIONS = ("if", "dependentSchemas", "dependencies")  # not enforced, and may ask for further properties
_ENFORCED = {"type", "const", "enum", *_SIZES}.union(*_KEYWORDS.values())
_NO_VALUE: Term = []

_MOST_COUNTED = 100_000  # llguidance unrolls a count of items or members, so a larger one is not enforced
_LONGEST_PATTERN, _LONGEST_WITH_FLAGS = 65_536, 1000  # to fold the case of one class can take 20 ms
_FLAGS = re.compile(r"\(\?[A-Za-z-]")
_CLASS = re.compile(r"\\.|\[((?:\\.|[^\]\\])*+)\]?", re.DOTALL)
_ANCHORED = re.compile(r"\^(?:\\.|\[\^|[^\\^$])*+\$")
_UUID = re.compile(r"uuid[1-8]")


def enforceable(schema: Schema, budget: ExpansionBudget | None = None) -> dict[str, Any]:
    """Returns a schema in which `$ref` and `anyOf` stand alone, and every `$ref` is `#/$defs/NUMBER`.

    `allOf` remains only to give a string or number a keyword twice. Rewriting again changes no meaning.
    """
    measure_schema(schema)
    rewriter = _Rewriter(schema, budget or ExpansionBudget())
    try:
        root = rewriter.rewrite(rewriter.terms(schema))
    except RecursionError:
        raise GrammarError("the schema's references are nested too deeply") from None
    if root is False:
        raise GrammarError("no value fits the schema")
    return root | ({"$defs": rewriter.definitions} if rewriter.definitions else {})


class _Rewriter:
    """Rewrites a conjunction of terms at a time, so `allOf` and keywords beside a `$ref` are merged."""

    def __init__(self, root: Schema, budget: ExpansionBudget) -> None:
        self._root, self._budget = root, budget
        self._numbers: dict[tuple[int, ...], str] = {}  # of definitions, by the `id`s of their terms
        self._references = 0  # followed so far
        self.definitions: dict[str, Simple] = {}

    def terms(self, *schemas: object) -> list[Term]:
        """What a value must fit to fit all of `schemas`, with `$ref` and `allOf` followed."""
        terms: list[Term] = []
        pending, seen = list(reversed(schemas)), set()
        while pending:
            schema = pending.pop()
            self._budget.spend()
            if schema is False:
                return [_NO_VALUE]
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            terms += [schema] if _ENFORCED & schema.keys() else []
            terms += [schema[key] for key in ("anyOf", "oneOf") if as_list(schema.get(key))]
            pending += reversed(as_list(schema.get("allOf")))
            if "$ref" in schema:
                self._references += 1
                pending.append(self._resolve(schema["$ref"]))
        return terms

    def rewrite(self, terms: list[Term]) -> Simple:
        self._budget.spend(len(terms))
        for choice in terms:
            if isinstance(choice, list):
                others = [term for term in terms if term is not choice]
                return _any_of([self._child([option], others) for option in choice])
        parts = [term for term in terms if isinstance(term, dict)]
        kinds = _declared_types(parts)
        if (values := self._listed_values(parts)) is not None:
            fitting = [value for value in values if kinds is None or _has_type(value, kinds)]
            if not fitting and all("enum" in part or "const" in part for part in parts if "type" in part):
                fitting = values  # as in llama.cpp, they win over a type that contradicts them all
            keywords = (*_KEYWORDS["string"], *_BOUNDS)
            return bool(fitting) and self._fit({"enum": fitting}, _constraints(parts, keywords))
        if kinds is not None:
            return _any_of([self._typed(kind, parts) for kind in kinds])
        for kind in ("object", "array", "string", "number"):
            if _constraints(parts, _KEYWORDS[kind]) and (typed := self._typed(kind, parts)) != {"type": kind}:
                return typed
        return {}

    def _child(self, schemas: Sequence[object], others: Sequence[Term] = ()) -> Simple:
        """Rewrites a part of a schema. One that a `$ref` leads to is defined once, so it may be recursive."""
        before = self._references
        terms = list({id(term): term for term in (*others, *self.terms(*schemas))}.values())
        if self._references == before:
            return self.rewrite(terms)
        self._budget.spend(len(terms))
        if (key := tuple(map(id, terms))) not in self._numbers:
            number = self._numbers[key] = str(len(self._numbers))
            self.definitions[number] = self.rewrite(terms)
        number = self._numbers[key]
        return self.definitions.get(number) is not False and {"$ref": f"#/$defs/{number}"}

    def _listed_values(self, parts: list[dict[str, Any]]) -> list[Any] | None:
        listings = [[part["const"]] for part in parts if "const" in part]
        listings += [part["enum"] for part in parts if as_list(part.get("enum"))]
        if not listings:
            return None
        first, *others = ({self._text(value): value for value in listing} for listing in listings)
        return [value for text, value in first.items() if all(text in other for other in others)]

    def _text(self, value: object) -> str:
        """Returns `value` as JSON, and pays for it: alternatives can repeat a long one many times."""
        text = json.dumps(value, sort_keys=True)
        self._budget.spend(size=len(text))
        return text

    def _typed(self, kind: str, parts: list[dict[str, Any]]) -> Simple:
        if kind == "object":
            return self._object(parts)
        if kind == "array":
            return self._array(parts)
        return self._fit({"type": kind}, _constraints(parts, _KEYWORDS[kind]))

    def _object(self, parts: list[dict[str, Any]]) -> Simple:
        listings = [as_schema(part.get("properties")) for part in parts]
        required = [name for part in parts for name in as_list(part.get("required"))]
        needed = dict.fromkeys(name for name in required if isinstance(name, str))
        patterns = {
            key: one for part in parts for key, one in as_schema(part.get("patternProperties")).items()
        }
        extras = [part["additionalProperties"] for part in parts if "additionalProperties" in part]

        properties: dict[str, Simple] = {}
        names = [*(name for listing in listings for name in listing), *needed]
        self._budget.spend(len(parts) * (len(names) + len(required)))
        self._budget.spend(size=sum(map(len, [*names, *patterns])))
        for name in dict.fromkeys(names):
            schemas = [listing[name] for listing in listings if name in listing]
            for part, listing in zip(parts, listings, strict=True):
                extra = part.get("additionalProperties")
                if name not in listing and not patterns and (extra or name not in needed):
                    schemas.append(extra)
            properties[name] = self._child(schemas)
        if any(properties[name] is False for name in needed):
            return False

        result: dict[str, Any] = {"type": "object"}
        if properties or _constraints(parts, ["properties"]):
            result["properties"] = properties
            is_open = _constraints(parts, _CONDITIONS) or not _constraints(parts, ["properties"])
            extras = extras or [bool(is_open)]
        if needed:
            result["required"] = list(needed)
        if patterns and _is_cheap(patterns) and self._compiles(_hollow(result, patterns)):
            result["patternProperties"] = {key: self._child([one]) for key, one in patterns.items()}
        elif patterns:
            extras = [True]
        if extras:
            result["additionalProperties"] = self._child(extras)
        sizes = [(key, size) for key, size in _constraints(parts, _SIZES) if _is_count(size)]
        hollow = _hollow(result, result.get("patternProperties", {}))
        return result | {key: size for key, size in self._fit(hollow, sizes).items() if key in _SIZES}

    def _array(self, parts: list[dict[str, Any]]) -> Simple:
        tuples, rests = [], []
        for part in parts:
            items, prefix = part.get("items"), part.get("prefixItems")
            if isinstance(items, list):  # a tuple before the draft of 2020
                items, prefix = part.get("additionalItems"), items
            tuples.append(as_list(prefix))
            rests.append(prefix if items is None and isinstance(prefix, dict) else items)
        length = max(map(len, tuples))
        padded = [each + [rest] * (length - len(each)) for each, rest in zip(tuples, rests, strict=True)]
        prefix = [self._child(schemas) for schemas in zip(*padded, strict=True)]
        result: dict[str, Any] = {"type": "array"}
        if prefix:
            result["prefixItems"] = prefix
        if stated := [rest for rest in rests if rest is not None]:
            result["items"] = self._child(stated)
        least, most = (
            [count for _, count in _constraints(parts, [key]) if _is_count(count)]
            for key in ("minItems", "maxItems")
        )
        minimum = max(least, default=min([[*prefix, False].index(False), *most]))
        if prefix and not stated:
            most.append(max(minimum, len(prefix)))
        if least or minimum:
            result["minItems"] = minimum
        return result | ({"maxItems": min(most)} if most and min(most) >= minimum else {})

    def _fit(self, base: dict[str, Any], constraints: Constraints) -> dict[str, Any]:
        """Adds to `base` those of the constraints that llguidance can enforce, trying all at once first."""
        self._budget.spend(size=len(str(constraints)))
        constraints = [
            (key, _respell(key, value))
            for key, value in constraints
            if key != "pattern" or _is_cheap([value])
        ]
        if not constraints or self._compiles(_constrained(base, constraints)):
            return _constrained(base, constraints)
        kept: Constraints = []
        for constraint in constraints:
            kept += [constraint] if self._compiles(_constrained(base, [*kept, constraint])) else []
        return _constrained(base, kept)

    def _compiles(self, schema: Schema) -> bool:
        start = time.thread_time()
        compiles = _is_valid(json.dumps(schema))
        self._budget.spend_seconds(time.thread_time() - start)
        return compiles

    def _resolve(self, reference: object) -> object:
        name, _, pointer = unquote(str(reference)).partition("#")
        self._budget.spend(size=len(pointer))
        with contextlib.suppress(LookupError, TypeError, ValueError):
            if pointer and not pointer.startswith("/"):
                return self._named[f"#{pointer}"]
            target: Any = self._named[name] if name else self._root
            for step in pointer.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
            return target
        raise GrammarError(f"the schema does not contain the target of its $ref {str(reference)[:200]!r}")

    @functools.cached_property
    def _named(self) -> dict[str, Schema]:
        """The schemas that have an `$id` or an `$anchor`."""
        named: dict[str, Schema] = {}
        for schema, _ in walk_schema(self._root):
            for key, prefix in (("$id", ""), ("id", ""), ("$anchor", "#")):
                if isinstance(name := schema.get(key), str):
                    named[prefix + name.removesuffix("#")] = schema
        return named


@functools.lru_cache(maxsize=1024)
def _is_valid(schema: str) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: %json {schema}"))


def _declared_types(parts: list[dict[str, Any]]) -> list[str] | None:
    """The types that every part allows, or None if no part names any."""
    allowed = None
    for part in parts:
        if part.get("type") is None:
            continue
        kinds = as_list(part["type"]) or [part["type"]]
        for kind in kinds:
            if not isinstance(kind, str) or kind not in _KEYWORDS:
                raise GrammarError(f"the schema has the type {str(kind)[:200]!r}, which JSON Schema lacks")
        kinds = list(dict.fromkeys([*kinds, *["integer"] * ("number" in kinds)]))
        allowed = [kind for kind in kinds if allowed is None or kind in allowed]
    return allowed and [kind for kind in allowed if kind != "integer" or "number" not in allowed]


def _has_type(value: object, kinds: list[str]) -> bool:
    return json_type(value) in kinds or (json_type(value) == "integer" and "number" in kinds)


def _is_cheap(patterns: Iterable[object]) -> bool:
    """Whether regular expressions are short enough to be tried in this process."""
    text = "".join(map(str, patterns))
    return len(text) <= (_LONGEST_WITH_FLAGS if _FLAGS.search(text) else _LONGEST_PATTERN)


def _is_count(value: object) -> bool:
    return isinstance(value, int) and 0 <= value <= _MOST_COUNTED


def _constraints(parts: list[dict[str, Any]], keywords: Sequence[str]) -> Constraints:
    return [(key, part[key]) for part in parts for key in keywords if key in part]


def _constrained(base: dict[str, Any], constraints: Constraints) -> dict[str, Any]:
    schema = dict(base)
    for key, value in constraints:
        if schema.setdefault(key, value) != value:
            schema.setdefault("allOf", []).append({key: value})
    return schema


def _hollow(schema: dict[str, Any], patterns: Schema) -> dict[str, Any]:
    """An object's schema without those of its members, to try the keywords about its keys."""
    members = {name: member is not False for name, member in schema.get("properties", {}).items()}
    return schema | {
        "properties": members,
        "patternProperties": dict.fromkeys(patterns, True),
        "additionalProperties": schema.get("additionalProperties") is not False,
    }


def _respell(key: str, value: object) -> object:
    """Spells a format or a pattern as llguidance does. In its classes, `[`, `&` and `~` are syntax."""

    def escaped(match: re.Match[str]) -> str:
        inside = re.sub(r"(\\.)|[\[&~]", lambda one: one[1] or "\\" + one[0], match[1] or "")
        return f"[{inside}]" if match[1] and match[0].endswith("]") else match[0]

    if key == "pattern" and isinstance(value, str):
        if "|" in value and _ANCHORED.fullmatch(value):  # llama.cpp anchors every alternative
            value = f"^(?:{value[1:-1]})$"
        return _CLASS.sub(escaped, value)
    return "uuid" if key == "format" and _UUID.fullmatch(str(value)) else value


def _any_of(options: list[Simple]) -> Simple:
    possible = [option for option in options if option is not False]
    return {"anyOf": possible} if len(possible) > 1 else possible[0] if possible else False
