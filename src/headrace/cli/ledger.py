"""`headrace ledger`, and the options of the commands that add to one."""

import json
from collections.abc import Callable
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from headrace.cli.console import say
from headrace.cli.options import AsJson
from headrace.errors import HeadraceError
from headrace.formats.atomic import check_destination

if TYPE_CHECKING:
    from headrace.bench.ledger.file import Select
    from headrace.bench.ledger.records import Recorder
    from headrace.bench.ledger.row import Row

Ledger = Annotated[Path, Argument(metavar="FILE", help="A ledger.")]
Files = Annotated[list[Path], Argument(metavar="FILE...")]
Into = Annotated[
    Path | None, Option("-o", "--output", metavar="FILE", help="A ledger to add to. Default: print the rows.")
]
AddTo = Annotated[Path | None, Option("--ledger", metavar="FILE", help="Add prefill timings to a ledger.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="FIELD=VALUE", help="A field of every new row. May be repeated."),
]


class Schedule(StrEnum):
    CHUNKED = "chunked"
    LAYER_MAJOR = "layer-major"


class Decimal(StrEnum):
    POINT = "point"
    COMMA = "comma"


DECIMAL_MARKS = {Decimal.POINT: ".", Decimal.COMMA: ",", None: None}
DecimalOption = Annotated[
    Decimal | None, Option(help="A CSV's decimal mark, if a number such as 5.986 is ambiguous.")
]


def recorder(ledger: Path | None, settings: list[str] | None, command: str) -> "Recorder | None":
    from headrace.bench.ledger.records import Recorder

    if settings and not ledger:
        raise HeadraceError("--set needs --ledger")
    return Recorder(ledger, settings or [], command) if ledger else None


def check(ledger: Ledger) -> None:
    """Validate a ledger, and name the line and field of each error."""
    from headrace.bench.ledger.file import read_ledger

    print(f"{ledger}: {len(read_ledger(ledger))} rows, all valid", flush=True)


def import_(
    files: Files, output: Into = None, settings: Settings = None, decimal: DecimalOption = None
) -> None:
    """Make rows from llama-bench's or bench's JSON or CSV, or from a CSV of timings."""
    from headrace.bench.ledger.dedup import new_in_import
    from headrace.bench.ledger.importer import import_rows
    from headrace.bench.ledger.row import parse_settings

    overrides = parse_settings(settings or [])
    try:
        rows = [row for file in files for row in import_rows(file, overrides, {}, DECIMAL_MARKS[decimal])]
    except HeadraceError as error:
        advice = "\nGive what the file does not say with --set FIELD=VALUE." * ("is missing" in str(error))
        raise HeadraceError(f"{error}{advice}") from None
    _write_rows(rows, output, partial(new_in_import, overrides=overrides))


def merge(files: Files, output: Into = None) -> None:
    """Join ledgers. Equal rows are kept once, and rows that conflict are refused."""
    from headrace.bench.ledger.dedup import new_in_merge
    from headrace.bench.ledger.file import read_ledger

    _write_rows([row for file in files for row in read_ledger(file)], output, new_in_merge)


def fit(
    file: Annotated[Path, Argument(metavar="FILE", help="A ledger, or a .csv of timings.")],
    schedule: Annotated[Schedule | None, Option(help="Default: the rows', or else chunked.")] = None,
    chunk: Annotated[
        int | None, Option(min=1, metavar="N", help="Tokens in a micro-batch or pass. Default: the rows'.")
    ] = None,
    decimal: DecimalOption = None,
    as_json: AsJson = False,
) -> None:
    """Split each run's times into transfer, per-token and attention terms."""
    from headrace.bench.ledger.file import read_ledger
    from headrace.bench.ledger.fit import fit_runs
    from headrace.bench.ledger.importer import import_rows
    from headrace.bench.ledger.report import fit_table

    if file.suffix.lower() in (".csv", ".tsv"):  # a row needs a date, but these rows are not kept
        rows = import_rows(file, {"date": "1970-01-01"}, {"offload": True}, DECIMAL_MARKS[decimal])
    else:
        rows = read_ledger(file)
    if not (fits := fit_runs(rows, schedule.value if schedule else None, chunk)):
        raise HeadraceError(f"{file} has no warm rows to fit")
    say(f"Cold rows left out: {sum(bool(row.cold) for row in rows)}")
    records = [{"run": name, **asdict(found)} for name, found in fits.items()]
    print(json.dumps(records, indent=2) if as_json else fit_table(fits), flush=True)


def report(
    ledger: Ledger,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a page with plots.")] = None,
) -> None:
    """Print each dataset's costs, marginal rates, storage tiers and speed-ups as Markdown."""
    from headrace.bench.ledger.file import read_ledger, write
    from headrace.bench.ledger.report import HTML_REPORT, html_report, markdown_report

    if not (rows := read_ledger(ledger)):
        raise HeadraceError(f"{ledger} has no rows")
    if html:
        write(html, html_report(rows).encode(), HTML_REPORT)
    print(markdown_report(rows), flush=True)


def refresh(pages: Annotated[list[Path], Argument(metavar="PAGE.md...")]) -> None:
    """Regenerate the tables and plots that Markdown pages take from a ledger."""
    from headrace.bench.ledger.file import write
    from headrace.bench.ledger.pages import PAGE, PLOT, stale_files

    stale = [
        (path, text, PAGE if path == page else PLOT)
        for page in pages
        for path, text in stale_files(page).items()
    ]
    for path, _, kind in stale:
        check_destination(path, kind)
    for path, text, kind in stale:
        write(path, text.encode(), kind)
        say(f"Wrote {path}")


COMMANDS: tuple[Callable[..., None], ...] = check, import_, merge, fit, report, refresh


def _write_rows(rows: list["Row"], output: Path | None, select: "Select") -> None:
    from headrace.bench.ledger.file import add_rows, json_line, merge

    if output:
        say(f"Added {add_rows(output, rows, select)} of {len(rows)} rows to {output}")
    else:
        for row in merge(select([], rows)):
            print(json_line(row), flush=True)
