"""Resolves a model's name or path to a local GGUF file, downloading and converting as needed."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from headrace.errors import ModelError
from headrace.formats import checkpoint
from headrace.formats.gguf import GgufFile
from headrace.formats.gguf_names import GgufIndex, shard_names
from headrace.formats.hub import HubUnreachableError, Revision, latest_revision
from headrace.formats.hub_cache import RepositoryCache, open_cache
from headrace.formats.hub_download import Download
from headrace.models.catalog import CachedGgufs, HubName, parse_hub_name
from headrace.models.convert.cache import convert_cached
from headrace.models.convert.config import GENERATION_CONFIG, Config
from headrace.models.convert.converter import predict_header
from headrace.models.convert.folders import conversion_folder
from headrace.models.convert.vocabulary import vocabulary_keys
from headrace.progress import Progress, silent

FALLBACK_QUANT = "Q8_0"

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    folder: Path
    origin: str


class Remote(NamedTuple):
    name: HubName
    revision: Revision
    gguf: str | None  # the first shard's name, or None for a checkpoint


def resolve(
    model: str | os.PathLike[str], progress: Progress = silent, *, update: bool = False, mmproj: bool = True
) -> Path:
    """Returns the GGUF for a file, any shard of one, a checkpoint folder, or `[hf.co/]owner/repo[:quant]`.

    With `update`, it asks the hub even for a model that is downloaded, and fetches what has changed.
    With `mmproj`, a download includes the repository's vision projector.
    """
    found = _find(os.fspath(model), update)
    if isinstance(found, Path):
        return found
    if isinstance(found, Checkpoint):
        return convert_cached(*found, progress)
    name, revision, gguf = found
    log.info("%s is %s", name, gguf or "a checkpoint, which is converted to Q8_0")
    if gguf:
        return _download_gguf(name, revision, gguf, progress, mmproj)
    return convert_cached(_download_checkpoint(revision, progress), name.repository, progress)


def resolve_header(model: str) -> GgufFile:
    """Returns the header of what `resolve` would give, without downloading or converting any weights."""
    found = _find(model, update=False)
    if isinstance(found, Path):
        return GgufFile(found)
    if isinstance(found, Checkpoint):
        folder, tensors = found.folder, checkpoint.read_tensors(found.folder)
    elif found.gguf:
        return found.revision.gguf(found.gguf)
    else:
        folder, tensors = Download(found.revision, [checkpoint.CONFIG]).run(silent), found.revision.tensors()
    return predict_header(Config(folder / checkpoint.CONFIG), tensors, Path(model))


def _find(name: str, update: bool) -> Path | Checkpoint | Remote:
    if not name:
        raise ModelError("the model's name is empty")
    path = Path(name)
    try:
        if path.is_dir():
            return _from_folder(path)
        if path.exists():
            return path
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error
    if not (hub_name := parse_hub_name(name)):
        raise ModelError(
            f"{name} does not exist; a model is a GGUF file, a checkpoint folder or owner/repo[:quant]"
        )
    cache = open_cache(hub_name.repository)
    hub_name = hub_name._replace(repository=cache.name)
    return _from_hub(hub_name) if update else _from_cache_or_hub(hub_name, cache)


def _from_folder(folder: Path) -> Checkpoint:
    models = GgufIndex({file.name: 0 for file in folder.iterdir()}).models
    if (folder / checkpoint.CONFIG).exists() and (not models or _is_whole_checkpoint(folder)):
        return Checkpoint(folder, str(folder.resolve()))
    advice = f"name one of its GGUF files: {', '.join(models)}" if models else "it has no config.json"
    raise ModelError(f"{folder} is a folder but not a checkpoint; {advice}")


def _is_whole_checkpoint(folder: Path) -> bool:
    needed = (checkpoint.CONFIG, *checkpoint.weight_files(folder))
    has_vocabulary = any((folder / name).exists() for name in checkpoint.VOCABULARY_FILES)
    return has_vocabulary and all((folder / name).exists() for name in needed)


def _from_cache_or_hub(name: HubName, cache: RepositoryCache) -> Path | Checkpoint | Remote:
    """Asks the hub only if the cache does not settle which file is meant."""
    cached = CachedGgufs(cache)
    file = cached.find(name)
    if not file and name.is_bare:
        for folder in filter(_is_whole_checkpoint, cache.snapshots_with([checkpoint.CONFIG])):
            return Checkpoint(folder, cache.name)
    if not file or file not in cached.whole:
        try:
            remote = _from_hub(name)
        except HubUnreachableError:
            if file or not (file := _choose(name, cached.index)):
                raise
            log.warning("the hub cannot be reached, so %s is taken to mean the downloaded %s", name, file)
            return cached.whole[file]
        if not (file := remote.gguf) or file not in cached.whole:
            return remote
    cache.set_tag(name.tag, file)
    log.info("%s is %s", name, file)
    return cached.whole[file]


def _from_hub(name: HubName) -> Remote:
    revision = latest_revision(name.repository)
    index, files = GgufIndex(revision.sizes), revision.sizes
    gguf = _choose(name, index)
    has_weights = checkpoint.WEIGHTS in files or checkpoint.WEIGHTS_INDEX in files
    if gguf or (has_weights and checkpoint.CONFIG in files and name.is_bare):
        return Remote(name, revision, gguf)
    if choices := index.models or sorted(index.sizes):
        advice = f"add :QUANT or :FILE to choose among {', '.join(choices)}"
        raise ModelError(f"{name.repository} has no {name.quant} file; {advice}")
    if has_weights and not name.is_bare:
        advice = f"leave out :{name.tag} to convert its checkpoint"
        raise ModelError(f"{name.repository} has no GGUF files; {advice}")
    raise ModelError(f"{name.repository} holds neither GGUF files nor a safetensors checkpoint")


def _choose(name: HubName, index: GgufIndex) -> str | None:
    if not name.is_bare:
        return index.find(name.tag) or index.find_prefix(name.tag)
    only = index.models[0] if len(index.models) == 1 else None
    return index.find(name.quant) or index.find(FALLBACK_QUANT) or only


def _download_gguf(name: HubName, revision: Revision, gguf: str, progress: Progress, mmproj: bool) -> Path:
    cache, files = RepositoryCache(name.repository), shard_names(gguf)
    head = Path(gguf).with_name(f"mtp-{Path(gguf).name}").as_posix()
    if head in revision.sizes and cache.gguf(head):  # it is used only if it lies beside the model
        files += shard_names(head)
    if mmproj:
        files += GgufIndex(revision.sizes).projectors_for(gguf, one_model=True)[:1]
    download = Download(revision, files)
    download.check_space({})
    cache.set_tag(name.tag, gguf)
    return download.run(progress) / gguf


def _download_checkpoint(revision: Revision, progress: Progress) -> Path:
    """Fetches the weights last, once all else proves to be supported and the disk to be large enough."""
    config = Config(Download(revision, [checkpoint.CONFIG]).run(silent) / checkpoint.CONFIG)
    settings = [*checkpoint.TOKENIZER_FILES, GENERATION_CONFIG]
    if checkpoint.WEIGHTS not in revision.sizes:
        settings.append(checkpoint.WEIGHTS_INDEX)
    folder = Download(revision, [name for name in settings if name in revision.sizes]).run(silent)
    vocabulary_keys(config)

    weights = Download(revision, checkpoint.weight_files(folder))
    converted = sum(
        tensor.nbytes for tensor in predict_header(config, revision.tensors(), folder).tensors.values()
    )
    home = conversion_folder(revision.repository)
    replaced = sum(path.stat().st_size for path in home.glob("*.gguf"))
    weights.check_space({home: max(converted - replaced, 0)})
    return weights.run(progress)
