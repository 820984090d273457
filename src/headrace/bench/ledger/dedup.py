"""Finds the rows that a ledger already has from an earlier version of the same file.

A row's id follows from its file's hash, so every id changes when the file grows. Such rows are matched by
their fields instead.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache

from headrace.bench.ledger.row import Fields, Row, parse_row
from headrace.bench.ledger.runs import grouped

_PER_IMPORT = {"date", "source.run_id"}  # a script may --set these anew each time that it imports the file

Values = frozenset[tuple[str, object]]
Match = Callable[[list[Row], list[Row]], set[int]]  # the indices of the later rows that repeat earlier ones


def new_in_import(existing: list[Row], rows: list[Row], overrides: Fields) -> list[Row]:
    """Drops rows that exist, even if their file has gained columns or notes. `overrides` are from --set."""
    by_id, renewed = {row.id: row for row in existing}, _PER_IMPORT.intersection(_flattened(overrides))

    def match(earlier: list[Row], later: list[Row]) -> set[int]:
        ignored = {"notes"}
        if later[0].provenance == "result-json":
            ignored.add("mode")  # it names the settings that vary, and more may vary now
        duplicates = _duplicates(earlier, later, lambda old, new: (old & new) - ignored - renewed)
        if 2 * len(duplicates) < len(earlier):  # so few are coincidences: the file was rewritten
            duplicates = _duplicates(earlier, later, lambda old, new: (old & new) - ignored)
        return {index for index in duplicates if not contradicts(later[index])}

    def contradicts(row: Row) -> bool:
        """Whether the same file was imported with another --set: a conflict, which `merge` reports."""
        return row.id in by_id and any(
            row.get(name) != by_id[row.id].get(name) for name in _flattened(overrides)
        )

    return _new_rows(existing, rows, match)


def new_in_merge(existing: list[Row], rows: list[Row]) -> list[Row]:
    """Drops only the rows that add nothing at all to an existing one."""
    return _new_rows(existing, rows, lambda earlier, later: _duplicates(earlier, later, set.union))


def _new_rows(existing: list[Row], rows: list[Row], match: Match) -> list[Row]:
    """Returns the unmatched rows, tagged with their file's first hash so that they join its runs."""
    versions: dict[tuple[str, str], dict[str | None, list[Row]]] = {
        file: grouped(members, lambda row: row.origin) for file, members in grouped(existing, _file).items()
    }
    kept: dict[int, Row] = {}  # by `id()` of the row in `rows`
    for (file, origin), later in grouped(rows, lambda row: (_file(row), row.origin)).items():
        known = versions.setdefault(file, {})
        later = list({(row.id, json.dumps(row.raw)): row for row in later}.values())  # a file named twice
        matches = {first: match(earlier, later) for first, earlier in known.items() if first and origin}
        duplicates = set[int]().union(*matches.values())
        first = max(matches, key=lambda first: len(matches[first])) if duplicates else origin
        new = {id(row): _from_version(row, first) for n, row in enumerate(later) if n not in duplicates}
        known.setdefault(first, []).extend(new.values())
        kept |= new
    return [kept[id(row)] for row in rows if id(row) in kept]


def _duplicates(
    earlier: list[Row], later: list[Row], compared: Callable[[set[str], set[str]], set[str]]
) -> set[int]:
    """Returns the indices of the `later` rows that duplicate `earlier` ones.

    Each earlier row matches at most one, so a timing that was measured twice is kept twice.
    `compared` picks the fields that must be equal, given those of an earlier import and those of `later`.
    """
    fields = [_flattened(row.raw) for row in later]
    duplicates, overrides = set[int](), _field_names(fields)

    @cache
    def indices(names: frozenset[str]) -> dict[Values, deque[int]]:
        found: dict[Values, deque[int]] = {}
        for index, each in enumerate(fields):
            found.setdefault(_values(each, names), deque()).append(index)
        return found

    for rows in grouped(earlier, lambda row: row.source.sha256).values():
        batch = [_flattened(row.raw) for row in rows]
        names = frozenset(compared(_field_names(batch), overrides))
        for each in batch:
            equal = indices(names).get(_values(each, names))
            while equal and equal[0] in duplicates:
                equal.popleft()
            if equal:
                duplicates.add(equal.popleft())
    return duplicates


def _values(fields: Fields, names: frozenset[str]) -> Values:
    return frozenset((name, value) for name, value in fields.items() if name in names)


def _from_version(row: Row, first: str | None) -> Row:
    if first == row.origin:
        return row
    return parse_row(row.raw | {"source": row.raw["source"] | {"first_sha256": first}}, row.id)


def _file(row: Row) -> tuple[str, str]:
    return row.dataset, row.source.path


def _field_names(rows: Iterable[Fields]) -> set[str]:
    return set[str]().union(*rows) - {"id", "source.sha256", "source.first_sha256", "source.commit"}


def _flattened(fields: Fields) -> Fields:
    """Returns the known fields, with hashable values and dotted names like `source.run_id`."""
    flat: Fields = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{inner}": each for inner, each in _flattened(value).items()}
        elif value not in (None, "unknown"):
            flat[name] = repr(value) if isinstance(value, list) else value
    return flat
