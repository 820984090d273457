"""The conversion cache, which lets each checkpoint be converted only once."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from headrace.errors import HeadraceError, ModelError
from headrace.formats.checkpoint import CONFIG, TOKENIZER_FILES, weight_files
from headrace.models.convert.converter import VERSION, convert
from headrace.models.convert.folders import conversion_folder, digest, short_name
from headrace.platforms.locks import wait_for_lock
from headrace.progress import Progress


def convert_cached(folder: Path, origin: str, progress: Progress) -> Path:
    """Returns a checkpoint's GGUF. A new one replaces any earlier one of `origin`, its repository or path."""
    name, home = short_name(origin), conversion_folder(origin)
    identity = _identity(folder)
    path = home / f"{name}-Q8_0-{digest(VERSION, identity)}.gguf"
    if not os.access(path, os.R_OK):
        with _lock(home, progress):
            if not path.exists():
                for stale in home.glob("*.gguf*"):  # earlier versions, and temporary files of killed runs
                    stale.unlink()
                convert(folder, path, name, progress=progress)
                if _identity(folder) != identity:
                    path.unlink()
                    raise ModelError(f"{folder} was changed while it was being converted; try again")
    return path


def _identity(folder: Path) -> list[tuple[str, int, int]]:
    """Lists the sizes and times of the files that the converter reads. Hashing would slow every start."""
    paths = [folder / name for name in (CONFIG, *TOKENIZER_FILES, *weight_files(folder))]
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]


def _lock(home: Path, progress: Progress) -> AbstractContextManager[object]:
    try:
        return wait_for_lock(home / "lock", progress, "Waiting for another conversion")
    except OSError as error:
        raise HeadraceError(
            f"cannot write the conversion cache {home}: {error.strerror}; point XDG_CACHE_HOME elsewhere"
        ) from error
