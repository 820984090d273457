"""Reads and writes slot files safely, and records which model wrote one.

llama.cpp's format has no room for a file's origin, so that is an extended attribute: a format version, and a
SHA-256 of the model's fingerprint and the file's bytes. A file that lacks it or has changed is not trusted.
"""

import hashlib
import os
import re
import secrets
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from headrace.errors import ContextError, HeadraceError
from headrace.formats.atomic import FileKind, atomic_file, remove_abandoned, starts_with
from headrace.formats.slot_file import MAGIC, SlotReader

MAX_NAME_BYTES = 200  # leaves room for a temporary file's suffix
_PLAIN_NAME = re.compile(r"[\w-]([\w .+=@,()-]*[\w)-])?")
_TEMPORARY_NAME = re.compile(r"headrace-[0-9a-f]{16}\.slot(\.\w+\.partial)?")
STALE_SECONDS = 3600
SLOT_FILE = FileKind("a slot file", starts_with(MAGIC), private=True)
SHARED_WITH_GROUP = stat.S_ISGID | stat.S_IWGRP  # a folder's mode after `chmod g+ws`
ORIGIN_ATTRIBUTE = "user.headrace.origin"
ORIGIN_FORMAT = 1

Chunks = Iterable[bytes | memoryview]


def check_name(name: str) -> str:
    """Returns the name, unless it could lead out of a directory on some system."""
    if len(name.encode(errors="replace")) > MAX_NAME_BYTES or not _PLAIN_NAME.fullmatch(name):
        raise HeadraceError(f"{name[:MAX_NAME_BYTES]!r} is not a plain file name")
    return name


def temporary_name() -> str:
    """Names a file that is deleted as soon as the other side has read it."""
    return f"headrace-{secrets.token_hex(8)}.slot"


def open_slot_dir(path: Path) -> Path:
    """Checks that it is a directory, and deletes what a crash left in it."""
    if not path.is_dir():
        raise HeadraceError(f"{path} is not a folder")
    remove_abandoned(path)
    _remove_stale(path)
    return path


def write_slot(path: Path, chunks: Chunks, durable: bool = False, origin: str | None = None) -> int:
    """Writes the file atomically, since a truncated one aborts llama-server, and returns its size.

    Only its owner can read it, and the folder's group if the folder is set up for sharing.
    """
    _remove_stale(path.parent)
    with atomic_file(path, durable=durable, kind=SLOT_FILE) as temporary:
        with temporary.open("wb") as file:
            size = sum(map(file.write, chunks))
        if not SLOT_FILE.recognizes(temporary):
            raise HeadraceError(f"what was given for {path.name} is not a slot file")
        if path.exists() and _is_empty(temporary) and not _is_empty(path):
            raise HeadraceError(f"will not overwrite {path}: the slot is empty, and the file is not")
        if origin:
            with suppress(OSError):  # the file system may have no extended attributes
                os.setxattr(temporary, ORIGIN_ATTRIBUTE, _origin_digest(map_slot(temporary), origin))
        if path.parent.stat().st_mode & SHARED_WITH_GROUP == SHARED_WITH_GROUP:
            with suppress(PermissionError):  # a share's modes may be fixed by its mount
                temporary.chmod(0o640)
    return size


def is_foreign_file(path: Path) -> bool:
    """Whether something other than a slot file is there, such as a model. Handoffs' files never count."""
    if _TEMPORARY_NAME.fullmatch(path.name) or not path.exists():
        return False
    return not path.is_file() or (path.stat().st_size > 0 and not SLOT_FILE.recognizes(path))


def read_slot(path: Path, context: int) -> np.ndarray:
    """Returns a copy of its bytes: llama-server saves in place, which would change or truncate a mapping."""
    if (tokens := len(SlotReader(map_slot(path), path.name).tokens)) > context:
        raise ContextError(tokens, context)
    try:
        return np.fromfile(path, np.uint8)
    except OSError as error:
        raise HeadraceError(f"cannot read {path}: {error.strerror}") from error


def map_slot(path: Path) -> np.ndarray:
    try:
        if path.exists() and not (path.is_file() and path.stat().st_size):
            raise HeadraceError(f"{path} is not a slot file")
        return np.asarray(np.memmap(path, mode="r"))
    except OSError as error:
        raise HeadraceError(f"cannot read {path}: {error.strerror}") from error


def _is_empty(path: Path) -> bool:
    """Whether a slot file is known to hold no tokens."""
    try:
        return not (path.stat().st_size and SlotReader(map_slot(path), path.name).tokens)
    except HeadraceError:
        return False


def _remove_stale(directory: Path) -> None:
    """Deletes old temporary files. A recent one may belong to another server's handoff."""
    with suppress(OSError):
        for file in directory.iterdir():
            with suppress(OSError):
                if (
                    _TEMPORARY_NAME.fullmatch(file.name)
                    and time.time() - file.stat().st_mtime > STALE_SECONDS
                ):
                    file.unlink()


def has_origin(path: Path, data: np.ndarray, model: str) -> bool:
    """Whether this model wrote `data`, the bytes that were read from the file."""
    try:
        return os.getxattr(path, ORIGIN_ATTRIBUTE) == _origin_digest(data, model)
    except OSError:
        return False


def _origin_digest(data: np.ndarray, model: str) -> bytes:
    digest = hashlib.sha256(model.encode())
    digest.update(data.data)
    return f"{ORIGIN_FORMAT} {digest.hexdigest()}".encode()
