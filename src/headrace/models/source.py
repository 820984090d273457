"""From what a user calls a model to a GGUF file on this machine."""

import os
import re
from pathlib import Path

from headrace.errors import ModelError
from headrace.formats import checkpoint, hub
from headrace.formats.gguf import shard_names
from headrace.models.conversion.cache import converted
from headrace.models.conversion.config import Config
from headrace.models.conversion.vocabulary import vocabulary_keys
from headrace.progress import Progress, silent

DEFAULT_QUANT = "Q4_K_M"
SECOND_QUANT = "Q8_0"

_ON_THE_HUB = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+(?<!\.gguf))(?::(?P<quant>[\w./-]+))?", re.ASCII)


def resolve(model: str | os.PathLike[str], progress: Progress = silent) -> Path:
    """`model` is a GGUF file, any shard of one, a checkpoint folder, or `owner/repo[:quant]` on the hub."""
    name = os.fspath(model)
    if not name:
        raise ModelError("the model's name is empty")
    path = Path(name)
    try:
        if path.is_dir():
            return _from_folder(path, progress)
        if path.exists():
            return path
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error
    if match := _ON_THE_HUB.fullmatch(name):
        return _from_hub(match["repository"], match["quant"], progress)
    raise ModelError(
        f"{name} does not exist; a model is a GGUF file, a checkpoint folder or owner/repo[:quant]"
    )


def _from_folder(folder: Path, progress: Progress) -> Path:
    models = hub.gguf_models([file.name for file in folder.iterdir()])
    if (folder / checkpoint.CONFIG).exists() and (not models or _is_whole_checkpoint(folder)):
        return converted(folder, str(folder.resolve()), progress)
    advice = (
        f"name one of its GGUF files: {', '.join(models)}" if models else f"it has no {checkpoint.CONFIG}"
    )
    raise ModelError(f"{folder} is a folder but not a checkpoint; {advice}")


def _is_whole_checkpoint(folder: Path) -> bool:
    needed = (checkpoint.CONFIG, *checkpoint.weight_files(folder))
    has_vocabulary = any((folder / name).exists() for name in checkpoint.VOCABULARY_FILES)
    return has_vocabulary and all((folder / name).exists() for name in needed)


def _from_hub(repository: str, quant: str | None, progress: Progress) -> Path:
    """Asks the hub only when the cache cannot settle what is meant."""
    folder = hub.cached_folder(repository)
    cached = _whole_ggufs(folder) if folder else {}
    if model := hub.find_quant(cached, quant or DEFAULT_QUANT):
        return cached[model]
    if folder and not quant and _is_whole_checkpoint(folder):
        return converted(folder, repository, progress)
    try:
        files = hub.remote_files(repository)
    except hub.HubUnreachableError:
        if not quant and (model := _without_default(list(cached))):
            return cached[model]
        raise
    return _download(repository, quant, files, progress)


def _whole_ggufs(folder: Path) -> dict[str, Path]:
    files = {file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf") if file.exists()}
    return {model: folder / model for model in hub.gguf_models(files) if files.issuperset(shard_names(model))}


def _without_default(models: list[str]) -> str | None:
    """What a bare repository name means when there is no file of the default quant."""
    return models[0] if len(models) == 1 else hub.find_quant(models, SECOND_QUANT)


def _download(repository: str, quant: str | None, files: list[str], progress: Progress) -> Path:
    models = hub.gguf_models(files)
    model = hub.find_quant(models, quant or DEFAULT_QUANT) or (None if quant else _without_default(models))
    if model:
        first, *_ = [hub.download(repository, name, progress) for name in shard_names(model)]
        return first
    has_weights = checkpoint.WEIGHTS in files or checkpoint.WEIGHTS_INDEX in files
    if has_weights and checkpoint.CONFIG in files and not quant:
        return converted(_download_checkpoint(repository, files, progress), repository, progress)
    if models:
        raise ModelError(
            f"{repository} has no {quant or DEFAULT_QUANT} file; add :QUANT to choose among "
            + ", ".join(models)
        )
    if has_weights and quant:
        raise ModelError(f"{repository} has no GGUF files; leave out :{quant} to convert its checkpoint")
    raise ModelError(f"{repository} holds neither GGUF files nor a safetensors checkpoint")


def _download_checkpoint(repository: str, files: list[str], progress: Progress) -> Path:
    config = Config(hub.download(repository, checkpoint.CONFIG, progress))
    folder = config.path.parent
    for name in checkpoint.TOKENIZER_FILES:
        if name in files:
            hub.download(repository, name, progress)
    vocabulary_keys(
        config
    )  # an unsupported tokenizer, like an unsupported config, is refused before the wait

    # The weights come last, so a folder that has them all is whole.
    if checkpoint.WEIGHTS not in files:
        hub.download(repository, checkpoint.WEIGHTS_INDEX, progress)
    for name in checkpoint.weight_files(folder):
        hub.download(repository, name, progress)
    return folder
