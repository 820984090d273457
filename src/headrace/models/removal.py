"""Removes a downloaded model or a conversion, and nothing else."""

import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from headrace.errors import HeadraceError, ModelError
from headrace.formats import checkpoint
from headrace.formats.gguf_names import is_projector
from headrace.formats.hub_cache import RepositoryCache, disk_size, open_cache
from headrace.models.catalog import CachedGgufs, HubName, checkpoint_files, parse_hub_name
from headrace.models.convert.config import GENERATION_CONFIG
from headrace.models.convert.folders import conversion_folder, conversions_root

_SETTINGS = {checkpoint.CONFIG, checkpoint.WEIGHTS_INDEX, GENERATION_CONFIG, *checkpoint.TOKENIZER_FILES}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Removal:
    name: str
    conversion: Path | None = None  # its folder
    cache: RepositoryCache | None = None
    files: list[Path] = field(default_factory=list)  # in `cache`

    def run(self) -> int:
        """Returns the bytes freed. A process that has loaded the model keeps running."""
        freed = 0
        with self._locked():
            if self.cache:
                freed += self.cache.remove([path for path in self.files if path.exists()])
            if self.conversion and self.conversion.exists():
                freed += disk_size(self.conversion.iterdir())
                shutil.rmtree(self.conversion)
        return freed

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with ExitStack() as locks:
            try:
                for path in self._lock_paths():
                    if path.parent.exists():
                        locks.enter_context(FileLock(path).acquire(0))
            except Timeout as error:
                raise HeadraceError(
                    f"{self.name} is being downloaded or converted; stop that first"
                ) from error
            yield

    def _lock_paths(self) -> set[Path]:
        paths = {self.conversion / "lock"} if self.conversion else set()
        if cache := self.cache:
            partial = (path for path in self.files if path.is_relative_to(cache.partials))
            paths |= {cache.lock_path(path.relative_to(cache.partials).parts[0]) for path in partial}
        return paths


def plan_removal(name: str) -> Removal:
    """Finds what a name stands for. It never guesses, so that repeating it removes no second model."""
    path = Path(name)
    if name and path.exists():
        conversion = conversion_folder(str(path.resolve())) if path.is_dir() else path.resolve().parent
        if conversion.exists() and conversion.parent.resolve() == conversions_root().resolve():
            return Removal(name if path.is_file() else f"the conversion of {name}", conversion)
        raise ModelError(f"{name} is a path; only conversions, and downloads by their name, can be removed")
    if not (hub_name := parse_hub_name(name)):
        raise ModelError(f"there is no model {name!r}; `headrace list` shows the names")
    return _in_cache(open_cache(hub_name.repository), hub_name)


def _in_cache(cache: RepositoryCache, name: HubName) -> Removal:
    """Vision projectors go with a repository's last model."""
    if name.is_bare and (checkpoint_files(cache) or conversion_folder(cache.name).exists()):
        return Removal(cache.name, conversion_folder(cache.name), cache, list(_own_checkpoint_files(cache)))
    ggufs = CachedGgufs(cache)
    names = {file: ggufs.name_of(file) for file in ggufs.files}
    for file, listed in names.items():
        spellings = {listed.tag.lower(), file.lower()}
        if file in (cache.tagged(name.tag), ggufs.index.named(name.tag)) or name.tag.lower() in spellings:
            others = ggufs.files.keys() - {file}
            projectors = [other for other in others if is_projector(other)]
            going = (
                [file, *projectors] if len(projectors) == len(others) and not is_projector(file) else [file]
            )
            return Removal(str(listed), None, cache, [path for own in going for path in ggufs.files[own]])
    choices = ", ".join(sorted(map(str, names.values())))
    advice = f"choose among {choices}" if choices else "`headrace list` shows the names"
    raise ModelError(f"there is no model {name}; {advice}")


def _own_checkpoint_files(cache: RepositoryCache) -> Iterable[Path]:
    """Leaves out a checkpoint with files that Headrace never fetches: another program uses it."""
    files = checkpoint_files(cache)
    weights = {name for name in files.values() if name.startswith("model") and name.endswith(".safetensors")}
    if set(files.values()) <= _SETTINGS | weights:
        return files
    log.info("The checkpoint stays for another program; `hf cache rm model/%s` removes it", cache.name)
    return files.keys() & cache.partial_files().keys()
