"""Draft tokens, accepted or rejected, must change nothing but the number of decode steps."""

from itertools import islice

import pytest
import torch
from support.drafting import foretell, free_drafts, with_head
from support.golden import NAMES, golden
from support.placement import load_with, run
from support.serving import RECURRENT, WINDOWED, Client, ids, serving, together, watch_passes

import headrace
from headrace.config import SpeculativeConfig
from headrace.engine.request import Finished, Request, Token
from headrace.engine.sampler import SamplingParams
from headrace.layers.attention import kv_cache
from headrace.planner import footprint
from headrace.runner.batch import BatchEntry

PATTERNS = {
    "right": lambda position: False,
    "wrong": lambda position: True,
    "mixed": lambda position: position % 11 in (0, 1, 5),
}
SAMPLED = {"seed": 4, "temperature": 1.5, "repeat_penalty": 1.3, "presence_penalty": 0.5}


@pytest.fixture(autouse=True)
def scarce(monkeypatch):
    """Sliding-window caches of 128, and as few recurrent states as a large model gets."""
    monkeypatch.setattr(kv_cache, "WINDOW_SLACK", 20)
    monkeypatch.setattr(footprint, "STATES_BYTES", 0)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "llama4-long"])
def test_a_draft_gets_the_bits_of_a_plain_step_and_a_rejected_one_leaves_no_trace(name, device):
    with headrace.load(golden(name).path, device=device, context=512) as engine:
        manager, tokens = engine.kv_cache, ids(131, 1)
        plain, drafting = manager.open(), manager.open()
        for sequence in (plain, drafting):
            run(engine, BatchEntry(sequence, tokens[:124], checkpoints=[124]))
        right = torch.cat([run(engine, BatchEntry(plain, [token])) for token in tokens[124:]])
        first = run(engine, BatchEntry(drafting, tokens[124:127] + [0] * 5, outputs=8, num_drafts=7))
        assert [manager.accept(drafting, token) for token in tokens[125:128]] == [True, True, False]
        second = run(engine, BatchEntry(drafting, tokens[127:], outputs=4, num_drafts=3))
        assert torch.equal(torch.cat([first[:3], second]), right)
        assert (drafting.tokens, set(drafting.recurrent_states)) == (tokens[:128], {0, 124, 128})


@pytest.mark.parametrize(("name", "sampling"), [(RECURRENT, {"temperature": 0}), (WINDOWED, SAMPLED)])
def test_a_reply_is_the_same_whatever_is_drafted(name, sampling, device):
    def reply(engine):
        with engine.session() as session:
            session.prefill(ids(20, 2))
            list(session.generate(24, ignore_eos=True, **sampling))
            return session.tokens, session.prefill([5]), session.draft

    with headrace.load(golden(name).path, device=device, context=300, spec_type="none") as engine:
        history, logits, draft = reply(engine)
        assert draft.drafted == 0
    counts = {}
    with headrace.load(golden(name).path, device=device, context=300) as engine:
        for pattern, wrong in PATTERNS.items():
            foretell(engine, [history], wrong)
            tokens, after, draft = reply(engine)
            assert tokens == history and torch.equal(after, logits)
            counts[pattern] = draft.verify_steps, draft.drafted, draft.accepted
    # Of the 23 tokens that are decoded, the last has nothing to draft.
    assert counts["right"] == (3, 7 + 7 + 6, 20)
    assert counts["wrong"] == (22, 16 * 7 + 6 + 5 + 4 + 3 + 2 + 1, 0)
    assert 0 < counts["mixed"][2] < counts["mixed"][1]


def test_a_session_may_be_used_between_two_tokens_of_one_step(device):
    with headrace.load(golden(RECURRENT).path, device=device, context=40) as engine:

        def begun():
            session = engine.session()
            session.prefill(ids(9, 0))
            return session, session.generate(ignore_eos=True, temperature=0)

        engine._parts.proposer._draft_tokens = lambda *_: []
        session, tokens = begun()
        history = ids(9, 0) + list(tokens)
        assert len(history) == 40
        session.close()
        foretell(engine, [history])
        for interruption in ("another session", "a prefill", "nothing"):
            session, tokens = begun()
            assert list(islice(tokens, 5)) == history[9:14] and session.tokens == history[:14]
            assert session._sequence.pending_drafts
            if interruption == "another session":  # it takes the drafts' KV entries
                engine.logits(ids(26, 1))
            elif interruption == "a prefill":
                session.rewind(13)
                session.prefill(history[13:14])
            list(tokens)
            assert session.tokens == history
            session.close()


@pytest.mark.parametrize("name", [RECURRENT, WINDOWED])
def test_concurrent_requests_get_the_same_replies_in_fewer_steps(name, device):
    asked = {"max_tokens": 20, "sampling": SamplingParams(**SAMPLED), "n_probs": 2}
    requests = [{"ignore_eos": True}, {"grammar": "start: /[a-z]{9}/"}, {"ignore_eos": True}]

    def replies(server):
        with together(server):
            clients = [Client(server, ids(9, n), **asked, **own) for n, own in enumerate(requests)]
        events = [client.wait() for client in clients]
        tokens = [[event for event in own if isinstance(event, Token)] for own in events]
        return tokens, [own[-1] for own in events]

    with serving(name, device, context=512, slots=3) as server:
        server.engine._parts.proposer._draft_tokens = lambda *_: []
        right, _ = replies(server)
    with serving(name, device, context=512, slots=3) as server:
        histories = [ids(9, n) + [token.id for token in own] + [0] * 8 for n, own in enumerate(right)]
        foretell(server.engine, histories, PATTERNS["mixed"])
        passes = watch_passes(server)
        tokens, ends = replies(server)
        assert tokens == right
        assert all(0 < end.accepted < end.drafted and end.held == 8 + end.generated for end in ends)
        assert sum(map(len, passes[1:])) == sum(end.generated - 1 - end.accepted for end in ends)
        assert max(map(sum, passes[1:])) == 8
        assert server.scheduler.totals.accepted == sum(end.accepted for end in ends)
        assert Client(server, histories[0][:29], max_tokens=1).wait()[-1].cached == 28


def test_mtp_and_ngram_proposers_draft_real_tokens(tmp_path, device, monkeypatch):
    """Draft tokens cost nothing here, so that timing cannot affect the result."""
    free_drafts(monkeypatch)
    model, request = (
        with_head("qwen35", tmp_path / "a.gguf"),
        Request(ids(9, 5), 24, SamplingParams(5, seed=1), grammar="start: /[ab]{99}/"),
    )
    tokens, ends = {}, {}
    for kind in ("none", "draft-mtp", "ngram-simple"):
        with headrace.load(model, device=device, context=64, spec_type=kind, spec_draft_n_max=2) as engine:
            *tokens[kind], ends[kind] = islice(engine.session().answer(request), 1, None)
            assert tokens[kind] == tokens["none"] and isinstance(ends[kind], Finished)
            assert ends[kind].verify_steps <= ends[kind].drafted <= 2 * ends[kind].verify_steps
    assert ends["none"].drafted == 0 < ends["draft-mtp"].drafted
    assert ends["ngram-simple"].accepted > 0


def test_drafting_takes_memory_only_where_that_is_cheap_or_asked_for(tmp_path):
    model = with_head("qwen35moe", tmp_path / "a.gguf")

    def drafts(share, kind):
        with load_with(model, "cpu", share, 64, speculation=SpeculativeConfig.parse(kind, 7, None)) as engine:
            return engine._parts.proposer.max_step_tokens, bool(engine._parts.proposer.drafter)

    assert drafts(0, "auto") == (2, False)  # what the recurrent states allow as they are
    assert drafts(20, "auto") == (8, True)
    assert drafts(1.3, "auto") == (2, False)
    assert drafts(1.3, "draft-mtp")[1]
    with pytest.raises(headrace.HeadraceError, match=r"too small.*--spec-type none"):
        drafts(0, "draft-mtp")
