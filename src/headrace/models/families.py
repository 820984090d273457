"""Which model file serves which GGUF architecture."""

from collections.abc import Callable

from headrace.blocks.blueprint import Blueprint
from headrace.formats.gguf import GgufFile
from headrace.models.granite import GRANITE_MOE, granitemoe
from headrace.models.llama import LLAMA, MIXTRAL, llama
from headrace.models.model import Model
from headrace.models.qwen3 import QWEN3, QWEN3_MOE, qwen3, qwen3moe

FAMILIES: dict[str, Callable[[Blueprint], Model]] = {
    "granitemoe": granitemoe,
    "llama": llama,
    "qwen3": qwen3,
    "qwen3moe": qwen3moe,
}
RECIPES = (GRANITE_MOE, LLAMA, MIXTRAL, QWEN3, QWEN3_MOE)


def build(file: GgufFile) -> Model:
    """The model that the file describes. Only its header is read."""
    source = Blueprint(file)
    if source.architecture not in FAMILIES:
        source.refuse(f"architecture {source.architecture!r} is not supported ({', '.join(FAMILIES)} are)")
    model = FAMILIES[source.architecture](source)
    source.check_all_used()
    return model
