"""Golden models of further families with latent, sparse or recurrent layers."""

from support import kimi_k3
from support import publishing_hybrid as publish
from support.golden_variants import (
    _COMMON,
    _DEEPSEEK,
    _DEEPSEEK_V3,
    _GLM_DSA_GAINS,
    _GLM_INDEXER,
    _LATENT,
    _LATENT_GAINS,
    _LIMITED_GAINS,
    _ROPE,
    Variant,
)


def _without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


# As in the published models. llama.cpp takes `mscale` to be 1 in every architecture but `deepseek2`.
_UNIT_MSCALE = {**_DEEPSEEK["rope_parameters"], "mscale": 1.0, "mscale_all_dim": 1.0}
_MISTRAL4 = {
    **_without(_DEEPSEEK, "scoring_func", "head_dim"),
    "first_k_dense_replace": 0,
    "kv_lora_rank": 256,
    "rope_parameters": {**_UNIT_MSCALE, "llama_4_scaling_beta": 0.1},
}
_DEEPSEEK_V32 = {**_DEEPSEEK_V3, **_GLM_INDEXER, "num_hidden_layers": 2, "rope_parameters": _UNIT_MSCALE}

_HY_V4 = {
    **_without(_LATENT, "scoring_func"),
    **_GLM_INDEXER,
    "num_hidden_layers": 3,
    "indexer_types": ["full", "full", "shared"],
    "hc_mult": 3,
    "hc_magnitude": 1.5,
    "hc_eps": 0.05,
    "swiglu_limit": 10.0,
}

_KIMI_LINEAR = {
    **_without(_LATENT, "rope_parameters", "head_dim", "n_routed_experts", "n_shared_experts"),
    "num_hidden_layers": 3,
    "num_experts": 7,
    "num_shared_experts": 1,
    "q_lora_rank": None,
    "mla_use_nope": True,
    "linear_attn_config": {
        "num_heads": 3,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
        "kda_layers": [1, 3],
        "full_attn_layers": [2],
    },
}
_KIMI_K3 = {
    **_KIMI_LINEAR,
    "num_shared_experts": 2,
    "q_lora_rank": 256,
    "linear_attn_config": {**_KIMI_LINEAR["linear_attn_config"], "gate_lower_bound": -4.0},
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_expert_hidden_size": 128,
    "activation_situ_beta": 1.5,
    "activation_situ_linear_beta": 2.5,
    "attn_res_block_size": 2,
}
_KIMI_K31 = _KIMI_K3 | {
    "dsa_config": {"dsa_layers": [2], "index_num_heads": 12, "index_head_dim": 64, "index_topk": 24}
}
_KIMI_K3_GAINS = _GLM_DSA_GAINS | {"up_proj.weight": 1.0}

_LING = {
    **_without(_LATENT, "n_routed_experts", "n_shared_experts", "rope_parameters"),
    "rope_theta": 5000.0,
    "num_experts": 20,
    "num_shared_experts": 1,
    "n_group": 5,
    "topk_group": 2,
    "moe_shared_expert_intermediate_size": 32,
    "q_lora_rank": None,
    "num_hidden_layers": 3,
    "layer_group_size": 3,
    "short_conv_kernel_size": 4,
    "kda_lower_bound": -4.0,
    "expert_swiglu_limit_list": [0, 0, 1.0],
    "share_expert_swiglu_limit_list": [0, 0.5, 1.5],
    "no_kda_lora": True,
    "gated_attention_proj_granularity_type": "head_wise",
}

_MINIMAX_M3 = {
    **_COMMON,
    "rope_parameters": {**_ROPE, "partial_rotary_factor": 0.5},
    "rotary_dim": 16,
    "intermediate_size": 64,
    "dense_intermediate_size": 160,
    "shared_intermediate_size": 64,
    "n_shared_experts": 1,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 1.8,
    "moe_layer_freq": [0, 1, 1],
    "sparse_attention_config": {
        "sparse_num_index_heads": 2,
        "sparse_index_dim": 96,
        "sparse_topk_blocks": 4,
        "sparse_block_size": 16,
        "sparse_local_block": 2,
        "sparse_attention_freq": [0, 1, 1],
    },
}
_MINIMAX_M3_GAINS = {"gate_up_proj": 4, "gate_up_proj.weight": 4, "embed_tokens.weight": 6}
_MINIMAX_M3_GAINS |= {"down_proj": 0.04, "down_proj.weight": 0.04}

_LFM2 = {
    **_without(_COMMON, "head_dim", "rms_norm_eps"),
    "norm_eps": 1e-3,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "layer_types": ["conv", "full_attention", "conv"],
    "conv_L_cache": 3,
    "tie_word_embeddings": True,
}
_LFM2_MOE = {
    **_LFM2,
    "num_dense_layers": 1,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
}
_LFM2_GAINS = {"embed_tokens.weight": 6, "conv.out_proj.weight": 0.2}

_GRANITE_HYBRID = {
    **_without(_COMMON, "head_dim"),
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "intermediate_size": 64,
    "shared_intermediate_size": 160,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "mamba_n_heads": 4,
    "mamba_d_head": 48,
    "mamba_d_state": 16,
    "mamba_n_groups": 1,
    "attention_multiplier": 0.12,
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.4,
}

VARIANTS = {
    "bailingmoe3": Variant(
        "bailing_hybrid",
        _LING,
        _LATENT_GAINS,
        recent=True,
        publish=publish.ling,
        distinctive={
            "attn_gate.weight": None,
            "kda.safe_gate": False,
            "swiglu_clamp_exp": None,
            "swiglu_clamp_shexp": None,
        },
    ),
    "deepseek32": Variant(
        "deepseek_v32",
        _DEEPSEEK_V32,
        _GLM_DSA_GAINS,
        recent=True,
        distinctive={"attention.indexer.top_k": 256},
        thorough=True,
    ),
    "granitehybrid": Variant(
        "granitemoehybrid",
        _GRANITE_HYBRID,
        {"out_proj.weight": 0.6},
        distinctive={"ssm_d": 0, "rope.scaling.finetuned": True, "residual_scale": None},
        thorough=True,
    ),
    "hy_v4": Variant(
        "hy_v4",
        _HY_V4,
        _GLM_DSA_GAINS | _LIMITED_GAINS,
        recent=True,
        publish=publish.hy_v4,
        distinctive={
            "attn_sinks.weight": None,
            "attn_gate.weight": None,
            "hyper_connection.magnitude": 2.0,
            "attention.indexer.top_k": 256,
            "swiglu_clamp_exp": None,
        },
    ),
    "kimi-linear": Variant(
        "kimi_linear",
        _KIMI_LINEAR,
        _LATENT_GAINS,
        publish=publish.kimi_linear,
        distinctive={"kda.gate_lower_bound": -5.0, "ssm_f_b.weight": 0},
    ),
    "kimi-k3": Variant(
        "kimi_linear",
        _KIMI_K3,
        _KIMI_K3_GAINS,
        recent=True,
        make=kimi_k3.make,
        publish=kimi_k3.publish,
        distinctive={
            "res_score.weight": 0,
            "activation.situ_beta": 1e3,
            "activation.situ_linear_beta": 1e3,
            "ffn_routed_norm.weight": None,
            "attn_gate.weight": None,
        },
    ),
    "kimi-k31": Variant(
        "kimi_linear",
        _KIMI_K31,
        _KIMI_K3_GAINS,
        recent=True,
        make=kimi_k3.make,
        publish=kimi_k3.publish,
        distinctive={"attention.indexer.top_k": 256},
        thorough=True,
    ),
    "lfm2": Variant(
        "lfm2",
        _LFM2 | {"block_auto_adjust_ff_dim": False},
        _LFM2_GAINS,
        distinctive={"shortconv.conv.weight": 0.5},
        thorough=True,
    ),
    "lfm2moe": Variant(
        "lfm2_moe",
        _LFM2_MOE,
        _LFM2_GAINS,
        distinctive={"shortconv.conv.weight": 0.5, "exp_probs_b.bias": None},
    ),
    "minimax-m3": Variant(
        "minimax_m3_vl_text",
        _MINIMAX_M3,
        _MINIMAX_M3_GAINS,
        recent=True,
        make=publish.make_minimax_m3,
        publish=publish.minimax_m3,
        distinctive={"attention.indexer.top_k": 16, "attention.indexer.local_blocks": 1},
    ),
    "mistral4": Variant(
        "mistral4",
        _MISTRAL4,
        _LATENT_GAINS,
        make=publish.make_mistral4,
        publish=publish.mistral4,
        distinctive={"rope.scaling.yarn_log_multiplier": None, "expert_weights_norm": False},
        thorough=True,
    ),
}
