"""Kimi-K3 and K3.1, which transformers lacks: its Kimi Linear, with what they add written from llama.cpp's.

It shares no code with the engine, and `pytest -m recent` compares both with llama.cpp.
"""

import copy
import re
from functools import partial
from types import SimpleNamespace

import torch
from torch import nn


def make(variant):
    import transformers

    settings = variant.settings
    config = transformers.AutoConfig.for_model("kimi_linear", **copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for layer in model.model.layers:
        (_extend_mla if layer.block_type == "full_attention" else _extend_kda)(layer.self_attn, config)
        _extend_ffn(layer.mlp, config)
        _add_residual_query(layer, "self_attention_res", config)
        _add_residual_query(layer, "mlp_res", config)
    _add_residual_query(model.model, "output_attn_res", config)
    model.forward = partial(_forward, model)
    return model


def publish(tensors, settings):
    for name in list(tensors):
        published = re.sub(r"layers\.0\.block_sparse_moe", "layers.0.mlp", name.replace("g_b_proj", "g_proj"))
        tensors[published] = tensors.pop(name).flatten() if name.endswith("A_log") else tensors.pop(name)
    version = "31" if "dsa_config" in settings else "3"
    settings |= {"architectures": [f"KimiK{version}ForConditionalGeneration"], "hidden_act": "situ"}


def select_topk_indices(scores, count):
    return scores.topk(count).indices


class Indexer(nn.Module):
    def __init__(self, config):
        super().__init__()
        heads, size, self.top_k = (config.dsa_config[f"index_{x}"] for x in ("num_heads", "head_dim", "topk"))
        self.wq_b, self.wk = _linear(config.q_lora_rank, heads * size), _linear(config.hidden_size, size)
        self.weights_proj = _linear(config.hidden_size, heads)
        self.k_norm = nn.LayerNorm(size, config.rms_norm_eps)

    def forward(self, x, q_latent, mask):
        """Returns the mask, which now also hides the tokens that are not selected."""
        k, weights = self.k_norm(self.wk(x)), self.weights_proj(x)
        q = self.wq_b(q_latent).unflatten(1, (weights.shape[1], -1))
        scores = ((q @ k.T).relu() * weights[..., None]).sum(1) / q[0].numel() ** 0.5
        selected = select_topk_indices(scores + mask, self.top_k)
        return mask + torch.full_like(mask, -torch.inf).scatter(1, selected, 0)


def _linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def _extend_kda(attention, config):
    attention.g_a_proj, attention.g_b_proj = nn.Identity(), _linear(config.hidden_size, attention.qkv_dim)
    gate, floor = attention.forget_gate, config.linear_attn_config["gate_lower_bound"]

    def log_decay(x):
        logits = (gate.f_b_proj(gate.f_a_proj(x)) + gate.dt_bias).unflatten(-1, (gate.num_heads, -1))
        return floor * torch.sigmoid(gate.A_log.exp() * logits)

    gate.forward = log_decay


def _extend_mla(attention, config):
    attention.g_proj = _linear(config.hidden_size, attention.o_proj.in_features)
    attention.indexer = Indexer(config) if hasattr(config, "dsa_config") else None
    plain = attention.forward

    def forward(x):
        mask, gate = torch.full((x.shape[1],) * 2, -torch.inf).triu(1), attention.g_proj(x).sigmoid()
        if attention.indexer:
            mask = attention.indexer(x[0], attention.q_a_layernorm(attention.q_a_proj(x[0])), mask)
        with attention.o_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * gate):
            return plain(x, mask[None, None])[0]

    attention.forward = forward


def _extend_ffn(mlp, config):
    beta, linear_beta = config.activation_situ_beta, config.activation_situ_linear_beta

    def situ(gate, up):
        return beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh()

    def dense(own, x):
        return own.down_proj(situ(own.gate_proj(x), own.up_proj(x)))

    def sparse(x):
        _, weights, chosen = mlp.gate(x)
        inputs = mlp.routed_expert_down_proj(x[0])[:, None, :, None]
        hidden = situ(*(experts.gate_up_proj[chosen] @ inputs).chunk(2, 2))
        latent = ((experts.down_proj[chosen] @ hidden)[..., 0] * weights[..., None]).sum(1)
        return mlp.routed_expert_up_proj(mlp.routed_expert_norm(latent)) + dense(mlp.shared_experts, x)

    if not (experts := getattr(mlp, "experts", None)):
        mlp.forward = partial(dense, mlp)
        return
    width, size = config.hidden_size, config.routed_expert_hidden_size
    experts.gate_up_proj = nn.Parameter(experts.gate_up_proj[..., :size].clone())
    experts.down_proj = nn.Parameter(experts.down_proj[:, :size].clone())
    mlp.routed_expert_down_proj, mlp.routed_expert_up_proj = _linear(width, size), _linear(size, width)
    mlp.routed_expert_norm, mlp.forward = nn.RMSNorm(size, config.rms_norm_eps), sparse


def _add_residual_query(module, name, config):
    module.add_module(f"{name}_norm", nn.RMSNorm(config.hidden_size, config.rms_norm_eps))
    module.add_module(f"{name}_proj", _linear(config.hidden_size, 1))


def _attend(module, name, sources):
    stacked = torch.stack(sources)
    scores = module.get_submodule(f"{name}_proj")(module.get_submodule(f"{name}_norm")(stacked))
    return (scores.softmax(0) * stacked).sum(0)


def _forward(model, ids, use_cache):
    trunk, blocks = model.model, []
    x = trunk.embed_tokens(ids)
    for index, layer in enumerate(trunk.layers):
        out = layer.self_attn(layer.input_layernorm(_attend(layer, "self_attention_res", [*blocks, x])))
        blocks, x = (blocks, x + out) if index % model.config.attn_res_block_size else ([*blocks, x], out)
        x = x + layer.mlp(layer.post_attention_layernorm(_attend(layer, "mlp_res", [*blocks, x])))
    return SimpleNamespace(logits=model.lm_head(trunk.norm(_attend(trunk, "output_attn_res", [*blocks, x]))))
