"""The golden models' configurations. Sizes differ wherever rows of whole blocks of 32 leave room."""

from collections.abc import Callable
from dataclasses import dataclass, field

VOCABULARY_SIZE = 264


@dataclass(frozen=True)
class Variant:
    model_type: str
    settings: dict
    gains: dict = field(default_factory=dict)  # factors on the tensors whose names end so
    flags: tuple = ()  # the converter's
    unstated: tuple = ()  # settings that transformers adds and that would mislead the converter
    prompt_length: int = 150
    attention: str = "eager"
    recent: bool = False  # build 9222 does not know it
    make: Callable | None = None  # builds the model from this variant, if the usual class will not do
    publish: Callable | None = None  # edits the saved tensors and settings into the form that is published
    # Parts that the check must depend on: keys and endings of tensors' names, with values that undo them.
    # None removes one.
    distinctive: dict = field(default_factory=dict)
    thorough: bool = False  # CI leaves it out, since others have all of its layers


_ROPE = {"rope_type": "default", "rope_theta": 5000.0}
_YARN = {
    **_ROPE,
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 512,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
_COMMON = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-3,
    "rope_parameters": _ROPE,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def _hybrid_qwen(layers, interval, **rope):
    kinds = ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(layers)]
    return {
        **_COMMON,
        "num_hidden_layers": layers,
        "full_attention_interval": interval,
        "layer_types": kinds,
        "num_attention_heads": 4,
        "head_dim": 64,
        "rope_parameters": {**_ROPE, "partial_rotary_factor": 0.375, **rope},
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    }


# Where sections are too unequal to take turns to the end, llama.cpp leaves pairs unrotated.
_MROPE = {"mrope_section": [4, 4, 4], "mrope_interleaved": True}
_QWEN_EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 160,
}
_NARROW_DELTA_HEADS = {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_QWEN_GAINS = {"embed_tokens.weight": 6, "out_proj.weight": 0.5}
_QWEN4 = {
    **_hybrid_qwen(3, 2, **_MROPE),
    **_QWEN_EXPERTS,
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 48,
    "indexer_n_heads": 5,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [3],
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 500,
    "split_ngram_parts": 2,
    "eos_token_id": 234,  # which the prompt has in places
}

_GPT_OSS = {
    **_COMMON,
    "num_hidden_layers": 2,
    "intermediate_size": 64,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "sliding_window": 21,
    "rope_parameters": {**_YARN, "truncate": True},  # build 9222 always rounds the ramp's ends
}
_GPT_OSS_GAINS = {"gate_up_proj": 4, "down_proj": 0.06, "q_proj.weight": 0.7, "embed_tokens.weight": 6}

_SIGMOID_EXPERTS = {
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
}
_GLM = {
    **_COMMON,
    **_SIGMOID_EXPERTS,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
}
_GLM4_MOE = {
    **_GLM,
    "n_shared_experts": 2,
    "attention_bias": True,
    "use_qk_norm": True,
    "rope_parameters": {**_ROPE, "partial_rotary_factor": 0.5},
}
_LATENT = {
    **_GLM,
    "hidden_size": 160,
    "intermediate_size": 288,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 256,
    "kv_lora_rank": 192,
    "qk_nope_head_dim": 96,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "moe_intermediate_size": 32,
    "scoring_func": "sigmoid",  # read by the converter alone
    "rms_norm_eps": 1e-6,  # what transformers gives the latents' norms, whatever this says
}
_DEEPSEEK = {
    **_LATENT,
    "n_shared_experts": 2,
    "rope_parameters": {**_YARN, "mscale": 0.707, "mscale_all_dim": 0.707},  # GGUF has one key for both
}
_DEEPSEEK_V3 = {
    **_DEEPSEEK,
    "num_hidden_layers": 3,
    "n_routed_experts": 20,
    "n_group": 5,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_DEEPSEEK_V2_LITE = {
    **_DEEPSEEK,
    "hidden_size": 96,
    "q_lora_rank": None,
    "qk_nope_head_dim": 128,
    "scoring_func": "softmax",
    "norm_topk_prob": False,
}
_GLM4_MOE_LITE = {**_LATENT, "qk_nope_head_dim": 64, "v_head_dim": 128}
_LATENT_GAINS = {"q_b_proj.weight": 0.5, "q_proj.weight": 0.6, "embed_tokens.weight": 6}

# llama.cpp wants 4 streams.
_MHC = {"hc_mult": 4, "hc_sinkhorn_iters": 5, "hc_eps": 1e-3, "swiglu_limit": 10.0}
_DEEPSEEK_V4 = {
    **{key: value for key, value in _COMMON.items() if key not in ("intermediate_size", "rope_parameters")},
    **_MHC,
    **_SIGMOID_EXPERTS,
    "rope_theta": 700.0,
    "rope_scaling": {key: value for key, value in _YARN.items() if key != "rope_theta"},
    "compress_rope_theta": 5000.0,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 0,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "qk_rope_head_dim": 24,
    "q_lora_rank": 160,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 21,
    "index_n_heads": 12,  # with few, scores often tie at zero
    "index_head_dim": 64,
    "index_topk": 6,
}
# The experts' inputs are large enough to meet their limit.
_LIMITED_GAINS = {
    "embed_tokens.weight": 6,
    "gate_up_proj": 4,
    "experts.down_proj": 0.03,
    "down_proj.weight": 0.03,
}
_LIMITED_GAINS |= dict.fromkeys(["experts.gate_proj.weight", "mlp.gate_proj.weight", "up_proj.weight"], 4)
_LIMITED_GAINS |= {"weights_proj.weight": 2}

_GLM_INDEXER = {"index_n_heads": 12, "index_head_dim": 64, "index_topk": 24}
_GLM5_NEXT = {
    **{key: value for key, value in _LATENT.items() if key != "rope_parameters"},
    **_MHC,
    **_GLM_INDEXER,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "indexed_attention", "indexed_attention", "linear_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "indexer_types": ["full", "full", "shared", "full"],
    "linear_attn_config": {
        "num_heads": 3,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -4.0,
    },
    "qk_rope_head_dim": 0,
    "mla_use_nope": True,
    "index_kpool": 4,
}
_GLM_DSA = {**_LATENT, **_GLM_INDEXER, "num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
_GLM_DSA_GAINS = _LATENT_GAINS | {"weights_proj.weight": 2}

_LLAMA4 = {
    **_COMMON,
    "num_hidden_layers": 4,
    "intermediate_size": 64,
    "intermediate_size_mlp": 160,
    "num_local_experts": 5,
    "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 2,
}
_LLAMA4_LONG = {
    **_LLAMA4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 16384,
    "interleave_moe_layer_step": 4,  # with experts in the last layer alone, early tokens' ties do no harm
}
_LLAMA4_GAINS = {"embed_tokens.weight": 6}

_GEMMA4 = {
    **_COMMON,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 21,
    "num_key_value_heads": 3,
    "num_global_key_value_heads": 2,
    "global_head_dim": 64,
    "attention_k_eq_v": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 700.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 5000.0, "partial_rotary_factor": 0.25},
    },
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": VOCABULARY_SIZE,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": True,
}
_GEMMA4_MOE = {
    **_GEMMA4,
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 128,
}
_GEMMA4_EDGE = {
    **_GEMMA4,
    "num_hidden_layers": 5,
    # The layer whose keys are shared is not the first of its kind.
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 128,
    "num_key_value_heads": 2,
    "attention_k_eq_v": False,
}
_GEMMA4_GAINS = {"q_norm.weight": 0.2, "embed_tokens.weight": 1.5}  # nothing else scales its attention

_NEMOTRON = {
    **_COMMON,
    "layer_norm_epsilon": 1e-3,
    "mamba_num_heads": 8,
    "mamba_head_dim": 48,
    "ssm_state_size": 16,
    "n_groups": 4,
}
_NEMOTRON_DENSE = {**_NEMOTRON, "num_hidden_layers": 7, "hybrid_override_pattern": "M*-MM-*"}
_NEMOTRON_MOE = {
    **_NEMOTRON,
    **_SIGMOID_EXPERTS,
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "ME*EM",
    "mamba_num_heads": 4,
    "mamba_head_dim": 80,
    "ssm_state_size": 32,
    "n_groups": 2,
    "moe_shared_expert_intermediate_size": 160,
}
_NEMOTRON_GAINS = {
    "out_proj.weight": 0.4,
    "q_proj.weight": 0.7,
    "down_proj.weight": 0.3,
    "experts.down_proj": 0.3,
    "embeddings.weight": 6,
}
_NEMOTRON_EXPERT_KEYS = ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")

VARIANTS = {
    "qwen35moe": Variant(
        "qwen3_5_moe_text", _hybrid_qwen(3, 2, **_MROPE) | _QWEN_EXPERTS, _QWEN_GAINS, flags=("--no-mtp",)
    ),
    "qwen35": Variant(
        "qwen3_5_text", _hybrid_qwen(3, 3, **_MROPE) | _NARROW_DELTA_HEADS, _QWEN_GAINS, flags=("--no-mtp",)
    ),
    "qwen3next": Variant("qwen3_next", _hybrid_qwen(3, 2) | _QWEN_EXPERTS, _QWEN_GAINS, flags=("--no-mtp",)),
    "qwen4exp": Variant("qwen4_exp_text", _QWEN4, _QWEN_GAINS, flags=("--no-mtp",), recent=True),
    "gpt-oss": Variant("gpt_oss", _GPT_OSS, _GPT_OSS_GAINS),
    "deepseek-v3": Variant("deepseek_v3", _DEEPSEEK_V3, _LATENT_GAINS),
    "deepseek-v2-lite": Variant("deepseek_v2", _DEEPSEEK_V2_LITE, _LATENT_GAINS),
    "deepseek4": Variant("deepseek_v4", _DEEPSEEK_V4, _LIMITED_GAINS, recent=True),
    "deepseek41": Variant("", {}, recent=True),  # transformers has none; see deepseek41.py
    "glm4-moe-lite": Variant("glm4_moe_lite", _GLM4_MOE_LITE, _LATENT_GAINS),
    "glm5-next": Variant("glm5_next_text", _GLM5_NEXT, _GLM_DSA_GAINS | _LIMITED_GAINS, recent=True),
    "glm-dsa": Variant("glm_moe_dsa", _GLM_DSA, _GLM_DSA_GAINS, recent=True),
    "glm4moe": Variant("glm4_moe", _GLM4_MOE, _LATENT_GAINS),
    "llama4": Variant("llama4_text", _LLAMA4, _LLAMA4_GAINS),
    "llama4-long": Variant("llama4_text", _LLAMA4_LONG, _LLAMA4_GAINS, prompt_length=8300, attention="sdpa"),
    "gemma4": Variant("gemma4_text", _GEMMA4, _GEMMA4_GAINS),
    "gemma4-moe": Variant("gemma4_text", _GEMMA4_MOE, _GEMMA4_GAINS),
    "gemma4-edge": Variant("gemma4_text", _GEMMA4_EDGE, _GEMMA4_GAINS),
    "nemotron_h": Variant("nemotron_h", _NEMOTRON_DENSE, _NEMOTRON_GAINS, unstated=_NEMOTRON_EXPERT_KEYS),
    "nemotron_h_moe": Variant("nemotron_h", _NEMOTRON_MOE, _NEMOTRON_GAINS),
    "nemotron_h_moe-latent": Variant("nemotron_h", _NEMOTRON_MOE | {"moe_latent_size": 128}, _NEMOTRON_GAINS),
}
