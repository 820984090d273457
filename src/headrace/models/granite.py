"""Granite 3 MoE: Mixtral with four scale factors, and sometimes a shared expert."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts, SharedExpert
from headrace.layers.rope import Rope
from headrace.models.model import Model


def granitemoe(loader: WeightLoader) -> Model:
    rope = Rope(loader, head_size(loader), interleaved=True)
    shared = loader.count("expert_shared_feed_forward_length", 0)

    def layer(view: WeightLoader) -> DecoderLayer:
        return DecoderLayer(
            view,
            Attention(view, rope, scale=loader.real("attention.scale", 0.0)),
            Experts.routed(view, loader.count("feed_forward_length")),
            shared=SharedExpert(view, shared) if shared else None,
            residual_scale=loader.real("residual_scale", 1.0),
        )

    return Model(
        loader,
        [layer(view) for view in loader.layers()],
        embedding_scale=loader.real("embedding_scale", 1.0),
        logit_scale=1 / loader.real("logit_scale", 1.0),
    )
