"""Downloads files into the hub's cache. Unlike `huggingface_hub`, it resumes them and checks their hashes."""

import hashlib
import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

from headrace.errors import HeadraceError
from headrace.formats.hub import HubUnreachableError, RemoteFile, Revision, hub_errors
from headrace.formats.hub_cache import RepositoryCache
from headrace.platforms.locks import wait_for_lock
from headrace.progress import Progress
from headrace.sizes import GIB, MIB, format_size

RANGE_BYTES = 4 * GIB  # the hub sends no more than 50 GB in one response
RETRY_SECONDS = (1, 2, 4, 8, 16)  # the waits after failures with no new bytes between them

log = logging.getLogger(__name__)


class Download:
    """Some files of one revision. Each appears in the cache only once it is whole and checked."""

    def __init__(self, revision: Revision, names: Sequence[str]) -> None:
        self.revision, self.files = revision, revision.describe(names)
        self.cache = RepositoryCache(revision.repository)
        self.snapshot = self.cache.snapshots / revision.commit

    def check_space(self, afterwards: Mapping[Path, int]) -> None:
        """Raises unless the disks hold what is left to download, and what other folders will need."""
        missing = sum(file.size - _size(self._partial(file)) for file in self._missing())
        needed: Counter[int] = Counter()  # by device
        for wanted, size in {self.cache.folder: missing, **afterwards}.items():
            folder = next(filter(Path.exists, (wanted, *wanted.absolute().parents)))
            needed[device := folder.stat().st_dev] += size
            if size and needed[device] > (free := shutil.disk_usage(folder).free):
                raise HeadraceError(
                    f"{self.cache.name} needs {format_size(needed[device])} more in {folder}, but only "
                    f"{format_size(free)} is free; make room, or point HF_HOME (downloads) or XDG_CACHE_HOME "
                    "(conversions) at another drive"
                )

    def run(self, progress: Progress) -> Path:
        """Returns the snapshot's folder."""
        done, total = 0, sum(file.size for file in self.files)
        stage = f"Downloading {format_size(total)}"

        def advance(held: int) -> None:
            progress(stage, done + held, total)

        with hub_errors(self.cache.name):
            self._prepare()
            for file in self.files:
                if not _is_whole(self.snapshot / file.name, file):
                    self._add(file, advance, progress)
                done += file.size
            self.cache.set_main(self.revision.commit)
        return self.snapshot

    def _partial(self, file: RemoteFile) -> Path:
        return self.cache.partials / file.blob / file.name

    def _is_cached(self, file: RemoteFile) -> bool:
        return _is_whole(self.snapshot / file.name, file) or _is_whole(self.cache.blobs / file.blob, file)

    def _missing(self) -> list[RemoteFile]:
        return [file for file in self.files if not self._is_cached(file)]

    def _prepare(self) -> None:
        """Gives each missing file a partial, which marks the model as unfinished. Drops stale ones."""
        for folder in (self.snapshot, self.cache.blobs):
            folder.mkdir(parents=True, exist_ok=True)
        names, wanted = {file.name for file in self.files}, set(map(self._partial, self._missing()))
        for path, name in self.cache.partial_files().items():
            if name in names and path not in wanted:
                self.cache.drop_partial(path)
        for path in wanted:
            _create(path)

    def _add(self, file: RemoteFile, advance: Callable[[int], None], progress: Progress) -> None:
        path = self._partial(file)
        with wait_for_lock(self.cache.lock_path(file.blob), progress, "Waiting for another download"):
            if not self._is_cached(file):  # another process may have fetched it meanwhile
                _create(path)
                with path.open("r+b") as out:
                    partial = _PartialFile(file, out, progress)
                    self._fetch(partial, advance)
                    partial.finish()
                path.replace(self.cache.blobs / file.blob)
            if not _is_whole(self.snapshot / file.name, file):
                self.cache.link(self.revision.commit, file.name, file.blob)
            self.cache.drop_partial(path)

    def _fetch(self, partial: "_PartialFile", advance: Callable[[int], None]) -> None:
        """Fetches the rest of a file, retrying for as long as that gets further."""
        furthest, waits = partial.size, iter(RETRY_SECONDS)
        while partial.size < partial.file.size:
            try:
                self._fetch_range(partial, advance)
            except HubUnreachableError as error:
                if partial.size > furthest:
                    furthest, waits = partial.size, iter(RETRY_SECONDS)
                if (wait := next(waits, None)) is None:
                    raise HubUnreachableError(f"{error}; run the command again to resume") from error
                log.warning("%s; trying again in %g s", error, wait)
                time.sleep(wait)

    def _fetch_range(self, partial: "_PartialFile", advance: Callable[[int], None]) -> None:
        file = partial.file
        end = min(partial.size + RANGE_BYTES, file.size)
        with hub_errors(self.cache.name), self.revision.get_range(file.name, partial.size, end) as response:
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:  # it is the whole file
                partial.clear()
                end = file.size
            for chunk in response.iter_bytes():
                partial.append(chunk)
                if partial.size > file.size:
                    return
                advance(partial.size)
        if partial.size < end:
            raise HubUnreachableError(f"the hub sent only part of {file.name}")


class _PartialFile:
    """The beginning of a file, hashed as it grows."""

    def __init__(self, file: RemoteFile, out: BinaryIO, progress: Progress) -> None:
        self.file, self._out, self._digest = file, out, _new_digest(file)
        held = os.fstat(out.fileno()).st_size
        while chunk := out.read(8 * MIB):
            self._digest.update(chunk)
            progress("Checking what was downloaded before", self.size, held)

    @property
    def size(self) -> int:
        return self._out.tell()

    def append(self, chunk: bytes) -> None:
        self._out.write(chunk)
        self._digest.update(chunk)

    def clear(self) -> None:
        self._out.truncate(self._out.seek(0))
        self._digest = _new_digest(self.file)

    def finish(self) -> None:
        is_hash = len(self.file.blob) == 2 * self._digest.digest_size  # a mirror's ETag may be neither kind
        if self.size != self.file.size or (is_hash and self._digest.hexdigest() != self.file.blob):
            self.clear()
            raise HeadraceError(
                f"{self.file.name} does not match the hub's checksum and was discarded; run the command again"
            )
        self._out.flush()
        os.fsync(self._out.fileno())


def _new_digest(file: RemoteFile) -> "hashlib._Hash":
    return hashlib.sha256() if len(file.blob) == 64 else hashlib.sha1(b"blob %d\0" % file.size)


def _is_whole(path: Path, file: RemoteFile) -> bool:
    return path.is_file() and path.stat().st_size == file.size


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
