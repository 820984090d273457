"""Numbers and dates as each country's spreadsheets write them.

`5.986` and `3/4/2026` have two readings. A file's other cells often show which is meant; nothing is guessed.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime

from headrace.bench.ledger.csv_table import Line, Table
from headrace.errors import HeadraceError

Readings = Mapping[str, str]  # a cell's plain text, by each convention under which it is well formed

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

_EVERYWHERE = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y")
_NAMED_MONTHS = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%d-%b-%y")
_DATES = {
    "day first": (*_EVERYWHERE, "%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", *_NAMED_MONTHS),
    "month first": (*_EVERYWHERE, "%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", *_NAMED_MONTHS),
}
_TIME_OF_DAY = re.compile(r",?[ T]\d{1,2}:\d\d.*")


def decimal_marks(table: Table, numeric: set[str]) -> tuple[list[str], str]:
    """The marks that the `numeric` columns may be using. With two, also a description of a cell in doubt."""
    proven, doubtful = set[str](), list[tuple[str, str, str]]()
    for place, name, text in _cells(table.lines, numeric):
        readings = _number_readings(name, text)
        if len(readings) == 1:
            proven.update(readings)
        elif len(set(readings.values())) == 2:
            doubtful.append((place, name, text))
    usual = _USUAL_MARK.get(table.delimiter)
    if not proven and usual and all(usual in text or _COUNTS.fullmatch(name) for _, name, text in doubtful):
        proven = {usual}
    if (
        len(proven) == 1
    ):  # but 12.000 is more likely twelve thousand tokens than twelve, whatever the rest says
        (mark,) = proven
        doubtful = [cell for cell in doubtful if mark in cell[2] and _COUNTS.fullmatch(cell[1])]
    if not doubtful:
        return ["," if proven == {","} else "."], ""
    place, name, text = doubtful[0]
    either = " or ".join(_number_readings(name, text).values())
    return [".", ","], f"{place}: {name} is {text!r}, which may be {either}"


def with_plain_numbers(lines: list[Line], numeric: set[str], untyped: set[str], mark: str) -> list[Line]:
    """Numbers rewritten like `1234.5`. An `untyped` column may hold text, so only decimal commas change."""

    def plain(name: str, text: str) -> str:
        if name in numeric:
            readings = _number_readings(name, text)
            return readings.get(mark) or next(iter(readings.values()), text)
        if name in untyped and mark == "," and mark in text:
            return _number_readings(name, text).get(mark, text)
        return text

    return [(place, {name: plain(name, text) for name, text in cells.items()}) for place, cells in lines]


def with_plain_dates(lines: list[Line], column: str) -> list[Line]:
    """The column rewritten as YYYY-MM-DD. What is no date is left for the row's own check."""
    readings = {text: _date_readings(text) for text in {text for *_, text in _cells(lines, {column})}}
    proven = {order for each in readings.values() if len(each) == 1 for order in each}
    rewritten = []
    for place, cells in lines:
        each = readings.get(cells.get(column, ""), {})
        days = sorted({day for order, day in each.items() if len(proven) != 1 or order in proven})
        if len(days) > 1:
            raise HeadraceError(
                f"{place}: {column} is {cells[column]!r}, which may be {' or '.join(days)}, "
                "and no other line shows which. Write it as YYYY-MM-DD, or give it with --set date="
            )
        rewritten.append((place, cells | {column: days[0]} if days else cells))
    return rewritten


def _cells(lines: list[Line], columns: set[str]) -> Iterator[tuple[str, str, str]]:
    return ((place, name, text) for place, cells in lines for name, text in cells.items() if name in columns)


def _number_readings(name: str, text: str) -> Readings:
    readings = {}
    for mark, pattern in _NUMBERS.items():
        if found := pattern.fullmatch(text):
            whole, fraction = re.sub(r"\D", "", found["whole"]).lstrip("0") or "0", found["fraction"] or ""
            if _COUNTS.fullmatch(name) and not found["exponent"]:
                if fraction.strip("0"):
                    continue
                fraction = ""
            sign, point = found["sign"].strip("+"), "." if fraction else ""
            readings[mark] = f"{sign}{whole}{point}{fraction}{found['exponent'] or ''}"
    return readings


def _date_readings(text: str) -> Readings:
    day, readings = _TIME_OF_DAY.sub("", text), {}
    for order, formats in _DATES.items():
        for format in formats:
            with suppress(ValueError):
                readings[order] = datetime.strptime(day, format).date().isoformat()
                break
    return readings
