"""Guessing that a reply goes on as the text did where its latest tokens were last seen."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np

from headrace.spec_decode.policy import AcceptanceRates

KEY_LENGTHS = (2, 4, 8)
LONGEST_KEY = KEY_LENGTHS[-1]
PRIORS = (0.3, 0.5, 0.7, 0.85, 0.95)  # for matches of 2 tokens or more, 4, 8, 16 and 32
TABLE_SIZE, MULTIPLIER = 1 << 20, 0x9E3779B1
MOST_BEHIND = 256  # more tokens than these are quicker to index all at once


class NgramProposer:
    """One reply's index. A collision in its table, or a stale token, only makes for a worse guess."""

    def __init__(self, odds: AcceptanceRates) -> None:
        self._odds = odds
        self._tokens: list[int] = []
        self._cursor = self._matched = 0  # where the match goes on, and its length so far

    def follow(self, tokens: list[int], last: int) -> None:
        """The history is now `tokens`, and then `last`."""
        known = len(self._tokens) - LONGEST_KEY
        if not 0 <= known <= len(tokens) <= known + MOST_BEHIND:
            self._index(tokens)
            known = len(tokens)
        for token in (*tokens[known:], last):
            self._append(token)

    def offers(self) -> Iterator[tuple[int, float]]:
        """Guesses without end, each with its chance if those before it are right."""
        if self._matched:
            for ahead in count():
                place = self._cursor + ahead % (len(self._tokens) - self._cursor)
                yield self._tokens[place], self._odds[_kind(self._matched + ahead)]

    def _index(self, tokens: list[int]) -> None:
        self._tokens, self._matched = [-1] * LONGEST_KEY + tokens, 0
        padded, table = np.fromiter(self._tokens, np.int64), np.zeros(TABLE_SIZE, np.int32)
        places = np.arange(LONGEST_KEY, len(padded) + 1)
        for keys in _keys(padded[LONGEST_KEY - back :][: len(places)] for back in range(1, LONGEST_KEY + 1)):
            table[keys] = places
        self._table = table.data  # for the key of some tokens, the latest place that comes after them

    def _append(self, token: int) -> None:
        tokens = self._tokens
        if self._matched:
            self._odds.note(_kind(self._matched), right := tokens[self._cursor] == token)
            self._cursor, self._matched = self._cursor + 1, self._matched + 1 if right else 0
        tokens.append(token)
        for length, key in zip(KEY_LENGTHS, _keys(tokens[: -LONGEST_KEY - 1 : -1]), strict=True):
            place, self._table[key] = self._table[key], len(tokens)
            longer = self._matched < length <= place < len(tokens)
            if longer and tokens[place - length : place] == tokens[-length:]:
                self._cursor, self._matched = place, length


def _keys(latest_first: Iterable[Any]) -> Iterator[Any]:
    """Of the tokens before one place or, given arrays, before each of many."""
    key = 1
    for length, token in enumerate(latest_first, 1):
        key = (key + token) * MULTIPLIER & (TABLE_SIZE - 1)
        if length in KEY_LENGTHS:
            yield key


def _kind(matched: int) -> int:
    return min(matched.bit_length() - 2, len(PRIORS) - 1)
