"""Builds grammars in llguidance's Lark syntax."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache

from headrace.text.chat_format.syntax import TAG_PREFIX
from headrace.text.schemas import ExpansionBudget, Schema

_TERMINAL = re.compile(rf"{TAG_PREFIX}|\w+|\W")
_ANYTHING = "/(?s:.*)/"
_COUNT = re.compile(r"\d\d\}")


class LarkBuilder:
    """Its methods return expressions, and collect the rules that those refer to."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self._control_ids = control_ids
        self._names: dict[str, str] = {}
        self._rules: list[str] = []
        self._split = cache(self._split_at_controls)
        self.budget = ExpansionBudget()

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, ""])

    def rule(self, key: str, body: Callable[[], str], head: str = "r{}") -> str:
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

    def literal(self, text: str) -> str:
        """Matches markup in small pieces: the lexer cannot backtrack from a literal to a prefix of it."""
        return self.rule(f"literal {text}", lambda: " ".join(self._terminals(text))) if text else ""

    def markup(self, text: str) -> str:
        """Matches `text` with or without each line break, in which the templates of one family differ."""
        parts = re.split(r"(\n\s*)", text)
        terms = [self._line_break(part) if at % 2 else self.literal(part) for at, part in enumerate(parts)]
        return self.named(" ".join(terms)) if text else ""

    def json(self, schema: Schema) -> str:
        body = f"%json {json.dumps(schema)}"
        return self.rule(body, lambda: body)

    def text_until(self, closing: str, patterns: Iterable[str] = (), without: Iterable[str] = ()) -> str:
        """Text that matches all `patterns` and contains none of `without`, followed by `closing`."""
        banned = [marker for marker in (closing.strip(), *without) if len(self._split(marker)) == 1]
        plain = self._split(closing)[0]
        terms = [_ANYTHING, *patterns]
        # Several negations exhaust the lexer, and so does one beside a long count. A counted text stops
        # instead at the first `closing` where it fits.
        lazy = plain == closing and any(map(_COUNT.search, terms))
        if banned and not lazy:
            terms.append(f"~({_ANYTHING} {either(map(quoted, banned))} {_ANYTHING})")
        # Plain bytes must be in the text's own lexeme, or it would run on into them.
        body = f"({' & '.join(terms)}) {quoted(plain)}"
        name = self.rule(body, lambda: body, "text{}[lazy]" if lazy else "TEXT{}")
        return f"{name} {self.literal(closing.removeprefix(plain))}"

    def _terminals(self, text: str) -> Iterator[str]:
        for at, part in enumerate(self._split(text)):
            yield from (
                [f"<[{self._control_ids[part]}]>"] if at % 2 else map(quoted, _TERMINAL.findall(part))
            )

    def _line_break(self, whitespace: str) -> str:
        return " ".join(f"{quoted(character)}?" for character in "\n" + whitespace)

    def _split_at_controls(self, text: str) -> list[str]:
        """Plain texts, with a control token's between each two."""
        controls = sorted((one for one in self._control_ids if one in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, controls))})", text) if controls else [text]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def optional(expression: str) -> str:
    return f"({expression})?" if expression.strip() else ""
