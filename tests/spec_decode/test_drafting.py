"""Guesses, right or wrong, must change nothing but the count of steps."""

import random
from itertools import islice

import pytest
import torch
from support.drafting import foretell, with_head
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
from headrace.spec_decode.ngram import PRIORS, NgramProposer
from headrace.spec_decode.policy import AcceptanceRates, DraftPolicy

CUES = {
    "right": lambda place: False,
    "wrong": lambda place: True,
    "mixed": lambda place: place % 11 in (0, 1, 5),
}
SAMPLED = {"seed": 4, "temperature": 1.5, "repeat_penalty": 1.3, "presence_penalty": 0.5}


@pytest.fixture(autouse=True)
def scarce(monkeypatch):
    """Rings of 128, and as few carries as a large model gets."""
    monkeypatch.setattr(kv_cache, "WINDOW_SLACK", 20)
    monkeypatch.setattr(footprint, "STATES_BYTES", 0)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "llama4-long"])
def test_a_guess_gets_the_bits_of_a_plain_step_and_a_wrong_one_leaves_no_trace(name, device):
    with headrace.load(golden(name).path, device=device, context=512) as engine:
        pool, tokens = engine.kv_cache, ids(131, 1)
        plain, drafting = pool.open(), pool.open()
        for sequence in (plain, drafting):
            run(engine, BatchEntry(sequence, tokens[:124], checkpoints=[124]))
        right = torch.cat([run(engine, BatchEntry(plain, [token])) for token in tokens[124:]])
        first = run(engine, BatchEntry(drafting, tokens[124:127] + [0] * 5, outputs=8, num_drafts=7))
        assert [pool.accept(drafting, token) for token in tokens[125:128]] == [True, True, False]
        second = run(engine, BatchEntry(drafting, tokens[127:], outputs=4, num_drafts=3))
        assert torch.equal(torch.cat([first[:3], second]), right)
        assert (drafting.tokens, set(drafting.recurrent_states)) == (tokens[:128], {0, 124, 128})


@pytest.mark.parametrize(("name", "sampling"), [(RECURRENT, {"temperature": 0}), (WINDOWED, SAMPLED)])
def test_a_reply_is_the_same_whatever_is_guessed(name, sampling, device):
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
        for cue, wrong in CUES.items():
            foretell(engine, [history], wrong)
            tokens, after, draft = reply(engine)
            assert tokens == history and torch.equal(after, logits)
            counts[cue] = draft.verify_steps, draft.drafted, draft.accepted
    # Of the 23 tokens that are read, two go in plain steps, and the last step has nothing to guess.
    assert counts["right"] == (3, 7 + 7 + 4, 18)
    assert counts["wrong"] == (20, 14 * 7 + 6 + 5 + 4 + 3 + 2 + 1, 0)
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
            if interruption == "another session":  # it takes the cells of the guesses
                engine.logits(ids(26, 1))
            elif interruption == "a prefill":
                session.rewind(13)
                session.prefill(history[13:14])
            list(tokens)
            assert session.tokens == history
            session.close()


@pytest.mark.parametrize("name", [RECURRENT, WINDOWED])
def test_the_slots_write_the_same_replies_in_fewer_steps(name, device):
    asked = {"max_tokens": 20, "sampling": SamplingParams(**SAMPLED), "n_probs": 2}
    requests = [{"ignore_eos": True}, {"grammar": "start: /[a-z]{9}/"}, {"ignore_eos": True}]

    def replies(scheduler):
        with together(scheduler):
            clients = [Client(scheduler, ids(9, n), **asked, **own) for n, own in enumerate(requests)]
        events = [client.wait() for client in clients]
        return [[event for event in own if isinstance(event, Token)] for own in events], [
            e[-1] for e in events
        ]

    with serving(name, device, context=512, slots=3) as scheduler:
        scheduler.engine._parts.proposer._draft_tokens = lambda *_: []
        right, _ = replies(scheduler)
    with serving(name, device, context=512, slots=3) as scheduler:
        histories = [ids(9, n) + [token.id for token in own] + [0] * 8 for n, own in enumerate(right)]
        foretell(scheduler.engine, histories, CUES["mixed"])
        passes = watch_passes(scheduler)
        tokens, ends = replies(scheduler)
        assert tokens == right
        assert all(0 < end.accepted < end.drafted and end.held == 8 + end.generated for end in ends)
        assert sum(map(len, passes[1:])) == sum(end.generated - 1 - end.accepted for end in ends)
        assert max(map(sum, passes[1:])) == 8
        assert scheduler.scheduler.totals.accepted == sum(end.accepted for end in ends)
        assert Client(scheduler, histories[0][:29], max_tokens=1).wait()[-1].cached == 28


def test_a_head_and_lookup_draft_unaided(tmp_path, device, monkeypatch):
    """With every guess worth its price, so that the clock has no say."""
    monkeypatch.setattr(DraftPolicy, "worth", lambda *_: 0)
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
            return engine._parts.proposer.max_step_tokens, bool(engine._parts.proposer.mtp)

    assert drafts(0, "auto") == (2, False)  # what the carries allow as they are
    assert drafts(20, "auto") == (8, True)
    assert drafts(1.3, "auto") == (2, False)
    assert drafts(1.3, "draft-mtp")[1]
    with pytest.raises(headrace.HeadraceError, match=r"too small.*--spec-type none"):
        drafts(0, "draft-mtp")


def offered(lookup, history, count):
    lookup.follow(history[:-1], history[-1])
    return [token for token, _ in islice(lookup.offers(), count)]


@pytest.mark.parametrize("indexed", [0, 1, 15, 27])
def test_lookup_goes_on_from_the_longest_match(indexed):
    history = [1, 2, 3, 4, 50, 51, 9, 9, 3, 4, 60, 61, *range(100, 112), 1, 2, 3, 4]
    lookup = NgramProposer(AcceptanceRates(PRIORS))
    lookup.follow(history[:indexed], history[indexed])
    assert offered(lookup, history, 3) == [50, 51, 9]
    assert offered(lookup, [*history, 70], 3) == []
    assert offered(lookup, [*history, 70, 71, 70, 71], 5) == [70, 71, 70, 71, 70]
    assert offered(lookup, history[:10], 2) == [50, 51]  # after a rewind


def test_odds_follow_what_happens():
    odds = AcceptanceRates([0.5, 0.9])
    for turn in range(200):
        odds.note(turn % 2, turn % 2 == 0)
    assert odds[0] > 0.95 and odds[1] < 0.1
    assert odds.promise() == pytest.approx(0.5, abs=0.05)
    assert odds.promise(0.5, 0.6) == 0


@pytest.mark.parametrize(
    ("cost", "chance", "least"),
    [(0.1, 0.9, 3), (0.1, 0, 0.999), (0.9, 0.6, 0.98), (0.9, 0.3, 0.99), (0.5, 0.9, 1.2)],
)
def test_the_pace_drafts_as_far_as_pays(cost, chance, least):
    """On a made-up machine whose steps take a second, give or take, and whose first guess is held up."""
    pace, draw, tokens, seconds, delay = DraftPolicy(), random.Random(0), 0, 0, 5
    for step in range(1000):
        guesses = 0
        if pace.begin(1, step == 0):
            while guesses < 7 and pace.buys(chance ** (guesses + 1)):
                guesses += 1
        took = 1 + cost * guesses
        pace.end(guesses, took * draw.uniform(0.9, 1.1) + delay * bool(guesses))
        delay *= not guesses
        tokens, seconds = tokens + sum(chance**right for right in range(guesses + 1)), seconds + took
    assert tokens / seconds >= least
