import math
import os
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support import llama_cpp
from support.gguf_edit import planned

import headrace
from headrace.bench.synthetic import writer
from headrace.bench.synthetic.presets import SHAPES
from headrace.bench.synthetic.writer import write_synthetic
from headrace.cli.synth import NAMES
from headrace.errors import HeadraceError
from headrace.formats.gguf_writer import write_gguf
from headrace.formats.types import Type


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setattr(writer, "POOL_BYTES", 1 << 20)


# In billions of parameters, without vision towers and MTP layers.
PUBLISHED = {
    "qwen3moe-30b": 30.5,
    "qwen35moe-35b": 34.7,
    "qwen35moe-122b": 122.1,
    "qwen35-27b": 26.9,
    "qwen3-coder-next": 79.7,
    "qwen38-flash-next": 176.9,
    "mixtral-8x7b": 46.7,
    "mixtral-8x22b": 140.6,
    "llama31-8b": 8.0,
    "llama4-scout": 107.8,
    "gpt-oss-20b": 20.9,
    "gpt-oss-120b": 116.8,
    "glm45-air": 106.9,
    "glm47-flash": 29.9,
    "glm52": 743.4,
    "glm53-flash": 313.3,
    "deepseek-v4-flash": 284.3,
    "deepseek-v41-flash": 748.5,  # of which 196.6 are n-grams
    "gemma4-26b": 26.0,  # of which 0.7 are an output matrix, where the real model's is tied
    "nemotron-nano-9b": 8.9,
    "nemotron-nano-30b": 31.6,
    "granite4-h-small": 32.6,  # of which 0.4 are an output matrix, where the real model's is tied
    "lfm2-24b": 24.0,
    "kimi-linear-48b": 49.1,
    "ling3-flash": 124.4,
    "mistral-small4": 119.0,
    "minimax-m2": 228.7,
    "minimax-m3": 426.2,
}


@pytest.fixture
def write_narrow(monkeypatch, tmp_path):
    """Writes a model of a few megabytes. The experts' rows are no multiple of 256, as in some real models."""

    def write(name, layers, seed=0):
        real = SHAPES[name]
        hidden = max(256, 32 * getattr(real, "ngram_heads", 0))  # a head of n-grams is a block or more
        narrow = replace(real, hidden=hidden, ffn=256, expert_ffn=32, experts=min(real.experts, 64))
        shape = replace(narrow, heads=real.kv_heads * 4, layers=layers, vocabulary_size=300)
        if name == "lfm2-24b":  # llama.cpp wants its heads to add up to the hidden size
            shape = replace(shape, head_dim=hidden // shape.heads)
        monkeypatch.setitem(SHAPES, name, replace(shape, layers=99))
        write_synthetic(name, tmp_path / "synthetic.gguf", layers, seed=seed)
        return shape, tmp_path / "synthetic.gguf"

    yield write
    (tmp_path / "synthetic.gguf").unlink()


@pytest.mark.parametrize("name", SHAPES)
def test_shapes_add_up_to_the_real_model(name):
    count = sum(math.prod(tensor.shape) for tensor in SHAPES[name].tensors())
    assert round(count / 1e9, 1) == PUBLISHED[name]


@pytest.mark.parametrize("name", ["qwen35-27b", "gemma4-26b", "nemotron-nano-30b"])
@pytest.mark.parametrize("layers", [1, 7, 100])
def test_lists_by_layer_agree_with_the_tensors_at_any_depth(name, layers):
    shape = replace(SHAPES[name], layers=layers)
    names, keys = {tensor.name for tensor in shape.tensors()}, shape.keys()
    key, tensor = {
        "qwen35-27b": ("attention.recurrent_layers", "ssm_a"),
        "gemma4-26b": ("attention.sliding_window_pattern", "attn_v.weight"),
        "nemotron-nano-30b": ("feed_forward_length", "ffn_up_exps.weight"),
    }[name]
    assert [bool(entry) for entry in keys[key]] == [f"blk.{i}.{tensor}" in names for i in range(layers)]


def test_help_lists_every_name():
    assert all(name in NAMES for name in SHAPES)


@pytest.mark.parametrize(
    ("name", "layers"),  # a layer of each kind; between them, every type
    [
        ("qwen3moe-30b", 2),
        ("qwen35-27b", 4),
        ("qwen3-coder-next", 4),
        pytest.param("qwen38-flash-next", 4, marks=pytest.mark.recent),
        ("llama4-scout", 4),
        ("gpt-oss-20b", 2),
        ("glm45-air", 2),
        ("glm47-flash", 2),
        *(
            pytest.param(name, 4, marks=pytest.mark.recent)
            for name in ("glm52", "glm53-flash", "deepseek-v4-flash", "deepseek-v41-flash")
        ),
        ("gemma4-26b", 2),
        ("nemotron-nano-30b", 6),
        *(
            pytest.param(name, 6, marks=pytest.mark.thorough)
            for name in ("granite4-h-small", "lfm2-24b", "kimi-linear-48b", "mistral-small4", "minimax-m2")
        ),
        *(pytest.param(name, 6, marks=pytest.mark.recent) for name in ("ling3-flash", "minimax-m3")),
    ],
)
def test_values_have_the_planned_statistics_and_llama_cpp_runs_them(name, layers, write_narrow):
    shape, path = write_narrow(name, layers)
    planned = {tensor.name: tensor for tensor in shape.tensors()}
    stored = gguf.GGUFReader(path).tensors
    assert [tensor.name for tensor in stored] == list(planned)
    for tensor in stored:
        plan = planned[tensor.name]
        assert (tuple(tensor.shape[::-1]), tensor.tensor_type) == (plan.shape, plan.type)
        if plan.name.endswith("ssm_a") and name != "ling3-flash":
            assert tensor.data.max() < 0
        if plan.type == Type.I32:
            assert all(
                len(set(row) & set(range(plan.upper_bound))) == len(row) for row in tensor.data.tolist()
            )
            continue
        if plan.type == Type.F32 or plan.name in ("token_embd.weight", "output.weight"):
            continue
        rows = gguf.dequantize(tensor.data.reshape(-1, tensor.data.shape[-1])[:1024], plan.type)
        assert abs(rows.mean()) < 0.01 * plan.std + 4 * plan.std / math.sqrt(rows.size)
        # MXFP4's scale is a power of two, so its spread can be off by the root of two.
        assert abs(math.log2(rows.std() / plan.std)) < (0.5 if plan.type.name == "MXFP4" else 0.2)
    command = [llama_cpp.tool("llama-bench"), "-m", path, "-p", "1", "-n", "0", "-r", "1", "-t", "1"]
    assert "pp1" in llama_cpp.run(*command)


def test_the_seed_alone_decides_the_file(write_narrow, monkeypatch):
    def contents(seed, cores):
        monkeypatch.setattr(os, "cpu_count", lambda: cores)
        return write_narrow("qwen3moe-30b", 2, seed)[1].read_bytes()

    assert contents(1, cores=1) == contents(1, cores=16) != contents(2, cores=16)


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    def interrupt(stage, done, total):
        if done > 1 << 20:
            raise KeyboardInterrupt

    path = tmp_path / "synthetic.gguf"  # with the `general.name` of release 0.1.0, so it may be replaced
    write_gguf(
        path, "llama", {"general.name": "old stand-in"}, [planned("blk.0.old", np.ones(8, np.float32))]
    )
    old = path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        write_synthetic("qwen3moe-30b", path, layers=1, vocabulary_size=300, progress=interrupt)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], old)


def test_a_vocabulary_must_hold_the_bytes(tmp_path):
    with pytest.raises(HeadraceError, match="258 is too small; the minimum is 259"):
        write_synthetic("qwen3moe-30b", tmp_path / "synthetic.gguf", vocabulary_size=258)


def test_experts_take_the_type_that_is_asked_for(tmp_path, monkeypatch):
    narrow = replace(SHAPES["qwen3moe-30b"], experts=4, top_k=2)
    monkeypatch.setitem(SHAPES, "qwen3moe-30b", narrow)
    write_synthetic("qwen3moe-30b", tmp_path / "m.gguf", 1, 2048, expert_type="iq4_ks")
    with headrace.load(tmp_path / "m.gguf", device="cpu", context=32) as engine:
        types = {tensor.type for name, tensor in engine.file.tensors.items() if "_exps" in name}
        assert types == {Type.IQ4_KS} and engine.logits([5, 6, 7]).std() > 0
    with pytest.raises(HeadraceError, match="synthetic experts cannot be 'q9_k'; choose from"):
        write_synthetic("qwen3moe-30b", tmp_path / "other.gguf", 1, 2048, expert_type="q9_k")
