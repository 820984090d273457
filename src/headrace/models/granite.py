"""Granite 3 MoE: Mixtral with four scale factors, and sometimes a shared expert."""

from headrace.layers.attention import Attention, head_size
from headrace.layers.blueprint import Blueprint
from headrace.layers.decoder import DecoderLayer
from headrace.layers.experts import Experts, SharedExpert
from headrace.layers.rope import Rope
from headrace.models.conversion.recipe import ATTENTION, EXPERT_COUNTS, Recipe
from headrace.models.model import Model


def granitemoe(source: Blueprint) -> Model:
    rope = Rope(source, head_size(source), adjacent=True)
    shared = source.count("expert_shared_feed_forward_length", 0)

    def layer(block: Blueprint) -> DecoderLayer:
        return DecoderLayer(
            block,
            Attention(block, rope, scale=source.real("attention.scale", 0.0)),
            Experts.routed(block, source.count("feed_forward_length")),
            shared=SharedExpert(block, shared) if shared else None,
            residual_scale=source.real("residual_scale", 1.0),
        )

    return Model(
        source,
        [layer(block) for block in source.layers()],
        embedding_scale=source.real("embedding_scale", 1.0),
        logit_scale=1 / source.real("logit_scale", 1.0),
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
