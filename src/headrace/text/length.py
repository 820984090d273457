"""Finding out that a text has too many tokens, without tokenizing all of it."""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import takewhile

from headrace.sizes import KIB, MIB
from headrace.text.tokenizer import Tokenizer

_CHUNK = 48 * KIB  # characters
_DIGIT_GROUP = 3  # many pre-tokenizers split a number in threes, from its start
# A cut changes only the tokens around it. At worst it spells out one token, a character at a time.
_TOKENS_PER_CUT = 256


def estimate_if_over(
    tokenizer: Tokenizer, texts: Sequence[str], limit: int, parse_special: bool = True
) -> int | None:
    """An estimate of the tokens in `texts` if they are sure to be more than `limit`, or else None.

    Counts chunk by chunk and stops at the limit, so it costs about as much as a text that just fits.
    """
    size = sum(len(text.encode(errors="replace")) for text in texts)
    if size <= min(max(6 * limit, 256 * KIB), 2 * MIB):  # likely to fit, or quick to count exactly
        return None
    tokens = cuts = seen = 0
    for text in texts:
        for chunk in _chunks(text):
            tokens += len(tokenizer.encode(chunk, add_special=False, parse_special=parse_special))
            cuts += len(chunk) < len(text)
            seen += len(chunk)
            if tokens - cuts * _TOKENS_PER_CUT > limit:
                return tokens * sum(map(len, texts)) // seen
    return None


def _chunks(text: str) -> Iterator[str]:
    """A cut never shifts the groups of a long number, which would change all of its later tokens."""
    start = 0
    while len(text) - start > _CHUNK:
        end = start + _CHUNK
        digits = sum(1 for _ in takewhile(_is_digit, reversed(text[start:end])))
        end -= digits % _DIGIT_GROUP
        yield text[start:end]
        start = end
    yield text[start:]


def _is_digit(character: str) -> bool:
    return unicodedata.category(character).startswith("N")
