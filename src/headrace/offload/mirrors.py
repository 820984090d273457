"""Making sure that a mirror holds the very same model."""

import hashlib
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from headrace.errors import ModelError
from headrace.platforms.files import File
from headrace.platforms.folders import cache_folder
from headrace.progress import Progress
from headrace.sizes import MIB

VERSION = 1  # of a verdict's name
CHUNK_BYTES = 8 * MIB
COMPARERS = 8


def open_copy(original: File, folder: Path, closing: ExitStack, progress: Progress) -> File:
    """Every byte is compared. That is slow, so an empty file keeps the verdict until either is written to."""
    path = folder / original.path.name
    try:
        if not path.is_file():
            raise ModelError(f"the mirror {folder} has no {path.name}; copy {original.path} into it")
        copy = File(path, closing)
        verdict = cache_folder() / "mirrors" / _identity(original, copy)
    except OSError as error:
        raise ModelError(f"cannot read the mirror {folder}: {error.strerror}") from error
    with suppress(OSError):
        if os.path.sameopenfile(copy._cached, original._cached) or verdict.exists():
            return copy
    if copy.size != original.size or not _are_equal(original, copy, progress):
        raise ModelError(f"the mirror {path} differs from {original.path}; copy it again")
    with suppress(OSError):  # then they are compared again next time
        verdict.parent.mkdir(parents=True, exist_ok=True)
        verdict.touch()
    return copy


def _identity(*files: File) -> str:
    """Of the files that are open, since their paths may lead to others by now.

    Unlike the time of modification, that of the last change cannot be set back.
    """
    statuses = [(file.path.resolve(), os.fstat(file._cached)) for file in files]
    stamps = [(path, status.st_size, status.st_ctime_ns) for path, status in statuses]
    return hashlib.sha256(repr((VERSION, stamps)).encode()).hexdigest()


def _are_equal(original: File, copy: File, progress: Progress) -> bool:
    def chunk(file: File, offset: int) -> np.ndarray:
        buffer = mmap.mmap(-1, CHUNK_BYTES, mmap.MAP_PRIVATE)
        file.read(offset, min(CHUNK_BYTES, file.size - offset), memoryview(buffer), direct=True)
        return np.frombuffer(buffer, np.uint64)

    offsets, threads = range(0, original.size, CHUNK_BYTES), ThreadPoolExecutor(COMPARERS)
    try:
        verdicts = threads.map(lambda at: np.array_equal(chunk(original, at), chunk(copy, at)), offsets)
        for done, equal in enumerate(verdicts, 1):
            if not equal:
                return False
            progress("Comparing a mirror", done, len(offsets))
        return True
    finally:
        threads.shutdown(cancel_futures=True)
