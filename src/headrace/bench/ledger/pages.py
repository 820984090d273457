"""Regenerates the tables and plots that Markdown pages take from a ledger.

<!-- ledger FILE FIELD=VALUE... [by=FIELD,...] [floor=RUN_ID] [plot=FILE.svg] -->
the generated text
<!-- /ledger -->
"""

import codecs
import re
import shlex
from pathlib import Path

from headrace.bench.ledger.file import read_bytes, read_ledger
from headrace.bench.ledger.plot import SVG_START, line_plot
from headrace.bench.ledger.row import Row, parse_value
from headrace.bench.ledger.runs import distinguishing_fields, grouped, label, warm
from headrace.bench.tables import figure, markdown_table, markdown_text
from headrace.errors import HeadraceError
from headrace.formats.atomic import FileKind, starts_with

_START = re.compile(r"^<!-- ledger (.*) -->[ \t]*$", re.MULTILINE)
_END = "<!-- /ledger -->"
_NAMING = ("model", "engine", "mode", "store", "ram_cap_gb")

PAGE = FileKind("a page with ledger marks", lambda path: _END.encode() in read_bytes(path))
PLOT = FileKind("a plot that ledger refresh drew", starts_with(SVG_START.encode()))

Series = dict[str, dict[int, float]]  # tokens per second, by name and then by prompt length


def stale_files(page: Path) -> dict[Path, str]:
    """Returns the up-to-date text of the page and of its plots, for those that differ from it."""
    text, *blocks = _START.split(_read(page))
    files: dict[Path, str] = {}
    for directive, following in zip(blocks[::2], blocks[1::2], strict=True):
        _, ended, rest = following.partition(_END)
        try:
            if not ended:
                raise HeadraceError(f"there is no {_END} after it")
            text += f"<!-- ledger {directive} -->\n{_render(page.parent, directive, files)}\n\n{_END}{rest}"
        except (HeadraceError, ValueError) as error:
            raise HeadraceError(f"{page}: <!-- ledger {directive} -->: {error}") from None
    files[page] = text
    stale = (path for path, text in files.items() if not path.exists() or _read(path) != text)
    return {path: _as_saved(path, files[path]) for path in stale}


def _as_saved(path: Path, text: str) -> str:
    """Gives the text the file's line ends and byte-order mark, so that the rest of the file is unchanged."""
    old = read_bytes(path) if path.exists() else b""
    mark = "\ufeff" if old.startswith(codecs.BOM_UTF8) else ""
    return mark + (text.replace("\n", "\r\n") if b"\r\n" in old else text)


def _render(folder: Path, directive: str, plots: dict[Path, str]) -> str:
    """Returns a directive's Markdown, and adds the SVG of any plot to `plots`."""
    ledger, *words = shlex.split(directive)
    wanted = dict(word.partition("=")[::2] for word in words)
    by, floor, plot = (wanted.pop(option, "") for option in ("by", "floor", "plot"))
    rows = warm(read_ledger(folder / ledger))
    selected = _select(rows, wanted)
    fields = by.split(",") if by else distinguishing_fields(selected, _NAMING)
    series: Series = {
        name: {tokens: row.prefill_tok_s for tokens, row in _by_length(named).items()}
        for name, named in grouped(selected, lambda row: label(row, fields)).items()
    }
    if floor:
        floors = _by_length(_select(rows, {"source.run_id": floor, "dataset": selected[0].dataset}))
        series["floor (derived)"] = {n: n / row.floor_s for n, row in floors.items() if row.floor_s}
        if not series["floor (derived)"]:
            raise HeadraceError(f"the run {floor} has no floor_s; name one of `bench`")
    if not plot:
        return _table(series)
    if not re.fullmatch(r"[\w-]+(/[\w-]+)*\.svg", plot):
        raise HeadraceError("plot must name an .svg file in or below the page's folder")
    plots[folder / plot] = line_plot({name: list(rates.items()) for name, rates in series.items()})
    return f"![Prompt tokens a second by prompt length: {markdown_text('; '.join(series))}]({plot})"


def _select(rows: list[Row], wanted: dict[str, str]) -> list[Row]:
    for name, values in wanted.items():
        allowed = [parse_value(name, value) for value in values.split(",")]
        rows = [row for row in rows if row.get(name) in allowed]
        if not rows:
            raise HeadraceError(f"no warm row is left by {name}={values}")
    if (datasets := len({row.dataset for row in rows})) != 1:
        raise HeadraceError(f"it selects rows of {datasets} datasets, and must select those of one")
    return rows


def _by_length(rows: list[Row]) -> dict[int, Row]:
    lengths: dict[int, Row] = {}
    for row in rows:
        if (other := lengths.setdefault(row.prompt_tokens, row)) is not row:
            raise HeadraceError(f"rows {other.id} and {row.id} fall in one cell; select fewer, or add to by=")
    return lengths


def _table(series: Series) -> str:
    lengths = sorted({tokens for rates in series.values() for tokens in rates})
    cells = [
        [name, *(figure(rates[n]) if n in rates else "" for n in lengths)] for name, rates in series.items()
    ]
    return markdown_table(["Prompt tokens", *(f"{tokens:,}" for tokens in lengths)], cells)


def _read(path: Path) -> str:
    """Reads only UTF-8, since the page is rewritten with characters that another encoding may lack."""
    content = read_bytes(path)
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise HeadraceError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from error
