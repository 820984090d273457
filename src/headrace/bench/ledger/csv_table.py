"""The table in a CSV file of timings, as a person, a spreadsheet or a script saves it."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import HeadraceError

DELIMITERS = ",;\t|"
_LENGTHS = {"prompt_tokens", "n_prompt"}
_SUMMARIES = {"total", "totals", "grand_total", "sum", "average", "mean"}
_NAMES_A_LENGTH = re.compile(r"prompt[\W_]+tokens|n[\W_]+prompt", re.IGNORECASE)

Line = tuple[str, dict[str, str]]  # FILE:LINE, and its cells by column


@dataclass(frozen=True)
class Table:
    columns: list[str]
    lines: list[Line]
    delimiter: str


def read_table(path: Path, text: str) -> Table:
    """Skips titles above the header, empty lines, totals, and a header that a script has appended again."""
    lines = text.split("\n")
    skipped, delimiter = _find_header(path, lines)
    body = io.StringIO("\n".join(lines[skipped:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    found: list[Line] = []
    try:
        header = next(reader)
        names = list(map(_column_name, header))
        columns = list(filter(None, names))
        if repeated := [name for name, count in Counter(columns).items() if count > 1]:
            raise csv.Error(f"there are two columns {repeated[0]!r}")
        for cells in reader:
            first = next(filter(None, map(_column_name, cells)), None)
            if first is None or first.rstrip(":") in _SUMMARIES or cells == header:
                continue
            if len(cells) != len(names):
                raise csv.Error(f"there are {len(cells)} cells under {len(names)} columns")
            named = {name: cell.strip() for name, cell in zip(names, cells, strict=True) if name}
            found.append((f"{path}:{skipped + reader.line_num}", named))
    except csv.Error as error:
        raise HeadraceError(f"{path}:{skipped + reader.line_num}: {error}") from None
    return Table(columns, found, delimiter)


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """The header's index and delimiter. A title may name columns too, so it is the last before the data."""
    header, names = None, list[str]()
    for index, line in enumerate(lines):
        if delimiter := _header_delimiter(line):
            header, names = (index, delimiter), _column_names(line, delimiter)
        elif header and _is_data(dict(zip(names, _column_names(line, header[1]), strict=False))):
            break
    if not header:
        raise HeadraceError(f"{path} is not a benchmark's JSON, and has no column prompt_tokens or n_prompt")
    return header


def _header_delimiter(line: str) -> str | None:
    """The delimiter, if any, by which one of the line's cells names the prompt's length."""
    likeliest = sorted(DELIMITERS, key=line.count, reverse=True) if _NAMES_A_LENGTH.search(line) else []
    return next((each for each in likeliest if _LENGTHS.intersection(_column_names(line, each))), None)


def _is_data(cells: dict[str, str]) -> bool:
    """Whether it has a number for the prompt's length, and one for a time or a rate."""
    numbers = {name for name, cell in cells.items() if re.match(r"[.,]?\d", cell)}
    return bool(numbers & _LENGTHS) and any(name.endswith(("_s", "_ts")) for name in numbers)


def _column_names(line: str, delimiter: str) -> list[str]:
    start = line[: csv.field_size_limit()]
    return list(map(_column_name, next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])))


def _column_name(cell: str) -> str:
    return "_".join(cell.lower().split())
