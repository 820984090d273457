"""Each family's logits against transformers and llama.cpp, with files from either converter."""

import pytest
from support import llama_cpp
from support.golden import NAMES, RECENT, golden
from support.logits import error, error_in_chunks, logits_of, tolerance
from support.placement import load_with
from support.tiny import VARIANTS

import headrace
from headrace.layers.attention import kv_cache
from headrace.runner import batch

SHORT = [name for name in NAMES if name != "llama4-long"]
CHUNKS = [13, 1, 2, 70, 1, 9, 33, 21]
TINY_CHUNKS = [13, 1, 2, 33, 1, 20]
RESIDENT = 99


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    """Shrinks sliding-window caches, so that a short prompt wraps around them."""
    monkeypatch.setattr(kv_cache, "WINDOW_SLACK", 16)


@pytest.mark.parametrize("name", SHORT)
def test_prefill_decode_and_uneven_chunks(name, device):
    model = golden(name)
    with load_with(model.path, device, RESIDENT, context=4096) as engine:
        whole = engine.logits(model.prompt)
        for right in model.by_oracles:
            assert error(whole, right) < tolerance(device)
        for sizes in ([1] * len(model.prompt), CHUNKS):
            assert error_in_chunks(engine, model.prompt, sizes, model.by_transformers) < tolerance(device)


@pytest.mark.parametrize("name", SHORT)
def test_streamed_in_the_least_memory(name, device, monkeypatch):
    monkeypatch.setattr(batch, "CHUNK_TOKENS", 11)
    model = golden(name)
    with load_with(model.path, device, 0, context=4096) as engine:
        assert error(engine.logits(model.prompt), model.by_oracles[-1]) < tolerance(device)
        assert engine.bytes_moved > 0


@pytest.mark.parametrize("context", [8300, 32768], ids=["full cache", "sliding window"])
def test_llama4_past_its_first_chunk(context, device):
    model = golden("llama4-long")
    first = len(model.prompt) - len(model.by_transformers)
    with load_with(model.path, device, 1e5, context) as engine, engine.session() as session:
        whole = engine.logits(model.prompt, first)
        session.prefill(model.prompt[:8188])
        steps = [session.prefill([token]) for token in model.prompt[8188:8196]]
    for right in model.by_oracles:
        assert error(whole, right) < tolerance(device)
        assert max(map(error, steps, right[8188 - first :])) < tolerance(device)


@pytest.mark.parametrize(
    "name",
    [
        "qwen35moe",
        "deepseek-v3",
        "gemma4-edge",
        "nemotron_h_moe",
        *(pytest.param(name, marks=pytest.mark.thorough) for name in RECENT),
    ],
)
def test_triton_kernels_run_it(name, triton_backend):
    model = golden(name)
    with load_with(model.path, triton_backend, 0.3) as engine:
        assert error_in_chunks(engine, model.prompt, [10, 1], model.by_transformers) < tolerance("cuda")


@pytest.mark.parametrize("name", VARIANTS)
def test_converted_checkpoints_match_transformers(tiny, name, device):
    ids = tiny.prompt(name)
    right = tiny.logits(name, ids)
    with headrace.load(tiny.gguf(name), device=device, context=256) as engine:
        assert error(engine.logits(ids), right) < tolerance(device)
        for sizes in ([1] * len(ids), TINY_CHUNKS):
            assert error_in_chunks(engine, ids, sizes, right) < tolerance(device)


@pytest.mark.parametrize("name", VARIANTS)
def test_converted_checkpoints_match_llama_cpp(tiny, name, device):
    model, ids = tiny.gguf(name), tiny.prompt(name)
    right = llama_cpp.logits(model, ids)
    assert error(logits_of(model, device, ids), right) < tolerance(device)
    assert error(tiny.logits(name, ids), right) < 1e-4  # both oracles are float32 throughout
