"""Figures and Markdown tables. Text from a file or a server stays text."""

import re
from collections.abc import Iterable, Sequence

_MARKUP = re.compile(r"[\\|<>\[\]*`~$]|&(?=\S)|(?<![^\W_])_|_(?![^\W_])")


def figure(value: float) -> str:
    """At least three digits, and every digit before the point."""
    decimals = 2 - int(f"{value:.2e}".partition("e")[2]) if value else 0
    return f"{value:,.{max(0, decimals)}f}"


def one_line(text: str) -> str:
    """Without line breaks, or the control characters that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def markdown_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(markdown_text, cells))} |"


def markdown_table(titles: Sequence[str], rows: Iterable[Sequence[str]] = ()) -> str:
    return "\n".join([markdown_row(titles), "|---" * len(titles) + "|", *map(markdown_row, rows)])
