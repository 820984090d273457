"""A separate draft model. Where it is the target itself, every greedy draft must be accepted."""

from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from support.drafting import free_drafts, with_head
from support.fake_gpu import FakeGpu
from support.gguf_edit import keys_of, planned, rewrite, values_of
from support.golden import golden
from support.logits import tolerance
from support.placement import load_with
from support.serving import RECURRENT, WINDOWED, Client, ids, running, together

import headrace
from headrace.config import SpeculativeConfig
from headrace.engine.async_engine import AsyncEngine, CacheLimits
from headrace.engine.request import Token
from headrace.engine.sampler import SamplingParams
from headrace.planner import draft_model as planning
from headrace.spec_decode import draft_model
from headrace.spec_decode.draft_state import DraftState

PLAIN, TOKENS = "glm4moe", "tokenizer.ggml.tokens"
GREEDY = {"ignore_eos": True, "temperature": 0}


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    free_drafts(monkeypatch)
    monkeypatch.setattr(planning, "LONGEST_PASS", 32)


def load(target, draft, device="cpu", context=256, **options):
    target, draft = (golden(name).path if isinstance(name, str) else name for name in (target, draft))
    options = {"spec_type": "draft-simple", "spec_draft_n_max": 3} | options
    return headrace.load(target, device=device, context=context, spec_draft_model=draft, **options)


def watch_draft_passes(engine):
    """A list that gets the count of tokens of each of the draft model's passes."""
    runner, counts = engine._parts.proposer.drafter.runner, []
    forward = runner.forward
    runner.forward = lambda entries, **options: (
        counts.append(len(entries[0].tokens)) or forward(entries, **options)
    )
    return counts


@pytest.mark.parametrize(("target", "draft"), [(RECURRENT, WINDOWED)])
def test_the_output_is_the_same_as_without_it(target, draft, device):
    def reply(engine):
        with engine, engine.session() as session:
            session.prefill(ids(9, 1))
            return list(
                session.generate(20, ignore_eos=True, seed=3, repeat_penalty=1.2)
            ), session.draft.drafted

    right, _ = reply(load(target, None, device, spec_type="none"))
    tokens, drafted = reply(load(target, draft, device))
    assert tokens == right and drafted > 20


@pytest.mark.parametrize("name", [PLAIN, RECURRENT, WINDOWED])
def test_its_cache_follows_rejected_drafts_rewinds_and_new_prompts(name, device):
    """Each draft must be what the model generates from the same tokens, whatever was drafted before."""
    with load(name, name, device) as engine, engine.session() as session:
        drafter, passes, state = engine._parts.proposer.drafter, watch_draft_passes(engine), DraftState()
        engine._parts.proposer._draft_tokens = lambda *_: []

        def draft(token):
            """Returns it, and the tokens that the draft model had to compute first."""
            passes.clear()
            with closing(drafter.drafts(state, session._sequence, token)) as drafts:
                found = [token for token, _ in islice(drafts, 3)]
            # The two prefill in other chunks, so at a near tie either token is right.
            logits = engine.logits([*session.tokens, token, *found[:2]], len(session.tokens))
            assert (logits.amax(1) - logits[range(3), found]).max() <= tolerance(device) * logits.std()
            return found, sum(passes) - 2

        session.prefill(ids(70, 1))
        found, computed = draft(5)
        assert computed == 71
        session.prefill([5, found[0]])
        found, computed = draft((found[1] + 1) % 200)
        assert computed == 1
        session.prefill([(session.tokens[-1] + 1) % 200, *ids(9, 2)])
        assert draft(6)[1] <= 11
        session.prefill(ids(70, 1)[session.rewind(40) : 40] + ids(5, 3))
        state = DraftState()
        assert draft(7)[1] == (46 if name == RECURRENT else 6)


def test_a_long_prompt_is_caught_up_with_over_several_steps(monkeypatch):
    monkeypatch.setattr(draft_model, "CATCH_UP_TOKENS", 40)
    with load(PLAIN, PLAIN, context=128) as engine, engine.session() as session:
        session.prefill(ids(100, 1))
        assert len(list(session.generate(**GREEDY))) == 28  # to the end of the context
        # Two steps go without drafts, and the last token is never fed back.
        assert (session.draft.drafted, session.draft.accepted) == (19, 18)


@pytest.mark.parametrize("name", [pytest.param(PLAIN, marks=pytest.mark.thorough), RECURRENT])
def test_slots_share_it_and_a_cached_prefix_is_not_computed_again(name, device):
    def ask(prompts):
        with together(server):
            asked = {"max_tokens": 13, "sampling": SamplingParams(temperature=0), "ignore_eos": True}
            clients = [Client(server, prompt, **asked) for prompt in prompts]
        replies = [client.wait() for client in clients]
        assert all(0 < reply[-1].accepted == reply[-1].drafted for reply in replies)
        return [[event.id for event in reply if isinstance(event, Token)] for reply in replies]

    with running(server := AsyncEngine(CacheLimits()), lambda: load(name, name, device, 200, slots=2)):
        passes, prompts = watch_draft_passes(server.engine), [ids(40, 1), ids(30, 2)]
        replies = ask(prompts)
        passes.clear()
        ask([prompt + reply + ids(5, 3) for prompt, reply in zip(prompts, replies, strict=True)])
        assert sum(passes) <= 2 * (5 + 13 + 4)
        for seed in range(4, 7):  # more than the context holds
            ask([ids(60, seed), ids(50, seed) + ids(9, 9)])


@pytest.mark.thorough
def test_it_replays_graphs_and_takes_its_memory_from_the_budget(monkeypatch):
    gpu, path = FakeGpu(monkeypatch), golden(PLAIN).path

    def loaded(share):
        speculation = SpeculativeConfig.parse("draft-simple", 1, path)
        return load_with(path, gpu.backend, share, 32, speculation=speculation)

    with loaded(99) as roomy:
        least = roomy._parts.proposer.drafter.runner.memory_plan.arena_bytes
        experts = roomy.plan.footprint.expert_bytes
    with pytest.raises(headrace.HeadraceError, match=r"too small.*without its draft model"):
        loaded(least / experts - 0.01)
    with loaded(least / experts + 0.5) as engine, engine.session() as session:
        assert engine.plan.pool_bytes == pytest.approx(experts / 2, abs=1024)
        session.prefill(ids(9, 1))
        list(session.generate(4, **GREEDY))
        assert session.draft.accepted == session.draft.drafted > 0
        launches = gpu.launches
        with closing(engine._parts.proposer.drafter.drafts(DraftState(), session._sequence, 5)) as drafts:
            next(drafts)
        assert gpu.launches - launches < 6  # for the logits
    assert not gpu.driver.pinned


def with_vocabulary(out, size):
    """The model with its last tokens cut off, or with padding."""
    model = golden(PLAIN).path
    keys, values = keys_of(model), values_of(model)
    lists = {
        key: (value + value[-1:] * size)[:size]
        for key, value in keys.items()
        if key.startswith("tokenizer") and isinstance(value, list)
    }
    lists[TOKENS] = (keys[TOKENS] + [f"[PAD{id}]" for id in range(size)])[:size]
    ends = [
        planned(name, np.resize(values[name] * 2, (size, values[name].shape[1]))[::-1].copy())
        for name in ("token_embd.weight", "output.weight")
    ]
    return rewrite(model, out, lists, ends)


@pytest.mark.parametrize("size", [150, 390])
def test_the_vocabularies_may_differ_in_length_a_little(size, tmp_path):
    def reply(engine):
        with engine, engine.session() as session:
            session.prefill([263, 200, 3])
            return list(session.generate(16, **GREEDY)), session.draft.drafted

    tokens, drafted = reply(load(PLAIN, with_vocabulary(tmp_path / "draft.gguf", size)))
    assert tokens == reply(load(PLAIN, None, spec_type="none"))[0] and drafted


def test_a_file_that_cannot_draft_is_refused(tmp_path):
    tokens = keys_of(golden(PLAIN).path)[TOKENS]
    other = rewrite(
        golden(PLAIN).path, tmp_path / "other.gguf", {TOKENS: [*tokens[:260], "x", *tokens[261:]]}
    )
    for draft, options, message in [
        (other, {}, "other.gguf: .* the vocabulary of glm4moe.gguf, but its token 260 is 'x' and not 'e'"),
        (with_vocabulary(tmp_path / "long.gguf", 500), {"spec_type": "auto"}, "has 500 tokens and not 264"),
        (with_head(PLAIN, tmp_path / "head.gguf", alone=True), {}, "an MTP head needs draft-mtp"),
        (golden(PLAIN).path, {"spec_type": "draft-mtp"}, "has no draft head"),
        (tmp_path / "absent", {}, "cannot read .*absent"),
        (None, {}, "needs a draft model; give one with -md"),
    ]:
        with pytest.raises(headrace.HeadraceError, match=message):
            load(PLAIN, draft, **options)


def test_a_smaller_model_with_a_head_of_its_own_is_a_draft_model(tmp_path):
    small = with_head("qwen35", tmp_path / "small.gguf")
    with load(PLAIN, small, spec_type="auto") as engine:
        assert engine._parts.proposer.drafter.runner.model.loader.architecture == "qwen35"
