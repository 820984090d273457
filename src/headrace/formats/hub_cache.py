"""The Hugging Face cache, which Headrace shares with `huggingface_hub` and llama.cpp. Never uses the network.

models--OWNER--REPO/
    blobs/HASH                     a file's contents, or a link into the store that repositories share
    snapshots/COMMIT/NAME          a link to its blob; the file itself on a drive without links
    refs/main                      the commit of the latest download
    headrace-1/partial/HASH/NAME   an unfinished download
    headrace-1/tags/TAG.txt        the NAME that `owner/repo:TAG` was found to mean
"""

import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants

from headrace.formats.gguf_names import shard_names

OWN_FOLDER = "headrace-1"  # the number is the version of its layout


def cached_repositories() -> list["RepositoryCache"]:
    folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*"))
    return [RepositoryCache(folder.name.removeprefix("models--").replace("--", "/")) for folder in folders]


def open_cache(repository: str) -> "RepositoryCache":
    """Returns a repository's cache, which may be empty. As on the hub, the name's case does not matter."""
    exact = RepositoryCache(repository)
    alike = (cache for cache in cached_repositories() if cache.name.lower() == repository.lower())
    return exact if exact.folder.exists() else next(alike, exact)


class RepositoryCache:
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = Path(constants.HF_HUB_CACHE).resolve() / f"models--{name.replace('/', '--')}"
        self.blobs, self.snapshots = self.folder / "blobs", self.folder / "snapshots"
        self.partials, self._tags = self.folder / OWN_FOLDER / "partial", self.folder / OWN_FOLDER / "tags"
        self._main = self.folder / "refs" / "main"

    def files(self) -> dict[Path, str]:
        """Maps the files of every snapshot to their names in the repository."""
        return _files_by_folder(self.snapshots)

    def partial_files(self) -> dict[Path, str]:
        return _files_by_folder(self.partials)

    def snapshots_with(self, names: list[str]) -> list[Path]:
        """Returns the snapshots that hold all these files: `main`'s first, then by the time of download."""
        found = [at for at in self.snapshots.glob("*") if all((at / name).is_file() for name in names)]
        main = _read(self._main)
        return sorted(found, key=lambda at: (at.name != main, -(at / names[0]).lstat().st_mtime_ns))

    def gguf(self, name: str) -> Path | None:
        """Returns the latest copy of a GGUF whose shards are all of one commit."""
        return next((snapshot / name for snapshot in self.snapshots_with(shard_names(name))), None)

    def tagged(self, tag: str) -> str | None:
        return _read(self._tag_path(tag))

    def set_tag(self, tag: str, name: str) -> None:
        with suppress(OSError):  # a read-only cache still serves its models
            _write(self._tag_path(tag), name)

    def lock_path(self, blob: str) -> Path:
        """The lock that `huggingface_hub` also holds while it downloads this blob."""
        return self.folder.parent / ".locks" / self.folder.name / f"{blob}.lock"

    def link(self, commit: str, name: str, blob: str) -> None:
        path = self.snapshots / commit / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        try:
            path.symlink_to(os.path.relpath(self.blobs / blob, path.parent))
        except OSError:  # a drive without links, such as exFAT
            (self.blobs / blob).replace(path)

    def set_main(self, commit: str) -> None:
        _write(self._main, commit)

    def drop_partial(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        with suppress(OSError):  # stops at the first folder that is not empty
            os.removedirs(path.parent)

    def remove(self, paths: Collection[Path]) -> int:
        """Deletes files and partial files, and the blobs that only they used. Returns the bytes freed."""
        blobs = {blob for blob in _targets(paths) if blob.parent == self.blobs}
        freed = _unlink(paths)
        files, partial_files = self.files(), self.partial_files()
        blobs -= _targets(files)

        root = self.folder.parent
        shared = {blob for blob in _targets(blobs) if blob.parent.parent == root / "blobs"}
        freed += _unlink(blobs)
        freed += _unlink(shared - _targets(root.glob("*--*/blobs/*")))

        names = {*files.values(), *partial_files.values()}
        _unlink([tag for tag in self._tags.glob("*") if _read(tag) not in names])
        if not names and not any(self.blobs.glob("*")):  # another program may be downloading a blob
            shutil.rmtree(self.folder, ignore_errors=True)
        return freed

    def _tag_path(self, tag: str) -> Path:
        return self._tags / f"{quote(tag.lower(), safe='')}.txt"


def disk_size(paths: Iterable[Path]) -> int:
    """Sums the files' sizes, counting once a blob that several link to."""
    return sum(path.stat().st_size for path in {path.resolve() for path in paths})


def _files_by_folder(root: Path) -> dict[Path, str]:
    found = ((top, path) for top in root.glob("*") for path in top.rglob("*") if path.is_file())
    return {path: path.relative_to(top).as_posix() for top, path in found}


def _targets(paths: Iterable[Path]) -> set[Path]:
    """Follows each link by one step."""
    return {Path(os.path.normpath(path.parent / path.readlink())) for path in paths if path.is_symlink()}


def _unlink(paths: Collection[Path]) -> int:
    freed = 0
    for path in paths:
        freed += 0 if path.is_symlink() else path.stat().st_size
        path.unlink()
    return freed


def _read(path: Path) -> str | None:
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace").strip()
    return None


def _write(path: Path, text: str) -> None:
    if _read(path) == text:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    temporary.write_text(text, encoding="utf-8")
    temporary.replace(path)
