"""Ledgers on disk."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from headrace.bench.ledger.dedup import new_in_merge
from headrace.bench.ledger.row import Fields, Row, parse_row
from headrace.errors import HeadraceError
from headrace.formats.atomic import FileKind, atomic_file, check_destination
from headrace.formats.text import decode
from headrace.sizes import MIB, format_size

MAX_BYTES = 64 * MIB
MAX_FAULTS = 20  # lines at fault that are reported

Select = Callable[[list[Row], list[Row]], list[Row]]  # given a ledger's rows and others, those to add


def _is_ledger(path: Path) -> bool:
    """Only a first look, past any byte-order mark: `add_rows` parses every line."""
    with path.open("rb") as file:
        return file.read(4096).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b"")


LEDGER = FileKind("a ledger", _is_ledger)


def read_ledger(path: Path) -> list[Row]:
    """The error names the line and the field of each fault."""
    return _parse_ledger(path, decode(read_bytes(path), path).text)


def _parse_ledger(path: Path, text: str) -> list[Row]:
    rows, faults = [], []
    first_use: dict[str, str] = {}
    for place, line in numbered_lines(path, text):
        try:
            rows.append(row := parse_row(parse_object(line, place), place))
            if first_use.setdefault(row.id, place) != place:
                raise HeadraceError(f"{place}: id {row.id!r} is already that of {first_use[row.id]}")
        except HeadraceError as fault:
            faults.append(str(fault))
        if len(faults) == MAX_FAULTS:
            faults.append("The rest was not checked.")
            break
    if faults:
        raise HeadraceError("\n".join(faults))
    return rows


def add_rows(path: Path, rows: list[Row], select: Select = new_in_merge) -> int:
    """Adds all that `select` finds new or none, and returns their count. Other writers wait their turn."""
    check_destination(path, LEDGER)
    path = path.resolve()
    try:
        folder = os.open(path.parent, os.O_RDONLY)  # the file itself is replaced, so it cannot hold the lock
    except OSError as error:
        raise HeadraceError(f"cannot write {path}: {error.strerror}") from error
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        content = read_bytes(path) if path.exists() else b""
        text, encoding = decode(content, path)
        old = _parse_ledger(path, text)
        new = merge([*old, *select(old, rows)])[len(old) :]
        content += ("\n" if old and not text.endswith("\n") else "").encode(encoding)
        content += "".join(f"{json_line(row)}\n" for row in new).encode(
            encoding
        )  # JSON escapes all but ASCII
        if len(content) > MAX_BYTES:
            raise HeadraceError(f"{path} would pass the limit of {format_size(MAX_BYTES)}")
        write(path, content, LEDGER)
    finally:
        os.close(folder)
    return len(new)


def merge(rows: Iterable[Row]) -> list[Row]:
    """In order, without repeats. A null is the same as an absent field."""
    kept: dict[str, Row] = {}
    for row in rows:
        first, second = kept.setdefault(row.id, row).given, row.given
        for name in first | second:
            if first.get(name) != second.get(name):
                values = f"{first.get(name)!r} and {second.get(name)!r}"
                raise HeadraceError(f"two rows have the id {row.id!r}, but their {name} is {values}")
    return list(kept.values())


def json_line(row: Row) -> str:
    return json.dumps(row.given)


def write(path: Path, content: bytes, kind: FileKind) -> None:
    """A link still leads to the file, which keeps its permissions."""
    with atomic_file(path.resolve() if path.is_symlink() else path, kind=kind) as draft:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)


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
    """`FILE:LINE` and the text of each line that is not blank."""
    return ((f"{path}:{number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def parse_json(text: str, place: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)  # it refuses to nest more than 200 deep
    except ValueError as error:
        raise HeadraceError(
            f"{place}: this is not JSON: {error}".replace("line 1 column", "column")
        ) from None


def parse_object(text: str, place: str) -> Fields:
    if not isinstance(fields := parse_json(text, place), dict):
        raise HeadraceError(f"{place}: this is not a JSON object")
    return fields
