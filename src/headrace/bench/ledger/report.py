"""Reports a ledger as Markdown, or as a self-contained HTML page with plots."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from jinja2 import Environment

from headrace.bench.ledger.fit import Fit
from headrace.bench.ledger.plot import Points, bar_plot, line_plot
from headrace.bench.ledger.row import Row
from headrace.bench.ledger.runs import distinguishing_fields, grouped, label, named_runs, warm
from headrace.bench.tables import figure, markdown_table, markdown_text
from headrace.formats.atomic import FileKind
from headrace.sizes import GIB

DERIVED = "†"

_COMPARABLE = ("model", "store", "ram_cap_gb")  # engines are compared only where these agree


TITLE = "Prefill costs"

LEGEND = (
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
<p>{{ legend }}</p>
<ul>
{% for dataset in datasets %}<li><a href="#dataset-{{ loop.index }}">{{ dataset }}</a></li>
{% endfor %}</ul>
{% for dataset, sections in datasets.items() %}
<h2 id="dataset-{{ loop.index }}">{{ dataset }}</h2>
{% for section in sections %}
<h3>{{ section.title }}</h3>
<p>{{ section.meaning }}</p>
{{ section.plot | safe }}
<div><table>
<tr>{% for title in section.titles %}<th>{{ title }}</th>{% endfor %}</tr>
{% for cells in section.cells %}<tr>{% for cell in cells %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>
{% endfor %}{% endfor %}
</html>
"""


@dataclass(frozen=True)
class Section:
    title: str
    meaning: str
    titles: Sequence[str]
    cells: Sequence[Sequence[str]]
    plot: str = ""  # SVG


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    return start.startswith(b"<!doctype html>") and f"<title>{TITLE}</title>".encode() in start


HTML_REPORT = FileKind("a page that ledger report wrote", _is_report)


def markdown_report(rows: Sequence[Row]) -> str:
    parts = [f"# {TITLE}", LEGEND]
    for dataset, sections in _datasets(rows).items():
        parts.append(f"## {markdown_text(dataset)}")
        for each in sections:
            parts += f"### {each.title}", markdown_text(each.meaning), markdown_table(each.titles, each.cells)
    return "\n\n".join(parts)


def html_report(rows: Sequence[Row]) -> str:
    page = Environment(autoescape=True).from_string(_PAGE)
    return page.render(title=TITLE, legend=LEGEND, datasets=_datasets(rows))


def fit_table(fits: dict[str, Fit]) -> str:
    def cells(name: str, fit: Fit) -> list[str]:
        terms = fit.link_bytes_per_s, fit.transfer_s, fit.token_s, fit.attention_s
        scaled = zip(terms, (1 / GIB, 1, 1000, 32768**2), strict=True)
        shown = ("undecided" if term is None else figure(term * scale) for term, scale in scaled)
        return [name, fit.schedule, str(fit.points), *shown, f"{fit.worst_error:.1%}", "; ".join(fit.notes)]

    terms = "PCIe, GiB/s", "Transfer, s", "s per 1,000", "Attention, s at 32,768"
    titles = "Run", "Schedule", "Points", *terms, "Worst error", "Notes"
    return markdown_table(titles, (cells(name, fit) for name, fit in fits.items()))


def _datasets(rows: Sequence[Row]) -> dict[str, list[Section]]:
    return {name: _sections(dataset) for name, dataset in grouped(rows, lambda row: row.dataset).items()}


def _sections(rows: Sequence[Row]) -> list[Section]:
    """Returns one dataset's sections, without those that would be empty."""
    runs = named_runs([row for row in rows if not row.duplicate_of])
    single = [row for row in warm(rows) if (row.concurrency or 1) == 1]
    names = {row.id: name for name, run in runs.items() for row in run}
    every = _fastest(single, names), _cost(runs), _marginal(runs), _tiers(single, names), _speed_up(single)
    return [section for section in every if section.cells]


def _fastest(rows: list[Row], names: dict[str, str]) -> Section:
    cells = [
        [row.model, names[row.id], row.gpu, row.store, f"{row.prompt_tokens:,}", _rate(row), _citation(row)]
        for row in sorted(rows, key=lambda row: -row.prefill_tok_s)[:1]
    ]
    titles = "Model", "Run", "GPU", "Store", "Prompt tokens", "Tokens a second", "Source"
    return Section(
        "Fastest single stream", "Among warm rows that state no concurrency above 1.", titles, cells
    )


def _cost(runs: dict[str, list[Row]]) -> Section:
    cells = [
        [
            name + (" (cold)" if row.cold else ""),
            f"{row.prompt_tokens:,}",
            _rate(row),
            figure(row.seconds) + ("" if row.is_measured("ttft_s") else DERIVED),
            figure(1000 / row.prefill_tok_s) + DERIVED,
        ]
        for name, run in runs.items()
        for row in run
    ]
    series = {
        name: [(r.prompt_tokens, 1000 / r.prefill_tok_s) for r in warm(run)] for name, run in runs.items()
    }
    titles = "Run", "Prompt tokens", "Tokens a second", "First token, s", "Seconds per 1,000"
    plot = _lines(series, "Seconds per 1,000 tokens (derived)")
    return Section("Cost per 1,000 tokens", "The plot leaves out cold rows.", titles, cells, plot)


def _marginal(runs: dict[str, list[Row]]) -> Section:
    cells = []
    series: dict[str, list[tuple[float, float]]] = {name: [] for name in runs}
    for name, run in runs.items():
        lengths = grouped(warm(run), lambda row: row.prompt_tokens).values()
        for short, long in pairwise(rows[0] for rows in lengths if len(rows) == 1):
            shown = "no added time"
            if long.seconds > short.seconds:
                rate = (long.prompt_tokens - short.prompt_tokens) / (long.seconds - short.seconds)
                series[name].append((long.prompt_tokens, rate))
                shown = figure(rate) + DERIVED
            cells.append([name, f"{short.prompt_tokens:,}", f"{long.prompt_tokens:,}", shown])
    meaning = "Added tokens over added first-token time in one run, between lengths that it measured once."
    plot = _lines(series, "Marginal tokens a second, up to each length (derived)")
    return Section("Marginal rate", meaning, ("Run", "From", "To", "Tokens a second"), cells, plot)


def _tiers(rows: list[Row], names: dict[str, str]) -> Section:
    cells, bars, models = [], [], distinguishing_fields(rows, ["model"])
    for (_, tokens), alternatives in sorted(
        grouped(rows, lambda row: (row.model, row.prompt_tokens)).items()
    ):
        caps = {row.ram_cap_gb for row in alternatives} - {None}
        if len(caps) < 2 and len({(row.store, bool(row.emulated)) for row in alternatives}) < 2:
            continue
        for cap, capped in sorted(grouped(alternatives, lambda row: row.ram_cap_gb or float("inf")).items()):
            capped.sort(key=lambda row: (row.store != "nvme-single", row.prefill_tok_s))
            ram = f"{cap:g} GB" if capped[0].ram_cap_gb else ""
            for row in capped:
                ratio = figure(row.prefill_tok_s / capped[0].prefill_tok_s) + DERIVED
                cells.append([f"{tokens:,}", ram, row.store, names[row.id], _rate(row), ratio])
                name = f"{tokens:,} tokens, {label(row, ['store', 'ram_cap_gb', *models])}"
                bars.append((name, row.prefill_tok_s))
    titles = "Prompt tokens", "RAM cap", "Store", "Run", "Tokens a second", "Ratio"
    meaning = "Within a model, length and RAM cap, the ratio is to one drive, or else to the slowest row."
    return Section("Storage tiers", meaning, titles, cells, bar_plot(bars) if bars else "")


def _speed_up(rows: list[Row]) -> Section:
    ranked = sorted((row for row in rows if row.engine), key=lambda row: row.prefill_tok_s)
    tests = sorted(grouped(ranked, lambda row: (label(row, _COMPARABLE), row.prompt_tokens)).items())
    comparisons = [
        best for _, alternatives in tests if len(best := {row.engine: row for row in alternatives}) > 1
    ]
    naming = ["model", "engine", *distinguishing_fields(ranked, _COMPARABLE[1:])]
    losses = Counter(min(best.values(), key=lambda row: row.prefill_tok_s).engine for best in comparisons)
    baseline = max(losses, key=losses.__getitem__, default=None)
    cells = []
    series: dict[str, list[tuple[float, float]]] = {}
    for best in (best for best in comparisons if baseline in best):
        base = best.pop(baseline)
        for row in best.values():
            name, ratio = label(row, naming), row.prefill_tok_s / base.prefill_tok_s
            series.setdefault(name, []).append((row.prompt_tokens, ratio))
            cells.append([name, f"{row.prompt_tokens:,}", _rate(row), _rate(base), figure(ratio) + DERIVED])
    titles = "Model and engine", "Prompt tokens", "Tokens a second", "Baseline", "Speed-up"
    meaning = f"Each engine's fastest warm row over that of {baseline}, with the same store and RAM cap."
    return Section("Speed-up by model", meaning, titles, cells, _lines(series, "Speed-up (derived)"))


def _lines(series: Mapping[str, Points], title: str) -> str:
    drawn = {name: points for name, points in series.items() if points}
    return line_plot(drawn, title) if drawn else ""


def _rate(row: Row) -> str:
    return figure(row.prefill_tok_s) + ("" if row.is_measured("prefill_tok_s") else DERIVED)


def _citation(row: Row) -> str:
    return f"{row.source.repo} at {row.source.commit[:7]}: {row.source.path}"
