"""Prompt lookup: drafts the tokens that followed the previous occurrence of the latest n-gram."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np

from headrace.spec_decode.policy import AcceptanceRates

NGRAM_SIZES = (2, 4, 8)
MAX_NGRAM = NGRAM_SIZES[-1]
NGRAM_PRIORS = (0.3, 0.5, 0.7, 0.85, 0.95)  # acceptance rates after matches of at least 2, 4, 8, 16 and 32
TABLE_SIZE, HASH_MULTIPLIER = 1 << 20, 0x9E3779B1
MAX_INCREMENTAL = 256  # with more new tokens than this, rebuilding the table is quicker


class NgramProposer:
    """A hash table of one request's n-grams. A collision or a stale entry only makes a draft worse."""

    def __init__(self, rates: AcceptanceRates) -> None:
        self._rates = rates
        self._tokens: list[int] = []
        self._cursor = self._matched = 0  # the position after the current match, and its length

    def update(self, tokens: list[int], last: int) -> None:
        """Sets the history to `tokens` followed by `last`."""
        known = len(self._tokens) - MAX_NGRAM
        if not 0 <= known <= len(tokens) <= known + MAX_INCREMENTAL:
            self._rebuild(tokens)
            known = len(tokens)
        for token in (*tokens[known:], last):
            self._append(token)

    def drafts(self) -> Iterator[tuple[int, float]]:
        """Draft tokens up to any image, each with its probability of acceptance given those before it."""
        if self._matched:
            for offset in count():
                position = self._cursor + offset % (len(self._tokens) - self._cursor)
                if self._tokens[position] < 0:
                    return
                yield self._tokens[position], self._rates[_bucket(self._matched + offset)]

    def _rebuild(self, tokens: list[int]) -> None:
        self._tokens, self._matched = [-1] * MAX_NGRAM + tokens, 0
        padded, table = np.fromiter(self._tokens, np.int64), np.zeros(TABLE_SIZE, np.int32)
        ends = np.arange(MAX_NGRAM, len(padded) + 1)
        for keys in _hashes(padded[MAX_NGRAM - back :][: len(ends)] for back in range(1, MAX_NGRAM + 1)):
            table[keys] = ends
        self._table = table.data  # by an n-gram's hash, the position after its latest occurrence

    def _append(self, token: int) -> None:
        tokens = self._tokens
        if self._matched:
            self._rates.record(_bucket(self._matched), correct := tokens[self._cursor] == token)
            self._cursor, self._matched = self._cursor + 1, self._matched + 1 if correct else 0
        tokens.append(token)
        for size, key in zip(NGRAM_SIZES, _hashes(tokens[: -MAX_NGRAM - 1 : -1]), strict=True):
            end, self._table[key] = self._table[key], len(tokens)
            if self._matched < size <= end < len(tokens) and tokens[end - size : end] == tokens[-size:]:
                self._cursor, self._matched = end, size


def _hashes(latest_first: Iterable[Any]) -> Iterator[Any]:
    """A hash for each of `NGRAM_SIZES`. Given arrays of tokens, it hashes many positions at once."""
    key = 1
    for size, token in enumerate(latest_first, 1):
        key = (key + token) * HASH_MULTIPLIER & (TABLE_SIZE - 1)
        if size in NGRAM_SIZES:
            yield key


def _bucket(matched: int) -> int:
    return min(matched.bit_length() - 2, len(NGRAM_PRIORS) - 1)
