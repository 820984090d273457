"""A ledger as Markdown, or as one page that needs no other file."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment

from headrace.bench.ledger.fit import Fit
from headrace.bench.ledger.row import Row
from headrace.bench.ledger.runs import grouped
from headrace.bench.ledger.views import DERIVED, View, views
from headrace.bench.tables import figure, markdown_table, markdown_text
from headrace.formats.atomic import FileKind
from headrace.sizes import GIB

TITLE = "Prefill costs"
KEY = (
    f"{DERIVED} marks a derived value. Rows compare only inside one dataset. "
    "Rows that repeat another are left out."
)

_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>{{ title }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 3rem; border-bottom: 1px solid #888 }
h2, p, li { overflow-wrap: anywhere }
svg { max-width: 100% }
div { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 0.2rem 0.6rem; border-bottom: 1px solid #8884; text-align: left }
</style>
<h1>{{ title }}</h1>
<p>{{ key }}</p>
<ul>
{% for dataset in datasets %}<li><a href="#dataset-{{ loop.index }}">{{ dataset }}</a></li>
{% endfor %}</ul>
{% for dataset, views in datasets.items() %}
<h2 id="dataset-{{ loop.index }}">{{ dataset }}</h2>
{% for view in views %}
<h3>{{ view.title }}</h3>
<p>{{ view.meaning }}</p>
{{ view.plot | safe }}
<div><table>
<tr>{% for title in view.titles %}<th>{{ title }}</th>{% endfor %}</tr>
{% for cells in view.cells %}<tr>{% for cell in cells %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>
{% endfor %}{% endfor %}
</html>
"""


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    return start.startswith(b"<!doctype html>") and f"<title>{TITLE}</title>".encode() in start


HTML_REPORT = FileKind("a page that ledger report wrote", _is_report)


def markdown_report(rows: Sequence[Row]) -> str:
    parts = [f"# {TITLE}", KEY]
    for dataset, shown in _datasets(rows).items():
        parts.append(f"## {markdown_text(dataset)}")
        for view in shown:
            parts += f"### {view.title}", markdown_text(view.meaning), markdown_table(view.titles, view.cells)
    return "\n\n".join(parts)


def html_report(rows: Sequence[Row]) -> str:
    page = Environment(autoescape=True).from_string(_PAGE)
    return page.render(title=TITLE, key=KEY, datasets=_datasets(rows))


def fit_table(fits: dict[str, Fit]) -> str:
    def term(value: float | None, scale: float) -> str:
        return "undecided" if value is None else figure(value * scale)

    titles = (
        "Run",
        "Schedule",
        "Points",
        "Link, GiB/s",
        "Transfer, s",
        "s per 1,000",
        "Attention, s at 32,768",
    )
    cells = [
        [
            *(name, fit.schedule, str(fit.points)),
            *(term(fit.link_bytes_per_s, 1 / GIB), term(fit.transfer_s, 1)),
            *(term(fit.token_s, 1000), term(fit.attention_s, 32768**2)),
            *(f"{fit.worst_error:.1%}", "; ".join(fit.notes)),
        ]
        for name, fit in fits.items()
    ]
    return markdown_table([*titles, "Worst error", "Notes"], cells)


def _datasets(rows: Sequence[Row]) -> dict[str, list[View]]:
    return {name: views(dataset) for name, dataset in grouped(rows, lambda row: row.dataset).items()}
