"""The drives that hold a copy of the model, and the choice between them."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from headrace.formats.gguf import StoredTensor
from headrace.offload.mirrors import open_copy
from headrace.platforms.files import File
from headrace.progress import Progress, silent
from headrace.sizes import MIB

MOST_ROWS_READ = 32


class Drive:
    """Learns its own rate from the reads that it serves."""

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
                    p: open_copy(file, folder, closing, progress) for p, file in self._originals.items()
                }
                if not any(folder.samefile(drive.folder) for drive in self._drives):
                    self._drives.append(Drive(folder, copies, limit))
            self._closing = closing.pop_all()
        self.files = [file for drive in self._drives for file in drive.files.values()]

    def add(self, paths: Set[Path]) -> None:
        """Files that are read only while loading, and so need no mirrors."""
        added = {path: File(path, self._closing) for path in paths - self._originals.keys()}
        self._originals = self._originals | added

    @property
    def bytes_read(self) -> dict[str, int]:
        return {str(drive.folder): drive.bytes_read for drive in self._drives}

    def read_cached(self, shard: Path, offset: int, nbytes: int, buffer: memoryview) -> None:
        """Through the page cache, which is neither paced nor counted."""
        self._originals[shard].read(offset, nbytes, buffer, direct=False)

    def evict(self, shard: Path, offset: int, nbytes: int) -> None:
        self._originals[shard].evict(offset, nbytes)

    def read(self, shard: Path, offset: int, nbytes: int, buffer: memoryview) -> None:
        """From the drive that should finish first, which gives each a share in proportion to its rate."""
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
    def steady(self) -> Iterator[None]:
        """For reading the files' mappings, which kills the process if one has been cut short."""
        with ExitStack() as leases:
            for file in self._drives[0].files.values():
                leases.enter_context(file.leased())
                file.check()
            yield

    def rows(self, table: StoredTensor, ids: np.ndarray, out: np.ndarray) -> None:
        """Fills uint8 [ids, bytes]. For many, the mapping is faster."""
        if len(ids) > MOST_ROWS_READ:
            with self.steady():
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
