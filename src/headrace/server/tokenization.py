"""Tokenizes a request's text, and refuses one with too many tokens before all of it is tokenized."""

from collections.abc import Callable, Sequence

from headrace import limits
from headrace.errors import ContextError
from headrace.text.tokenizer import Tokenizer, estimate_if_over


def encode_parts(
    tokenizer: Tokenizer, parts: Sequence[int | str], add_special: bool = True, parse_special: bool = True
) -> list[int]:
    """Tokenizes a mix of text and ids. Only text that comes first gets a BOS."""
    ids: list[int] = []
    for index, part in enumerate(parts):
        first = add_special and index == 0
        ids += tokenizer.encode(part, first, parse_special) if isinstance(part, str) else [part]
    return ids


def check_context(tokenizer: Tokenizer, parts: Sequence[int | str], context: int) -> None:
    """Refuses a prompt far over the context. One that passes may be too long, but is cheap to tokenize."""
    texts = [part for part in parts if isinstance(part, str)]
    if estimate := estimate_if_over(tokenizer, texts, context):
        raise ContextError(estimate + len(parts) - len(texts), context)


def token_limit(context: int) -> int:
    """The limit of routes that only count or convert, which clients use to learn how far over a text is."""
    return max(limits.TOKENS, context)


def encode_within(
    limit: int,
    field: str,
    tokenizer: Tokenizer,
    parts: Sequence[int | str],
    encode: Callable[[], list[int]],
    parse_special: bool = True,
) -> list[int]:
    """Returns the ids that `encode` makes of `parts`, unless there are more than `limit`."""
    if estimate_if_over(tokenizer, [part for part in parts if isinstance(part, str)], limit, parse_special):
        raise limits.LimitError(field, limit, "tokens")
    ids = encode()
    limits.check(field, len(ids), limit, "tokens")
    return ids
