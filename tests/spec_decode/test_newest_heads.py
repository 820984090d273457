"""The MTP heads that conda-forge's llama.cpp is too old for."""

import shutil

import pytest
import torch
from support.drafting import foretell, head_logits
from support.fake_gpu import FakeGpu
from support.golden import golden
from support.logits import error, tolerance
from support.mtp_reference import DONORS, Reference, write_head
from support.placement import load_with
from support.serving import Client, serving

import headrace
from headrace.config import SpeculativeConfig
from headrace.runner import batch

LENGTH = 45  # beyond the sliding window and the indexers' budgets
STREAMS = ["qwen4exp", "deepseek4"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in [*STREAMS, "step35"] else pytest.mark.thorough)
        for name in DONORS
    ],
)
def test_its_logits_are_those_of_transformers_layers_joined_as_in_llama_cpp(name, device, tmp_path):
    model, head = golden(name), write_head(name, tmp_path / "head.gguf")
    prompt, drafts = model.prompt[:LENGTH], [7, 8, 9, 10]
    with headrace.load(model.path, device=device, context=128, spec_draft_model=head) as engine:
        last = (session := engine.session()).prefill(prompt)
        ours = head_logits(engine, session._sequence, drafts)
    assert error(last, model.by_transformers[LENGTH - 1]) < tolerance(device)
    assert error(ours, Reference(name).logits(prompt, drafts)) < tolerance(device)


@pytest.mark.parametrize(
    "name",
    [
        *STREAMS,
        *(pytest.param(name, marks=pytest.mark.thorough) for name in ("glm5-next", "step35", "mimo2")),
    ],
)
def test_its_state_follows_chunks_rewinds_and_rejected_drafts(name, device, tmp_path, monkeypatch):
    model, head = golden(name), write_head(name, tmp_path / "head.gguf")
    with headrace.load(model.path, device=device, context=256, spec_draft_model=head) as engine:
        with engine.session() as session:
            session.prefill(model.prompt[:33])
            history = model.prompt[:33] + list(session.generate(12, ignore_eos=True, temperature=0))
        with engine.session() as session:
            session.prefill(history[:-1])
            right = head_logits(engine, session._sequence, [7, 8])
        monkeypatch.setattr(batch, "CHUNK_TOKENS", 16)
        foretell(engine, [history], lambda position: position % 4 == 0)
        with engine.session() as other, engine.session() as session:
            for chunk in history[:1], history[1:30], [5] * 9:
                other.prefill([3])
                session.prefill(chunk)
                head_logits(engine, session._sequence, [1, 2, 3])
            session.prefill(history[session.rewind(30) : 33])
            assert list(session.generate(12, ignore_eos=True, temperature=0)) == history[33:]
            assert 0 < session.draft.accepted < session.draft.drafted
            assert error(head_logits(engine, session._sequence, [7, 8]), right) < 2**0.5 * tolerance(device)


@pytest.mark.thorough
@pytest.mark.parametrize("name", STREAMS)
def test_it_runs_in_a_graph_after_a_padded_prompt(name, tmp_path, monkeypatch):
    model, head = golden(name), write_head(name, tmp_path / "head.gguf")

    def logits(backend):
        with load_with(
            model.path, backend, 99, 32, speculation=SpeculativeConfig.parse("auto", 1, head)
        ) as engine:
            (session := engine.session()).prefill(model.prompt[:13])
            return head_logits(engine, session._sequence, [7, 8])

    right = logits("cpu")
    assert error(logits(FakeGpu(monkeypatch).backend), right) < tolerance("cpu")


@pytest.mark.parametrize("name", ["deepseek4", pytest.param("glm-dsa", marks=pytest.mark.thorough)])
def test_a_conversation_that_was_stored_without_the_head_is_resumed_with_it(name, tmp_path):
    model, prompt = shutil.copy(golden(name).path, tmp_path / "model.gguf"), golden(name).prompt
    with serving(model, context=128, folder=tmp_path / "cache") as server:
        Client(server, prompt[:40], max_tokens=1).wait()
    write_head(name, tmp_path / "mtp-model.gguf")

    def resumed(scheduler):
        for state, array in server.engine.runner.arena.places.arrays.items():
            if getattr(state, "of_mtp_head", False):
                array.fill_(torch.nan)
        sequence, *_ = scheduler.cache.match_prefix(prompt[:41], True, [])
        return len(sequence.tokens), bool(head_logits(server.engine, sequence, [7, 8]).isfinite().all())

    with serving(model, context=128, folder=tmp_path / "cache") as server:
        assert server.schedule(resumed).result() == (40, True)
