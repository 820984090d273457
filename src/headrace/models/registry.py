"""Maps each GGUF architecture to the code that builds its model."""

from collections.abc import Callable
from typing import NamedTuple

from headrace.config import ModelConfig
from headrace.formats.gguf import GgufFile
from headrace.layers.loader import WeightLoader
from headrace.models.afmoe import afmoe
from headrace.models.bailingmoe2 import bailingmoe2
from headrace.models.bailingmoe3 import bailingmoe3
from headrace.models.cohere2moe import cohere2moe
from headrace.models.deepseek import deepseek, ernie4_5
from headrace.models.deepseek2 import deepseek2
from headrace.models.deepseek4 import deepseek4
from headrace.models.deepseek32 import deepseek32
from headrace.models.deepseek41 import DeepSeek41
from headrace.models.exaone_moe import exaone_moe, maple
from headrace.models.gemma3 import gemma3
from headrace.models.gemma4 import Gemma4
from headrace.models.glm4moe import glm4moe
from headrace.models.glm5_next import glm5_next
from headrace.models.glm_dsa import GlmDsa
from headrace.models.gpt_oss import gpt_oss
from headrace.models.granite import granite
from headrace.models.hunyuan_moe import hunyuan_moe
from headrace.models.hy_v4 import hy_v4
from headrace.models.kimi_k3 import KimiK3
from headrace.models.kimi_linear import kimi_linear
from headrace.models.laguna import laguna
from headrace.models.lfm2 import lfm2
from headrace.models.llama import llama
from headrace.models.llama4 import llama4
from headrace.models.mellum import mellum
from headrace.models.mimo2 import mimo2
from headrace.models.minimax_m2 import minimax_m2
from headrace.models.minimax_m3 import minimax_m3
from headrace.models.mistral3 import mistral3
from headrace.models.model import Model
from headrace.models.nemotron_h import nemotron_h
from headrace.models.olmoe import olmoe
from headrace.models.qwen2 import qwen2
from headrace.models.qwen3 import qwen3, qwen3moe
from headrace.models.qwen4exp import Qwen4
from headrace.models.qwen35 import qwen3next, qwen35
from headrace.models.step35 import step35


class Family(NamedTuple):
    """`tests/support/architectures.py` generates the table in docs/models.md from these."""

    build: Callable[[WeightLoader], Model]
    models: str
    token_mixing: str = "Attention"
    oracles: str = "`transformers`, llama.cpp"  # whose logits it was checked against


WINDOW, LATENT, DELTA_NET = "Sliding window, attention", "Latent attention", "Delta net, gated attention"
COMPRESSED, GATED_WINDOW = "Sliding window, compressed attention", "Sliding window, gated attention"
KDA, LLAMA_CPP = "Delta net, latent attention", "llama.cpp"

FAMILIES = {
    "afmoe": Family(afmoe, "Trinity", GATED_WINDOW),
    "bailingmoe": Family(deepseek, "Ling and Ring 1", oracles=LLAMA_CPP),
    "bailingmoe2": Family(bailingmoe2, "Ling and Ring 2.0", oracles=LLAMA_CPP),
    "bailingmoe3": Family(bailingmoe3, "Ling 3.0", KDA),
    "cohere2moe": Family(cohere2moe, "North Mini Code", WINDOW),
    "deepseek": Family(deepseek, "DeepSeekMoE", oracles=LLAMA_CPP),
    "deepseek2": Family(deepseek2, "DeepSeek-V2, V3 and R1, Kimi-K2, GLM-4.7-Flash, Mistral Large 3", LATENT),
    "deepseek32": Family(deepseek32, "DeepSeek-V3.2", "Sparse latent attention"),
    "deepseek4": Family(deepseek4, "DeepSeek-V4", COMPRESSED),
    "deepseek41": Family(DeepSeek41, "DeepSeek-V4.1", COMPRESSED, LLAMA_CPP),
    "dots1": Family(bailingmoe2, "dots.llm1"),
    "ernie4_5-moe": Family(ernie4_5, "ERNIE 4.5"),
    "exaone-moe": Family(exaone_moe, "K-EXAONE", WINDOW),
    "flint": Family(exaone_moe, "Flint", "Sliding window, attention with sinks", LLAMA_CPP),
    "gemma3": Family(gemma3, "Gemma 3", WINDOW),
    "gemma4": Family(Gemma4, "Gemma 4: dense, MoE, E2B and E4B", WINDOW),
    "glm-dsa": Family(GlmDsa, "GLM-5 to 5.2", "Sparse latent attention"),
    "glm4moe": Family(glm4moe, "GLM-4.5 to 4.7, GLM-4.5V"),
    "glm5-next": Family(glm5_next, "GLM-5.3-Flash", "Delta net, sparse latent attention"),
    "gpt-oss": Family(gpt_oss, "gpt-oss", "Sliding window, attention with sinks"),
    "granite": Family(granite, "Granite 3, and dense Granite 4 without Mamba layers"),
    "granite_swa": Family(granite, "Granite SWA", "Sliding window, attention with sinks"),
    "granitehybrid": Family(granite, "Granite 4.0 H", "Mamba-2, attention"),
    "granitemoe": Family(granite, "Granite 3 MoE"),
    "hunyuan-moe": Family(hunyuan_moe, "Hunyuan-A13B"),
    "hy_v3": Family(bailingmoe2, "Hy3"),
    "hy_v4": Family(hy_v4, "Hy4", "Sparse latent attention with sinks"),
    "kimi-k3": Family(KimiK3, "Kimi-K3", KDA, LLAMA_CPP),
    "kimi-k31": Family(KimiK3, "Kimi-K3.1", "Delta net, sparse latent attention", LLAMA_CPP),
    "kimi-linear": Family(kimi_linear, "Kimi Linear", KDA),
    "laguna": Family(laguna, "Laguna", GATED_WINDOW),
    "lfm2": Family(lfm2, "LFM2 and 2.5, dense", "Convolution, attention"),
    "lfm2moe": Family(lfm2, "LFM2 and 2.5", "Convolution, attention"),
    "llama": Family(llama, "Llama 2 and 3, Mistral, Mixtral"),
    "llama4": Family(llama4, "Llama 4", "Chunked attention, attention"),
    "maple": Family(maple, "Maple", WINDOW, LLAMA_CPP),
    "mellum": Family(mellum, "Mellum 2", WINDOW),
    "mimo2": Family(mimo2, "MiMo-V2 and V2.5", "Sliding window with sinks, attention"),
    "minimax-m2": Family(minimax_m2, "MiniMax-M2 and its updates"),
    "minimax-m3": Family(minimax_m3, "MiniMax-M3, for text", "Sparse attention"),
    "mistral3": Family(mistral3, "Ministral 3, Devstral 2"),
    "mistral4": Family(deepseek2, "Mistral Small 4, for text", LATENT),
    "nemotron_h": Family(nemotron_h, "Nemotron-H up to 8B, Nano 2", "Mamba-2, attention"),
    "nemotron_h_moe": Family(nemotron_h, "Nemotron 3", "Mamba-2, attention"),
    "olmoe": Family(olmoe, "OLMoE"),
    "qwen2": Family(qwen2, "Qwen2 and 2.5, QwQ"),
    "qwen2moe": Family(qwen2, "Qwen1.5-MoE, Qwen2-57B"),
    "qwen3": Family(qwen3, "Qwen3, dense"),
    "qwen35": Family(qwen35, "Qwen3.5, 3.6 and 3.8, dense", DELTA_NET),
    "qwen35moe": Family(qwen35, "Qwen3.5, 3.6 and 3.8", DELTA_NET),
    "qwen3moe": Family(qwen3moe, "Qwen3, Qwen3-Coder"),
    "qwen3next": Family(qwen3next, "Qwen3-Next, Qwen3-Coder-Next", DELTA_NET),
    "qwen3vl": Family(qwen3, "Qwen3-VL, dense"),
    "qwen3vlmoe": Family(qwen3moe, "Qwen3-VL"),
    "qwen4exp": Family(Qwen4, "Qwen3.8-Flash-Next", "Delta net, sparse attention"),
    "step35": Family(step35, "Step 3.5 and 3.7 Flash", GATED_WINDOW),
}
FAMILIES["glm5next"] = FAMILIES["glm5-next"]  # as Unsloth spells it


def build(file: GgufFile, options: ModelConfig, mtp_file: GgufFile | None = None) -> Model:
    """Builds the model that a file describes, reading only its header."""
    loader = WeightLoader(file, options, mtp_file)
    if loader.architecture not in FAMILIES:
        loader.refuse(f"architecture {loader.architecture!r} is not supported ({', '.join(FAMILIES)} are)")
    model = FAMILIES[loader.architecture].build(loader)
    loader.check_all_used()
    if options.experts_used and all(layer.experts.count == 1 for layer in model.layers):
        loader.refuse("it is dense, so --experts-used has nothing to choose between")
    return model


def rebuild(model: Model, options: ModelConfig, mtp_file: GgufFile | None = None) -> Model:
    """Builds the same model, or the same part of one, with other options."""
    whole = build(model.loader.file, options, mtp_file)
    return model.part.select(whole) if model.part else whole
