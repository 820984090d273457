"""Writing a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping

from headrace.errors import HeadraceError
from headrace.text.chat_format.schemas import Expansion, Schema
from headrace.text.chat_format.syntax import DSML, atoms

_ANYTHING = "/(?s:.*)/"
_COUNT = re.compile(r"\d\d\}")


class Lark:
    """Its methods give expressions, and keep the rules that those need."""

    def __init__(self, special: Collection[str]) -> None:
        self._special = special
        self._names: dict[str, str] = {}
        self._rules: list[str] = []
        self._roots: dict[int, tuple[Schema, int]] = {}  # by `id`, which holding the schema keeps unique
        self._root_numbers: dict[str, int] = {}
        self.work = Expansion()

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, ""])

    def rule(self, key: str, body: Callable[[], str], head: str = "rule{}") -> str:
        """One for each `key`. It is named before its body is made, so it may refer to itself."""
        self.work.step(size=len(key))
        if key not in self._names:
            head = head.format(len(self._names))
            self._names[key] = head.partition("[")[0]
            self._rules.append(f"{head}: {body()}")
        return self._names[key]

    def named(self, expression: str) -> str:
        """One symbol for `expression`, which keeps the grammar of hundreds of tools within its limits."""
        return self.rule(f"named {expression}", lambda: expression)

    def root_number(self, root: Schema) -> int:
        """Stands in a key for a tool's whole schema. Equal schemas get the same number."""
        if id(root) not in self._roots:
            self._roots[id(root)] = root, self._root_numbers.setdefault(json.dumps(root), len(self._roots))
        return self._roots[id(root)][1]

    def literal(self, text: str) -> str:
        """In atoms, since the lexer cannot go back from a long literal to a short one that it starts with."""
        self.work.step(size=len(text))
        pieces = [atom for piece in re.split(f"({DSML})", text) for atom in atoms(piece)]
        return " ".join(self._token(atom) if atom in self._special else quoted(atom) for atom in pieces)

    def json(self, schema: Schema) -> str:
        body = f"%json {json.dumps(schema)}"
        return self.rule(body, lambda: body)

    def text_through(self, closing: str, shapes: Iterable[str] = (), without: Iterable[str] = ()) -> str:
        """Text of all the regular `shapes` that holds none of `without`, and then `closing`."""
        banned = [marker for marker in (closing.strip(), *without) if not self._from_token(marker)]
        token = self._from_token(closing.strip())
        terms = [_ANYTHING, *shapes]
        # Several negations exhaust the lexer, and so does one beside a long count. A counted text stops
        # instead at the first `closing` where it fits.
        lazy = not token and any(map(_COUNT.search, terms))
        if banned and not lazy:
            terms.append(f"~({_ANYTHING} {either(map(quoted, banned))} {_ANYTHING})")
        # Plain bytes must be in the text's own lexeme, or it would run on into them.
        body = f"({' & '.join(terms)}) {quoted(closing.removesuffix(token))}"
        name = self.rule(body, lambda: body, "text{}[lazy]" if lazy else "TEXT{}")
        return f"{name} {self.literal(token)}"

    def _from_token(self, marker: str) -> str:
        """What there is of it from its control token on."""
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
