"""DeepSeek-V2 and V3, Kimi-K2 and GLM-4.7-Flash: latent attention, and dense layers before the experts."""

from headrace.kernels.operands import Gating
from headrace.layers.attention.mla import LatentAttention
from headrace.layers.decoder import DecoderLayer, Mixer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, SOFTMAX, Experts, SharedExpert, stated_gating
from headrace.layers.rope import Rope
from headrace.models.model import Model

GLM_FLASH_VOCABULARY = 154880


def rope_and_gain(loader: WeightLoader) -> tuple[Rope, float]:
    """With a multiplier, YaRN's larger magnitude applies to the whole head, and not only the rotated part."""
    multiplier = loader.real("rope.scaling.yarn_log_multiplier", 0.0)
    rope = Rope(loader, loader.count("rope.dimension_count"), adjacent=True, yarn_gain=not multiplier)
    return rope, (rope.gain * (1 + multiplier * rope.log_stretch)) ** 2 if multiplier else 1.0


def deepseek2(loader: WeightLoader) -> Model:
    (rope, gain), blocks = rope_and_gain(loader), loader.layers()
    # Early GLM-4.7-Flash files do not say how they route. This is how llama.cpp tells them.
    words = loader.vocabulary_size()
    is_glm = len(blocks) in (47, 48) and words == GLM_FLASH_VOCABULARY
    gating = stated_gating(loader, SIGMOID if is_glm else SOFTMAX)

    def layer(block: WeightLoader) -> DecoderLayer:
        return deepseek_layer(block, LatentAttention(block, rope, gain), gating)

    return Model(loader, [layer(block) for block in blocks], draft_layer=layer)


def deepseek_layer(
    block: WeightLoader, mixer: Mixer, gating: Gating, second_norm: str = "ffn_norm"
) -> DecoderLayer:
    assert block.index is not None
    if block.index < block.count("leading_dense_block_count", 0):
        return DecoderLayer(block, mixer, Experts.dense(block), second_norm=second_norm)
    experts, shared_count = Experts.routed(block), block.count("expert_shared_count", 0)
    shared = SharedExpert(block, shared_count * experts.hidden) if shared_count else None
    return DecoderLayer(block, mixer, experts, gating=gating, shared=shared, second_norm=second_norm)
