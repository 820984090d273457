"""DeepSeek-V2 and V3, Kimi-K2, GLM-4.7-Flash and Mistral 4: MLA, and MoE after a few dense layers."""

from headrace.kernels.operands import Gating
from headrace.layers.attention.mla import LatentAttention
from headrace.layers.decoder import DecoderLayer, Mixer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, SOFTMAX, Experts, SharedExpert, load_gating
from headrace.layers.rope import Rope
from headrace.models.model import Model

GLM_FLASH_VOCABULARY = 154880


def deepseek2(loader: WeightLoader) -> Model:
    (rope, softmax_gain), views = load_mla_rope(loader), loader.layers()
    # Early GLM-4.7-Flash files do not state their gating function. llama.cpp recognizes them this way.
    is_glm = loader.vocabulary_size() == GLM_FLASH_VOCABULARY and len(views) in (47, 48)
    gating = load_gating(loader, SIGMOID if is_glm else SOFTMAX)

    def layer(view: WeightLoader) -> DecoderLayer:
        return deepseek_layer(view, LatentAttention(view, rope, softmax_gain), gating)

    return Model(loader, [layer(view) for view in views], mtp_layer=layer)


def deepseek_layer(
    view: WeightLoader, mixer: Mixer, gating: Gating, ffn_norm: str = "ffn_norm"
) -> DecoderLayer:
    if view.index < view.count("leading_dense_block_count", 0):
        return DecoderLayer(view, mixer, Experts.dense(view), ffn_norm=ffn_norm)
    experts, shared_count = Experts.routed(view), view.count("expert_shared_count", 0)
    shared = SharedExpert(view, shared_count * experts.hidden) if shared_count else None
    return DecoderLayer(view, mixer, experts, gating=gating, shared=shared, ffn_norm=ffn_norm)


def load_mla_rope(loader: WeightLoader) -> tuple[Rope, float]:
    """Returns RoPE and a factor on the softmax scale, by which YaRN's mscale may apply to the whole head."""
    multiplier = loader.real("rope.scaling.yarn_log_multiplier", 0.0)
    rope = Rope(loader, loader.count("rope.dimension_count"), interleaved=True, yarn_mscale=not multiplier)
    return rope, (rope.mscale * (1 + multiplier * rope.log_factor)) ** 2 if multiplier else 1.0
