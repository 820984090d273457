"""Rows from files of timings: a benchmark's JSON or CSV, or a CSV with a column for each field."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from headrace.bench.ledger.csv_table import (
    Line,
    Table,
    decimal_marks,
    read_table,
    with_plain_dates,
    with_plain_numbers,
)
from headrace.bench.ledger.file import numbered_lines, parse_json, read_bytes
from headrace.bench.ledger.records import HeadraceRecord, LlamaBenchRecord, prefill_fields, settings
from headrace.bench.ledger.row import Fields, Io, Row, finish, from_text, numeric_fields
from headrace.errors import HeadraceError
from headrace.formats.text import decode

log = logging.getLogger(__name__)

Placed = tuple[str, Any]  # where in the file, and what is there
Finish = Callable[[Iterator[Placed]], list[tuple[str, Row]]]  # makes rows of fields, and keeps their places

# How far a first-token time may be from the one that its rate implies.
TOLERANCE = 1.25
RECORD_TOLERANCE = 100.0  # a benchmark averages times and rates apart, so one slow run parts them
OVERHEAD_SECONDS = 0.1  # a client also waits for the request and the first decode step

_RATE = re.compile(r"(^|_)(t|tok|toks|tokens|per|[kmg]i?b|bytes|req|requests)_s$")
_PREFILL = re.compile(r"(prefill|prompt|prompt_eval|pp|first_token|time_to_first_token)(_time)?_s")
_OTHER_PHASE = re.compile(
    r"(^|_)(load|loading|init|setup|start|startup|warm_?up|compile|download|tokeni[sz]e|queue|wait|idle|delay"
    r"|sleep|timeout|transfer|copy|save|restore|decode|decoding|gen|generate|generation|tg|tpot|itl|reply"
    r"|total|e2e|end|std|stddev|stdev|sd|err|error)_"
    r"|^((time|wall|wall_time|elapsed|duration|latency|run|runtime|eval|read|disk|io|min|max|mean|avg|median"
    r"|p\d+)_)+s$"
)


def import_rows(
    path: Path, stated: Fields, assumed: Fields | None = None, decimal_mark: str | None = None
) -> list[Row]:
    """`stated` overrides the file, and `assumed` fills its gaps. The same bytes always give the same ids."""
    content = read_bytes(path)
    text, digest = decode(content, path).text, hashlib.sha256(content).hexdigest()
    origin = {"dataset": path.stem, "source": {"path": path.name, "sha256": digest}}

    def finished(drafts: Iterator[Placed]) -> list[tuple[str, Row]]:
        return [
            (place, finish(f"{digest}/{index}", place, origin, fields, stated, assumed=assumed))
            for index, (place, fields) in enumerate(drafts)
            if fields is not None
        ]

    if text.lstrip().startswith("["):
        tests = parse_json(re.sub(r"(?m)^\]\s*\[$", ",", text), str(path))  # `>>` appends whole arrays
        rows = finished(_tests([(f"{path}, test {n}", test) for n, test in enumerate(tests, 1)]))
    elif text.lstrip().startswith("{"):
        rows = finished(_tests([(at, parse_json(line, at)) for at, line in numbered_lines(path, text)]))
    else:
        rows = _table_rows(path, read_table(path, text), finished, decimal_mark, "date" in stated)
    if not rows:
        raise HeadraceError(f"{path} has no timings of a prompt")
    return [row for _, row in rows]


def _table_rows(
    path: Path, table: Table, finished: Finish, mark: str | None, dated: bool
) -> list[tuple[str, Row]]:
    """If the cells leave the decimal mark open, it is the one with which the rows are valid."""
    if is_benchmark := "n_prompt" in table.columns:
        numeric = numeric_fields(LlamaBenchRecord) | numeric_fields(HeadraceRecord)
        untyped, date = set[str](), "test_time"
    else:
        numeric = numeric_fields(Row) | {f"io.{name}" for name in numeric_fields(Io)}
        numeric |= {name for name in table.columns if name.endswith("_s")}
        untyped = {name for name in table.columns if name.partition(".")[0] not in Row.model_fields}
        date, seconds = "date", _seconds_columns(path, table.columns)
    lines = table.lines if dated else with_plain_dates(table.lines, date)
    marks, doubt = ([mark], "") if mark else decimal_marks(table, numeric)

    readings, faults = [], []
    for each in marks:
        plain = with_plain_numbers(lines, numeric, untyped, each)
        try:
            rows = finished(_tests(plain) if is_benchmark else _timings(plain, seconds))
            for place, row in rows:
                _check_timing(row, place, RECORD_TOLERANCE if is_benchmark else TOLERANCE)
            readings.append(rows)
        except HeadraceError as fault:
            faults.append(fault)
    if len(readings) > 1:
        raise HeadraceError(f"{doubt}. Say how the file writes decimals: --decimal point or --decimal comma")
    if not readings:
        raise faults[0]
    return readings[0]


def _tests(records: list[Placed]) -> Iterator[Placed]:
    """Tests with the same settings are one run, whose mode names the settings that the file varies."""
    tests = [(place, fields, settings(r)) for place, r in records if (fields := prefill_fields(r, place))]
    varied = {name for *_, used in tests for name in used if used[name] != tests[0][2].get(name)}
    for place, fields, used in tests:
        mode = " ".join(f"{name}={used[name]}" for name in used if name in varied and "model" not in name)
        yield place, {"mode": mode or None} | fields


def _seconds_columns(path: Path, columns: list[str]) -> dict[str, Fields | None]:
    """For a table without the timing's own fields: what each column of seconds says of its rows.

    `cuda_s` holds the first-token times of the engine `cuda`. None marks other times, such as `load_s`.
    """
    if "ttft_s" in columns or "prefill_tok_s" in columns:
        return {}
    seconds: dict[str, Fields | None] = {}
    for name in columns:
        if name.endswith("_s") and name not in Row.model_fields and not _RATE.search(name):
            engine = {} if _PREFILL.fullmatch(name) else {"engine": name.removesuffix("_s")}
            seconds[name] = None if _OTHER_PHASE.search(name) else engine
    used = [name for name, fields in seconds.items() if fields is not None]
    if not used:
        advice = f"; if {' or '.join(seconds)} is the time to the first token, name it ttft_s" * bool(seconds)
        raise HeadraceError(
            f"{path}: there is no column prefill_tok_s, ttft_s or ENGINE_s (of seconds){advice}"
        )
    log.info("%s: first-token times are taken from %s", path, ", ".join(used))
    return seconds


def _timings(lines: list[Line], seconds: dict[str, Fields | None]) -> Iterator[Placed]:
    """Ids count every filled cell of seconds, so one that makes no row yields None."""
    for place, cells in lines:
        fields = {"provenance": "transcribed"} | from_text(cells)
        if not seconds:
            yield place, fields
        shared = {name: value for name, value in fields.items() if seconds.get(name) is None}
        for name in filter(fields.__contains__, seconds):
            own = seconds[name]
            yield f"{place}, {name}", None if own is None else shared | own | {"ttft_s": fields[name]}


def _check_timing(row: Row, place: str, tolerance: float) -> None:
    """Refuses a first-token time that contradicts the rate, which may be that of one stream or of all."""
    if row.ttft_s is None:
        return
    tokens, rate, streams = row.prompt_tokens, row.prefill_tok_s, row.concurrency or 1
    least = tokens / (rate + _rounding(rate)) / tolerance - _rounding(row.ttft_s)
    most = streams * tokens / (rate - _rounding(rate)) * tolerance + _rounding(row.ttft_s) + OVERHEAD_SECONDS
    if not least <= row.ttft_s <= most:
        raise HeadraceError(
            f"{place}: ttft_s is {row.ttft_s:g}, but {tokens} tokens at a prefill_tok_s of {rate:g} "
            f"take {tokens / rate:.4g} s. Correct one of the two, or leave it out"
        )


def _rounding(value: float) -> float:
    """Half a unit of its last digit."""
    return 0.5 * 10.0 ** int(Decimal(repr(value).removesuffix(".0")).as_tuple().exponent)
