"""What a router keeps for its children, so that conversations outlive the process that had them."""

import fcntl
import os
import pickle
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from headrace.errors import HeadraceError
from headrace.platforms.system import cache_folder
from headrace.server.openai.response_store import ResponseStore
from headrace.server.router import RESPONSES_VARIABLE


@contextmanager
def temporary_cache() -> Iterator[Path]:
    """Yields a private folder for the prefix cache, and deletes it afterwards, as well as killed routers'.

    It is not in /tmp, which is often RAM.
    """
    home = cache_folder() / "router"
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
        starting = _lock(home, fcntl.LOCK_EX)  # or another router could take our new folder for abandoned
        for other in home.glob("conversations-*"):
            with suppress(OSError):
                os.close(_lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB))
                shutil.rmtree(other)
        folder = Path(tempfile.mkdtemp(prefix="conversations-", dir=home))
        in_use = _lock(folder, fcntl.LOCK_EX)
        os.close(starting)
    except OSError as error:
        advice = "give --cache-dir, or --cache-disk 0"
        raise HeadraceError(f"cannot keep conversations in {home}: {error.strerror}; {advice}") from error
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(in_use)


def _lock(folder: Path, operation: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@contextmanager
def attached_to_router() -> Iterator[ResponseStore]:
    """Yields a server's stored responses. A router's child inherits them, and dies if its router does."""
    if (descriptor := os.environ.pop(RESPONSES_VARIABLE, None)) is None:
        yield ResponseStore()
        return
    threading.Thread(target=_die_with_router, name="router", daemon=True).start()
    with os.fdopen(int(descriptor), "r+b") as file:
        _share(store := ResponseStore(), file)
        yield store
        _share(store, file)


def _die_with_router() -> None:
    os.read(0, 1)  # returns when the router's end of the pipe closes, however the router ended
    os.killpg(os.getpid(), signal.SIGKILL)


def _share(store: ResponseStore, file: IO[bytes]) -> None:
    """Leaves both with the responses of either. Several children may have the file."""
    fcntl.lockf(file, fcntl.LOCK_EX)
    try:
        file.seek(0)
        with suppress(EOFError, pickle.UnpicklingError):  # it is new, or its writer was killed
            store.inherit(pickle.load(file))
        file.seek(0)
        pickle.dump(store.entries(), file)
        file.truncate()
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN)
