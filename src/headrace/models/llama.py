"""Llama, Mistral and Mixtral."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts
from headrace.layers.rope import Rope
from headrace.models.convert.recipes import ATTENTION, DENSE_FFN, EXPERT_COUNTS, EXPERTS, Recipe
from headrace.models.model import Model


def llama(loader: WeightLoader) -> Model:
    rope = Rope(loader, head_size(loader), adjacent=True)

    def layer(block: WeightLoader) -> DecoderLayer:
        routed = loader.count("expert_count", 0)
        experts = (
            Experts.routed(block, loader.count("feed_forward_length")) if routed else Experts.dense(block)
        )
        return DecoderLayer(block, Attention(block, rope), experts)

    return Model(loader, [layer(block) for block in loader.layers()])


LLAMA = Recipe(("llama", "mistral"), "llama", {**ATTENTION, **DENSE_FFN}, adjacent_rope=True)
MIXTRAL = Recipe(
    ("mixtral",),
    "llama",
    {
        **ATTENTION,
        **EXPERTS,
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.experts.*.w1": "ffn_gate_exps",
        "block_sparse_moe.experts.*.w3": "ffn_up_exps",
        "block_sparse_moe.experts.*.w2": "ffn_down_exps",
    },
    adjacent_rope=True,
    integers=EXPERT_COUNTS,
    defaults={"rope_theta": 1e6},
)
