"""Maps each GGUF architecture to the code that builds its model."""

from collections.abc import Callable

from headrace.config import ModelConfig
from headrace.formats.gguf import GgufFile
from headrace.layers.loader import WeightLoader
from headrace.models.deepseek2 import deepseek2
from headrace.models.deepseek4 import deepseek4
from headrace.models.deepseek41 import DeepSeek41
from headrace.models.gemma4 import Gemma4
from headrace.models.glm4moe import glm4moe
from headrace.models.glm5_next import glm5_next
from headrace.models.glm_dsa import GlmDsa
from headrace.models.gpt_oss import gpt_oss
from headrace.models.granite import granite
from headrace.models.llama import llama
from headrace.models.llama4 import llama4
from headrace.models.model import Model
from headrace.models.nemotron_h import nemotron_h
from headrace.models.qwen3 import qwen3, qwen3moe
from headrace.models.qwen4exp import Qwen4
from headrace.models.qwen35 import qwen3next, qwen35

FAMILIES: dict[str, Callable[[WeightLoader], Model]] = {
    "deepseek2": deepseek2,
    "deepseek4": deepseek4,
    "deepseek41": DeepSeek41,
    "gemma4": Gemma4,
    "glm4moe": glm4moe,
    "glm5-next": glm5_next,
    "glm5next": glm5_next,  # as Unsloth spells it
    "glm-dsa": GlmDsa,
    "gpt-oss": gpt_oss,
    "granite": granite,
    "granitemoe": granite,
    "llama": llama,
    "llama4": llama4,
    "nemotron_h": nemotron_h,
    "nemotron_h_moe": nemotron_h,
    "qwen3": qwen3,
    "qwen35": qwen35,
    "qwen35moe": qwen35,
    "qwen3moe": qwen3moe,
    "qwen3next": qwen3next,
    "qwen4exp": Qwen4,
}


def build(file: GgufFile, options: ModelConfig, mtp_file: GgufFile | None = None) -> Model:
    """Builds the model that a file describes, reading only its header."""
    loader = WeightLoader(file, options, mtp_file)
    if loader.architecture not in FAMILIES:
        loader.refuse(f"architecture {loader.architecture!r} is not supported ({', '.join(FAMILIES)} are)")
    model = FAMILIES[loader.architecture](loader)
    loader.check_all_used()
    if options.experts_used and all(layer.experts.count == 1 for layer in model.layers):
        loader.refuse("it is dense, so --experts-used has nothing to choose between")
    return model
