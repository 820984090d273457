"""Whole models in ik_llama.cpp's types and layouts, and in F8_E4M3."""

from itertools import cycle

import numpy as np
import pytest
import torch
from support import ik_llama_cpp
from support.gguf_edit import keys_of, planned, rewrite, values_of
from support.golden import golden
from support.logits import error, logits_of, tolerance
from support.placement import load_with

from headrace.bench.synthetic.random_rows import random_rows
from headrace.config import OffloadConfig
from headrace.errors import ModelError
from headrace.formats.gguf import GgufFile
from headrace.formats.gguf_writer import PlannedTensor
from headrace.formats.types import Type
from headrace.kernels.operands import Layout

WIDTH, EXPERTS, IDS = 256, 8, list(range(40, 60))
MIX = Type.IQ3_KS, Type.IQ4_KS_R4, Type.IQ4_KT, Type.IQ5_K_R4, Type.Q6_0  # each kind of row


def stored(name, shape, type, data):
    return PlannedTensor(name, shape, type, lambda: [data])


def widened(tiny_gguf, out, types, scale=1):
    """Writes the tiny model with rows of 256. Returns its matrices, as (name, shape, type, bytes)."""
    random, types, keys = np.random.default_rng(0), cycle(types), keys_of(tiny_gguf)
    layers, vocabulary = keys["qwen3moe.block_count"], len(keys["tokenizer.ggml.tokens"]) + 1
    shapes = {"token_embd": (vocabulary, WIDTH), "output": (vocabulary, WIDTH)}
    floats = {"output_norm": (WIDTH,)}
    for layer in range(layers):
        shapes |= {f"blk.{layer}.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
        shapes |= {f"blk.{layer}.ffn_{part}_exps": (EXPERTS, WIDTH, WIDTH) for part in ("gate", "up", "down")}
        floats |= {f"blk.{layer}.{part}_norm": (WIDTH,) for part in ("attn", "ffn")}
        floats |= {f"blk.{layer}.attn_{part}_norm": (64,) for part in "qk"}
        floats[f"blk.{layer}.ffn_gate_inp"] = EXPERTS, WIDTH
    matrices = []
    for (name, shape), type in zip(shapes.items(), types, strict=False):
        layout = Layout(type, np.prod(shape[:-1]), WIDTH)
        matrices.append((f"{name}.weight", shape, type, random_rows(random, layout, scale / 16)))
    add = [planned(f"{name}.weight", random.standard_normal(s, np.float32)) for name, s in floats.items()]
    sizes = {"embedding_length": WIDTH, "expert_feed_forward_length": WIDTH, "expert_count": EXPERTS}
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 4}
    sizes |= {"attention.key_length": 64, "attention.value_length": 64}
    changes = {f"qwen3moe.{key}": value for key, value in sizes.items()}
    for key, last in {"tokens": "<padding>", "token_type": 5}.items():  # so that rows come in fours
        changes[f"tokenizer.ggml.{key}"] = [*keys[f"tokenizer.ggml.{key}"], last]
    rewrite(tiny_gguf, out, changes, [*add, *(stored(*matrix) for matrix in matrices)])
    return matrices


@pytest.fixture(scope="module")
def mixed(tiny_gguf, tmp_path_factory):
    """The model, and the logits of a float32 copy whose values ik_llama.cpp gave."""
    model = tmp_path_factory.mktemp("ik") / "mixed.gguf"
    matrices = widened(tiny_gguf, model, MIX)
    values = ik_llama_cpp.dequantize([(type, WIDTH, data) for *_, type, data in matrices])
    floats = [
        planned(name, own.reshape(shape)) for (name, shape, *_), own in zip(matrices, values, strict=True)
    ]
    return model, logits_of(rewrite(model, model.with_name("floats.gguf"), add=floats), "cpu", IDS)


def decoded(engine):
    with engine.session() as session:
        return torch.stack([session.prefill([token]) for token in IDS])


@pytest.mark.parametrize(("share", "on_cpu"), [(9, 0), (0.3, 0), (0.3, 1)])
def test_a_mix_gives_the_logits_of_its_values_wherever_it_is(mixed, device, share, on_cpu):
    model, right = mixed
    with load_with(model, device, share, offload=OffloadConfig(cpu_share=on_cpu)) as engine:
        assert error(engine.logits(IDS), right) < tolerance(device)
        assert error(decoded(engine), right) < tolerance(device)
        assert (engine.tiers.uses.on_cpu > 0) == on_cpu


def test_interleaved_embeddings_are_refused(tiny_gguf, tmp_path):
    widened(tiny_gguf, model := tmp_path / "model.gguf", [Type.IQ4_K_R4, *MIX * 9])
    with pytest.raises(ModelError, match=r"tensor token_embd\.weight has type IQ4_K_R4"):
        logits_of(model, "cpu", IDS)


def test_f8_e4m3_is_multiplied_by_its_scales(tiny_gguf, tmp_path, device):
    model, random = tmp_path / "fp8.gguf", np.random.default_rng(1)
    scales, floats = [], []
    for name, shape, _, data in widened(tiny_gguf, model, [Type.F8_E4M3], scale=1000):
        scale = np.ones(1, np.float32)
        if name != "token_embd.weight":
            scale = random.uniform(0.5e-3, 2e-3, shape[:-2] or 1).astype(np.float32)
            scales.append(planned(name.replace("weight", "scale"), scale))
        values = torch.from_numpy(data).view(torch.float8_e4m3fn).float().numpy()
        floats.append(planned(name, (values.reshape(len(scale), -1) * scale[:, None]).reshape(shape)))
    right = logits_of(rewrite(model, tmp_path / "floats.gguf", add=floats), "cpu", IDS)
    with load_with(rewrite(model, tmp_path / "scaled.gguf", add=scales), device, 0.3) as engine:
        assert error(engine.logits(IDS), right) < tolerance(device)
        assert error(decoded(engine), right) < tolerance(device)


def test_its_form_of_deepseek2_loads(tmp_path, device):
    """Its converter keeps `attn_kv_b`, flattens the two halves of that, and has no `_mla` keys."""
    model = golden("deepseek-v3")
    keys, values, tensors = keys_of(model.path), values_of(model.path), []
    for name in (name for name in values if "attn_k_b" in name):
        k_up, v_up = values[name], values[name.replace("k_b", "v_b")]
        parts = {"k_b": k_up, "v_b": v_up, "kv_b": np.concatenate([k_up.transpose(0, 2, 1), v_up], 1)}
        tensors += [
            planned(name.replace("k_b", n), own.reshape(-1, own.shape[-1])) for n, own in parts.items()
        ]
    changes = {"deepseek2.attention.head_count_kv": keys["deepseek2.attention.head_count"]}
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        changes |= {key: keys[f"{key}_mla"], f"{key}_mla": None}
    flat = rewrite(model.path, tmp_path / "flat.gguf", changes, tensors)
    with GgufFile(flat) as file:
        assert len(file.tensors["blk.0.attn_k_b.weight"].shape) == 2
    assert error(logits_of(flat, device, model.prompt), model.by_transformers) < tolerance(device)
