"""One check for each further family, and proof that it would notice the loss of a distinctive part."""

import numpy as np
import pytest
from support import architectures, llama_cpp, tiny
from support.gguf_edit import keys_of, planned, rewrite, values_of
from support.golden import FURTHER, NAMES, case, golden
from support.logits import error, error_in_chunks, logits_of, tolerance
from support.placement import continue_from, load_with

from headrace.handoff.codec import SlotCodec
from headrace.kv_cache.host_state import restore_sequence
from headrace.layers.attention import kv_cache
from headrace.models.registry import FAMILIES
from headrace.runner import batch

RESIDENT = 99
CHUNKS = [13, 1, 2, 70, 1, 1, 1, 9, 33, 19]


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    """Shrinks sliding-window caches, so that a short prompt wraps around them."""
    monkeypatch.setattr(kv_cache, "WINDOW_SLACK", 16)


def test_every_family_has_a_tiny_model():
    under_other_names = {"llama", "deepseek2", "glm5next"}
    assert set(FAMILIES) <= {*tiny.VARIANTS, *NAMES, *FURTHER, *under_other_names}


def test_the_manual_lists_the_registry():
    assert architectures.PAGE.read_text() == architectures.page_with_current_table()


@pytest.mark.parametrize("name", [case(name) for name in FURTHER])
def test_prefill_decode_and_a_restored_cache(name, device):
    model = golden(name)
    prompt, right = model.prompt, model.by_transformers
    with load_with(model.path, device, RESIDENT, context=4096) as engine:
        whole = engine.logits(prompt)
        assert max(error(whole, logits) for logits in model.by_oracles) < tolerance(device)
        assert error_in_chunks(engine, prompt, CHUNKS, right) < tolerance(device)
        with engine.session() as session:
            session.prefill(prompt[:141])
            codec = SlotCodec(engine.model)
            data = b"".join(codec.encode(session.host_state(), codec.sections.native_layout(4)))
            state, _ = codec.decode(np.frombuffer(data, np.uint8), "the slot file")
            continue_from(session, restore_sequence(engine.kv_cache, state))
            assert error(session.prefill(prompt[141:]), right[-1]) < tolerance(device)


@pytest.mark.parametrize(
    ("name", "part"), [case(name, part) for name in FURTHER for part in FURTHER[name].distinctive]
)
def test_it_would_be_wrong_without(name, part, tmp_path):
    model, neutral = golden(name), FURTHER[name].distinctive[part]
    tensors = {tensor: values for tensor, values in values_of(model.path).items() if tensor.endswith(part)}
    if not tensors:
        edits = {"keys": {f"{keys_of(model.path)['general.architecture']}.{part}": neutral}}
    elif neutral is None:
        edits = {"drop": tensors}
    else:
        edits = {"add": [planned(tensor, np.full_like(tensors[tensor], neutral)) for tensor in tensors]}
    with load_with(rewrite(model.path, tmp_path / "edited.gguf", **edits), "cpu", RESIDENT) as engine:
        assert error(engine.logits(model.prompt), model.by_transformers) > 10 * tolerance("cpu")


@pytest.mark.thorough
@pytest.mark.parametrize("name", FURTHER)
def test_streamed_in_the_least_memory(name, device, monkeypatch):
    monkeypatch.setattr(batch, "CHUNK_TOKENS", 11)
    model = golden(name)
    with load_with(model.path, device, 0, context=4096) as engine:
        assert error(engine.logits(model.prompt), model.by_transformers) < tolerance(device)
        assert engine.bytes_moved > 0


@pytest.mark.thorough
@pytest.mark.parametrize("name", FURTHER)
def test_triton_kernels_run_it(name, triton_backend):
    model = golden(name)
    with load_with(model.path, triton_backend, 0.3, context=4096) as engine:
        assert error_in_chunks(engine, model.prompt, [24, 1], model.by_transformers) < tolerance("cuda")


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("deepseek-v3", {"attention.temperature_scale": 0.5, "attention.temperature_length": 16}),
        ("afmoe", {"rope.freq_base_swa": 70.0}),
        pytest.param("maple", {"rope.freq_base_swa": 70.0}, marks=pytest.mark.recent),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_keys_that_transformers_has_no_setting_for(name, keys, tmp_path):
    """The short prompt keeps the changed routers from a tie."""
    model, prefix = golden(name), keys_of(golden(name).path)["general.architecture"]
    edited = rewrite(model.path, tmp_path / "edited.gguf", {f"{prefix}.{key}": keys[key] for key in keys})
    right = llama_cpp.logits(edited, prompt := model.prompt[:40])
    assert error(logits_of(edited, "cpu", prompt), right) < tolerance("cpu")
    assert error(model.by_transformers[:40], right) > 10 * tolerance("cpu")


@pytest.mark.recent
@pytest.mark.parametrize("name", ["exaone-moe", "cohere2moe"])
def test_the_windows_own_rope_base_is_ignored_as_in_llama_cpp(name, tmp_path):
    edited = rewrite(golden(name).path, tmp_path / "edited.gguf", {f"{name}.rope.freq_base_swa": 70.0})
    right = llama_cpp.logits(edited, prompt := golden(name).prompt[:40])
    assert error(logits_of(edited, "cpu", prompt), right) < tolerance("cpu")


@pytest.mark.recent
@pytest.mark.parametrize("name", FURTHER)
def test_a_current_llama_cpp_agrees(name, device):
    model = golden(name)
    with load_with(model.path, device, RESIDENT, context=4096) as engine:
        ours = engine.logits(model.prompt)
    flash = "on" if name == "minimax-m3" else "off"  # without it, llama.cpp's attention is dense
    assert error(ours, llama_cpp.logits(model.path, model.prompt, flash)) < tolerance(device)
