"""Formats numbers and Markdown tables, escaping any text that came from a file or a server."""

import re
from collections.abc import Iterable, Sequence

_MARKUP = re.compile(r"[\\|<>\[\]*`~$]|&(?=\S)|(?<![^\W_])_|_(?![^\W_])")


def figure(value: float) -> str:
    """Formats with at least three significant digits, and never rounds the integer part."""
    decimals = 2 - int(f"{value:.2e}".partition("e")[2]) if value else 0
    return f"{value:,.{max(0, decimals)}f}"


def one_line(text: str) -> str:
    """Replaces line breaks, and the control characters that a terminal would obey, with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def markdown_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(markdown_text, cells))} |"


def markdown_table(titles: Sequence[str], rows: Iterable[Sequence[str]] = ()) -> str:
    return "\n".join([markdown_row(titles), "|---" * len(titles) + "|", *map(markdown_row, rows)])
