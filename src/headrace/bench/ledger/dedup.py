"""Recognises rows that a ledger already has from an earlier version of the same file.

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


def new_in_import(held: list[Row], rows: list[Row], stated: Fields) -> list[Row]:
    """Leaves out what is `held`, even if the file has gained columns or notes. `stated` came from --set."""
    by_id, renewed = {row.id: row for row in held}, _PER_IMPORT.intersection(_flattened(stated))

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
        return row.id in by_id and any(
            row.get(name) != by_id[row.id].get(name) for name in _flattened(stated)
        )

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
    fields = [_flattened(row.given) for row in later]
    repeats, stated = set[int](), _stated_in(fields)

    @cache
    def indices(names: frozenset[str]) -> dict[Values, deque[int]]:
        found: dict[Values, deque[int]] = {}
        for index, each in enumerate(fields):
            found.setdefault(_values(each, names), deque()).append(index)
        return found

    for rows in grouped(earlier, lambda row: row.source.sha256).values():
        batch = [_flattened(row.given) for row in rows]
        names = frozenset(compared(_stated_in(batch), stated))
        for each in batch:
            equal = indices(names).get(_values(each, names))
            while equal and equal[0] in repeats:
                equal.popleft()
            if equal:
                repeats.add(equal.popleft())
    return repeats


def _values(fields: Fields, names: frozenset[str]) -> Values:
    return frozenset((name, value) for name, value in fields.items() if name in names)


def _from_version(row: Row, first: str | None) -> Row:
    if first == row.origin:
        return row
    return parse_row(row.given | {"source": row.given["source"] | {"first_sha256": first}}, row.id)


def _file(row: Row) -> tuple[str, str]:
    return row.dataset, row.source.path


def _stated_in(rows: Iterable[Fields]) -> set[str]:
    return set[str]().union(*rows) - {"id", "source.sha256", "source.first_sha256", "source.commit"}


def _flattened(fields: Fields) -> Fields:
    """The fields that say something, with hashable values and names like `source.run_id`."""
    flat: Fields = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{inner}": each for inner, each in _flattened(value).items()}
        elif value not in (None, "unknown"):
            flat[name] = repr(value) if isinstance(value, list) else value
    return flat
