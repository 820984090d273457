"""Refuses text that has too many tokens, before all of it is tokenized."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from headrace import limits
from headrace.errors import ContextError
from headrace.text.tokenizer import Tokenizer, estimate_if_over

if TYPE_CHECKING:
    from headrace.engine.engine import Engine


def check_context(tokenizer: Tokenizer, parts: Sequence[int | str], context: int) -> None:
    """A prompt that passes may still be too long, but is cheap enough to count exactly."""
    texts = [part for part in parts if isinstance(part, str)]
    if estimate := estimate_if_over(tokenizer, texts, context):
        raise ContextError(estimate + len(parts) - len(texts), context)


def token_limit(engine: "Engine") -> int:
    """For routes that only count or convert. Clients use those to learn by how much a text is too long."""
    return max(limits.TOKENS, engine.context)


def counted(
    engine: "Engine",
    field: str,
    parts: Sequence[int | str],
    encode: Callable[[], list[int]],
    parse_special: bool = True,
) -> list[int]:
    """The ids that `encode` makes of `parts`, within `token_limit`."""
    texts, limit = [part for part in parts if isinstance(part, str)], token_limit(engine)
    if estimate_if_over(engine.tokenizer, texts, limit, parse_special):
        raise limits.LimitError(field, limit, "tokens")
    ids = encode()
    limits.check(field, len(ids), limit, "tokens")
    return ids
