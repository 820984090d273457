"""Converts JSON schemas and GBNF to llguidance's Lark syntax, and limits the cost of compiling that."""

import json
import subprocess
import sys
from functools import lru_cache

from headrace import limits
from headrace.sizes import format_size
from headrace.text import gbnf
from headrace.text.grammar_limits import GrammarError, enforce_limits
from headrace.text.json_schema import enforceable
from headrace.text.schemas import ExpansionBudget, Schema

# By default llguidance allows any amount of whitespace, which a model can go on generating without end.
_ONE_LINE = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


def from_json_schema(schema: Schema) -> str:
    """A grammar for one line of JSON that fits `schema`."""
    return "start: %json " + json.dumps(
        {**schema, "x-guidance": _options(schema) | _ONE_LINE}, ensure_ascii=False
    )


def from_gbnf(text: str) -> str:
    """Converts GBNF to Lark. As in llama-server, text that begins with `%llguidance` is Lark already."""
    return text if text.lstrip().startswith("%llguidance") else gbnf.to_lark(text)


@lru_cache(maxsize=16)  # an agent sends the same one at every turn
def prepare(grammar: str) -> str:
    """Raises past a limit. Makes each `%json` enforceable, and one line unless it sets spacing."""
    budget = ExpansionBudget("schemas")

    def rewrite(schema: Schema) -> Schema:
        options = _options(schema)
        spacing = _ONE_LINE if _ONE_LINE.keys().isdisjoint(options) else {}
        return enforceable(schema, budget) | {"x-guidance": options | spacing}

    return enforce_limits(grammar, rewrite)


def _options(schema: Schema) -> dict[str, object]:
    options = schema.get("x-guidance", {})
    if not isinstance(options, dict):
        raise GrammarError("a schema's x-guidance must be an object")
    return options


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

    llguidance does not limit all of its work: a few kilobytes of counts or regular expressions can take
    gigabytes. This process could neither stop that nor survive running out of memory.
    """
    memory, seconds = limits.COMPILE_BYTES, limits.COMPILE_SECONDS
    child = subprocess.run(
        [sys.executable, "-P", "-c", _COMPILE_SCRIPT, "0", str(memory), str(seconds)],
        input=prepare(grammar).encode(errors="replace"),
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
