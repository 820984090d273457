"""Golden models of further families with plain attention.

Where transformers lacks a family, one of its models with the same math is saved under that family's names.
"""

from support import published
from support.golden_variants import _COMMON, _ROPE, _SIGMOID_EXPERTS, _YARN, Variant

_FULL, _SLIDING = "full_attention", "sliding_attention"
_SHALLOW = {**_COMMON, "num_hidden_layers": 2}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_WINDOWED = {**_SHALLOW, "sliding_window": 21, "layer_types": [_FULL, _SLIDING]}
_FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": [_SLIDING] * 3 + [_FULL]}
_LOCAL_ROPE = {"rope_type": "default", "rope_theta": 700.0}
_HALF = {"partial_rotary_factor": 0.5}
_HEADS_FILL_THE_WIDTH = {"num_attention_heads": 3, "num_key_value_heads": 1}  # llama.cpp assumes it of some
_GAINS = {"embed_tokens.weight": 6, "q_norm.weight": 0.6}
_PLAIN_GAINS = {"embed_tokens.weight": 6, "q_proj.weight": 0.7}
_UNGATED_GAINS = _PLAIN_GAINS | {"shared_expert_gate.weight": 0}
_NO_MTP = ("--no-mtp",)

_MINIMAX_M2 = {
    **_SHALLOW,
    "intermediate_size": 64,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "rotary_dim": 16,
    "rope_parameters": _ROPE | _HALF,
    "scoring_func": "sigmoid",
}
_OLMOE = {
    **_SHALLOW,
    **_EXPERTS,
    "intermediate_size": 64,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,  # what the converter writes, whatever this says
}
_QWEN2_MOE = {**_SHALLOW, **_HEADS_FILL_THE_WIDTH, **_EXPERTS, "shared_expert_intermediate_size": 128}
_QWEN3_VL = {**_SHALLOW, "rope_parameters": {**_ROPE, "mrope_section": [6, 5, 5], "mrope_interleaved": True}}
_STEP = {
    **{key: value for key, value in _WINDOWED.items() if key != "rope_parameters"},
    "pad_token_id": 1,
    "num_attention_heads": 4,
    "attention_other_setting": {"num_attention_heads": 6},
    "rope_theta": [5000.0, 700.0],
    "partial_rotary_factors": [0.5, 1.0],
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
    "moe_layers_enum": "1",
    "moe_num_experts": 7,
    "moe_top_k": 3,
    "moe_intermediate_size": 64,
    "share_expert_dim": 128,
    "moe_router_scaling_factor": 3.0,
    "swiglu_limits": [0, 1],
    "swiglu_limits_shared": [0, 2],
}
_LAGUNA = {
    **_WINDOWED,
    **_EXPERTS,
    "num_attention_heads": 4,
    "num_attention_heads_per_layer": [4, 6],
    "shared_expert_intermediate_size": 128,
    "moe_routed_scaling_factor": 2.5,
    "rope_parameters": {
        _FULL: _YARN | _HALF | {"beta_fast": 64.0, "attention_factor": 1.2079441541679836},
        _SLIDING: _LOCAL_ROPE | {"partial_rotary_factor": 1.0},
    },
}
_LAGUNA_M = {
    **_LAGUNA,
    "gating": "per-element",
    "sliding_window": 0,
    "layer_types": [_FULL] * 2,
    "num_attention_heads_per_layer": [4, 4],
    "rope_parameters": {_FULL: _YARN | {"partial_rotary_factor": 1.0}},
}
_MIMO = {
    **_WINDOWED,
    **_SIGMOID_EXPERTS,
    "n_shared_experts": None,
    "routed_scaling_factor": 1.0,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 192,
    "v_head_dim": 128,
    "rope_parameters": {
        _FULL: _ROPE | {"partial_rotary_factor": 0.334},
        _SLIDING: _LOCAL_ROPE | {"partial_rotary_factor": 0.334},
    },
}
_DOTS = {
    **_SHALLOW,
    **_SIGMOID_EXPERTS,
    "num_key_value_heads": 6,
    "first_k_dense_replace": 1,
    "n_shared_experts": 2,
    "scoring_func": "sigmoid",
}
_LING = {
    **_DOTS,
    **_HEADS_FILL_THE_WIDTH,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 1,
    "use_qk_norm": True,
    "rope_parameters": _ROPE | _HALF,
}
_DEEPSEEK = {**_QWEN2_MOE, "qkv_bias": False}
_ERNIE = {
    **_SHALLOW,
    **_HEADS_FILL_THE_WIDTH,
    "moe_num_experts": 7,
    "moe_k": 3,
    "moe_intermediate_size": 64,
    "intermediate_size": 128,  # the converter takes this for the shared experts' size
}
_COHERE = {
    **_WINDOWED,
    **_EXPERTS,
    "num_hidden_layers": 3,
    "layer_types": [_FULL, _SLIDING, _FULL],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "intermediate_size": 64,
    "prefix_dense_intermediate_size": 160,
    "expert_selection_fn": "sigmoid",
    "norm_topk_prob": False,
    "logit_scale": 0.7,
    "tie_word_embeddings": True,
}
_COHERE_SHARED = {
    **_COHERE,
    "rms_norm_eps": None,
    "layer_norm_eps": 1e-3,
    "num_shared_experts": 2,
    "norm_topk_prob": True,
}
_HUNYUAN = {**_SHALLOW, "intermediate_size": 64, "num_experts": 7, "moe_topk": 3}
_AFMOE = {
    **_WINDOWED,
    **_FOUR_LAYERS,
    **_EXPERTS,
    "num_dense_layers": 3,
    "route_scale": 2.5,
    "route_norm": True,
    "score_func": "sigmoid",
    "mup_enabled": True,
}
_MELLUM = {**_WINDOWED, **_EXPERTS, "rope_parameters": {_FULL: _YARN, _SLIDING: _LOCAL_ROPE}}
_EXAONE = {**_WINDOWED, **_FOUR_LAYERS, **_EXPERTS, "first_k_dense_replace": 3, "scoring_func": "sigmoid"}
_FLINT = {**_WINDOWED, **_EXPERTS, "routed_scaling_factor": 1.0, "scoring_func": "sigmoid"}
_MAPLE = {**_WINDOWED, **_EXPERTS, "mlp_layer_types": ["sparse"] * 2}
_GRANITE_SWA = {
    **_WINDOWED,
    **_HEADS_FILL_THE_WIDTH,
    "intermediate_size": 64,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "shared_intermediate_size": 128,
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.4,
    "layer_rope_theta": [0, 5000.0],
    "no_rope_layers": [0, 1],  # the same, for the converter
}
_GEMMA3 = {
    **_WINDOWED,
    "num_hidden_layers": 6,
    "layer_types": [_SLIDING] * 5 + [_FULL],
    "query_pre_attn_scalar": 32,
    "rope_parameters": {_FULL: {**_ROPE, "rope_type": "linear", "factor": 8.0}, _SLIDING: _LOCAL_ROPE},
    "tie_word_embeddings": True,
}
_MINISTRAL = {
    **_SHALLOW,
    "rope_parameters": {
        **_YARN,
        "original_max_position_embeddings": 64,
        "beta_fast": 4.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    },
}

_WINDOW = {"attention.sliding_window": 256}
_LOCAL_BASE = {"rope.freq_base_swa": 5000.0}
_BIAS = {"exp_probs_b.bias": None}
_SHARED = {"ffn_down_shexp.weight": 0}
_K_NORM = {"attn_k_norm.weight": 1}
_GATE = {"attn_gate.weight": 0}
_SINKS = {"attn_sinks.weight": -20}

VARIANTS = {
    "afmoe": Variant(
        "afmoe", _AFMOE, {"q_norm.weight": 0.6}, distinctive=_GATE | {"post_ffw_norm.weight": 1}
    ),
    "bailingmoe": Variant(
        "qwen2_moe",
        _DEEPSEEK | {"norm_topk_prob": True},
        _UNGATED_GAINS,
        publish=published.bailingmoe,
        distinctive={"expert_weights_norm": False},
        thorough=True,
    ),
    "bailingmoe2": Variant(
        "glm4_moe",
        _LING,
        _GAINS,
        publish=published.bailingmoe2,
        distinctive={"expert_group_used_count": 3},
        thorough=True,
    ),
    "cohere2moe": Variant(
        "cohere2_moe",
        _COHERE,
        _PLAIN_GAINS,
        recent=True,
        distinctive=_WINDOW | {"logit_scale": None},
        thorough=True,
    ),
    "cohere2moe-shared": Variant(
        "cohere2_moe",
        _COHERE_SHARED,
        _PLAIN_GAINS,
        unstated=("rms_norm_eps",),
        recent=True,
        distinctive={"attention.layer_norm_rms_epsilon": 1e-3, "leading_dense_block_count": 0} | _SHARED,
    ),
    "deepseek": Variant(
        "qwen2_moe",
        _DEEPSEEK | {"mlp_only_layers": [0]},
        _UNGATED_GAINS,
        publish=published.deepseek,
        distinctive=_SHARED,
        thorough=True,
    ),
    "dots1": Variant("dots1", _DOTS, _GAINS, distinctive=_BIAS, thorough=True),
    "ernie4_5-moe": Variant("ernie4_5_moe", _ERNIE, _PLAIN_GAINS, distinctive=_BIAS | _SHARED),
    "exaone-moe": Variant("exaone_moe", _EXAONE, _GAINS, distinctive={"attention.rope_pattern": [True] * 4}),
    "flint": Variant(
        "exaone_moe",
        _FLINT,
        _GAINS,
        attention="with_sinks",
        make=published.with_sinks,
        publish=published.flint,
        recent=True,
        distinctive=_SINKS,
        thorough=True,
    ),
    "gemma3": Variant("gemma3_text", _GEMMA3, {"embed_tokens.weight": 3}, distinctive=_WINDOW | _LOCAL_BASE),
    "granite_swa": Variant(
        "granitemoe_swa", _GRANITE_SWA, _PLAIN_GAINS, recent=True, distinctive=_SINKS | _WINDOW
    ),
    "hunyuan-moe": Variant(
        "hunyuan_v1_moe", _HUNYUAN, _GAINS, publish=published.hunyuan, distinctive=_K_NORM | _SHARED
    ),
    "hy_v3": Variant("hy_v3", _SHALLOW | _EXPERTS, _GAINS, recent=True, distinctive={"exp_probs_b": None}),
    "laguna": Variant("laguna", _LAGUNA, _GAINS, recent=True, distinctive=_GATE | _WINDOW | _LOCAL_BASE),
    "laguna-m": Variant("laguna", _LAGUNA_M, _GAINS, recent=True, distinctive=_GATE, thorough=True),
    "maple": Variant(
        "exaone_moe",
        _MAPLE,
        _GAINS | {"gate_up_proj": 4, "down_proj": 0.06},
        make=published.with_maples_experts,
        publish=published.maple,
        recent=True,
        distinctive={"swiglu_clamp_exp": None},
        thorough=True,
    ),
    "mellum": Variant(
        "mellum", _MELLUM, _GAINS, recent=True, distinctive=_WINDOW | {"rope.scaling.type": "none"}
    ),
    "mimo2": Variant(
        "mimo_v2_flash",
        _MIMO,
        _PLAIN_GAINS,
        _NO_MTP,
        publish=published.mimo2,
        distinctive={"attention.value_scale": None} | _SINKS | _WINDOW,
    ),
    "minimax-m2": Variant("minimax_m2", _MINIMAX_M2, _GAINS, distinctive=_K_NORM | _BIAS),
    "mistral3": Variant(
        "ministral3",
        _MINISTRAL,
        _PLAIN_GAINS,
        publish=published.mistral3,
        distinctive={"attention.temperature_scale": None, "rope.scaling.yarn_log_multiplier": None},
    ),
    "olmoe": Variant("olmoe", _OLMOE, _GAINS, distinctive=_K_NORM, thorough=True),
    "qwen2": Variant(
        "qwen2",
        _SHALLOW | _HEADS_FILL_THE_WIDTH,
        _PLAIN_GAINS,
        distinctive={"attn_k.bias": None},
        thorough=True,
    ),
    "qwen2moe": Variant(
        "qwen2_moe", _QWEN2_MOE, _PLAIN_GAINS, distinctive={"ffn_gate_inp_shexp.weight": None}
    ),
    "qwen3vl": Variant(
        "qwen3_vl_text",
        _QWEN3_VL,
        _GAINS,
        make=published.text_model_with_head,
        publish=published.qwen3vl,
        distinctive=_K_NORM,
        thorough=True,
    ),
    "qwen3vlmoe": Variant(
        "qwen3_vl_moe_text",
        _QWEN3_VL | _EXPERTS,
        _GAINS,
        make=published.text_model_with_head,
        publish=published.qwen3vl,
        distinctive=_K_NORM,
        thorough=True,
    ),
    "step35": Variant(
        "step3p5",
        _STEP,
        _GAINS,
        make=published.text_model_with_head,
        publish=published.step35,
        distinctive=_GATE | {"swiglu_clamp_exp": None, "swiglu_clamp_shexp": None, "rope_freqs.weight": None},
    ),
}
