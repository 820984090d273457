"""Keeps users' text from becoming special tokens on its way through a chat template.

`ESCAPE` goes inside each spelling of such a token, so that neither template nor tokenizer recognizes it.
The tokenizer removes it once it has found the template's own tokens. Other text is not touched.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from headrace import limits
from headrace.errors import HeadraceError

ESCAPE = "\udfff"  # a lone surrogate, which valid text never holds

_LONGEST_MATCH = 48  # characters of a spelling. It bounds the pattern's nesting
_ESCAPE_AS_ASCII = re.compile(r"(\\\\)|\\udfff(?<!\\ud[89ab]..\\udfff)")  # but not half of a pair


class Escaper:
    def __init__(self, spellings: Iterable[str]) -> None:
        # The end of a text may begin a spelling that the next one completes. Words are let off, since
        # templates compare them.
        starts = [
            f"{re.escape(first)}(?={_trie(rests, or_end=not first.isalnum())})"
            for first, rests in _by_first_character(spelling[:_LONGEST_MATCH] for spelling in spellings)
        ]
        self._start = re.compile("|".join(starts) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """Returns a copy of a JSON value, with its strings and keys escaped."""
        if isinstance(value, str):
            limits.check("the prompt", len(value), limits.TEXT_CHARACTERS, "characters")
            check_unicode(value)
            escaped, count = self._start.subn(lambda start: start[0] + ESCAPE, value)
            return _Escaped(escaped) if count else value
        if isinstance(value, Mapping):
            return {self(key): self(member) for key, member in value.items()}
        return list(map(self, value)) if isinstance(value, list | tuple) else value


def unescape(text: str) -> str:
    return text.replace(ESCAPE, "")


def keep_escapes(literal: str) -> str:
    """Restores `ESCAPE` where a JSON or Python literal has spelled it out in ASCII."""
    return _ESCAPE_AS_ASCII.sub(lambda found: found[1] or ESCAPE, literal)


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise HeadraceError(
            f"the text is not valid Unicode: character {error.start} is a lone surrogate, "
            f"U+{ord(text[error.start]):04X}"
        ) from None


class _Escaped(str):
    """Stays escaped when a template prints the list or dict that holds it."""

    def __repr__(self) -> str:
        return keep_escapes(super().__repr__())


def _by_first_character(texts: Iterable[str]) -> list[tuple[str, list[str]]]:
    groups = groupby(sorted(filter(None, texts)), lambda text: text[0])
    return [(first, [text[1:] for text in group]) for first, group in groups]


def _trie(texts: list[str], or_end: bool) -> str:
    """A pattern for any of `texts`, which stays quick among the thousands that some vocabularies reserve."""
    if "" in texts:
        return ""
    branches = [re.escape(first) + _trie(rests, or_end) for first, rests in _by_first_character(texts)]
    return "(?:" + "|".join([*branches, r"\s*+\Z"] if or_end else branches) + ")"
