"""Granite 3 MoE: Mixtral with four scale factors, and sometimes a shared expert."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts, SharedExpert
from headrace.layers.rope import Rope
from headrace.models.convert.recipes import ATTENTION, EXPERT_COUNTS, Recipe
from headrace.models.model import Model


def granitemoe(loader: WeightLoader) -> Model:
    rope = Rope(loader, head_size(loader), adjacent=True)
    shared = loader.count("expert_shared_feed_forward_length", 0)

    def layer(block: WeightLoader) -> DecoderLayer:
        return DecoderLayer(
            block,
            Attention(block, rope, scale=loader.real("attention.scale", 0.0)),
            Experts.routed(block, loader.count("feed_forward_length")),
            shared=SharedExpert(block, shared) if shared else None,
            residual_scale=loader.real("residual_scale", 1.0),
        )

    return Model(
        loader,
        [layer(block) for block in loader.layers()],
        embedding_scale=loader.real("embedding_scale", 1.0),
        logit_scale=1 / loader.real("logit_scale", 1.0),
    )


GRANITE_MOE = Recipe(
    ("granitemoe", "granitemoeshared"),
    "granitemoe",
    {
        **ATTENTION,
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": ("ffn_gate_exps", "ffn_up_exps"),
        "block_sparse_moe.output_linear": "ffn_down_exps",
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
        "block_sparse_moe.experts.down_proj": "ffn_down_exps",
        "shared_mlp.input_linear": ("ffn_gate_shexp", "ffn_up_shexp"),
        "shared_mlp.output_linear": "ffn_down_shexp",
    },
    adjacent_rope=True,
    integers=EXPERT_COUNTS,
    optional_integers={"shared_intermediate_size": "expert_shared_feed_forward_length"},
    reals={
        "attention_multiplier": "attention.scale",
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    },
)
