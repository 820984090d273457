import pytest
from support import llama_cpp
from support.logits import error, error_in_chunks, logits_of, tolerance
from support.tiny import VARIANTS

import headrace

PIECES = [13, 1, 2, 33, 1, 20]


@pytest.mark.parametrize("name", VARIANTS)
def test_prefill_decode_and_pieces_match_transformers(tiny, name, device):
    ids = tiny.prompt(name)
    right = tiny.logits(name, ids)
    with headrace.load(tiny.gguf(name), device=device, context=256) as engine:
        assert error(engine.logits(ids), right) < tolerance(device)
        for sizes in ([1] * len(ids), PIECES):
            assert error_in_chunks(engine, ids, sizes, right) < tolerance(device)


@pytest.mark.parametrize("name", VARIANTS)
def test_prefill_matches_llama_cpp(tiny, name, device):
    model, ids = tiny.gguf(name), tiny.prompt(name)
    right = llama_cpp.logits(model, ids)
    assert error(logits_of(model, device, ids), right) < tolerance(device)
    assert error(tiny.logits(name, ids), right) < 1e-4  # both oracles are float32 throughout
