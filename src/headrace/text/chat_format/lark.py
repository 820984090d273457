"""Builds grammars in llguidance's Lark syntax."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping

from headrace.errors import HeadraceError
from headrace.text.chat_format.schemas import ExpansionBudget, Schema
from headrace.text.chat_format.syntax import DSML, atoms

_ANYTHING = "/(?s:.*)/"
_COUNT = re.compile(r"\d\d\}")


class LarkBuilder:
    """Its methods return expressions, and collect the rules that those refer to."""

    def __init__(self, special: Collection[str]) -> None:
        self._special = special
        self._names: dict[str, str] = {}
        self._rules: list[str] = []
        self._roots: dict[int, tuple[Schema, int]] = {}  # by `id`, which holding the schema keeps unique
        self._root_numbers: dict[str, int] = {}
        self.budget = ExpansionBudget()

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, ""])

    def rule(self, key: str, body: Callable[[], str], head: str = "rule{}") -> str:
        """The name of the rule for `key`. It is named before its body is built, so it may be recursive."""
        self.budget.spend(size=len(key))
        if key not in self._names:
            head = head.format(len(self._names))
            self._names[key] = head.partition("[")[0]
            self._rules.append(f"{head}: {body()}")
        return self._names[key]

    def named(self, expression: str) -> str:
        """One symbol for `expression`, which keeps the grammar of hundreds of tools within its limits."""
        return self.rule(f"named {expression}", lambda: expression)

    def root_number(self, root: Schema) -> int:
        """Abbreviates a tool's whole schema in a rule's key. Equal schemas get the same number."""
        if id(root) not in self._roots:
            self._roots[id(root)] = root, self._root_numbers.setdefault(json.dumps(root), len(self._roots))
        return self._roots[id(root)][1]

    def literal(self, text: str) -> str:
        """Matches `text` atom by atom: the lexer cannot backtrack from a long literal to a prefix of it."""
        self.budget.spend(size=len(text))
        pieces = [atom for piece in re.split(f"({DSML})", text) for atom in atoms(piece)]
        return " ".join(self._token(atom) if atom in self._special else quoted(atom) for atom in pieces)

    def json(self, schema: Schema) -> str:
        body = f"%json {json.dumps(schema)}"
        return self.rule(body, lambda: body)

    def text_until(self, closing: str, patterns: Iterable[str] = (), without: Iterable[str] = ()) -> str:
        """Text that matches all `patterns` and contains none of `without`, followed by `closing`."""
        banned = [marker for marker in (closing.strip(), *without) if not self._token_suffix(marker)]
        token = self._token_suffix(closing.strip())
        terms = [_ANYTHING, *patterns]
        # Several negations exhaust the lexer, and so does one beside a long count. A counted text stops
        # instead at the first `closing` where it fits.
        lazy = not token and any(map(_COUNT.search, terms))
        if banned and not lazy:
            terms.append(f"~({_ANYTHING} {either(map(quoted, banned))} {_ANYTHING})")
        # Plain bytes must be in the text's own lexeme, or it would run on into them.
        body = f"({' & '.join(terms)}) {quoted(closing.removesuffix(token))}"
        name = self.rule(body, lambda: body, "text{}[lazy]" if lazy else "TEXT{}")
        return f"{name} {self.literal(token)}"

    def _token_suffix(self, marker: str) -> str:
        """The part of `marker` from its control token on, or "" if it has none."""
        if DSML in marker and DSML in self._special:
            return marker[marker.index(DSML) :]
        return marker if marker in self._special else ""

    def _token(self, text: str) -> str:
        if isinstance(self._special, Mapping):
            return f"<[{self._special[text]}]>"
        if not re.fullmatch(r"<.+>", text):
            raise HeadraceError(f"this reply cannot be forced: a grammar can name {text} only by its id")
        return text


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def optional(expression: str) -> str:
    return f"({expression})?" if expression.strip() else ""
