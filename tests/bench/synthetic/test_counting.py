from collections import OrderedDict
from contextlib import closing
from dataclasses import replace

import gguf
import httpx
import numpy as np
import pytest
from support import llama_cpp

import headrace
from headrace.bench.synthetic import writer
from headrace.bench.synthetic.counting import Counting
from headrace.bench.synthetic.presets import SHAPES
from headrace.bench.synthetic.shape import Tensor
from headrace.bench.synthetic.writer import write_synthetic
from headrace.formats.types import Type

FIRST, VOCABULARY = 259, 700


@pytest.fixture
def write(monkeypatch, tmp_path):
    """Writes a narrow model, and with `head` its MTP head beside it."""
    monkeypatch.setattr(writer, "POOL_BYTES", 1 << 20)

    def write(name, layers, hidden=512, head=None):
        real = SHAPES[name]
        narrow = replace(real, hidden=hidden, ffn=64, expert_ffn=64, experts=min(real.experts, 16))
        monkeypatch.setitem(SHAPES, name, replace(narrow, heads=max(8, real.kv_heads)))
        write_synthetic(name, model := tmp_path / "model.gguf", layers, VOCABULARY)
        if head is not None:
            write_synthetic(name, tmp_path / "mtp-model.gguf", layers, VOCABULARY, mtp=True, **head)
        return model

    return write


def embeddings(size, width, type=Type.Q8_0):
    blocks = Counting(size, 0, width, 0).embeddings(Tensor("", (size, width), type, std=1.0))
    return gguf.dequantize(np.concatenate(list(blocks)), type).reshape(size, width)


@pytest.mark.parametrize(("type", "step"), [(Type.Q6_K, 1 / 8), (Type.Q5_0, 1 / 4), (Type.Q4_K, 1 / 2)])
def test_each_type_holds_the_nearest_values(type, step):
    assert np.abs(embeddings(50, 512, type) - embeddings(50, 512)).max() == step / 2


def test_a_run_of_ids_routes_with_a_trained_models_locality():
    """LRU hit rates published for Qwen3.8-Flash-Next, which uses 10 of 512 experts: 67% and 81%."""
    router = np.random.default_rng(0).standard_normal((1024, 512), np.float32)
    chosen = np.argpartition(embeddings(8192, 1024) @ router, -10)[:, -10:]
    for size, published in (64, 0.67), (128, 0.81):
        cache, hits = OrderedDict(), 0
        for experts in chosen[:2000].tolist():
            hits += sum(expert in cache for expert in experts)
            for expert in experts:
                cache[expert] = cache.pop(expert, None)
            while len(cache) > size:
                cache.popitem(last=False)
        assert hits / 20_000 == pytest.approx(published, abs=0.05)
    load = np.bincount(chosen.ravel(), minlength=512)
    assert load.max() > 3 * load.mean() and (load > 0).mean() > 0.98


QUICK = ("qwen3moe-30b",)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.thorough) for name in SHAPES]
)
def test_every_model_counts(name, write):
    with headrace.load(write(name, 4), device="cpu", context=64) as engine:
        ids = [1, 400, 401, 402, VOCABULARY - 1, FIRST, 600]
        probability, best = engine.logits(ids).softmax(1).max(1)
    assert best.tolist() == [FIRST, 401, 402, 403, FIRST, FIRST + 1, 601]
    assert probability.min() > 0.9


@pytest.mark.thorough
def test_llama_cpp_counts_too_and_drafts_with_the_head(write):
    model = write("qwen35moe-35b", 4, head={})
    flags = "-md", model.with_name("mtp-model.gguf"), "--spec-type", "draft-mtp", "--spec-draft-n-max", 1
    body = {"prompt": [300], "n_predict": 100, "temperature": 0, "return_tokens": True}
    with llama_cpp.server(model, *flags, "--spec-draft-p-min", 0, "-t", 1, "-c", 256) as url:
        reply = httpx.post(f"{url}/completion", json=body, trust_env=False, timeout=60).json()
    assert reply["tokens"] == list(range(301, 401))
    assert reply["timings"]["draft_n_accepted"] / reply["timings"]["draft_n"] == pytest.approx(0.75, abs=0.15)


def first_drafts(model, count):
    """Whether the head is right about each of so many tokens, and its confidence."""
    with headrace.load(model, device="cpu", context=64) as engine, engine.session() as session:
        session.prefill([FIRST])
        found = []
        for token in range(FIRST + 1, FIRST + 1 + count):
            with closing(engine._parts.proposer.drafter.drafts(None, session._sequence, token)) as drafts:
                draft, confidence = next(drafts)
            found.append((draft == token + 1, confidence))
    return map(np.array, zip(*found, strict=True))


def test_the_head_is_right_three_times_in_four_and_knows_when(write):
    right, confidence = first_drafts(write("qwen35moe-35b", 1, 1024, head={}), 200)
    assert right.mean() == pytest.approx(0.75, abs=0.08)
    assert ((confidence > 0.9) == right).mean() > 0.98


@pytest.mark.parametrize("wrong", [0.5, *(pytest.param(w, marks=pytest.mark.thorough) for w in (0, 0.2, 1))])
def test_a_head_may_be_confident_and_wrong(wrong, write):
    right, confidence = first_drafts(write("qwen35moe-35b", 1, 1024, head={"mtp_wrong": wrong}), 200)
    assert 1 - right.mean() == pytest.approx(wrong, abs=0.08 if 0 < wrong < 1 else 0)
    assert (confidence > 0.95).mean() > 0.9


@pytest.mark.parametrize("options", [{"mtp_wrong": 0.5}, {"mtp": True, "mtp_wrong": float("nan")}])
def test_the_share_of_wrong_tokens_is_checked(options, tmp_path):
    with pytest.raises(headrace.HeadraceError, match="from 0 to 1, and goes with --mtp"):
        write_synthetic("qwen35moe-35b", tmp_path / "head.gguf", **options)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["qwen38-flash-next", "glm53-flash", "glm52", "deepseek-v4-flash", "glm45-air", "ling3-flash"]
)
@pytest.mark.parametrize(("head", "accuracy"), [({}, 0.75), ({"mtp_wrong": 0.5}, 0.5)])
def test_the_other_families_heads_do_the_same(name, head, accuracy, write):
    right, confidence = first_drafts(write(name, 4, 1024, head), 100)
    assert right.mean() == pytest.approx(accuracy, abs=0.12)
    assert (confidence > 0.9).mean() == pytest.approx(1 if head else accuracy, abs=0.12)
