"""Reads the model's files, from its own drive and from mirrors of it."""

import hashlib
import mmap
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from headrace.errors import ModelError
from headrace.formats.gguf import StoredTensor
from headrace.kernels.cpu.jit.builder import I8, I32, I64, Builder, Word, jit
from headrace.platforms.files import File
from headrace.platforms.system import cache_folder
from headrace.progress import Progress, silent
from headrace.sizes import MIB

MAPPED_FROM = 33  # rows of a table, from which reading its mapping is faster
ROWS_PER_READER, ROW_READERS = 64, 64  # for a table too large for RAM
VERDICT_VERSION = 1  # of the name of a mirror's verdict
CHUNK_BYTES, COMPARERS = 8 * MIB, 8


class Drive:
    """A copy of the model on one drive. It learns its rate from the reads that it serves."""

    def __init__(self, folder: Path, files: Mapping[Path, File], limit: int | None) -> None:
        self.folder = folder
        self.files = files  # by the path of the original
        self.bytes_read = 0
        self._limit = limit
        self._pending = 0  # bytes
        self._busy = 1e-4  # seconds, from a hopeful start, so that every drive gets tried
        self._counted_at = self._free_at = 0.0

    def seconds_for(self, nbytes: int) -> float:
        return (self._pending + nbytes) * self._busy / (self.bytes_read + MIB)

    def begin(self, nbytes: int) -> float:
        """The earliest time at which the limit lets this read end."""
        self._count(nbytes)
        if self._limit:
            self._free_at = max(self._free_at, self._counted_at) + nbytes / self._limit
        return self._free_at

    def end(self, nbytes: int) -> None:
        self._count(-nbytes)
        self.bytes_read += nbytes

    def _count(self, nbytes: int) -> None:
        now = time.monotonic()
        if self._pending:
            self._busy += now - self._counted_at
        self._pending, self._counted_at = self._pending + nbytes, now


class Drives:
    """The model's own drive and its mirrors, each paced to `limit` bytes a second. Any thread may read."""

    def __init__(
        self,
        shards: Sequence[Path],
        mirrors: Sequence[Path] = (),
        limit: int | None = None,
        progress: Progress = silent,
    ) -> None:
        self.limit = limit
        self._lock = threading.Lock()
        with ExitStack() as closing:
            self._originals = {path: File(path, closing) for path in shards}
            self._drives = [Drive(shards[0].parent, self._originals, limit)]
            for folder in mirrors:
                copies = {
                    p: _open_mirror(file, folder, closing, progress) for p, file in self._originals.items()
                }
                if not any(folder.samefile(drive.folder) for drive in self._drives):
                    self._drives.append(Drive(folder, copies, limit))
            self._closing = closing.pop_all()
        self.files = [file for drive in self._drives for file in drive.files.values()]

    def add(self, paths: Iterable[Path]) -> None:
        """Opens files that have no mirrors, like an MTP head's. Every drive reads the original."""
        added = {path: File(path, self._closing) for path in paths if path not in self._originals}
        self._originals = self._originals | added
        self.files += added.values()
        for drive in self._drives:
            drive.files = {**drive.files, **added}

    @property
    def bytes_read(self) -> dict[str, int]:
        return {str(drive.folder): drive.bytes_read for drive in self._drives}

    def read_cached(self, shard: Path, offset: int, nbytes: int, buffer: memoryview) -> None:
        """Reads through the page cache, which is neither paced nor counted."""
        self._originals[shard].read(offset, nbytes, buffer, direct=False)

    def evict(self, shard: Path, offset: int, nbytes: int) -> None:
        self._originals[shard].evict(offset, nbytes)

    def read(self, shard: Path, offset: int, nbytes: int, buffer: memoryview) -> None:
        """Reads from the drive that should finish first, so each gets a share in proportion to its rate."""
        with self._lock:
            drive = min(self._drives, key=lambda drive: drive.seconds_for(nbytes))
            due = drive.begin(nbytes)
        try:
            drive.files[shard].read(offset, nbytes, buffer, direct=True)
            sleep_until(due)
        finally:
            with self._lock:
                drive.end(nbytes)

    @contextmanager
    def leased(self) -> Iterator[None]:
        """Makes writers wait: reading the mapping of a file that was cut short kills the process."""
        with ExitStack() as leases:
            for file in self._drives[0].files.values():
                leases.enter_context(file.leased())
                file.check()
            yield

    def rows(self, table: StoredTensor, ids: np.ndarray, out: np.ndarray) -> None:
        """Copies those rows into uint8 [ids, bytes]."""
        if len(ids) >= MAPPED_FROM:
            with self.leased():
                table.bytes.reshape(table.shape[0], -1).take(ids, 0, out, "clip")  # "raise" would copy twice
            return
        for index, row in zip(ids.tolist(), out, strict=True):
            self.read_cached(table.shard.path, table.offset + index * len(row), len(row), row.data)

    def check(self) -> None:
        for file in self.files:
            file.check()

    def close(self) -> None:
        self._closing.close()


def sleep_until(due: float) -> None:
    if (seconds := due - time.monotonic()) > 0:
        time.sleep(seconds)


def _open_mirror(original: File, folder: Path, closing: ExitStack, progress: Progress) -> File:
    """Compares every byte. That is slow, so an empty file keeps the verdict until either is written to."""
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
    return hashlib.sha256(repr((VERDICT_VERSION, stamps)).encode()).hexdigest()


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


def read_scattered(drives: Drives, table: StoredTensor, ids: np.ndarray, out: np.ndarray) -> None:
    """Reads rows of a table too large for RAM into uint8 [ids, bytes], through the page cache.

    A drive is quick at this only if it is asked for many at once.
    """
    size, descriptor = out.shape[1], table.shard.descriptor
    offsets, read = table.offset + ids.astype(np.int64) * size, _read_rows().call

    def fill(offsets: np.ndarray, rows: np.ndarray) -> None:
        done = read(descriptor, offsets.ctypes.data, len(rows), size, rows.ctypes.data)
        for offset, row in zip(offsets[done:].tolist(), rows[done:], strict=True):  # to name the fault
            drives.read_cached(table.shard.path, offset, size, row.data)

    if len(ids) > ROWS_PER_READER:
        parts = min(ROW_READERS, len(ids) // ROWS_PER_READER + 1)
        with ThreadPoolExecutor(parts) as readers:
            list(readers.map(fill, np.array_split(offsets, parts), np.array_split(out, parts)))
    else:
        for offset in offsets.tolist() if hasattr(os, "posix_fadvise") else ():
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        fill(offsets, out)


@jit
def _read_rows(code: Builder, descriptor: Word, offsets: Word, count: Word, size: Word, out: Word) -> Word:
    """How many were read whole before the first that was not. Python would take ten times as long."""
    done, stop = code.stack_words(1), code.stack_words(1)
    stop[0] = count
    with code.while_(lambda: done[0] < stop[0]):
        arguments = code.trunc(descriptor.value, I32), (out + done[0] * size).to(I8), size.value
        got = Word(code, code.extern("pread", I64, *arguments, offsets[done[0]].value))
        with code.if_else((got < size).value) as (short, whole):
            with short:
                stop[0] = 0
            with whole:
                done[0] += 1
    return done[0]
