"""Groups rows into runs, and names the runs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from headrace.bench.ledger.row import Row

Key = TypeVar("Key", bound=Hashable)

# A run is named by those of these settings that tell it from the others.
_SETTINGS = (
    "model",
    "engine",
    "quant",
    "concurrency",
    "ram_cap_gb",
    "mode",
    "store",
    "gpu",
    "threads",
    "build",
)
# Rows of one origin that agree in all of these are one run.
_RUN = (*_SETTINGS, "dataset", "emulated", "source.run_id", "source.repo", "source.commit")
_MAX_SETTING_LENGTH = 48  # characters; a longer setting stays out of names
_UNITS = {"threads": "{} threads", "ram_cap_gb": "{:g} GB RAM", "concurrency": "{} at once"}


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def warm(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if not row.cold and not row.duplicate_of]


def named_runs(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Returns each run's rows by its name, sorted by prompt length."""
    runs = list(grouped(rows, lambda row: (row.origin, _values(row, _RUN))).values())
    brief = [
        field for field in _SETTINGS if all(len(str(row.get(field))) <= _MAX_SETTING_LENGTH for row in rows)
    ]
    fields = [*distinguishing_fields([run[0] for run in runs], brief), "source.run_id"]
    named: dict[str, list[Row]] = {}
    for run in runs:
        name = label(run[0], fields)
        run.sort(key=lambda row: row.prompt_tokens)
        named[f"{name} ({len(named) + 1})" if name in named else name] = run
    return named


def distinguishing_fields(rows: Sequence[Row], among: Sequence[str]) -> list[str]:
    """Returns each field of `among` that separates rows which the fields before it do not."""
    fields: list[str] = []
    kinds = 1
    for field in among:
        if (more := len({_values(row, [*fields, field]) for row in rows})) > kinds:
            fields, kinds = [*fields, field], more
    return fields


def label(row: Row, fields: Sequence[str]) -> str:
    values = [(field, row.get(field)) for field in fields]
    words = [_UNITS.get(field, "{}").format(value) for field, value in values if value is not None]
    return (", ".join(words) or row.model) + (" (emulated)" if row.emulated else "")


def _values(row: Row, fields: Sequence[str]) -> tuple[Hashable, ...]:
    return tuple(row.get(field) for field in fields)
