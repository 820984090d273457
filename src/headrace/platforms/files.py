"""A model's file on a drive: read with or without the page cache, and watched for changes."""

import fcntl
import mmap
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from headrace.errors import ModelError

BLOCK = 4096  # a direct read's offset, length and buffer are multiples of this
WRITERS_TURN = 0.1  # seconds for a writer that was kept waiting to make its change, before the next check


class File:
    """Unlike a mapping, reading takes no resident memory, and fails politely if the file shrinks."""

    def __init__(self, path: Path, closing: ExitStack) -> None:
        self.path = path
        try:
            self._cached = _open(path, 0, closing)
            self._stamp = self._current_stamp()
        except OSError as error:
            raise self._unreadable(error) from error
        self.size = self._stamp[0]
        self._leased = False
        self._direct = self._cached
        with suppress(OSError, AttributeError):  # some systems refuse the flag, and some only the read
            descriptor = _open(path, os.O_DIRECT, closing)
            os.preadv(descriptor, [mmap.mmap(-1, BLOCK)], BLOCK)
            self._direct = descriptor

    @property
    def is_direct(self) -> bool:
        return self._direct != self._cached

    def read(self, offset: int, nbytes: int, buffer: memoryview, *, direct: bool) -> None:
        """If `direct`, the offset and the buffer begin at a block, and the buffer holds whole blocks."""
        descriptor, done, room = self._direct if direct else self._cached, 0, -(-nbytes // BLOCK) * BLOCK
        try:
            if direct and not os.fstat(descriptor).st_nlink and not self.path.exists():
                raise ModelError(f"{self.path} was removed while in use; put it back")
            while done < nbytes and (count := os.preadv(descriptor, [buffer[done:room]], offset + done)):
                done += count
        except OSError as error:
            self.check()
            raise self._unreadable(error) from error
        if done < nbytes:
            self.check()
            raise ModelError(f"cannot read {self.path}: the drive gave nothing at byte {offset + done}")

    def evict(self, offset: int, nbytes: int) -> None:
        """Drops those bytes from the page cache, unless a process has them mapped."""
        os.posix_fadvise(self._cached, offset, nbytes, os.POSIX_FADV_DONTNEED)

    def check(self) -> None:
        """Raises if the file has been written to since it was opened."""
        try:
            if self._current_stamp() == self._stamp:
                return
        except OSError as error:
            raise self._unreadable(error) from error
        raise ModelError(f"{self.path} was changed while in use; load the model again")

    @contextmanager
    def leased(self) -> Iterator[None]:
        """Writers wait meanwhile, if the system grants that: it does to the owner of a local file."""
        outermost = not self._leased and self._take_lease()
        try:
            yield
        finally:
            if outermost:
                self._leased, awaited = False, fcntl.fcntl(self._cached, fcntl.F_GETLEASE) == fcntl.F_UNLCK
                with suppress(OSError):  # the system may have lost patience, and taken it
                    fcntl.fcntl(self._cached, fcntl.F_SETLEASE, fcntl.F_UNLCK)
                if awaited:
                    time.sleep(WRITERS_TURN)

    def _take_lease(self) -> bool:
        with suppress(OSError, AttributeError):
            fcntl.fcntl(self._cached, fcntl.F_SETSIG, signal.SIGURG)  # ignored; the usual notice is fatal
            fcntl.fcntl(self._cached, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self._leased = True
        return self._leased

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._cached)
        return status.st_size, status.st_mtime_ns

    def _unreadable(self, error: OSError) -> ModelError:
        return ModelError(f"cannot read {self.path}: {error.strerror}")


def _open(path: Path, flags: int, closing: ExitStack) -> int:
    descriptor = os.open(path, os.O_RDONLY | flags)
    closing.callback(os.close, descriptor)
    return descriptor
