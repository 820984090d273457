"""Qwen3-Next, Qwen3.5 and its successors: three gated delta nets for each gated attention."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer, Mixer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts, SharedExpert
from headrace.layers.rope import Rope
from headrace.layers.ssm.delta_net import DeltaNet
from headrace.models.model import Model


def qwen35(loader: WeightLoader, *, grouped: bool = False) -> Model:
    rope = Rope(loader, head_size(loader), adjacent=False)  # for text, M-RoPE's positions are all the same
    routed, scale = loader.count("expert_count", 0), loader.real("attention.scale", 0.0)

    def mixer(block: WeightLoader) -> Mixer:
        drafts = block.has("nextn.eh_proj.weight")
        if not drafts and block.flag(
            "attention.recurrent_layers", block.follows("full_attention_interval", 4)
        ):
            return DeltaNet(block, grouped=grouped)
        return Attention(block, rope, head_norms=True, gated=True, scale=scale)

    def layer(block: WeightLoader) -> DecoderLayer:
        return DecoderLayer(
            block,
            mixer(block),
            Experts.routed(block) if routed else Experts.dense(block),
            shared=SharedExpert(block, block.count("expert_shared_feed_forward_length")) if routed else None,
            second_norm="post_attention_norm",
        )

    return Model(loader, [layer(block) for block in loader.layers()], draft_layer=layer)


def qwen3next(loader: WeightLoader) -> Model:
    """Its files keep the checkpoint's order of value heads."""
    if loader.flag("ssm.v_head_reordered", False):
        loader.refuse("its value heads are reordered, a dialect of Ollama's that is not implemented")
    return qwen35(loader, grouped=True)
