"""Downloads files into the hub's cache. Unlike `huggingface_hub`, it resumes them and checks their hashes."""

import hashlib
import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from http import HTTPStatus
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import constants

from headrace.errors import HeadraceError
from headrace.formats.hub import HubUnreachableError, RemoteFile, Revision, hub_errors
from headrace.formats.hub_cache import RepositoryCache
from headrace.progress import Progress
from headrace.sizes import GIB, MIB, format_size

RANGE_BYTES = 4 * GIB  # the hub sends no more than 50 GB in one response
RETRY_SECONDS = (1, 2, 4, 8, 16)  # the waits after failures with no new bytes between them
LOCK_POLL_SECONDS = 0.2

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
        with hub_errors(self.cache.name):
            self._prepare()
            total = sum(file.size for file in self.files)
            stage, done = f"Downloading {format_size(total)}", 0
            for file in self.files:
                if not _is_whole(self.snapshot / file.name, file):
                    self._add(file, lambda held, done=done: progress(stage, done + held, total), progress)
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

    def _add(self, file: RemoteFile, advance: Callable[..., None], progress: Progress) -> None:
        partial = self._partial(file)
        with self._lock(file, progress):
            if not self._is_cached(file):  # another process may have fetched it meanwhile
                _create(partial)
                self._fetch(file, partial, advance, progress)
                partial.replace(self.cache.blobs / file.blob)
            if not _is_whole(self.snapshot / file.name, file):
                self.cache.link(self.revision.commit, file.name, file.blob)
            self.cache.drop_partial(partial)

    def _lock(self, file: RemoteFile, progress: Progress) -> AbstractContextManager[object]:
        path = self.cache.lock_path(file.blob)
        path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            try:
                return FileLock(path).acquire(LOCK_POLL_SECONDS)
            except Timeout:
                progress("Waiting for another download", 0, 1)

    def _fetch(
        self, file: RemoteFile, path: Path, advance: Callable[[int], None], progress: Progress
    ) -> None:
        with path.open("r+b") as out:
            digest = _new_digest(file)
            while chunk := out.read(8 * MIB):
                digest.update(chunk)
                progress("Checking what was downloaded before", out.tell(), _size(path))

            furthest, waits = out.tell(), iter(RETRY_SECONDS)
            while (start := out.tell()) < file.size:
                end, timeout = min(start + RANGE_BYTES, file.size), constants.HF_HUB_DOWNLOAD_TIMEOUT
                try:
                    with (
                        hub_errors(self.cache.name),
                        self.revision.get_range(file.name, start, end, timeout) as response,
                    ):
                        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                            out.truncate(out.seek(0))
                            digest, end = _new_digest(file), file.size
                        for chunk in response.iter_bytes():
                            out.write(chunk)
                            digest.update(chunk)
                            advance(min(out.tell(), file.size))
                            if out.tell() > file.size:
                                break
                    if out.tell() < end:
                        raise HubUnreachableError(f"the hub sent only part of {file.name}")
                except HubUnreachableError as error:
                    if out.tell() > furthest:
                        furthest, waits = out.tell(), iter(RETRY_SECONDS)
                    if (wait := next(waits, None)) is None:
                        raise HubUnreachableError(f"{error}; run the command again to resume") from error
                    log.warning("%s; trying again in %g s", error, wait)
                    time.sleep(wait)
            out.flush()
            os.fsync(out.fileno())

        # A mirror's ETag may be neither kind of hash, which leaves only the size to check.
        is_hash = len(file.blob) == 2 * digest.digest_size
        if _size(path) != file.size or (is_hash and digest.hexdigest() != file.blob):
            os.truncate(path, 0)
            raise HeadraceError(
                f"{file.name} of {self.cache.name} does not match the hub's checksum, and was discarded; "
                "run the command again"
            )


def _new_digest(file: RemoteFile) -> "hashlib._Hash":
    return hashlib.sha256() if len(file.blob) == 64 else hashlib.sha1(b"blob %d\0" % file.size)


def _is_whole(path: Path, file: RemoteFile) -> bool:
    return path.is_file() and path.stat().st_size == file.size


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
