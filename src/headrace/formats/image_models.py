"""Tells image generation models from others, by their headers alone."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

from headrace.errors import ModelError
from headrace.formats import checkpoint
from headrace.formats.gguf import GgufFile

Family = Literal["sd", "sdxl", "z-image"]

MODEL_INDEX = "model_index.json"
PIPELINES: dict[str, Family] = {
    "StableDiffusionPipeline": "sd",
    "StableDiffusionXLPipeline": "sdxl",
    "ZImagePipeline": "z-image",
}
_TELLTALES: dict[str, Family] = {  # the start of a tensor's name, after any "model.diffusion_model."
    "cap_embedder.": "z-image",
    "conditioner.embedders.1.": "sdxl",
    "cond_stage_model.transformer.": "sd",
}


def image_family(path: Path) -> Family | None:
    """None for anything else. Raises for damaged safetensors, or a folder of another pipeline."""
    if (path / MODEL_INDEX).is_file():
        if (name := checkpoint.read_json(path / MODEL_INDEX).get("_class_name")) not in PIPELINES:
            raise ModelError(f"{path} is a {name}, which is not supported ({', '.join(PIPELINES)} are)")
        return PIPELINES[name]
    if path.suffix == ".safetensors" and path.is_file():
        return _by_names([tensor.name for tensor in checkpoint.tensors_in(path)])
    if path.suffix == ".gguf" and path.is_file():
        with suppress(ModelError), GgufFile(path) as file:  # whoever loads it reports that
            return "z-image" if _by_names(file.tensors) == "z-image" else None
    return None


def _by_names(names: Collection[str]) -> Family | None:
    plain = [name.removeprefix("model.diffusion_model.") for name in names]
    return next(
        (family for start, family in _TELLTALES.items() if any(own.startswith(start) for own in plain)), None
    )
