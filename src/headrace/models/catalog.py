"""The models on this machine, under the names that load them. It uses no network, and imports little."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from headrace.formats.gguf_names import GgufIndex, is_projector, quant_of, shard_names
from headrace.formats.hub_cache import RepositoryCache, cached_repositories, disk_size
from headrace.models.convert.folders import conversion_folder, conversions_root

DEFAULT_TAG = "latest"  # Ollama's word for a name without a quant
DEFAULT_QUANT = "Q4_K_M"

_HUB_NAME = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?"
    r"(?P<repository>\w[\w.-]*/[\w.-]+(?<!\.gguf))(?::(?P<tag>[\w./+-]+))?",
    re.ASCII,
)

Status = Literal["ready", "incomplete", "companion"]  # a companion is a draft, a projector or an imatrix


class HubName(NamedTuple):
    repository: str
    tag: str  # a quant, a file's name or DEFAULT_TAG

    @property
    def is_bare(self) -> bool:
        return self.tag.lower() == DEFAULT_TAG

    @property
    def quant(self) -> str:
        return DEFAULT_QUANT if self.is_bare else self.tag

    def __str__(self) -> str:
        return self.repository if self.is_bare else f"{self.repository}:{self.tag}"


@dataclass(frozen=True)
class LocalModel:
    name: str  # `resolve` takes it
    status: Status
    path: Path | None  # the GGUF, or its first shard; None if it is not whole
    size: int  # bytes on disk, with earlier versions and a conversion's checkpoint
    modified: float  # seconds since the epoch


def parse_hub_name(name: str) -> HubName | None:
    match = _HUB_NAME.fullmatch(name)
    return HubName(match["repository"], match["tag"] or DEFAULT_TAG) if match else None


def local_models() -> list[LocalModel]:
    """Lists the GGUFs in the hub's cache, whichever program downloaded them, and the conversions."""
    models: list[LocalModel] = []
    conversions = set(conversions_root().glob("*/*.gguf"))
    for cache in cached_repositories():
        models += CachedGgufs(cache).models()
        if checkpoint := _checkpoint(cache):
            models.append(checkpoint)
            conversions -= {checkpoint.path}
    # The rest were made from a folder, or from a checkpoint that is gone.
    models += (_model(str(path), "ready", path, [path]) for path in conversions)
    return sorted(models, key=lambda model: model.name.lower())


class CachedGgufs:
    """A repository's downloaded GGUFs, across all its snapshots."""

    def __init__(self, cache: RepositoryCache) -> None:
        self.cache = cache
        self.files: defaultdict[str, list[Path]] = defaultdict(list)  # every version, by the first shard
        sizes = {}
        for path, name in (cache.partial_files() | cache.files()).items():
            if name.endswith(".gguf"):
                self.files[shard_names(name)[0]].append(path)
                sizes[name] = path.stat().st_size
        self.whole = {name: first for name in self.files if (first := cache.gguf(name))}
        self.index = GgufIndex({name: sizes[name] for model in self.whole for name in shard_names(model)})

    def find(self, name: HubName) -> str | None:
        """Returns the file that the name meant when it was downloaded, or else the best match."""
        tagged = self.cache.tagged(name.tag)
        return tagged if tagged in self.files else self.index.find(name.quant)

    def name_of(self, file: str) -> HubName:
        """Names a file by its quant, unless that would find another."""
        is_companion = is_projector(file) or (file in self.whole and file not in self.index.models)
        name = HubName(self.cache.name, file if is_companion else quant_of(file) or file)
        found = self.find(name) or next(other for other in self.files if name.tag in other)
        return name if found == file else HubName(self.cache.name, file)

    def models(self) -> Iterator[LocalModel]:
        for file, paths in self.files.items():
            path = self.whole.get(file)
            status: Status = "ready" if file in self.index.models else "companion" if path else "incomplete"
            yield _model(str(self.name_of(file)), status, path, paths)


def checkpoint_files(cache: RepositoryCache) -> dict[Path, str]:
    """Returns a repository's files other than GGUFs, if Headrace began to download or convert them."""
    partial, whole = (
        {path: name for path, name in files.items() if not name.endswith(".gguf")}
        for files in (cache.partial_files(), cache.files())
    )
    begun = partial | whole if conversion_folder(cache.name).exists() else partial
    return partial | whole if any(name.endswith(".safetensors") for name in begun.values()) else {}


def _checkpoint(cache: RepositoryCache) -> LocalModel | None:
    if not (files := checkpoint_files(cache)):
        return None
    converted = list(conversion_folder(cache.name).glob("*.gguf"))
    path = next(iter(converted), None)
    return _model(cache.name, "ready" if path else "incomplete", path, [*files, *converted])


def _model(name: str, status: Status, path: Path | None, files: list[Path]) -> LocalModel:
    return LocalModel(name, status, path, disk_size(files), max(file.stat().st_mtime for file in files))
