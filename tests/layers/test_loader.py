import numpy as np
import pytest
import torch
from support.gguf_edit import planned, rewrite
from support.logits import logits_of

import headrace
from headrace.errors import ModelError
from headrace.formats.gguf_writer import PlannedTensor
from headrace.formats.types import Type


def ones(name, *shape, type=Type.F32):
    return {"add": [planned(name, np.ones(shape, np.float32), type)]}


def setting(key, value):
    return {"keys": {f"qwen3moe.{key}": value}}


FAULTS = {
    "architecture 'rwkv7' is not supported": {"keys": {"general.architecture": "rwkv7"}},
    "blk.0.ffn_down_exps.lora_a": ones("blk.0.ffn_down_exps.lora_a", 8),
    "blk.3.attn_norm.weight": ones("blk.3.attn_norm.weight", 96),
    "blk.1.attn_(qkv|q|k|v).weight": ones("blk.1.attn_qkv.weight", 320, 96),
    "blk.2.ffn_up_exps.weight is missing": {"drop": ["blk.2.ffn_up_exps.weight"]},
    "output_norm.weight is missing": {"drop": ["output_norm.weight"]},
    r"blk.1.attn_k.weight has shape \[96, 64\]": ones("blk.1.attn_k.weight", 96, 64),
    r"blk.0.ffn_gate_exps.weight has shape \[7, 64, 96\]": ones("blk.0.ffn_gate_exps.weight", 7, 64, 96),
    "blk.0.attn_q.weight has type I8": {
        "add": [
            PlannedTensor("blk.0.attn_q.weight", (192, 96), Type.I8, lambda: [np.ones((192, 96), np.int8)])
        ]
    },
    "prism.hadamard.block_size": {"keys": {"prism.hadamard.block_size": 32}},
    "lacks the key qwen3moe.embedding_length": setting("embedding_length", None),
    "head_count_kv has no whole number for layer 2": setting("attention.head_count_kv", [2, 2]),
    "head_count is 0": setting("attention.head_count", 0),
    "1000000000 layers": setting("block_count", 1_000_000_000),
    "context_length is 4000000000": setting("context_length", 4_000_000_000),
    "9 of 8 experts": setting("expert_used_count", 9),
    "expert_gating_func = 2": setting("expert_gating_func", 2),
    "'longrope'": setting("rope.scaling.type", "longrope"),
    "rope.freq_base is nan": setting("rope.freq_base", float("nan")),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(tiny_gguf, tmp_path, message):
    model = rewrite(tiny_gguf, tmp_path / "faulty.gguf", **FAULTS[message])
    with pytest.raises(ModelError, match=message) as caught:
        headrace.load(model, device="cpu")
    assert str(model) in str(caught.value)


def test_harmless_keys_are_ignored(tiny_gguf, tmp_path):
    keys = {"quantize.imatrix.file": "a.dat", "qwen3moe.expert_gating_func": 1, "general.alignment": 128}
    model = rewrite(tiny_gguf, tmp_path / "labeled.gguf", keys=keys)
    assert torch.equal(logits_of(model, "cpu", [5, 6, 7]), logits_of(tiny_gguf, "cpu", [5, 6, 7]))
