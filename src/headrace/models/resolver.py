"""Resolves a model's name or path to a local GGUF file, downloading and converting as needed."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from headrace.errors import ModelError
from headrace.formats import checkpoint, hub
from headrace.formats.gguf import GgufFile, shard_names
from headrace.models.convert.cache import convert_cached
from headrace.models.convert.config import GENERATION_CONFIG, Config
from headrace.models.convert.converter import predict_header
from headrace.models.convert.vocabulary import vocabulary_keys
from headrace.progress import Progress, silent

DEFAULT_QUANT = "Q4_K_M"
FALLBACK_QUANT = "Q8_0"

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+(?<!\.gguf))(?::(?P<quant>[\w./-]+))?", re.ASCII)


class Checkpoint(NamedTuple):
    folder: Path
    origin: str


class Remote(NamedTuple):
    repository: str
    files: list[str]
    gguf: str | None  # the first shard's name, or None for a checkpoint


def resolve(model: str | os.PathLike[str], progress: Progress = silent) -> Path:
    """Returns the GGUF for a file, any shard of one, a checkpoint folder, or `owner/repo[:quant]`."""
    found = _find(os.fspath(model))
    if isinstance(found, Path):
        return found
    if isinstance(found, Checkpoint):
        return convert_cached(*found, progress)
    repository, files, gguf = found
    if not gguf:
        return convert_cached(_download_checkpoint(repository, files, progress), repository, progress)
    first, *_ = [hub.download(repository, name, progress) for name in shard_names(gguf)]
    return first


def resolve_header(model: str) -> GgufFile:
    """Returns the header of what `resolve` would give, without downloading or converting any weights."""
    found = _find(model)
    if isinstance(found, Path):
        return GgufFile(found)
    if isinstance(found, Checkpoint):
        config, tensors = found.folder / checkpoint.CONFIG, checkpoint.read_tensors(found.folder)
    elif found.gguf:
        return hub.remote_gguf(found.repository, found.gguf)
    else:
        config = hub.download(found.repository, checkpoint.CONFIG, silent)
        tensors = hub.remote_tensors(found.repository)
    return predict_header(Config(config), tensors, Path(model))


def _find(name: str) -> Path | Checkpoint | Remote:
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
    if match := _HUB_NAME.fullmatch(name):
        return _from_hub(match["repository"], match["quant"])
    raise ModelError(
        f"{name} does not exist; a model is a GGUF file, a checkpoint folder or owner/repo[:quant]"
    )


def _from_folder(folder: Path) -> Checkpoint:
    models = hub.gguf_models([file.name for file in folder.iterdir()])
    if (folder / checkpoint.CONFIG).exists() and (not models or _is_whole_checkpoint(folder)):
        return Checkpoint(folder, str(folder.resolve()))
    advice = f"name one of its GGUF files: {', '.join(models)}" if models else "it has no config.json"
    raise ModelError(f"{folder} is a folder but not a checkpoint; {advice}")


def _is_whole_checkpoint(folder: Path) -> bool:
    needed = (checkpoint.CONFIG, *checkpoint.weight_files(folder))
    has_vocabulary = any((folder / name).exists() for name in checkpoint.VOCABULARY_FILES)
    return has_vocabulary and all((folder / name).exists() for name in needed)


def _from_hub(repository: str, quant: str | None) -> Path | Checkpoint | Remote:
    """Looks in the local cache first, and asks the hub only if that does not settle which file is meant."""
    folder = hub.cached_folder(repository)
    cached = _whole_ggufs(folder) if folder else {}
    if model := hub.find_quant(cached, quant or DEFAULT_QUANT):
        return cached[model]
    if folder and not quant and _is_whole_checkpoint(folder):
        return Checkpoint(folder, repository)
    try:
        files = hub.remote_files(repository)
    except hub.HubUnreachableError:
        if not quant and (model := _without_default(list(cached))):
            return cached[model]
        raise
    return Remote(repository, files, _choose(repository, quant, files))


def _whole_ggufs(folder: Path) -> dict[str, Path]:
    files = {file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf") if file.exists()}
    return {model: folder / model for model in hub.gguf_models(files) if files.issuperset(shard_names(model))}


def _without_default(models: list[str]) -> str | None:
    """Picks the model for a bare repository name, if there is no file of the default quant."""
    return models[0] if len(models) == 1 else hub.find_quant(models, FALLBACK_QUANT)


def _choose(repository: str, quant: str | None, files: list[str]) -> str | None:
    models = hub.gguf_models(files)
    model = hub.find_quant(models, quant or DEFAULT_QUANT) or (None if quant else _without_default(models))
    has_weights = checkpoint.WEIGHTS in files or checkpoint.WEIGHTS_INDEX in files
    if model or (has_weights and checkpoint.CONFIG in files and not quant):
        return model
    if models:
        advice = f"add :QUANT to choose among {', '.join(models)}"
        raise ModelError(f"{repository} has no {quant or DEFAULT_QUANT} file; {advice}")
    if has_weights and quant:
        raise ModelError(f"{repository} has no GGUF files; leave out :{quant} to convert its checkpoint")
    raise ModelError(f"{repository} holds neither GGUF files nor a safetensors checkpoint")


def _download_checkpoint(repository: str, files: list[str], progress: Progress) -> Path:
    config = Config(hub.download(repository, checkpoint.CONFIG, progress))
    folder = config.path.parent
    for name in (*checkpoint.TOKENIZER_FILES, GENERATION_CONFIG):
        if name in files:
            hub.download(repository, name, progress)
    vocabulary_keys(config)  # refuses an unsupported tokenizer before the long download

    # The weights come last, so a folder that has them all is complete.
    if checkpoint.WEIGHTS not in files:
        hub.download(repository, checkpoint.WEIGHTS_INDEX, progress)
    for name in checkpoint.weight_files(folder):
        hub.download(repository, name, progress)
    return folder
