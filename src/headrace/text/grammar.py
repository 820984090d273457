"""Converts JSON schemas and GBNF to llguidance's Lark syntax, and limits a grammar's size and cost.

llguidance compiles by recursion, and a long chain of rules or of `$ref`s overflows its stack, which ends the
process. So a grammar is measured before llguidance sees it.
"""

import contextlib
import graphlib
import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from headrace import limits
from headrace.errors import HeadraceError
from headrace.sizes import format_size

# By default llguidance allows any amount of whitespace, which a model can go on generating without end.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_SPACING_OPTIONS = {*_ONE_LINE, "whitespace_pattern"}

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
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|.)")


class GrammarError(HeadraceError):
    """A grammar that cannot be compiled, or cannot be followed any further."""


def json_expression(schema: Mapping[str, object]) -> str:
    """A Lark expression for one line of JSON that matches `schema`."""
    _measure_schema(schema)
    options = {name: value for name, value in _options(schema).items() if name not in _SPACING_OPTIONS}
    return "%json " + json.dumps({**schema, "x-guidance": options | _ONE_LINE}, ensure_ascii=False)


def from_json_schema(schema: Mapping[str, object]) -> str:
    return f"start: {json_expression(schema)}"


def from_gbnf(text: str) -> str:
    """Converts GBNF to Lark. As in llama-server, text that begins with `%llguidance` is Lark already."""
    if text.lstrip().startswith("%llguidance"):
        return text
    from llguidance.gbnf_to_lark import gbnf_to_lark

    _check_limit(len(text), limits.GBNF_CHARACTERS, "characters of GBNF")
    _check_limit(text.count("::="), limits.GBNF_RULES, "rules of GBNF")
    try:
        return gbnf_to_lark(_GBNF_ESCAPE.sub(_unescape, text))
    except RecursionError:
        raise GrammarError("the grammar is nested too deeply") from None
    except Exception as error:  # the converter raises no narrower kind
        raise GrammarError(f"the grammar is not valid GBNF: {error}") from None


@dataclass
class _Rule:
    names: set[str] = field(default_factory=set)
    symbols: int = 0
    depth: int = 1  # of its own brackets and schemas


def enforce_limits(grammar: str) -> str:
    """Raises past a limit. Returns `grammar` with each `%json` kept to one line, unless it sets spacing."""
    _check_limit(len(grammar), limits.GRAMMAR_CHARACTERS, "characters")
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
            objects, depth = _measure_schema(schema)
            symbols += objects
            rule.depth = max(rule.depth, brackets + depth)
            if _SPACING_OPTIONS.isdisjoint(_options(schema)):
                pieces += grammar[copied : lexeme.start()], json_expression(schema)
                copied = position
        scoped |= kind == "sublanguage"
        brackets = max(0, brackets + (kind == "open") - (kind == "close"))
        rule.depth = max(rule.depth, 1 + brackets)
        rule.symbols += 1
        symbols += 1
        _check_limit(rule.symbols, limits.RULE_SYMBOLS, "symbols in one rule")
        _check_limit(symbols, limits.GRAMMAR_SYMBOLS, "symbols")

    # Inside `%lark` a name means another rule, so chains cannot be traced.
    _check_limit(
        symbols if scoped else _longest_chain(rules), limits.GRAMMAR_DEPTH, "levels of rules and references"
    )
    return "".join(pieces) + grammar[copied:]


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


def _read_schema(grammar: str, start: int) -> tuple[dict[str, object], int]:
    """The schema at `start`, and where it ends."""
    try:
        schema, end = json.JSONDecoder().raw_decode(grammar, start)
    except (ValueError, RecursionError) as error:
        raise GrammarError(f"the grammar's %json is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise GrammarError("the grammar's %json must be followed by an object")
    return schema, end


def _measure_schema(schema: Mapping[str, object]) -> tuple[int, int]:
    """Checks a schema's limits. Returns its object count, and its depth if all `$ref`s were one chain."""
    objects = deepest = fields = 0
    references: dict[tuple[int, str], int] = {}  # the same text names another target under each `$id`
    pending: list[tuple[object, int, int]] = [(schema, 1, 0)]
    while pending:
        value, nesting, scope = pending.pop()
        _check_limit(nesting, limits.SCHEMA_NESTING, "levels of nesting in a schema")
        deepest = max(deepest, nesting)
        if isinstance(value, Mapping):
            objects += 1
            _check_limit(objects, limits.GRAMMAR_SYMBOLS, "symbols")
            _check_limit(len(value), limits.SCHEMA_MEMBERS, "members in one object of a schema")
            listings = map(value.get, ("properties", "required", "prefixItems", "items"))
            fields += sum(len(listing) for listing in listings if isinstance(listing, dict | list))
            _check_limit(fields, limits.SCHEMA_FIELDS, "properties, required names and items in one schema")
            if isinstance(patterns := value.get("patternProperties"), dict):
                _check_limit(
                    len(patterns), limits.SCHEMA_PATTERNS, "patternProperties in one object of a schema"
                )
            if isinstance(value.get("$id", value.get("id")), str):
                scope = objects
            if isinstance(target := value.get("$ref"), str):
                references[scope, target] = max(nesting, references.get((scope, target), 0))
            value = list(value.values())
        assert isinstance(value, list)
        pending += [(part, nesting + 1, scope) for part in value if isinstance(part, dict | list)]
    return objects, deepest + sum(references.values())


def _options(schema: Mapping[str, object]) -> dict[str, object]:
    options = schema.get("x-guidance", {})
    if not isinstance(options, dict):
        raise GrammarError("a schema's x-guidance must be an object")
    return options


def _unescape(escape: re.Match[str]) -> str:
    """Expands a Unicode escape: the converter drops its leading zeros, and Lark then cannot read it."""
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def _check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise GrammarError(f"the grammar has more than {limit:,} {what}")


# It exits normally whether or not the grammar is valid. The real compilation reports that.
_COMPILE_SCRIPT = """
import resource, sys
from llguidance import LLMatcher
grammar = LLMatcher.grammar_from_lark(sys.stdin.buffer.read().decode())
kinds = resource.RLIMIT_CORE, resource.RLIMIT_DATA, resource.RLIMIT_CPU
for kind, limit in zip(kinds, map(int, sys.argv[1:])):
    ceiling = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling),) * 2)
LLMatcher.validate_grammar(grammar)
"""


@lru_cache(maxsize=16)  # an agent sends the same one at every turn
def check_compile_cost(grammar: str) -> None:
    """Compiles `grammar` in a child process with limited memory and time, and raises if it is killed.

    llguidance does not limit all of its work: in a schema of 4 KB, `$ref`s can double it at each of 40
    levels. This process could neither stop that nor survive running out of memory.
    """
    memory, seconds = limits.COMPILE_BYTES, limits.COMPILE_SECONDS
    child = subprocess.run(
        [sys.executable, "-P", "-c", _COMPILE_SCRIPT, "0", str(memory), str(seconds)],
        input=enforce_limits(grammar).encode(errors="replace"),
        capture_output=True,
        start_new_session=True,  # so that Ctrl-C does not reach it
        check=False,
    )
    if child.returncode < 0:
        raise GrammarError(
            f"the grammar or schema takes more than the limit of {format_size(memory)} "
            f"or {seconds} s of CPU time to compile"
        )
    if child.returncode:
        raise RuntimeError(f"the grammar could not be checked: {child.stderr.decode(errors='replace')}")
