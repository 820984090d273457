"""Builds the projector that a file describes, and finds the one that belongs to a model."""

import logging
from pathlib import Path

from headrace.config import ModelConfig
from headrace.errors import ModelError
from headrace.formats.gguf import GgufFile
from headrace.formats.gguf_names import GgufIndex, model_stem
from headrace.models.model import Model
from headrace.text.tokenizer import Tokenizer
from headrace.vision.gemma4 import Gemma4Unified, Gemma4V
from headrace.vision.glm import Glm4V, Glm5V
from headrace.vision.idefics3 import Idefics3
from headrace.vision.layers import VisionLoader
from headrace.vision.projector import Projector
from headrace.vision.qwen import Qwen3VL

log = logging.getLogger(__name__)

PROJECTORS: dict[str, type[Qwen3VL | Gemma4V | Gemma4Unified | Glm4V | Idefics3]] = {
    "qwen3vl_merger": Qwen3VL,
    "gemma4v": Gemma4V,
    "gemma4uv": Gemma4Unified,
    "glm4v": Glm4V,
    "glm5v": Glm5V,
    "idefics3": Idefics3,
}


def open_projector(path: Path, model: Model, tokenizer: Tokenizer) -> Projector:
    """Refuses one that does not fit the model. The caller must close its file."""
    file = GgufFile(path)
    try:
        projector = build_projector(file)
        _check_fit(projector, model, tokenizer)
    except BaseException:
        file.close()
        raise
    return projector


def build_projector(file: GgufFile) -> Projector:
    loader = VisionLoader(file, ModelConfig())
    if loader.architecture != "clip":
        loader.refuse(f"it is no vision projector: its architecture is {loader.architecture!r}")
    if (kind := loader.text("vision.projector_type", loader.text("projector_type", ""))) not in PROJECTORS:
        loader.refuse(f"the projector {kind!r} is not supported ({', '.join(PROJECTORS)} are)")
    projector = PROJECTORS[kind](loader)
    loader.check_all_used()
    return projector


def find_projector(model: Model, tokenizer: Tokenizer) -> Projector | None:
    """Looks beside the model and, if its folder is named after its quant, in the folder above."""
    path = model.loader.file.path.absolute()
    in_subfolder = not model_stem(path.parent.name)
    for folder in (path.parent, path.parent.parent)[: 1 + in_subfolder]:
        names = GgufIndex(dict.fromkeys((file.name for file in folder.glob("*.gguf")), 1))
        for name in names.projectors_for(path.name, one_model=folder.parent.name == "snapshots"):
            try:
                return open_projector(folder / name, model, tokenizer)
            except ModelError as error:
                log.info("Not used for images: %s", error)
    return None


def _check_fit(projector: Projector, model: Model, tokenizer: Tokenizer) -> None:
    own, name = model.loader, model.loader.file.path.name
    if own.architecture not in projector.architectures:
        reason = f"it is for {' or '.join(projector.architectures)}, not {own.architecture}"
    elif projector.output_width != own.width:
        reason = f"its embeddings have {projector.output_width} values, not {own.width}"
    elif projector.deepstack != (deepstack := own.count("n_deepstack_layers", 0)):
        reason = f"it has {projector.deepstack} deepstack layers, not {deepstack}"
    elif projector.mrope and not own.has_key("rope.dimension_sections"):
        reason = "that model has no M-RoPE"
    elif missing := [marker for marker in projector.markers if marker not in tokenizer.special_ids]:
        reason = f"that model has no token {missing[0]}"
    else:
        return
    projector.loader.refuse(f"it does not go with {name}: {reason}")
