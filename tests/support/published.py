"""Turns transformers' models into checkpoints as families publish them, for llama.cpp's converter."""

import copy
from types import SimpleNamespace

import torch


def text_model_with_head(variant):
    """transformers gives these an output head only beside a vision tower."""
    import transformers

    class ForCausalLM(transformers.PreTrainedModel):
        base_model_prefix = "model"

        def __init__(self, text_model):
            super().__init__(text_model.config)
            self.model = text_model
            self.lm_head = torch.nn.Linear(self.config.hidden_size, self.config.vocab_size, bias=False)

        def forward(self, ids, **options):
            hidden = self.model(ids, **options).last_hidden_state
            return transformers.modeling_outputs.CausalLMOutput(logits=self.lm_head(hidden))

    family = {
        "step3p5": transformers.Step3p7TextModel,
        "qwen3_vl_text": transformers.Qwen3VLTextModel,
        "qwen3_vl_moe_text": transformers.Qwen3VLMoeTextModel,
    }[variant.model_type]
    config = family.config_class(**copy.deepcopy(variant.settings))
    return ForCausalLM(
        family._from_config(config, attn_implementation="eager", experts_implementation="eager")
    )


def with_sinks(variant):
    import transformers
    from transformers.masking_utils import eager_mask
    from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    transformers.AttentionInterface.register(variant.attention, eager_attention_forward)
    transformers.AttentionMaskInterface.register(variant.attention, eager_mask)
    model = _causal_model(variant)
    for layer in model.model.layers:
        layer.self_attn.sinks = torch.nn.Parameter(torch.zeros(model.config.num_attention_heads))
    return model


def with_maples_experts(variant):
    """Qwen3's router, before DeepSeek-V4's clamped experts."""
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    config = (model := _causal_model(variant)).config
    sizes = {"num_local_experts": config.num_experts, "intermediate_size": config.moe_intermediate_size}
    clamped = SimpleNamespace(**vars(config) | sizes, swiglu_limit=7.0, _experts_implementation="eager")
    for layer in model.model.layers:
        layer.mlp = Qwen3MoeSparseMoeBlock(config)
        layer.mlp.experts = DeepseekV4Experts(clamped)
    return model


def step35(tensors, settings):
    _rename(
        tensors,
        {
            "mlp.gate.e_score_correction_bias": "moe.router_bias",
            "mlp.gate.": "moe.gate.",
            "mlp.shared_experts": "share_expert",
        },
    )
    for name in [name for name in tensors if name.endswith("mlp.experts.gate_up_proj")]:
        layer = name.removesuffix("mlp.experts.gate_up_proj")
        parts = *tensors.pop(name).chunk(2, 1), tensors.pop(f"{layer}mlp.experts.down_proj")
        for part, values in zip(("gate", "up", "down"), parts, strict=True):
            tensors[f"{layer}moe.{part}_proj.weight"] = values.contiguous()
    settings.pop("rope_parameters")
    groups = settings.pop("num_key_value_heads")
    settings |= {
        "architectures": ["Step3p5ForCausalLM"],
        "num_attention_groups": groups,
        "norm_expert_weight": True,
    }


def mimo2(tensors, settings):
    ropes = settings.pop("rope_parameters")
    settings |= {f"swa_{key}": settings[key] for key in ("head_dim", "v_head_dim", "num_attention_heads")}
    settings |= {
        "swa_num_key_value_heads": 2 * settings["num_key_value_heads"],
        "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in settings["layer_types"]],
        "swa_rope_theta": ropes["sliding_attention"]["rope_theta"],
        "layernorm_epsilon": settings.pop("rms_norm_eps"),
        "topk_method": "noaux_tc",
        **ropes["full_attention"],
    }


def hunyuan(tensors, settings):
    sizes = {"moe_intermediate_size": settings["intermediate_size"], "moe_topk": settings["moe_topk"]}
    settings |= {key: [size] for key, size in (sizes | {"num_shared_expert": 1}).items()}


def mistral3(tensors, settings):
    settings["model_type"] = "ministral3"


def qwen3vl(tensors, settings):
    is_moe = "num_experts" in settings
    settings |= {"architectures": [f"Qwen3VL{'Moe' * is_moe}ForConditionalGeneration"], "vision_config": {}}
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = tensors[name].mT.contiguous()


def flint(tensors, settings):
    """From K-EXAONE."""
    _rename(tensors, {"shared_experts": "shared_expert"})
    _rename(tensors, {"sinks": "softmax_offset", "e_score_correction_bias": "gate.expert_bias"})
    settings |= {"architectures": ["FlintForCausalLM"], "router_expert_bias": True, "mlp_only_layers": [0]}
    settings |= {
        "no_rope_layer_indices": [0],
        "shared_expert_intermediate_size": settings["moe_intermediate_size"],
    }


def maple(tensors, settings):
    """From K-EXAONE."""
    settings |= {
        "architectures": ["MapleForCausalLM"],
        "nope_on_global_attention": True,
        "num_shared_experts": 0,
    }


def deepseek(tensors, settings):
    """From Qwen2-MoE, whose shared expert is halved by a gate of zeros."""
    for name in [name for name in tensors if name.endswith("shared_expert_gate.weight")]:
        del tensors[name]
        tensors[name.replace("_gate", ".down_proj")] /= 2
    settings |= {"architectures": ["DeepseekForCausalLM"], "n_routed_experts": settings.pop("num_experts")}
    settings |= {"first_k_dense_replace": len(settings["mlp_only_layers"]), "n_shared_experts": 2}


def bailingmoe(tensors, settings):
    deepseek(tensors, settings)
    _with_lings_names(tensors, settings)
    settings["architectures"] = ["BailingMoeForCausalLM"]


def bailingmoe2(tensors, settings):
    """From GLM-4.5."""
    _with_lings_names(tensors, settings)
    settings |= {"architectures": ["BailingMoeV2ForCausalLM"], "num_nextn_predict_layers": 0}


def _with_lings_names(tensors, settings):
    for name in [name for name in tensors if name.endswith("q_proj.weight")]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj", "query_key_value")] = torch.cat(parts)
    _rename(tensors, {"self_attn": "attention", "o_proj": "dense", "embed_tokens": "word_embeddings"})
    _rename(tensors, {"q_norm": "query_layernorm", "k_norm": "key_layernorm"})
    _rename(tensors, {"e_score_correction_bias": "expert_bias"})
    _rename(settings, {"n_routed_experts": "num_experts", "n_shared_experts": "num_shared_experts"})


def _causal_model(variant):
    import transformers

    config = transformers.AutoConfig.for_model(variant.model_type, **copy.deepcopy(variant.settings))
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=variant.attention, experts_implementation="eager"
    )


def _rename(entries, parts):
    for old, new in parts.items():
        for name in [name for name in entries if old in name]:
            entries[name.replace(old, new)] = entries.pop(name)
