"""Translates llama.cpp's GBNF to llguidance's Lark syntax.

GBNF has no lexer. llguidance's takes the longest match and never backtracks, so with a lexeme for
`[a-z]+`, `[a-z]+ "s"` could never end. Two divisions into lexemes are exact. A grammar without recursion or
tokens is a regular expression, and becomes one lexeme. In any other, each character is a lexeme.
"""

import graphlib
import json
import re
import sys
from collections.abc import Callable
from typing import NoReturn
from urllib.parse import quote, unquote_to_bytes

from headrace import limits
from headrace.text.grammar_limits import GrammarError, check_limit

_SYMBOL = re.compile(
    r"""(?P<space>\s+ | \#[^\r\n]*)
    | (?P<head>[\w-]++)[ \t]*::=
    | (?P<name>[\w-]+)
    | "(?P<literal>(?:\\.|[^"\\])*+)"
    | \[(?P<characters>(?:\\.|[^\]\\])*+)\]
    | (?P<ids>!?<\[\d{1,9}(?:[-,]\d{1,9})*+\]>)
    | (?P<token>!?<(?!\[)[^>]*+>)
    | (?P<repeat>[*+?] | \{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\})
    | (?P<any>\.) | (?P<open>\() | (?P<close>\)) | (?P<bar>\|)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|.)|."
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {character: character for character in '\\"[]-'}
_UNICODE = ((0, 0xD7FF), (0xE000, sys.maxunicode))  # without the surrogates
_NAMED_TOKEN = re.compile(r"^(r\d+: )<gbnf:(\^?)(\S+)>$", re.MULTILINE)

Rule = list[re.Match[str]]  # its symbols


def to_lark(text: str) -> str:
    """Tokens that are named by their text stay so, until `resolve_tokens` knows the vocabulary."""
    check_limit(len(text), limits.GRAMMAR_CHARACTERS, "characters")
    rules = _read_rules(text.removeprefix("\ufeff"))
    if missing := {"root"}.union(*map(_names, rules.values())) - rules.keys():
        raise GrammarError(f"the grammar is not valid GBNF: rule {min(missing)!r} not found")
    return _Translator(rules).source()


def resolve_tokens(grammar: str, find: Callable[[bytes], int | None]) -> str:
    def by_id(match: re.Match[str]) -> str:
        text = unquote_to_bytes(match[3])
        if (token := find(text)) is None:
            raise GrammarError(f"the grammar names {text.decode(errors='replace')}, which is not one token")
        return f"{match[1]}<[{match[2]}{token}]>"

    return _NAMED_TOKEN.sub(by_id, grammar)


def _read_rules(text: str) -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    rule: Rule | None = None
    position = count = 0
    while position < len(text):
        if not (symbol := _SYMBOL.match(text, position)):
            _refuse(text, position, "unexpected text")
        if symbol["head"]:
            rule = rules[symbol["head"]] = []  # as in llama.cpp, the last definition counts
        elif not symbol["space"]:
            if rule is None:
                _refuse(text, position, "expected a name and ::=")
            rule.append(symbol)
        position, count = symbol.end(), count + (not symbol["space"])
        check_limit(count, limits.GRAMMAR_SYMBOLS, "symbols")
    return rules


class _Translator:
    def __init__(self, rules: dict[str, Rule]) -> None:
        self._rules = rules
        self._prefix = "R" if _is_regular(rules) else "r"  # Lark's upper-case rules are parts of a lexeme
        self._names = {name: f"{self._prefix}{number}" for number, name in enumerate(rules)}
        self._helpers: dict[str, str] = {}  # the name of each added rule, by its body

    def source(self) -> str:
        lines = [f"{self._names[name]}: {self._body(rule)}" for name, rule in self._rules.items()]
        lines += [f"{name}: {body}" for body, name in self._helpers.items()]
        return "\n".join([f"start: {self._names['root']}", *lines, ""])

    def _body(self, rule: Rule) -> str:
        groups: list[list[list[str]]] = [[[]]]  # each open group's alternatives, each a list of items
        for symbol in rule:
            items = groups[-1][-1]
            match symbol.lastgroup:
                case "open":
                    groups.append([[]])
                case "bar":
                    groups[-1].append([])
                case "close" if len(groups) > 1:
                    group = self._helper(_join(groups.pop()))
                    groups[-1][-1].append(group)
                case "repeat" if items:
                    items[-1] = self._repeated(items[-1], symbol)
                case "close" | "repeat":
                    _refuse(symbol.string, symbol.start(), f"nothing comes before {symbol[0]}")
                case _:
                    items.append(self._atom(symbol))
        if len(groups) > 1:
            _refuse(symbol.string, symbol.end(), "expected )")
        return _join(groups[0])

    def _repeated(self, item: str, symbol: re.Match[str]) -> str:
        count = "".join(symbol[0].split())
        bounds = [int(number) for number in re.findall(r"\d+", count)]
        if bounds != sorted(bounds):
            _refuse(symbol.string, symbol.start(), "the counts are in the wrong order")
        if len(bounds) and bounds[-1] == 0 and not count.endswith(",}"):
            return '""'
        return (item if item.isalnum() else self._helper(item)) + count

    def _atom(self, symbol: re.Match[str]) -> str:
        negation = "^" * symbol[0].startswith("!")
        match symbol.lastgroup:
            case "name":
                return self._names[symbol["name"]]
            case "literal":
                spelled = re.findall(_CHARACTER, symbol["literal"], re.DOTALL)
                text = "".join(chr(min(_code(one, symbol), sys.maxunicode)) for one in spelled)
                lexemes = list(text) if self._prefix == "r" else [text]
                body = " ".join(json.dumps(lexeme, ensure_ascii=False) for lexeme in lexemes or [""])
                return self._helper(body) if len(lexemes) > 1 else body
            case "characters":
                return _character_class(symbol)
            case "ids":
                return f"<[{negation}{symbol[0].strip('!<[]>')}]>"
            case "token":
                return self._helper(f"<gbnf:{negation}{quote(symbol[0].lstrip('!'), errors='replace')}>")
        return "/(?s:.)/"

    def _helper(self, body: str) -> str:
        return self._helpers.setdefault(body, f"{self._prefix}{len(self._names) + len(self._helpers)}")


def _names(rule: Rule) -> set[str]:
    return {symbol["name"] for symbol in rule if symbol["name"]}


def _is_regular(rules: dict[str, Rule]) -> bool:
    try:
        graphlib.TopologicalSorter({name: _names(rule) for name, rule in rules.items()}).prepare()
    except graphlib.CycleError:
        return False
    return not any(symbol["ids"] or symbol["token"] for rule in rules.values() for symbol in rule)


def _join(alternatives: list[list[str]]) -> str:
    return " | ".join(" ".join(items) or '""' for items in alternatives)


def _character_class(symbol: re.Match[str]) -> str:
    listed, ranges = symbol["characters"].removeprefix("^"), ""
    for first, last in _RANGE.findall(listed):
        for lowest, highest in _UNICODE:
            low, high = max(_code(first, symbol), lowest), min(_code(last or first, symbol), highest)
            ranges += rf"\x{{{low:x}}}-\x{{{high:x}}}" * (low <= high)
    negation = "^" * (listed != symbol["characters"])
    return f"/[{negation}{ranges or '[a&&b]'}]/"  # an empty class can only be written as an intersection


def _code(spelled: str, symbol: re.Match[str]) -> int:
    """The code point of a character or an escape in `symbol`."""
    if len(spelled) > 2:
        return int(spelled[2:], 16)
    if len(spelled) == 2 and spelled[1] not in _ESCAPES:
        _refuse(symbol.string, symbol.start(), f"unknown escape {spelled}")
    return ord(_ESCAPES[spelled[1]] if len(spelled) == 2 else spelled)


def _refuse(text: str, position: int, reason: str) -> NoReturn:
    line = text.count("\n", 0, position) + 1
    raise GrammarError(f"the grammar is not valid GBNF: {reason} in line {line}, at {text[position:][:20]!r}")
