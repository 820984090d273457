"""Limits the size of a grammar in llguidance's Lark syntax.

llguidance compiles by recursion, and a long chain of rules or of `$ref`s overflows its stack, which ends the
process. So a grammar is measured before llguidance sees it.
"""

import contextlib
import graphlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from headrace import limits
from headrace.errors import HeadraceError
from headrace.text.schemas import Schema

_LEXEME = re.compile(
    r"""(?P<comment>(?:\#|//).*)
    | (?P<json>%json\s*)
    | (?P<sublanguage>%lark)
    | (?P<literal>"(?:\\.|[^"\\])*+"? | /(?:\\.|[^/\\])*+/? | <[^<>\s]++>)
    | (?P<name>[\w-]+)
    | (?P<open>[(\[]) | (?P<close>[)\]])
    | (?P<newline>[\r\n]\s*+(?!\|))""",
    re.VERBOSE,
)


class GrammarError(HeadraceError):
    """A grammar that cannot be compiled, or cannot be followed any further."""


@dataclass
class _Rule:
    names: set[str] = field(default_factory=set)
    symbols: int = 0
    depth: int = 1  # of its own brackets and schemas


def enforce_limits(grammar: str, rewrite: Callable[[Schema], Schema]) -> str:
    """Raises past a limit. Returns `grammar` with `rewrite` applied to each `%json`."""
    check_limit(len(grammar), limits.GRAMMAR_CHARACTERS, "characters")
    rules: defaultdict[str, _Rule] = defaultdict(_Rule)
    rule: _Rule | None = None
    pieces: list[str] = []
    position = copied = brackets = symbols = 0
    scoped = False
    while lexeme := _LEXEME.search(grammar, position):
        position, kind = lexeme.end(), lexeme.lastgroup
        if kind == "comment":
            continue
        if kind == "newline":
            rule = rule if brackets else None
            continue
        if rule is None:
            rule = rules[lexeme[0]]
        elif kind == "name":
            rule.names.add(lexeme[0])

        if kind == "json":
            schema, position = _read_schema(grammar, position)
            schema = rewrite(schema)
            symbols += measure_schema(schema)
            rule.depth = max(rule.depth, brackets + _schema_depth(schema))
            pieces += grammar[copied : lexeme.end()], json.dumps(schema, ensure_ascii=False)
            copied = position
        scoped |= kind == "sublanguage"
        brackets = max(0, brackets + (kind == "open") - (kind == "close"))
        rule.depth = max(rule.depth, 1 + brackets)
        rule.symbols += 1
        symbols += 1
        check_limit(rule.symbols, limits.RULE_SYMBOLS, "symbols in one rule")
        check_limit(symbols, limits.GRAMMAR_SYMBOLS, "symbols")

    # Inside `%lark` a name means another rule, so chains cannot be traced.
    depth = symbols if scoped else _longest_chain(rules)
    check_limit(depth, limits.GRAMMAR_DEPTH, "levels of rules and references")
    return "".join(pieces) + grammar[copied:]


def measure_schema(schema: Schema) -> int:
    """Raises past a limit on a schema's size. Returns how many objects it has."""
    objects = fields = 0
    for value, _ in walk_schema(schema):
        objects += 1
        check_limit(objects, limits.GRAMMAR_SYMBOLS, "symbols")
        check_limit(len(value), limits.SCHEMA_MEMBERS, "members in one object of a schema")
        listings = map(value.get, ("properties", "required", "prefixItems", "items"))
        fields += sum(len(listing) for listing in listings if isinstance(listing, dict | list))
        check_limit(fields, limits.SCHEMA_FIELDS, "properties, required names and items in one schema")
        if isinstance(patterns := value.get("patternProperties"), dict):
            check_limit(len(patterns), limits.SCHEMA_PATTERNS, "patternProperties in one object of a schema")
    return objects


def walk_schema(schema: object) -> Iterator[tuple[Schema, int]]:
    """Yields each JSON object in `schema`, and how deeply it is nested."""
    pending = [(schema, 1)]
    while pending:
        value, nesting = pending.pop()
        check_limit(nesting, limits.SCHEMA_NESTING, "levels of nesting in a schema")
        if isinstance(value, Mapping):
            yield value, nesting
            value = list(value.values())
        if isinstance(value, list):
            pending += [(part, nesting + 1) for part in value if isinstance(part, dict | list)]


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise GrammarError(f"the grammar has more than {limit:,} {what}")


def _schema_depth(schema: Schema) -> int:
    """An upper bound on the depth of a rewritten schema, whose definitions count as rules."""
    parts = {f"#/$defs/{name}": part for name, part in schema.get("$defs", {}).items()}
    rules = {name: _Rule() for name in ("#", *parts)}
    for name, part in (parts | {"#": {**schema, "$defs": None}}).items():
        for value, nesting in walk_schema(part):
            rules[name].depth = max(rules[name].depth, nesting + 2)  # llguidance adds a rule for a `$ref`
            rules[name].names.add(str(value.get("$ref")))
    return _longest_chain(rules)


def _longest_chain(rules: Mapping[str, _Rule]) -> int:
    """An upper bound on the depth of rules. Those that lead to a cycle count as if all on one chain."""
    uses = {name: rule.names & rules.keys() for name, rule in rules.items()}
    order = graphlib.TopologicalSorter(uses)
    with contextlib.suppress(graphlib.CycleError):
        order.prepare()
    heights: dict[str, int] = {}
    while ready := order.get_ready():
        for name in ready:
            heights[name] = rules[name].depth + max((heights[used] for used in uses[name]), default=0)
        order.done(*ready)
    cyclic = sum(rule.depth for name, rule in rules.items() if name not in heights)
    return cyclic + max(heights.values(), default=0)


def _read_schema(grammar: str, start: int) -> tuple[Schema, int]:
    """The schema at `start`, and where it ends."""
    try:
        schema, end = json.JSONDecoder().raw_decode(grammar, start)
    except (ValueError, RecursionError) as error:
        raise GrammarError(f"the grammar's %json is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise GrammarError("the grammar's %json must be followed by an object")
    return schema, end
