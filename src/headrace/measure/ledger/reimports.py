"""Recognises rows that a ledger already has from an earlier version of the same file.

A row's id follows from its file's hash, so every id changes when the file grows. Such rows are matched by
their fields instead.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable

from headrace.measure.ledger.row import Fields, Row, parse_row
from headrace.measure.ledger.runs import grouped

_PER_IMPORT = {"date", "source.run_id"}  # a script may --set these anew each time that it imports the file

Match = Callable[[list[Row], list[Row]], set[int]]  # the indices of the later rows that repeat earlier ones


def new_in_import(held: list[Row], rows: list[Row], stated: Fields) -> list[Row]:
    """Leaves out what is `held`, even if the file has gained columns or notes. `stated` came from --set."""
    by_id, renewed = {row.id: row for row in held}, _PER_IMPORT.intersection(_names(stated))

    def match(earlier: list[Row], later: list[Row]) -> set[int]:
        ignored = {"notes"}
        if later[0].provenance == "result-json":
            ignored.add("mode")  # it names the settings that vary, and more may vary now
        repeats = _repeats(earlier, later, lambda old, new: (old & new) - ignored - renewed)
        if 2 * len(repeats) < len(earlier):  # so few are chance, in a file that was written afresh
            repeats = _repeats(earlier, later, lambda old, new: (old & new) - ignored)
        return {index for index in repeats if not contradicts(later[index])}

    def contradicts(row: Row) -> bool:
        """The same bytes with another --set are a conflict, which `merge` reports."""
        return row.id in by_id and any(row.get(name) != by_id[row.id].get(name) for name in _names(stated))

    return _new_rows(held, rows, match)


def new_in_merge(held: list[Row], rows: list[Row]) -> list[Row]:
    """Leaves out only rows that add nothing at all to one that is `held`."""
    return _new_rows(held, rows, lambda earlier, later: _repeats(earlier, later, set.union))


def _new_rows(held: list[Row], rows: list[Row], match: Match) -> list[Row]:
    """The rows that a file has gained name its first version, so that they join the runs of that one."""
    versions: dict[tuple[str, str], dict[str | None, list[Row]]] = {
        file: grouped(members, lambda row: row.origin) for file, members in grouped(held, _file).items()
    }
    kept: dict[int, Row] = {}  # by the identity of the given row
    for (file, origin), later in grouped(rows, lambda row: (_file(row), row.origin)).items():
        known = versions.setdefault(file, {})
        later = list({(row.id, json.dumps(row.given)): row for row in later}.values())  # a file named twice
        matches = {first: match(earlier, later) for first, earlier in known.items() if first and origin}
        repeats = set[int]().union(*matches.values())
        first = max(matches, key=lambda first: len(matches[first])) if repeats else origin
        new = {id(row): _from_version(row, first) for n, row in enumerate(later) if n not in repeats}
        known.setdefault(first, []).extend(new.values())
        kept |= new
    return [kept[id(row)] for row in rows if id(row) in kept]


def _repeats(
    earlier: list[Row], later: list[Row], compared: Callable[[set[str], set[str]], set[str]]
) -> set[int]:
    """Each earlier row accounts for one later row, so that a timing that was measured twice is kept twice.

    `compared` picks the fields that must be equal, from those that an earlier import and `later` state.
    """
    repeats, stated = set[int](), _stated_in(later)
    for batch in grouped(earlier, lambda row: row.source.sha256).values():
        names = compared(_stated_in(batch), stated)
        left = Counter(_values(row, names) for row in batch)
        for index, row in enumerate(later):
            if index not in repeats and left[values := _values(row, names)]:
                left[values] -= 1
                repeats.add(index)
    return repeats


def _values(row: Row, names: set[str]) -> tuple[object, ...]:
    return tuple(repr(value) if isinstance(value, dict | list) else value for value in map(row.get, names))


def _from_version(row: Row, first: str | None) -> Row:
    if first == row.origin:
        return row
    return parse_row(row.given | {"source": row.given["source"] | {"first_sha256": first}}, row.id)


def _file(row: Row) -> tuple[str, str]:
    return row.dataset, row.source.path


def _stated_in(rows: Iterable[Row]) -> set[str]:
    names = {name for row in rows for name in _names(row.given)}
    return names - {"id", "source.sha256", "source.first_sha256", "source.commit"}


def _names(fields: Fields) -> list[str]:
    """The fields that say something, with those of `source` and `io` spelled like `source.run_id`."""
    names = []
    for name, value in fields.items():
        if isinstance(value, dict):
            names += [f"{name}.{inner}" for inner in _names(value)]
        elif value not in (None, "unknown"):
            names.append(name)
    return names
