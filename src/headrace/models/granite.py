"""Granite 3 and 4: Llama or Mixtral with four scale factors, and sometimes a shared expert or Mamba-2."""

from headrace.layers.attention.gqa import Attention, head_size, sliding_window
from headrace.layers.decoder import DecoderLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts, SharedExpert
from headrace.layers.rope import Rope
from headrace.layers.ssm.mamba import Mamba2
from headrace.models.model import Model


def granite(loader: WeightLoader) -> Model:
    has_rope = loader.flag("rope.scaling.finetuned", True)  # llama.cpp's switch for this family
    rope = Rope(loader, head_size(loader), interleaved=True) if has_rope else None
    is_moe = loader.count("expert_count", 0)
    shared = loader.count("expert_shared_feed_forward_length", 0) if is_moe else 0

    def attention(view: WeightLoader) -> Attention:
        is_swa = loader.architecture == "granite_swa"
        return Attention(
            view,
            rope if view.flag("attention.rope_pattern", True) else None,
            sinks=is_swa,
            scale=loader.real("attention.scale", 0.0),
            window=sliding_window(view, 4, full_first=True) if is_swa else 0,
        )

    def layer(view: WeightLoader) -> DecoderLayer:
        return DecoderLayer(
            view,
            Mamba2(view) if view.has("ssm_in.weight") else attention(view),
            Experts.routed(view, loader.count("feed_forward_length")) if is_moe else Experts.dense(view),
            shared=SharedExpert(view, shared) if shared else None,
            residual_scale=loader.real("residual_scale", 1.0),
        )

    return Model(
        loader,
        [layer(view) for view in loader.layers()],
        embedding_scale=loader.real("embedding_scale", 1.0),
        logit_scale=1 / loader.real("logit_scale", 1.0),
    )
