"""Reads text from the file given with -f, and from standard input."""

import io
import os
import select
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from headrace.cli.console import say
from headrace.errors import HeadraceError
from headrace.formats.text import decode

MAX_CHARACTERS = 16_000_000
STDIN = "standard input"


def read_text(path: Path) -> str:
    """Reads a text, dropping a byte-order mark, carriage returns and, as in llama.cpp, a last newline."""
    if str(path) == "-" and sys.stdin:
        name, text = STDIN, _read(sys.stdin.buffer, STDIN)
    else:
        try:
            with path.open("rb") as file:
                name, text = str(path), _read(file, str(path))
        except OSError as error:
            raise HeadraceError(f"cannot read {path}: {error.strerror}") from error
    if not text.strip():
        raise HeadraceError(f"{name} has no text in it")
    return text


def stdin_is_piped(besides: Path | None) -> bool:
    """Whether standard input is a pipe or a file that is meant for this command, and is not `besides`."""
    if not sys.stdin or sys.stdin.isatty():
        return False
    status = os.fstat(sys.stdin.fileno())
    if besides and (str(besides) == "-" or os.path.samestat(status, besides.stat())):
        return False
    if stat.S_ISREG(status.st_mode):  # a file that is partly read feeds a shell's `while read` loop
        return sys.stdin.buffer.tell() == 0
    return stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)


def read_piped(wait: float) -> str | None:
    """Reads all of standard input; returns None if it neither starts nor ends within `wait` seconds."""
    if not select.select([sys.stdin], [], [], max(wait, 0))[0]:
        return None
    if not _stdin().peek(1):
        return ""
    say(f"Adding {STDIN} to the prompt...")
    return _read(_stdin(), STDIN)


def piped_messages() -> Iterator[str]:
    """Yields each line of standard input, joined to the next if it ends in a backslash."""
    lines, size = list[str](), 0
    for line in _piped_lines():
        if (size := size + len(line)) > MAX_CHARACTERS:
            raise HeadraceError(f"a message is longer than the limit of {MAX_CHARACTERS:,} characters")
        lines.append(line.replace("\\\n", "\n"))
        if lines[-1] == line:
            yield "".join(lines)
            lines, size = [], 0
    yield "".join(lines)


def _piped_lines() -> Iterator[str]:
    """Yields the lines of standard input as they arrive, since a script may wait for each reply."""
    pending = bytearray()
    while True:
        pending += (chunk := _stdin().read1(1 << 20))
        if not chunk or chunk.endswith(b"\n") or len(pending) > _max_bytes():
            yield from io.StringIO(_decode(bytes(pending), STDIN))
            pending.clear()
        if not chunk:
            return


def _stdin() -> io.BufferedReader:
    assert isinstance(sys.stdin.buffer, io.BufferedReader)
    return sys.stdin.buffer


def _read(file: IO[bytes], name: str) -> str:
    return _decode(file.read(_max_bytes() + 1), name).removesuffix("\n")


def _decode(content: bytes, name: str) -> str:
    if len(content) > _max_bytes() or len(text := decode(content, name).text) > MAX_CHARACTERS:
        raise HeadraceError(f"{name} is longer than the limit of {MAX_CHARACTERS:,} characters")
    return text


def _max_bytes() -> int:
    return 4 * (MAX_CHARACTERS + 1)  # the longest character, and a byte-order mark
