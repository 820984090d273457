"""Qwen3-Next, Qwen3.5 and its successors: three Gated DeltaNet layers for each gated attention layer."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer, Mixer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts, SharedExpert
from headrace.layers.rope import Rope
from headrace.layers.ssm.delta_net import GatedDeltaNet
from headrace.models.model import Model


def is_recurrent(view: WeightLoader) -> bool:
    return view.flag("attention.recurrent_layers", view.in_pattern("full_attention_interval", 4))


def qwen35(loader: WeightLoader, *, grouped: bool = False) -> Model:
    rope = Rope(loader, head_size(loader), interleaved=False, mrope="interleaved")
    is_moe, scale = loader.count("expert_count", 0), loader.real("attention.scale", 0.0)

    def mixer(view: WeightLoader) -> Mixer:
        is_mtp = view.has("nextn.eh_proj.weight")
        if not is_mtp and is_recurrent(view):
            return GatedDeltaNet(view, grouped=grouped)
        return Attention(view, rope, qk_norm=True, gated=True, scale=scale)

    def layer(view: WeightLoader) -> DecoderLayer:
        return DecoderLayer(
            view,
            mixer(view),
            Experts.routed(view) if is_moe else Experts.dense(view),
            shared=SharedExpert(view, view.count("expert_shared_feed_forward_length")) if is_moe else None,
            ffn_norm="post_attention_norm",
        )

    return Model(loader, [layer(view) for view in loader.layers()], mtp_layer=layer)


def qwen3next(loader: WeightLoader) -> Model:
    """Builds Qwen3-Next, whose files keep the checkpoint's order of value heads."""
    if loader.flag("ssm.v_head_reordered", False):
        loader.refuse("its value heads are reordered, a layout of Ollama's that is not implemented")
    return qwen35(loader, grouped=True)
