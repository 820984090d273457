"""Atomic writes: a file appears whole or not at all, and never replaces a file of another kind."""

import fcntl
import glob
import os
import secrets
import shutil
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.sizes import format_size

TEMPORARY_SUFFIX = ".partial"
# A `struct flock` for one byte past the end of any file: over SMB, a lock on the data would block writes.
_WRITERS_LOCK = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 1 << 62, 1, 0)


@dataclass(frozen=True)
class FileKind:
    """A kind of file. A writer may overwrite only files of its own kind."""

    name: str  # completes "it is not ...": "a slot file"
    recognizes: Callable[[Path], bool]  # asked only about plain files that are not empty
    private: bool = False  # whether only its owner may read it


def starts_with(magic: bytes) -> Callable[[Path], bool]:
    """Recognizes files by their first bytes."""

    def recognizes(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(magic)) == magic

    return recognizes


def check_destination(path: Path, kind: FileKind) -> None:
    """Raises unless `path` is new, empty or of this kind. Call it before long work, to fail early."""
    with _writing(path):
        os.stat(f"{path.parent}/")  # noqa: PTH116 (a Path would drop the slash, which asks for a folder)
        if path.exists() and not path.is_file():
            raise HeadraceError(f"cannot write {path}: it exists and is not a plain file")
        if path.exists() and path.stat().st_size and not kind.recognizes(path):
            raise HeadraceError(f"will not overwrite {path}: it is not {kind.name}")


@contextmanager
def atomic_file(path: Path, size: int = 0, durable: bool = True, *, kind: FileKind) -> Iterator[Path]:
    """Yields an empty temporary file, which replaces `path` unless the body raises.

    `size` bytes must be free. A `durable` file is synced to disk before it is renamed.
    """
    check_destination(path, kind)
    remove_abandoned(path.parent, glob.escape(path.name))
    temporary = path.parent / f"{path.name}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}"
    with _writing(path):
        if size > (free := shutil.disk_usage(path.parent).free):
            raise HeadraceError(
                f"cannot write {path}: it needs {format_size(size)}, but only {format_size(free)} is free"
            )
        mode = 0o600 if kind.private else 0o666
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            with suppress(OSError):  # where there are no locks, `remove_abandoned` gets none either
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WRITERS_LOCK)
            yield temporary
            if durable:
                os.fsync(descriptor)
            check_destination(path, kind)  # again, since writing may have taken minutes
            temporary.replace(path)
        finally:
            os.close(descriptor)
            with suppress(OSError):
                temporary.unlink()


def remove_abandoned(folder: Path, names: str = "*") -> None:
    """Deletes the temporary files that killed writers left for the files that match the glob `names`."""
    with suppress(OSError):
        for path in folder.glob(f"{names}.{'[0-9a-f]' * 8}{TEMPORARY_SUFFIX}"):
            with suppress(OSError), path.open("r+b") as file:
                if os.fstat(file.fileno()).st_size:  # a writer locks its file before the first byte
                    fcntl.fcntl(file, fcntl.F_OFD_SETLK, _WRITERS_LOCK)
                    path.unlink()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HeadraceError(f"cannot write {path}: {error.strerror}") from error
