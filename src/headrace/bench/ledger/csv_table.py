"""Reads a CSV file of timings as a person, a spreadsheet or a script saves it, in any locale.

`5.986` and `3/4/2026` are ambiguous. The file's other cells often show what is meant; nothing is guessed.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from headrace.errors import HeadraceError

DELIMITERS = ",;\t|"
_LENGTH_COLUMNS = {"prompt_tokens", "n_prompt"}
_SUMMARIES = {"total", "totals", "grand_total", "sum", "average", "mean"}
_LENGTH_HINT = re.compile(r"prompt[\W_]+tokens|n[\W_]+prompt", re.IGNORECASE)

Line = tuple[str, dict[str, str]]  # FILE:LINE, and its cells by column


@dataclass(frozen=True)
class Table:
    columns: list[str]
    lines: list[Line]
    delimiter: str


def read_table(path: Path, text: str) -> Table:
    """Parses the table, skipping titles above the header, empty lines, totals and repeated headers."""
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
    """Returns the header's line index and delimiter.

    A title may name columns too, so the header is the last such line before the data.
    """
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
    """The delimiter, if any, that splits the line so that one cell names the prompt-length column."""
    by_count = sorted(DELIMITERS, key=line.count, reverse=True) if _LENGTH_HINT.search(line) else []
    return next((each for each in by_count if _LENGTH_COLUMNS.intersection(_column_names(line, each))), None)


def _is_data(cells: dict[str, str]) -> bool:
    """Whether a line has a number for the prompt length, and one for a time or a rate."""
    numbers = {name for name, cell in cells.items() if re.match(r"[.,]?\d", cell)}
    return bool(numbers & _LENGTH_COLUMNS) and any(name.endswith(("_s", "_ts")) for name in numbers)


def _column_names(line: str, delimiter: str) -> list[str]:
    start = line[: csv.field_size_limit()]
    return list(map(_column_name, next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])))


def _column_name(cell: str) -> str:
    return "_".join(cell.lower().split())


Interpretations = Mapping[str, str]  # a cell's normalized text, under each convention that it fits

_NUMBERS = {
    mark: re.compile(
        rf"(?P<sign>[+-]?)(?=[{mark}]?\d)"
        rf"(?P<whole>\d*|[1-9]\d{{0,2}}(?P<group>[{group} \xa0\u202f'\u2019])\d{{3}}(?:(?P=group)\d{{3}})*)"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_USUAL_MARK = {",": ".", ";": ","}  # by delimiter: spreadsheets use semicolons where the comma is taken
_COUNTS = re.compile(r".*_tokens|threads|concurrency|n_.*")

_UNAMBIGUOUS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y")
_NAMED_MONTHS = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%d-%b-%y")
_DATES = {
    "day first": (*_UNAMBIGUOUS, "%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", *_NAMED_MONTHS),
    "month first": (*_UNAMBIGUOUS, "%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", *_NAMED_MONTHS),
}
_TIME_OF_DAY = re.compile(r",?[ T]\d{1,2}:\d\d.*")


def decimal_marks(table: Table, numeric: set[str]) -> tuple[list[str], str]:
    """Returns the decimal marks that the `numeric` columns may use; if two, also names an ambiguous cell."""
    proven, ambiguous = set[str](), list[tuple[str, str, str]]()
    for location, name, text in _cells(table.lines, numeric):
        candidates = _parse_number(name, text)
        if len(candidates) == 1:
            proven.update(candidates)
        elif len(set(candidates.values())) == 2:
            ambiguous.append((location, name, text))
    usual = _USUAL_MARK.get(table.delimiter)
    if not proven and usual and all(usual in text or _COUNTS.fullmatch(name) for _, name, text in ambiguous):
        proven = {usual}
    if len(proven) == 1:  # even so, 12.000 tokens may well be twelve thousand
        (mark,) = proven
        ambiguous = [cell for cell in ambiguous if mark in cell[2] and _COUNTS.fullmatch(cell[1])]
    if not ambiguous:
        return ["," if proven == {","} else "."], ""
    location, name, text = ambiguous[0]
    either = " or ".join(_parse_number(name, text).values())
    return [".", ","], f"{location}: {name} is {text!r}, which may be {either}"


def with_plain_numbers(lines: list[Line], numeric: set[str], untyped: set[str], mark: str) -> list[Line]:
    """Normalizes numbers to the form `1234.5`. In `untyped` columns, which may hold text, only commas."""

    def plain(name: str, text: str) -> str:
        if name in numeric:
            candidates = _parse_number(name, text)
            return candidates.get(mark) or next(iter(candidates.values()), text)
        if name in untyped and mark == "," and mark in text:
            return _parse_number(name, text).get(mark, text)
        return text

    return [
        (location, {name: plain(name, text) for name, text in cells.items()}) for location, cells in lines
    ]


def with_plain_dates(lines: list[Line], column: str) -> list[Line]:
    """Normalizes a column to YYYY-MM-DD. Text that is no date is left for the row's validation."""
    candidates = {text: _parse_date(text) for text in {text for *_, text in _cells(lines, {column})}}
    proven = {order for each in candidates.values() if len(each) == 1 for order in each}
    rewritten = []
    for location, cells in lines:
        each = candidates.get(cells.get(column, ""), {})
        days = sorted({day for order, day in each.items() if len(proven) != 1 or order in proven})
        if len(days) > 1:
            raise HeadraceError(
                f"{location}: {column} is {cells[column]!r}, which may be {' or '.join(days)}, "
                "and no other line shows which. Write it as YYYY-MM-DD, or give it with --set date="
            )
        rewritten.append((location, cells | {column: days[0]} if days else cells))
    return rewritten


def _cells(lines: list[Line], columns: set[str]) -> Iterator[tuple[str, str, str]]:
    return (
        (location, name, text) for location, cells in lines for name, text in cells.items() if name in columns
    )


def _parse_number(name: str, text: str) -> Interpretations:
    candidates = {}
    for mark, pattern in _NUMBERS.items():
        if found := pattern.fullmatch(text):
            whole, fraction = re.sub(r"\D", "", found["whole"]).lstrip("0") or "0", found["fraction"] or ""
            if _COUNTS.fullmatch(name) and not found["exponent"]:
                if fraction.strip("0"):
                    continue
                fraction = ""
            sign, point = found["sign"].strip("+"), "." if fraction else ""
            candidates[mark] = f"{sign}{whole}{point}{fraction}{found['exponent'] or ''}"
    return candidates


def _parse_date(text: str) -> Interpretations:
    day, candidates = _TIME_OF_DAY.sub("", text), {}
    for order, formats in _DATES.items():
        for format in formats:
            with suppress(ValueError):
                candidates[order] = datetime.strptime(day, format).date().isoformat()
                break
    return candidates
