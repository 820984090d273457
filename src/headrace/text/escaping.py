"""Keeps users' text from becoming special tokens on its way through a chat template.

`ESCAPE` goes inside each spelling of such a token, so that neither template nor tokenizer recognizes it.
The tokenizer removes it once it has found the template's own tokens. Other text is not touched.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

from headrace import limits
from headrace.errors import HeadraceError

ESCAPE = "\udfff"  # a lone surrogate, which valid text never holds

_LONGEST_MATCH = 48  # characters of a spelling. It bounds the pattern's nesting
_TAG = re.compile(r"[<\[](.+)[>\]]")
_TAG_NAME = re.compile(rf"[^>\]]{{1,{_LONGEST_MATCH}}}")
_ESCAPE_AS_ASCII = re.compile(r"(\\\\)|\\udfff(?<!\\ud[89ab]..\\udfff)")  # but not half of a pair


class Escaper:
    """Escapes `spellings`, and what a template could make into one.

    `cuts` are the first characters of what the template deletes from a text. `tag_names` become spellings
    if it puts brackets around them.
    """

    def __init__(
        self, spellings: Iterable[str], cuts: Iterable[str], tag_names: Collection[str] = ()
    ) -> None:
        self._spellings, self._tag_names = [spelling[:_LONGEST_MATCH] for spelling in spellings], tag_names
        # What follows a cut or the end of a text may complete a spelling.
        self._start = _starts(self._spellings, [r"\s*+\Z", *map(re.escape, cuts)])

    def finds(self, value: Any) -> bool:
        """Whether a string or key in a JSON value holds a whole spelling."""
        if isinstance(value, Mapping):
            return any(map(self.finds, [*value, *value.values()]))
        if isinstance(value, list | tuple):
            return any(map(self.finds, value))
        return isinstance(value, str) and bool(self._whole.search(value))

    @cached_property
    def _whole(self) -> re.Pattern[str]:
        return _starts(self._spellings, [])

    def __call__(self, value: Any) -> Any:
        """Returns a copy of a JSON value, with its strings and keys escaped."""
        if isinstance(value, str):
            limits.check("the prompt", len(value), limits.TEXT_CHARACTERS, "characters")
            check_unicode(value)
            escaped = value
            if (name := _TAG_NAME.match(value)) and name[0] in self._tag_names:
                escaped = name[0] + ESCAPE + value[name.end() :]
            escaped = self._start.sub(lambda start: start[0] + ESCAPE, escaped)
            return value if escaped == value else _Escaped(escaped)
        if isinstance(value, Mapping):
            return {self(key): self(member) for key, member in value.items()}
        return list(map(self, value)) if isinstance(value, list | tuple) else value


def tag_names(spellings: Iterable[str]) -> set[str]:
    """What stands between the brackets of each spelling that has them, with and without a leading slash."""
    insides = [tag[1] for tag in map(_TAG.fullmatch, spellings) if tag]
    return {*insides, *(inside.removeprefix("/") for inside in insides)}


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


def _starts(spellings: list[str], breaks: list[str]) -> re.Pattern[str]:
    """Matches the first character of a spelling that is whole, or is broken off by one of `breaks`.

    A word must be whole, since templates compare words.
    """
    starts = [
        f"{re.escape(first)}(?={_trie(rests, [] if first.isalnum() else breaks)})"
        for first, rests in _by_first_character(spellings)
    ]
    return re.compile("|".join(starts) or "(?!)")


def _by_first_character(texts: Iterable[str]) -> list[tuple[str, list[str]]]:
    groups = groupby(sorted(filter(None, texts)), lambda text: text[0])
    return [(first, [text[1:] for text in group]) for first, group in groups]


def _trie(texts: list[str], breaks: list[str]) -> str:
    """A pattern for any of `texts`, which stays quick among the thousands that some vocabularies reserve."""
    if "" in texts:
        return ""
    branches = [re.escape(first) + _trie(rests, breaks) for first, rests in _by_first_character(texts)]
    return "(?:" + "|".join(branches + breaks) + ")"
