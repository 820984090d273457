"""Edits what transformers saves into the checkpoints that are published, which the converter expects."""

import copy

from support.golden_maker import _blank_model


def hy_v4(tensors, settings):
    changes = {"hc_pre.": "", "_layer.hc_": "_layer.hc_pre.hc_", "mlp.linear_gate": "mlp.gate_proj"}
    _rename(tensors, changes | {"experts.linear_gate": "experts.gate_proj"})


def kimi_linear(tensors, settings):
    _rename(tensors, {"layers.0.block_sparse_moe": "layers.0.mlp"})


def ling(tensors, settings):
    settings["architectures"] = ["BailingMoeV3ForCausalLM"]


def make_minimax_m3(variant):
    """Its indexers' queries get a second name, under which `avoiding_ties` finds them."""
    model = _blank_model(variant)
    for module in model.modules():
        if type(module).__name__.endswith("Indexer"):
            vars(module)["q_b_proj"] = module.q_proj
    return model


def minimax_m3(tensors, settings):
    moe = {f"mlp.{part}": f"block_sparse_moe.{part}" for part in ("experts", "shared", "gate.")}
    _rename(tensors, moe | {"indexer.": "index_", "gate.e_score": "e_score"})
    for name in [name for name in tensors if "gate_up_proj" in name]:
        for part, values in zip(("gate", "up"), tensors.pop(name).chunk(2, -2), strict=True):
            tensors[name.replace("gate_up", part)] = values.clone()
    for name in [name for name in tensors if ".experts." in name]:
        prefix, part = name.rsplit(".", 1)
        number = 1 + ["gate_proj", "down_proj", "up_proj"].index(part)
        tensors |= {f"{prefix}.{e}.w{number}.weight": own.clone() for e, own in enumerate(tensors.pop(name))}
    settings["architectures"] = ["MiniMaxM3SparseForCausalLM"]


def make_mistral4(variant):
    """It has no automatic class."""
    import transformers

    config = transformers.Mistral4Config(**copy.deepcopy(variant.settings))
    return transformers.Mistral4ForCausalLM._from_config(config, attn_implementation="eager")


def mistral4(tensors, settings):
    settings |= {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral4"}


def _rename(tensors, changes):
    for saved, published in changes.items():
        for name in [name for name in tensors if saved in name]:
            tensors[name.replace(saved, published)] = tensors.pop(name)
