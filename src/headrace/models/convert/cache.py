"""Converted checkpoints, kept so that each is converted once."""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.errors import HeadraceError, ModelError
from headrace.formats.checkpoint import CONFIG, TOKENIZER_FILES, weight_files
from headrace.models.convert.converter import VERSION, convert
from headrace.platforms.system import cache_folder
from headrace.progress import Progress

LOCK_POLL_SECONDS = 0.2


def convert_cached(folder: Path, origin: str, progress: Progress) -> Path:
    """The checkpoint's GGUF. It replaces any made earlier from `origin`, the repository or folder's name."""
    name = Path(origin).name[:50]
    home = cache_folder() / "converted" / f"{name}-{_digest(origin)}"
    identity = _identity(folder)
    path = home / f"{name}-Q8_0-{_digest(VERSION, identity)}.gguf"
    if not os.access(path, os.R_OK):
        with _locked(home, progress):
            if not path.exists():
                for stale in home.glob("*.gguf*"):  # earlier versions, and drafts of runs that were killed
                    stale.unlink()
                convert(folder, path, name, progress=progress)
                if _identity(folder) != identity:
                    path.unlink()
                    raise ModelError(f"{folder} was changed while it was being converted; try again")
    return path


def _identity(folder: Path) -> list[tuple[str, int, int]]:
    """Sizes and times of the files that the converter reads: hashing them would slow every start."""
    paths = [folder / name for name in (CONFIG, *TOKENIZER_FILES, *weight_files(folder))]
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


@contextmanager
def _locked(home: Path, progress: Progress) -> Iterator[None]:
    """The system frees the lock when its holder ends, however that happens."""
    try:
        home.mkdir(parents=True, exist_ok=True)
        lock = (home / "lock").open("w")
    except OSError as error:
        raise HeadraceError(
            f"cannot write the conversion cache {home}: {error.strerror}; point XDG_CACHE_HOME elsewhere"
        ) from error
    with lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                progress("Waiting for another conversion", 0, 1)
                time.sleep(LOCK_POLL_SECONDS)
        yield
