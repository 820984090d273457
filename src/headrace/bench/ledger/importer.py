"""Imports rows from a benchmark's JSON or CSV output, or from a CSV with a column for each field."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from headrace.bench.ledger import csv_table
from headrace.bench.ledger.file import numbered_lines, parse_json, read_bytes
from headrace.bench.ledger.records import HeadraceRecord, LlamaBenchRecord, prefill_fields, settings
from headrace.bench.ledger.row import Fields, Io, Row, build_row, numeric_fields, parse_fields
from headrace.errors import HeadraceError
from headrace.formats.text import decode

log = logging.getLogger(__name__)

Located = tuple[str, Any]  # a location in the file, and the record or partial row there
RowBuilder = Callable[[Iterator[Located]], list[tuple[str, Row]]]  # builds rows, keeping locations

# How far a first-token time may be from the one that its rate implies.
TOLERANCE = 1.25
RECORD_TOLERANCE = 100.0  # benchmarks average times and rates separately, so an outlier skews them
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
    path: Path, overrides: Fields, defaults: Fields | None = None, decimal_mark: str | None = None
) -> list[Row]:
    """Reads a file's rows. `overrides` replace its fields, and `defaults` fill its gaps.

    The same bytes always give the same ids.
    """
    content = read_bytes(path)
    text, digest = decode(content, path).text, hashlib.sha256(content).hexdigest()
    origin = {"dataset": path.stem, "source": {"path": path.name, "sha256": digest}}

    def build_rows(partial_rows: Iterator[Located]) -> list[tuple[str, Row]]:
        return [
            (at, build_row(f"{digest}/{index}", at, origin, fields, overrides, defaults=defaults))
            for index, (at, fields) in enumerate(partial_rows)
            if fields is not None
        ]

    if text.lstrip().startswith("["):
        tests = parse_json(re.sub(r"(?m)^\]\s*\[$", ",", text), str(path))  # `>>` appends whole arrays
        rows = build_rows(_tests([(f"{path}, test {n}", test) for n, test in enumerate(tests, 1)]))
    elif text.lstrip().startswith("{"):
        rows = build_rows(_tests([(at, parse_json(line, at)) for at, line in numbered_lines(path, text)]))
    else:
        rows = _table_rows(
            path, csv_table.read_table(path, text), build_rows, decimal_mark, "date" in overrides
        )
    if not rows:
        raise HeadraceError(f"{path} has no timings of a prompt")
    return [row for _, row in rows]


def _table_rows(
    path: Path, table: csv_table.Table, build_rows: RowBuilder, mark: str | None, dated: bool
) -> list[tuple[str, Row]]:
    """Builds a CSV's rows. An ambiguous decimal mark is resolved to the one that makes them valid."""
    if is_benchmark := "n_prompt" in table.columns:
        numeric = numeric_fields(LlamaBenchRecord) | numeric_fields(HeadraceRecord)
        untyped, date = set[str](), "test_time"
    else:
        numeric = numeric_fields(Row) | {f"io.{name}" for name in numeric_fields(Io)}
        numeric |= {name for name in table.columns if name.endswith("_s")}
        untyped = {name for name in table.columns if name.partition(".")[0] not in Row.model_fields}
        date, seconds = "date", _seconds_columns(path, table.columns)
    lines = table.lines if dated else csv_table.with_plain_dates(table.lines, date)
    marks, ambiguity = ([mark], "") if mark else csv_table.decimal_marks(table, numeric)

    candidates, errors = [], []
    for each in marks:
        plain = csv_table.with_plain_numbers(lines, numeric, untyped, each)
        try:
            rows = build_rows(_tests(plain) if is_benchmark else _timings(plain, seconds))
            for location, row in rows:
                _check_timing(row, location, RECORD_TOLERANCE if is_benchmark else TOLERANCE)
            candidates.append(rows)
        except HeadraceError as problem:
            errors.append(problem)
    if len(candidates) > 1:
        raise HeadraceError(
            f"{ambiguity}. Say how the file writes decimals: --decimal point or --decimal comma"
        )
    if not candidates:
        raise errors[0]
    return candidates[0]


def _tests(records: list[Located]) -> Iterator[Located]:
    """Converts a benchmark's records to partial rows, whose `mode` names the settings that vary."""
    tests = [(at, fields, settings(test)) for at, test in records if (fields := prefill_fields(test, at))]
    varied = {name for *_, used in tests for name in used if used[name] != tests[0][2].get(name)}
    for at, fields, used in tests:
        mode = " ".join(f"{name}={used[name]}" for name in used if name in varied and "model" not in name)
        yield at, {"mode": mode or None} | fields


def _seconds_columns(path: Path, columns: list[str]) -> dict[str, Fields | None]:
    """For a table without `ttft_s` or `prefill_tok_s`, maps each `*_s` column to the fields that it implies.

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


def _timings(lines: list[csv_table.Line], seconds: dict[str, Fields | None]) -> Iterator[Located]:
    """Yields a partial row for each timing. Ids count every filled `*_s` cell, so other times yield None."""
    for location, cells in lines:
        fields = {"provenance": "transcribed"} | parse_fields(cells)
        if not seconds:
            yield location, fields
        shared = {name: value for name, value in fields.items() if seconds.get(name) is None}
        for name in filter(fields.__contains__, seconds):
            own = seconds[name]
            yield f"{location}, {name}", None if own is None else shared | own | {"ttft_s": fields[name]}


def _check_timing(row: Row, location: str, tolerance: float) -> None:
    """Refuses a first-token time that contradicts the rate, which may be that of one stream or of all."""
    if row.ttft_s is None:
        return
    tokens, rate, streams = row.prompt_tokens, row.prefill_tok_s, row.concurrency or 1
    least = tokens / (rate + _rounding(rate)) / tolerance - _rounding(row.ttft_s)
    most = streams * tokens / (rate - _rounding(rate)) * tolerance + _rounding(row.ttft_s) + OVERHEAD_SECONDS
    if not least <= row.ttft_s <= most:
        raise HeadraceError(
            f"{location}: ttft_s is {row.ttft_s:g}, but {tokens} tokens at a prefill_tok_s of {rate:g} "
            f"take {tokens / rate:.4g} s. Correct one of the two, or leave it out"
        )


def _rounding(value: float) -> float:
    """Half a unit of the value's last digit."""
    return 0.5 * 10.0 ** int(Decimal(repr(value).removesuffix(".0")).as_tuple().exponent)
