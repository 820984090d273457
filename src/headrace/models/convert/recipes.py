"""For each family whose checkpoints can be converted, how its settings and tensor names map to GGUF's."""

from collections.abc import Mapping
from dataclasses import dataclass, field

TensorNames = Mapping[str, str | tuple[str, ...]]
"""Maps module names in a checkpoint, after `model.layers.N.`, to names in a GGUF file, after `blk.N.`.

A `*` stands for an expert's index; the experts are stacked. Several GGUF names share the rows equally.
"""


@dataclass(frozen=True)
class Recipe:
    model_types: tuple[str, ...]  # as in config.json
    architecture: str
    tensors: TensorNames
    interleaved_rope: bool = False  # checkpoints pair the halves of a head, so q and k rows must be permuted
    integers: Mapping[str, str] = field(default_factory=dict)  # config.json keys to GGUF keys
    optional_integers: Mapping[str, str] = field(default_factory=dict)  # left out when missing or 0
    reals: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, object] = field(default_factory=dict)  # what transformers assumes for missing keys
    requires: Mapping[str, object] = field(default_factory=dict)  # keys with only one value implemented


_ATTENTION: TensorNames = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
}
_QK_NORM: TensorNames = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_DENSE_FFN: TensorNames = {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
_EXPERTS: TensorNames = {
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.*.gate_proj": "ffn_gate_exps",
    "mlp.experts.*.up_proj": "ffn_up_exps",
    "mlp.experts.*.down_proj": "ffn_down_exps",
    "mlp.experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
    "mlp.experts.down_proj": "ffn_down_exps",
}
_EXPERT_COUNTS = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_GRANITE_SCALES = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}

LLAMA = Recipe(("llama", "mistral"), "llama", {**_ATTENTION, **_DENSE_FFN}, interleaved_rope=True)
MIXTRAL = Recipe(
    ("mixtral",),
    "llama",
    {
        **_ATTENTION,
        **_EXPERTS,
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.experts.*.w1": "ffn_gate_exps",
        "block_sparse_moe.experts.*.w3": "ffn_up_exps",
        "block_sparse_moe.experts.*.w2": "ffn_down_exps",
    },
    interleaved_rope=True,
    integers=_EXPERT_COUNTS,
    defaults={"rope_theta": 1e6},
)
QWEN3 = Recipe(
    ("qwen3",),
    "qwen3",
    {**_ATTENTION, **_QK_NORM, **_DENSE_FFN},
    defaults={"head_dim": 128, "use_sliding_window": False},
)
QWEN3_MOE = Recipe(
    ("qwen3_moe",),
    "qwen3moe",
    {**_ATTENTION, **_QK_NORM, **_EXPERTS},
    integers={**_EXPERT_COUNTS, "moe_intermediate_size": "expert_feed_forward_length"},
    defaults={"norm_topk_prob": False, "use_sliding_window": False},
    requires={"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1},
)
GRANITE = Recipe(("granite",), "granite", LLAMA.tensors, interleaved_rope=True, reals=_GRANITE_SCALES)
GRANITE_4 = Recipe(  # the dense ones without Mamba layers, whose shared expert is their only FFN
    ("granitemoehybrid",),
    "granite",
    {
        **_ATTENTION,
        "shared_mlp.input_linear": ("ffn_gate", "ffn_up"),
        "shared_mlp.output_linear": "ffn_down",
    },
    interleaved_rope=True,
    integers={"shared_intermediate_size": "feed_forward_length"},
    reals=_GRANITE_SCALES,
    defaults={"num_local_experts": 8, "position_embedding_type": "nope"},
    requires={"num_local_experts": 0, "position_embedding_type": "rope"},
)
GRANITE_MOE = Recipe(
    ("granitemoe", "granitemoeshared"),
    "granitemoe",
    {
        **_ATTENTION,
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": ("ffn_gate_exps", "ffn_up_exps"),
        "block_sparse_moe.output_linear": "ffn_down_exps",
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
        "block_sparse_moe.experts.down_proj": "ffn_down_exps",
        "shared_mlp.input_linear": ("ffn_gate_shexp", "ffn_up_shexp"),
        "shared_mlp.output_linear": "ffn_down_shexp",
    },
    interleaved_rope=True,
    integers=_EXPERT_COUNTS,
    optional_integers={"shared_intermediate_size": "expert_shared_feed_forward_length"},
    reals=_GRANITE_SCALES,
)
_ALL = (LLAMA, MIXTRAL, QWEN3, QWEN3_MOE, GRANITE, GRANITE_4, GRANITE_MOE)
RECIPES = {name: recipe for recipe in _ALL for name in recipe.model_types}
