"""Other ways in which real files store the same model, and features that are refused by name."""

import numpy as np
import pytest
import torch
from support.gguf_edit import keys_of, planned, rewrite, values_of
from support.golden import golden
from support.logits import error, logits_of, tolerance

import headrace
from headrace.errors import ModelError
from headrace.models import deepseek2


@pytest.fixture
def assert_same_logits(tmp_path, device):
    def check(name, **changes):
        model = golden(name)
        edited = rewrite(model.path, tmp_path / "edited.gguf", **changes)
        assert error(logits_of(edited, device, model.prompt), model.by_oracles[-1]) < tolerance(device)

    return check


def joined(values, fused, parts, axis):
    firsts = [name for name in values if f".{parts[0]}." in name]
    groups = [[first.replace(parts[0], part) for part in parts] for first in firsts]
    groups = [names for names in groups if set(names) <= set(values)]
    assert groups
    add = [
        planned(names[0].replace(parts[0], fused), np.concatenate([values[n] for n in names], axis))
        for names in groups
    ]
    return {"add": add, "drop": [name for names in groups for name in names]}


@pytest.mark.parametrize(
    ("name", "fused", "parts"),
    [
        ("qwen35moe", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
        ("qwen35moe", "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        ("qwen35moe", "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        ("qwen3next", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("deepseek-v3", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
        ("gemma4", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
    ],
)
def test_fused_tensors(assert_same_logits, name, fused, parts):
    assert_same_logits(name, **joined(values_of(golden(name).path), fused, parts, axis=-2))


@pytest.mark.parametrize(
    ("name", "endings", "split"),
    [
        ("deepseek4", ["attn_output_a"], 2),
        ("qwen4exp", ["hc_attn_norm", "hc_ffn_norm", "hc_norm", "norm_key", "norm_query", "norm_conv"], 3),
    ],
)
def test_tensors_with_an_axis_for_groups_or_streams(assert_same_logits, name, endings, split):
    found = [item for item in values_of(golden(name).path).items() if item[0][:-7].endswith(tuple(endings))]
    assert len(found) >= len(endings)
    assert_same_logits(name, add=[planned(n, v.reshape(split, -1, *v.shape[1:])) for n, v in found])


def test_a_transposed_matrix_is_refused(tmp_path):
    path, name = golden("deepseek4").path, "blk.0.attn_output_a.weight"
    edited = rewrite(path, tmp_path / "edited.gguf", add=[planned(name, values_of(path)[name].T.copy())])
    with pytest.raises(ModelError, match=r"has shape \[384, 64\], but should have \[64, 384\]"):
        headrace.load(edited, device="cpu")


def test_unsloths_glm5next_and_flags_stored_as_numbers(assert_same_logits):
    keys = keys_of(golden("glm5-next").path)
    own = {key: value for key, value in keys.items() if key.startswith("glm5-next.")}
    renamed = {key.replace("-", "", 1): int(v) if isinstance(v, bool) else v for key, v in own.items()}
    assert renamed["glm5next.expert_weights_norm"] is not True
    assert_same_logits("glm5-next", keys=dict.fromkeys(own) | renamed | {"general.architecture": "glm5next"})


def test_early_qwen3next_files_group_all_inputs_by_key_head(assert_same_logits):
    path = golden("qwen3next").path
    values, keys, add, drop = values_of(path), keys_of(path), [], []
    heads, size = keys["qwen3next.ssm.group_count"], keys["qwen3next.ssm.state_size"]
    for gate in (name for name in values if "attn_gate" in name):
        qkv = gate.replace("attn_gate", "attn_qkv")
        parts = [*np.split(values[qkv], [heads * size, 2 * heads * size]), values[gate]]
        by_head = np.concatenate([part.reshape(heads, -1, part.shape[1]) for part in parts], 1)
        add.append(planned(gate.replace("attn_gate", "ssm_in"), np.concatenate(by_head)))
        drop += [qkv, gate]
    assert_same_logits("qwen3next", add=add, drop=drop)


@pytest.mark.parametrize("present", [True, False])
def test_an_mtp_layer_is_skipped(assert_same_logits, present):
    layers = golden("qwen35moe").layers
    keys = {"qwen35moe.block_count": layers + 1, "qwen35moe.nextn_predict_layers": 1}
    assert_same_logits(
        "qwen35moe", keys=keys, add=[planned(f"blk.{layers}.nextn.enorm.weight", np.ones(8, "f"))] * present
    )


def test_ollamas_qwen35(assert_same_logits):
    path = golden("qwen35moe").path
    values, keys = values_of(path), keys_of(path)
    heads, recurrent = keys["qwen35moe.attention.head_count_kv"], keys["qwen35moe.attention.recurrent_layers"]
    biases = [name for name in values if name.endswith("ssm_dt.bias")]
    changes = {
        "qwen35moe.attention.head_count_kv": [0 if flag else heads for flag in recurrent],
        "qwen35moe.rope.dimension_sections": keys["qwen35moe.rope.dimension_sections"][:3],
        "qwen35moe.ssm.v_head_reordered": True,
    }
    add = [planned(name.removesuffix(".bias"), values[name]) for name in biases]
    assert_same_logits(
        "qwen35moe",
        keys=changes,
        add=[*add, planned("v.blk.0.attn_q.weight", np.ones((8, 8), "f"))],
        drop=biases,
    )


def test_scales_beside_the_matrices_as_in_nvfp4_files(assert_same_logits):
    add, random = [], np.random.default_rng(0)
    for name, values in values_of(golden("gpt-oss").path).items():
        if name.endswith(".weight") and values.ndim > 1 and "token_embd" not in name:
            scale = 2 ** random.uniform(-6, 0, len(values) if values.ndim == 3 else 1).astype("f")
            add += [planned(name, values / scale.reshape(-1, *[1] * (values.ndim - 1)))]
            add += [
                planned(name.replace("weight", part), scale) for part in ("scale", "input_scale", "k_scale")
            ]
    assert_same_logits("gpt-oss", add=add)


def test_an_early_glm_flash_file_routes_by_sigmoid(tmp_path, monkeypatch):
    model = golden("glm4-moe-lite")
    values = values_of(model.path)
    last = {name: value for name, value in values.items() if name.startswith("blk.1.")}
    # Layers that add nothing, up to the 47 by which such a file is known.
    idle = [
        planned(
            name.replace("blk.1.", f"blk.{layer}."),
            value * ("attn_output" not in name and "_down" not in name),
        )
        for layer in range(2, 47)
        for name, value in last.items()
    ]
    keys = {"deepseek2.block_count": 47, "deepseek2.expert_gating_func": None}
    edited, right = rewrite(model.path, tmp_path / "edited.gguf", keys, idle), model.by_llama_cpp[:20]
    assert error(logits_of(edited, "cpu", model.prompt[:20]), right) > 10 * tolerance("cpu")
    monkeypatch.setattr(deepseek2, "GLM_FLASH_VOCABULARY", len(values["token_embd.weight"]))
    assert error(logits_of(edited, "cpu", model.prompt[:20]), right) < tolerance("cpu")


def test_yarn_without_rounding_has_the_frequencies_of_transformers(tmp_path):
    from transformers import GptOssConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    path = golden("gpt-oss").path
    config = GptOssConfig(head_dim=keys_of(path)["gpt-oss.attention.key_length"])
    rope = config.rope_parameters
    settings = {
        "freq_base": float(rope["rope_theta"]),
        "scaling.factor": rope["factor"],
        "scaling.original_context_length": rope["original_max_position_embeddings"],
        "scaling.yarn_beta_fast": rope["beta_fast"],
        "scaling.yarn_beta_slow": rope["beta_slow"],
        "scaling.yarn_truncate": rope["truncate"],
    }
    edited = rewrite(
        path, tmp_path / "edited.gguf", {f"gpt-oss.rope.{key}": value for key, value in settings.items()}
    )
    with headrace.load(edited, device="cpu", context=8) as engine:
        ours = engine.model.layers[0].mixer.rope
        frequencies, gain = ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")
        assert (ours.frequencies.read(), ours.mscale) == (
            pytest.approx(frequencies.numpy(), 1e-5),
            pytest.approx(gain),
        )


def test_suppressed_tokens_are_never_generated(tmp_path):
    model = golden("gemma4")
    first, second = torch.tensor(model.by_transformers[-1]).topk(2).indices.tolist()
    edited = rewrite(model.path, tmp_path / "edited.gguf", {"tokenizer.ggml.suppress_tokens": [first]})
    with headrace.load(edited, device="cpu", context=256) as engine, engine.session() as session:
        session.prefill(model.prompt)
        assert list(session.generate(1, temperature=0)) == [second]


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("glm4moe", "attention.temperature_scale", 0.1, "temperature_scale = 0.1"),
        ("deepseek-v3", "expert_gating_func", 5, "expert_gating_func = 5"),
        ("deepseek-v3", "expert_group_count", 1000, "groups"),
        ("deepseek-v3", "attention.indexer.top_k", 64, "indexer.top_k = 64"),
        ("glm4moe", "swiglu_clamp_exp", [0.0, 7.0, 7.0], "swiglu_clamp_exp"),
        ("gpt-oss", "rope.freq_base_swa", 1e4, "freq_base_swa"),
        ("qwen35moe", "ssm.v_head_reordered", False, "v_head_reordered = False"),
        ("qwen35moe", "nextn_predict_layers", 3, "layers are MTP layers"),
        ("llama4", "expert_used_count", 2, "more than one expert"),
        ("gemma4", "attention.shared_kv_layers", 9, "no earlier layer"),
        ("gemma4", "attn_logit_softcapping", 50.0, "attn_logit_softcapping = 50"),
        ("nemotron_h", "ssm.state_size", 256, "state of size 256"),
    ],
)
def test_a_feature_that_is_not_implemented_is_named(tmp_path, name, key, value, message):
    path = golden(name).path
    edited = rewrite(
        path, tmp_path / "edited.gguf", {f"{keys_of(path)['general.architecture']}.{key}": value}
    )
    with pytest.raises(ModelError, match=message):
        headrace.load(edited, device="cpu")
