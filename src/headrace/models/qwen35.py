"""Qwen3-Next, Qwen3.5 and its successors: three gated delta nets for each gated attention."""

from headrace.layers.attention import Attention, head_size
from headrace.layers.blueprint import Blueprint
from headrace.layers.decoder import DecoderLayer, Mixer
from headrace.layers.delta_net import DeltaNet
from headrace.layers.experts import Experts, SharedExpert
from headrace.layers.rope import Rope
from headrace.models.model import Model


def qwen35(source: Blueprint, *, grouped: bool = False) -> Model:
    rope = Rope(source, head_size(source), adjacent=False)  # for text, M-RoPE's positions are all the same
    routed, scale = source.count("expert_count", 0), source.real("attention.scale", 0.0)

    def mixer(block: Blueprint) -> Mixer:
        drafts = block.has("nextn.eh_proj.weight")
        if not drafts and block.flag(
            "attention.recurrent_layers", block.follows("full_attention_interval", 4)
        ):
            return DeltaNet(block, grouped=grouped)
        return Attention(block, rope, head_norms=True, gated=True, scale=scale)

    def layer(block: Blueprint) -> DecoderLayer:
        return DecoderLayer(
            block,
            mixer(block),
            Experts.routed(block) if routed else Experts.dense(block),
            shared=SharedExpert(block, block.count("expert_shared_feed_forward_length")) if routed else None,
            second_norm="post_attention_norm",
        )

    return Model(source, [layer(block) for block in source.layers()], draft_layer=layer)


def qwen3next(source: Blueprint) -> Model:
    """Its files keep the checkpoint's order of value heads."""
    if source.flag("ssm.v_head_reordered", False):
        source.refuse("its value heads are reordered, a dialect of Ollama's that is not implemented")
    return qwen35(source, grouped=True)
