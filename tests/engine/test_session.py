import gc
import signal
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support.gguf_edit import planned, rewrite, values_of
from support.logits import error, tolerance
from support.placement import load_with, random_ids

import headrace
from headrace.engine.request import Request
from headrace.errors import ContextError, HeadraceError
from headrace.kv_cache.manager import KVCacheManager
from headrace.spec_decode.proposer import Proposer


@pytest.fixture
def engine(tiny_gguf, device):
    with headrace.load(tiny_gguf, device=device, context=64) as engine:
        yield engine


def reply(engine, ids, count, **sampling):
    with engine.session() as session:
        session.prefill(ids)
        return list(session.generate(count, ignore_eos=True, **sampling))


def test_greedy_generation_is_what_transformers_gives(tiny, tiny_gguf):
    ids = random_ids(10)
    with headrace.load(tiny_gguf, device="cpu") as engine:
        tokens = reply(engine, ids, 12, temperature=0)
        right = tiny.logits("qwen3moe", ids + tokens)[9:-1]
        right[:, list(engine.tokenizer.stop_tokens)] = -torch.inf
    assert tokens == right.argmax(1).tolist()


def test_a_seed_repeats_and_another_differs(engine):
    first, again, other = (reply(engine, [1, 2, 3], 20, temperature=1.5, seed=seed) for seed in (5, 5, 6))
    assert first == again != other


def test_generation_goes_on_after_a_break_a_prefill_and_a_rewind(engine):
    right = reply(engine, [1, 2, 3], 9, temperature=0)
    with engine.session() as session:
        session.prefill([1, 2, 3])
        assert [next(session.generate(temperature=0, ignore_eos=True)) for _ in range(3)] == right[:3]
        session.prefill(right[3:4])
        assert list(session.generate(5, temperature=0, ignore_eos=True)) == right[4:]
        assert session.tokens == [1, 2, 3, *right]
        assert session.rewind(5) == 5
        assert list(session.generate(7, temperature=0, ignore_eos=True)) == right[2:]


@pytest.mark.parametrize("signalled", [True, False], ids=["SIGINT", "raised"])
@pytest.mark.parametrize(
    ("owner", "method"), [(KVCacheManager, "reserve"), (KVCacheManager, "commit"), (Proposer, "end_step")]
)
def test_ctrl_c_in_a_decode_step_repeats_no_token(engine, monkeypatch, owner, method, signalled):
    right, original = reply(engine, [1, 2, 3], 6, temperature=0), getattr(owner, method)

    def interrupted(*arguments):
        monkeypatch.undo()
        original(*arguments)
        if not signalled:
            raise KeyboardInterrupt
        signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with engine.session() as session:
            session.prefill([1, 2, 3])
            tokens = session.generate(temperature=0, ignore_eos=True)
            next(tokens)
            monkeypatch.setattr(owner, method, interrupted)
            with pytest.raises(KeyboardInterrupt):
                next(tokens)
            assert session.tokens == [1, 2, 3, right[0]]
            assert list(session.generate(5, temperature=0, ignore_eos=True)) == right[1:]
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_generation_ends_before_a_stop_token_and_at_a_full_context(engine):
    assert len(reply(engine, random_ids(60), None)) == 4
    right = reply(engine, [1, 2, 3], 5, temperature=0)
    engine.tokenizer.stop_tokens = frozenset({right[-1], *engine.tokenizer.stop_tokens})
    with engine.session() as session:
        session.prefill([1, 2, 3])
        assert list(session.generate(temperature=0)) == right[: right.index(right[-1])]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([], "empty"),
        ([3, 451], "token id 451"),
        ([-1], "token id -1"),
        ([1 << 70], f"token id {1 << 70}"),
        ("text", "list of token ids"),
        ([1.5], "list of token ids"),
        ([1, None], "list of token ids"),
        ([[1], 2], "list of token ids"),
        ([0] * 63, r"\(65 tokens\) exceeds the available context size \(64 tokens\)"),
    ],
)
def test_a_bad_prompt_is_named_and_changes_nothing(engine, ids, message):
    with engine.session() as session:
        session.prefill([1, 2])
        with pytest.raises(HeadraceError, match=message):
            session.prefill(ids)
        assert session.tokens == [1, 2]


def test_sessions_share_the_context_and_give_it_back(engine):
    first = engine.session()
    first.prefill(random_ids(40))
    with pytest.raises(ContextError, match=r"\(24 tokens\)"):
        engine.logits(random_ids(25))
    del first
    assert len(engine.logits(random_ids(64))) == 64


@pytest.mark.parametrize("length", [15, 13], ids=["the prompt", "the reply"])
def test_a_request_that_other_sessions_leave_no_room_for_is_refused(engine, length):
    with engine.session() as other, engine.session() as session:
        other.prefill(random_ids(50))
        with pytest.raises(ContextError, match=r"\(15 tokens\).*\(14 tokens\)"):
            list(session.answer(Request(random_ids(length), ignore_eos=True)))


def test_a_closed_engine_says_so(engine):
    with engine.session() as session:
        engine.close()
        with pytest.raises(HeadraceError, match="closed"):
            session.prefill([1])


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_cancelled_prefill_leaves_the_session_as_it_began(heavy_gguf, device, share):
    def cancel(stage, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with load_with(heavy_gguf, device, share) as engine, engine.session() as session:
        session.prefill([1, 2, 3])
        right = session.prefill([4])
        session.rewind(3)
        with pytest.raises(KeyboardInterrupt):
            session.prefill(random_ids(400), cancel)
        assert session.tokens == [1, 2, 3]
        assert torch.equal(session.prefill([4]), right)


@pytest.mark.parametrize("length", [2, 300])
def test_logits_that_are_not_finite_fail_and_are_not_kept(tiny_gguf, tmp_path, device, length):
    table = values_of(tiny_gguf)["token_embd.weight"]
    table[400] = np.nan
    damaged = rewrite(tiny_gguf, tmp_path / "nan.gguf", add=[planned("token_embd.weight", table)])
    with headrace.load(damaged, device=device, context=512) as engine, engine.session() as session:
        session.prefill([1])
        with pytest.raises(HeadraceError, match=r"nan\.gguf gave logits that are not finite"):
            session.prefill([400, *random_ids(length)])
        assert session.tokens == [1]
        assert error(session.prefill([2]), engine.logits([1, 2])[1]) < tolerance(device)


@pytest.mark.parametrize("length", [1, 70, 300])
def test_an_experts_output_may_exceed_the_range_of_float16(tiny_gguf, tmp_path, device, length):
    name = "blk.2.ffn_up_exps.weight"  # the last layer's, so that its output is nearly all of the residual
    up = values_of(tiny_gguf)[name]
    logits = []
    for gain in (2.0**11, 2.0**16):
        loud = rewrite(tiny_gguf, tmp_path / f"{gain}.gguf", add=[planned(name, up * gain)])
        with headrace.load(loud, device=device, context=512) as engine:
            logits.append(engine.logits(random_ids(length)))
    assert error(*logits) < 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "tpu"}, "unknown device 'tpu'"),
        ({"device": "cuda:99"}, "cuda:99 does not exist"),
        ({"context": -1}, "context must be"),
        ({"vram": "lots"}, "'lots' is not a size"),
        ({"context": 1 << 30}, "smaller context"),
    ],
)
def test_a_bad_argument_to_load_is_named(tiny_gguf, arguments, message):
    with pytest.raises(HeadraceError, match=message):
        headrace.load(tiny_gguf, **arguments)


def test_closing_frees_the_arena_at_once(heavy_gguf, device):
    gc.disable()
    try:
        with load_with(heavy_gguf, device, 0.5) as engine:
            engine.logits([1, 2, 3])
            arena = weakref.ref(engine.runner.arena.memory)
        assert arena() is None
    finally:
        gc.enable()


def test_neither_a_suspended_generator_nor_a_failure_keeps_the_kv_cache_after_closing(tiny_gguf, device):
    gc.disable()
    try:
        with headrace.load(tiny_gguf, device=device, context=64) as engine:
            session, kv_cache = engine.session(), weakref.ref(engine.kv_cache)
            session.prefill([1, 2, 3])
            next(tokens := session.generate(ignore_eos=True))
            engine.runner.workers.review = Mock(side_effect=HeadraceError)
            with pytest.raises(HeadraceError):
                session.prefill([4])
        assert kv_cache() is None and tokens.gi_suspended
    finally:
        gc.enable()


def test_the_engine_sets_pytorchs_threads_only_while_it_works(tiny_gguf):
    during = []
    with headrace.load(tiny_gguf, device="cpu", context=64, threads=2) as engine:
        assert torch.get_num_threads() == 1
        engine.session().prefill(list(range(20)), lambda *_: during.append(torch.get_num_threads()))
        assert (torch.get_num_threads(), engine.threads, set(during)) == (1, 2, {2})
