"""Quant types, shards and fused tensors: every way of storing a model gives its logits."""

import numpy as np
import pytest
import torch
from support import llama_cpp
from support.gguf_edit import dequantized, planned, rewrite, values_of
from support.logits import GAIN, LAYERS, error, logits_of, tolerance
from support.placement import random_ids

import headrace
from headrace.errors import ModelError
from headrace.formats.gguf import GgufFile
from headrace.formats.types import Type

IDS = list(range(3, 450, 11))


@pytest.fixture(scope="module")
def wide(tiny, tmp_path_factory):
    """Every token uses every expert, so no rounding can change the routing."""
    out = tmp_path_factory.mktemp("storage") / "wide.gguf"
    return rewrite(tiny.gguf("qwen3moe-wide"), out, keys={"qwen3moe.expert_used_count": 8})


def types_in(model):
    with GgufFile(model) as file:
        return {name: tensor.type for name, tensor in file.tensors.items()}


def assert_matches_dequantized(model, device):
    right = logits_of(dequantized(model, model.with_name("dequantized.gguf")), "cpu", IDS)
    with headrace.load(model, device=device, context=256, products="fp16") as engine:
        assert error(engine.logits(IDS), right) < tolerance(device)
        with engine.session() as session:
            steps = torch.stack([session.prefill([id]) for id in IDS[:3]])
        assert error(steps, right[:3]) < tolerance(device)


@pytest.mark.parametrize("type", [Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0], ids=lambda type: type.name)
def test_types_that_gguf_makes(wide, tmp_path, device, type):
    matrices = [planned(name, values, type) for name, values in values_of(wide).items() if values.ndim > 1]
    assert_matches_dequantized(rewrite(wide, tmp_path / "edited.gguf", add=matrices), device)


@pytest.mark.parametrize(
    "type", [Type.Q2_K, Type.Q4_K, Type.Q6_K, Type.IQ3_S, Type.IQ4_XS], ids=lambda type: type.name
)
def test_types_that_llama_cpp_makes(wide, tmp_path, device, type):
    model = llama_cpp.quantize(wide, tmp_path / "edited.gguf", type.name, "--pure")
    assert set(types_in(model).values()) == {Type.F32, type}
    assert_matches_dequantized(model, device)


def test_int8_gemm(wide, tmp_path, device, monkeypatch):
    """Each GEMM quantizes both operands to 127 steps of a group's maximum, about 2.8 standard deviations."""
    monkeypatch.setattr("headrace.layers.ops.SMALL_MATRIX_ROWS", 0)
    matrices = [
        planned(name, values, Type.Q4_0)
        for name, values in values_of(wide).items()
        if "_inp" not in name and values.ndim > 1
    ]
    model, ids = rewrite(wide, tmp_path / "edited.gguf", add=matrices), random_ids(130)
    right = logits_of(dequantized(model, tmp_path / "dequantized.gguf"), "cpu", ids)
    ours = error(logits_of(model, device, ids, products="int8"), right)
    assert tolerance("cpu") < ours < GAIN * (LAYERS * 14) ** 0.5 * 2.8 / 127 / 12**0.5


def test_each_expert_matrix_of_each_layer_in_its_own_type(wide, tmp_path, device):
    wanted = {
        "blk.0.ffn_gate_exps.weight": Type.Q4_0,
        "blk.0.ffn_up_exps.weight": Type.BF16,
        "blk.0.ffn_down_exps.weight": Type.Q8_0,
        "blk.1.ffn_gate_exps.weight": Type.F16,
        "blk.1.ffn_up_exps.weight": Type.Q8_0,
        "blk.1.ffn_down_exps.weight": Type.Q4_0,
    }
    values = values_of(wide)
    matrices = [planned(name, values[name], type) for name, type in wanted.items()]
    assert_matches_dequantized(rewrite(wide, tmp_path / "edited.gguf", add=matrices), device)


def test_k_types_mixed_with_a_type_of_smaller_blocks(wide, tmp_path, device):
    flags = ["--tensor-type", "ffn_up_exps=q5_k", "--tensor-type", "ffn_down_exps=q8_0"]
    model = llama_cpp.quantize(wide, tmp_path / "edited.gguf", "Q4_K_M", *flags)
    types = [types_in(model)[f"blk.0.ffn_{role}_exps.weight"] for role in ("gate", "up", "down")]
    assert types == [Type.Q4_K, Type.Q5_K, Type.Q8_0]
    assert_matches_dequantized(model, device)


def test_three_shards_with_no_tensors_in_the_first(tiny_gguf, tmp_path, device):
    split = [llama_cpp.tool("llama-gguf-split"), "--no-tensor-first-split", "--split-max-tensors", 20]
    llama_cpp.run(*split, tiny_gguf, tmp_path / "model")
    shards = sorted(tmp_path.iterdir())
    with GgufFile(shards[0]) as file:
        assert {tensor.shard.path for tensor in file.tensors.values()} == {shards[1], shards[2]}
    whole = logits_of(tiny_gguf, device, IDS)
    for shard in shards:
        assert torch.equal(logits_of(shard, device, IDS), whole)

    shards[1].unlink()
    with pytest.raises(ModelError, match=f"download {shards[1].name}"):
        headrace.load(shards[0], device=device)


@pytest.mark.parametrize(
    ("name", "fused", "parts"),
    [
        ("qwen3moe", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
        ("qwen3moe", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("llama-biased", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
    ],
)
def test_fused_tensors(tiny, tmp_path, device, name, fused, parts):
    values, add, drop = values_of(tiny.gguf(name)), [], []
    for first in (tensor for tensor in values if f".{parts[0]}." in tensor):
        names = [first.replace(parts[0], part) for part in parts]
        joined = np.concatenate([values[part] for part in names], axis=-2 if first.endswith("weight") else 0)
        add.append(planned(first.replace(parts[0], fused), joined))
        drop += names
    assert add
    model, ids = rewrite(tiny.gguf(name), tmp_path / "edited.gguf", add=add, drop=drop), tiny.prompt(name)
    assert error(logits_of(model, device, ids), tiny.logits(name, ids)) < tolerance(device)


def test_fewer_experts_are_as_if_the_file_asked_for_them(tiny_gguf, tmp_path):
    edited = rewrite(tiny_gguf, tmp_path / "two.gguf", keys={"qwen3moe.expert_used_count": 2})
    fewer = logits_of(tiny_gguf, "cpu", IDS, experts_used=2)
    assert torch.equal(fewer, logits_of(edited, "cpu", IDS))
    assert error(fewer, logits_of(tiny_gguf, "cpu", IDS)) > tolerance("cpu")


@pytest.mark.parametrize(
    ("name", "count", "message"),
    [("qwen3moe", 4, "to 3 experts"), ("qwen3moe", 0, "1 expert or more"), ("qwen3", 1, "it is dense")],
)
def test_experts_that_cannot_be_used_are_refused(tiny, name, count, message):
    with pytest.raises(headrace.HeadraceError, match=message):
        headrace.load(tiny.gguf(name), device="cpu", experts_used=count)
