"""MTP heads for the golden models of the newest families, and their logits by transformers.

transformers has those families' layers but not their heads. So a head here reuses layers of its model, and
what joins them is written from each family's `graph_mtp` in llama.cpp. It shares no code with the engine.
"""

import copy
import re
from contextlib import ExitStack
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F

from support.gguf_edit import keys_of, planned, rewrite, values_of
from support.golden import VARIANTS, golden
from support.golden_maker import SCORED_POSITIONS, random_model
from support.golden_variants import VOCABULARY_SIZE
from support.routing import avoiding_ties
from support.variants_attention import VARIANTS as ATTENTION_VARIANTS


class Donors(NamedTuple):
    """The layers whose weights the head has."""

    attention: int
    experts: int


DONORS = {
    "qwen4exp": Donors(1, 1),
    "deepseek4": Donors(0, 1),  # the first has only a window, but routes by token id
    "glm5-next": Donors(1, 1),
    "glm-dsa": Donors(2, 2),
    "nemotron_h_moe": Donors(2, 3),
    "nemotron_h_moe-latent": Donors(2, 3),
    **dict.fromkeys(["step35", "mellum", "hy_v3", "bailingmoe2"], Donors(1, 1)),
    "cohere2moe": Donors(0, 1),  # the first has RoPE and no window, but is dense
    "mimo2": Donors(1, 0),  # its head is dense
    "bailingmoe3": Donors(2, 2),
    "deepseek32": Donors(1, 1),
}
BEFORE_THE_NORM = ("qwen4exp", "deepseek4", "step35", "mimo2")  # the hidden state that their heads read


def own_weights(name):
    """The tensors that no layer has, by their names after `nextn.`."""
    random, width = np.random.default_rng(0), VARIANTS[name].settings["hidden_size"]
    hidden = width * VARIANTS[name].settings.get("hc_count", 1)
    last = "hc_head_norm" if hidden > width else "shared_head_norm"
    sizes = {"enorm": width, "hnorm": hidden, last: hidden}
    weights = {norm: random.uniform(0.5, 1.5, size).astype("f") for norm, size in sizes.items()}
    if name == "step35":
        weights["shared_head_head"] = random.standard_normal((VOCABULARY_SIZE, width), np.float32)
    return weights | {"eh_proj": random.standard_normal((width, 2 * width), np.float32) / width**0.5}


def write_head(name, out, *, with_model=False):
    """In a file of its own, unless `with_model`. DeepSeek-V4's has its own `output_hc` weights."""
    model, donors = golden(name).path, DONORS[name]
    keys, values = keys_of(model), values_of(model)
    prefix = keys["general.architecture"] + "."
    layers, head = keys[f"{prefix}block_count"], {}
    for tensor, array in values.items():
        part = tensor.split(".", 2)[-1]
        of_experts = part.startswith(("ffn_", "exp_probs")) and not part.startswith("ffn_norm")
        if tensor.startswith(f"blk.{donors[of_experts]}."):
            head[part] = array
        elif name == "qwen4exp" and tensor.startswith("output_hc"):
            head[tensor.replace("output_hc", "nextn.hc_head")] = array
    if name.startswith("nemotron"):
        head["post_attention_norm.weight"] = values[f"blk.{donors.experts}.attn_norm.weight"]
    if name == "mimo2":  # llama.cpp takes this head's projections only fused
        head["attn_qkv.weight"] = np.vstack([head.pop(f"attn_{part}.weight") for part in "qkv"])
    head |= {f"nextn.{tensor}.weight": array for tensor, array in own_weights(name).items()}
    tensors = {f"blk.{layers}.{tensor}": array for tensor, array in head.items()}
    if name.startswith("bailingmoe"):
        tensors[f"blk.{layers}.layer_output_norm.weight"] = tensors.pop(
            f"blk.{layers}.nextn.shared_head_norm.weight"
        )
    if name == "deepseek4":
        tensors["output_hc_base.weight"] = -values["output_hc_base.weight"]
    changes = {f"{prefix}block_count": layers + 1, f"{prefix}nextn_predict_layers": 1}
    for key, value in keys.items():
        if key.startswith(prefix) and isinstance(value, list) and len(value) == layers and ".ple." not in key:
            changes[key] = [*value, value[donors["feed_forward" in key or "expert" in key]]]
    trunk = [f"blk.{i}.ffn_gate_tid2eid.weight" for i in range(layers)] + [t for t in values if "blk." in t]
    added = [planned(*tensor) for tensor in tensors.items()]
    return rewrite(model, out, changes, added, () if with_model else trunk)


class Reference:
    def __init__(self, name):
        self.name, self.donors, self.model = name, DONORS[name], random_model(VARIANTS[name])
        with torch.no_grad(), avoiding_ties(self.model, SCORED_POSITIONS):  # as when the file was made
            self.model(torch.tensor([golden(name).prompt]), use_cache=False)
        self.trunk = self.model.get_decoder()
        self.weights = {tensor: torch.tensor(array) for tensor, array in own_weights(name).items()}
        keys = keys_of(golden(name).path)
        self.epsilon = next(value for key, value in keys.items() if re.search("layer_norm_(rms_)?eps", key))

    @torch.no_grad()
    def logits(self, prompt, tokens):
        """The head's logits after each of `tokens`, which follow the prompt as draft tokens do."""
        hidden, rows = self._trunk(prompt)[0], []
        for count in range(1, len(tokens) + 1):
            ids = prompt + tokens[:count]
            output = self._layer(self._project(ids, hidden), self._trunk(ids)[1])
            normed, kept = self._finish(output)
            hidden = torch.cat([hidden, kept[:, -1:]], 1)
            rows.append(
                F.linear(normed, self.weights.get("shared_head_head", self.model.lm_head.weight))[0, -1]
            )
        return torch.stack(rows) * getattr(self.model, "logit_scale", 1)

    def _trunk(self, ids):
        """The hidden states that the head reads, and the masks and positions that its attention needs."""
        seen, layers = {}, self.trunk.layers
        hooks = [
            layers[-1].register_forward_hook(lambda _, __, output: seen.update(last=output)),
            layers[self.donors.attention].register_forward_pre_hook(
                lambda _, __, keywords: seen.update(keywords=keywords), with_kwargs=True
            ),
        ]
        normed = self.trunk(torch.tensor([ids]), use_cache=False).last_hidden_state
        for hook in hooks:
            hook.remove()
        return seen["last"] if self.name in BEFORE_THE_NORM else normed, seen["keywords"]

    def _norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], eps=self.epsilon) * self.weights[name].view(-1, x.shape[-1])

    def _project(self, ids, hidden):
        """Each stream of the previous token's hidden state is joined to the token's embedding."""
        embeddings = self._norm(self.trunk.get_input_embeddings()(torch.tensor([ids]))[:, :, None], "enorm")
        previous = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], 1)
        streams = self._norm(previous.view(1, len(ids), -1, embeddings.shape[-1]), "hnorm")
        joined = torch.cat([embeddings.expand_as(streams), streams], -1)
        return F.linear(joined, self.weights["eh_proj"]).view_as(previous)

    def _layer(self, x, keywords):
        first, second = (self.trunk.layers[index] for index in self.donors)
        if self.name in ("qwen4exp", "deepseek4", *ATTENTION_VARIANTS):
            with patch.object(first, "mlp", second.mlp):
                return first(x, **keywords)
        if self.name.startswith("nemotron"):
            return second(first(x, **keywords))
        keywords = {key: value for key, value in keywords.items() if key != "input_ids"}
        with ExitStack() as stack:
            if self.name in ("glm-dsa", "deepseek32"):  # llama.cpp's attend to every token
                stack.enter_context(patch.object(first.self_attn.indexer, "index_topk", x.shape[1]))
            x = x + first.self_attn(hidden_states=first.input_layernorm(x), **keywords)[0]
        return x + first.mlp(first.post_attention_layernorm(x))

    def _finish(self, x):
        """The output matrix's input, and the hidden states that the next draft token reads."""
        if self.name == "qwen4exp":
            mixer = copy.deepcopy(self.trunk.hyper_connection_mixer)
            mixer.hc_norm.weight.data = self.weights["hc_head_norm"] - 1
            return mixer(x), x
        if self.name == "deepseek4":
            mixer = copy.deepcopy(self.trunk.hc_head)
            mixer.hc_base.neg_()
            return self._norm(mixer(x), "shared_head_norm"), x
        if self.name.startswith("nemotron"):
            x = x - x.mean(-1, keepdim=True)  # its last norm is a LayerNorm
        return (normed := self._norm(x, "shared_head_norm")), x if self.name in BEFORE_THE_NORM else normed
