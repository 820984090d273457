"""Reads ledger files, and appends to them atomically."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from headrace.bench.ledger.dedup import new_in_merge
from headrace.bench.ledger.row import Row, parse_row
from headrace.errors import HeadraceError
from headrace.formats.atomic import FileKind, atomic_file, check_destination
from headrace.formats.text import decode
from headrace.sizes import MIB, format_size

MAX_BYTES = 64 * MIB
MAX_ERRORS = 20  # invalid lines to report

Select = Callable[[list[Row], list[Row]], list[Row]]  # (existing rows, candidates) -> those to add


def _is_ledger(path: Path) -> bool:
    """Checks only the first character after any byte-order mark; `add_rows` parses every line."""
    with path.open("rb") as file:
        return file.read(4096).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b"")


LEDGER = FileKind("a ledger", _is_ledger)


def read_ledger(path: Path) -> list[Row]:
    """Reads and validates a ledger. The error names the line and the field of each problem."""
    return _parse_ledger(path, decode(read_bytes(path), path).text)


def _parse_ledger(path: Path, text: str) -> list[Row]:
    rows, errors = [], []
    first_use: dict[str, str] = {}
    for location, line in numbered_lines(path, text):
        try:
            if not isinstance(fields := parse_json(line, location), dict):
                raise HeadraceError(f"{location}: this is not a JSON object")
            rows.append(row := parse_row(fields, location))
            if first_use.setdefault(row.id, location) != location:
                raise HeadraceError(f"{location}: id {row.id!r} is already that of {first_use[row.id]}")
        except HeadraceError as problem:
            errors.append(str(problem))
        if len(errors) == MAX_ERRORS:
            errors.append("The rest was not checked.")
            break
    if errors:
        raise HeadraceError("\n".join(errors))
    return rows


def add_rows(path: Path, rows: list[Row], select: Select = new_in_merge) -> int:
    """Appends the rows that `select` finds new, all or none, and returns their count.

    Concurrent writers take turns by a lock on the folder, since the file itself is replaced.
    """
    check_destination(path, LEDGER)
    path = path.resolve()
    try:
        folder = os.open(path.parent, os.O_RDONLY)
    except OSError as error:
        raise HeadraceError(f"cannot write {path}: {error.strerror}") from error
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        content = read_bytes(path) if path.exists() else b""
        text, encoding = decode(content, path)
        old = _parse_ledger(path, text)
        new = merge([*old, *select(old, rows)])[len(old) :]
        lines = "".join(f"{json_line(row)}\n" for row in new)  # ASCII, so any encoding can hold them
        content += (f"\n{lines}" if old and not text.endswith("\n") else lines).encode(encoding)
        if len(content) > MAX_BYTES:
            raise HeadraceError(f"{path} would pass the limit of {format_size(MAX_BYTES)}")
        write(path, content, LEDGER)
    finally:
        os.close(folder)
    return len(new)


def merge(rows: Iterable[Row]) -> list[Row]:
    """Keeps the first row of each id, and refuses later ones that differ. A null equals an absent field."""
    kept: dict[str, Row] = {}
    for row in rows:
        first, second = kept.setdefault(row.id, row).raw, row.raw
        for name in first | second:
            if first.get(name) != second.get(name):
                values = f"{first.get(name)!r} and {second.get(name)!r}"
                raise HeadraceError(f"two rows have the id {row.id!r}, but their {name} is {values}")
    return list(kept.values())


def json_line(row: Row) -> str:
    return json.dumps(row.raw)


def write(path: Path, content: bytes, kind: FileKind) -> None:
    """Replaces the file atomically, keeping its permissions and any symlink to it."""
    with atomic_file(path.resolve() if path.is_symlink() else path, kind=kind) as temporary:
        temporary.write_bytes(content)
        if path.exists():
            shutil.copymode(path, temporary)


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise HeadraceError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise HeadraceError(f"{path} is larger than the limit of {format_size(MAX_BYTES)}")
    return content


def numbered_lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """Yields `FILE:LINE` and the text of each line that is not blank."""
    return ((f"{path}:{number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def parse_json(text: str, location: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)  # it refuses to nest more than 200 deep
    except ValueError as error:
        reason = str(error).replace("line 1 column", "column")
        raise HeadraceError(f"{location}: this is not JSON: {reason}") from None
