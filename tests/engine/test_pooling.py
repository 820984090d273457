"""Requests with a pooling, on real models. The right values are transformers'."""

from contextlib import contextmanager

import numpy as np
import pytest
from server.scripted import running, wait_until
from support.embedding_models import pooled
from support.fake_gpu import FakeGpu
from support.gguf_edit import planned, rewrite, values_of
from support.golden import golden
from support.logits import error, tolerance
from support.placement import load_with
from support.serving import RECURRENT, Asker, Client, ids, serving, together

import headrace
from headrace.engine.async_engine import AsyncEngine
from headrace.engine.request import Finished

POOLINGS = ["last", "mean", "cls", "none"]


def submit(async_engine, prompts, pooling="last"):
    with together(async_engine):
        return [
            Client(async_engine, own, max_tokens=0, cache_prompt=False, pooling=pooling) for own in prompts
        ]


def embedding(client):
    end = client.wait()[-1]
    assert isinstance(end, Finished), end
    return end.embedding


def check(tiny, clients, device="cpu"):
    for client in clients:
        right = pooled(tiny, client.state.output.request.pooling, client.prompt)
        assert error(embedding(client), right) < tolerance(device)


def watch_passes(async_engine, during=lambda: None):
    runner, passes = async_engine.engine.runner, []
    encode = runner.encode

    def spy(entries):
        passes.append([len(entry.tokens) for entry in entries])
        during()
        return encode(entries)

    runner.encode = spy
    return passes


@contextmanager
def serving_in_least_memory(path, device, share):
    async_engine = AsyncEngine()
    with running(async_engine, lambda: load_with(path, device, share, 256)):
        yield async_engine


def test_inputs_share_passes_and_each_gets_its_own_embedding(tiny, device):
    with serving(tiny.gguf("qwen3"), device, context=2048) as async_engine:
        passes, lengths = watch_passes(async_engine), [1, 700, 2, 9, 140]
        for pooling in POOLINGS:
            check(tiny, submit(async_engine, [ids(n, n) for n in lengths], pooling), device)
        check(tiny, submit(async_engine, [ids(3, seed) for seed in range(34)]), device)
        for length in (1, 20, 300):  # a GPU replays these from graphs
            check(tiny, submit(async_engine, [ids(length, 0)], "mean"), device)
        assert passes == [*[lengths] * 4, [3] * 32, [3] * 2, [1], [20], [300]]
        assert async_engine.engine.kv_cache.free == 2048


@pytest.mark.parametrize("share", [0, 9], ids=["offloaded", "resident"])
def test_a_gpu_takes_the_same_path_and_compiles_nothing_for_it(tiny, monkeypatch, share):
    gpu = FakeGpu(monkeypatch)
    with serving_in_least_memory(tiny.gguf("qwen3"), gpu.backend, share) as async_engine:
        compiled_late, replays = set(gpu.compiled_late), gpu.replays
        check(tiny, submit(async_engine, [ids(n, n) for n in (1, 70, 9)], "mean"))
        check(tiny, submit(async_engine, [ids(13, 0)]))
        assert gpu.compiled_late == compiled_late
        assert gpu.replays > replays or not share


def test_an_input_that_needs_several_passes_is_pooled_whole(tiny):
    with serving_in_least_memory(tiny.gguf("qwen3"), "cpu", 0) as async_engine:
        passes = watch_passes(async_engine)
        for pooling in POOLINGS:
            check(tiny, submit(async_engine, [ids(90, 1), ids(5, 2)], pooling))
        assert max(map(max, passes)) < 90


def test_inputs_that_outgrow_the_context_take_turns_and_leave_conversations_cached(tiny):
    with serving(tiny.gguf("qwen3"), context=128) as async_engine:
        first = Client(async_engine, ids(80, 0), max_tokens=1)
        first.wait()
        passes, prompts = watch_passes(async_engine), [first.prompt, ids(40, 1), ids(127, 2)]
        check(tiny, submit(async_engine, prompts))
        assert passes == [[80, 40], [127]]
        assert sum(tier.conversations for tier in async_engine.scheduler.cache.usage()) == 1
        assert Client(async_engine, [*first.prompt, 5], max_tokens=1).wait()[-1].cached == 80


def test_inputs_need_no_slot_and_do_not_disturb_a_reply():
    with serving(RECURRENT) as async_engine:
        prompts = [ids(10 + seed, seed) for seed in range(20)]  # more than there are recurrent states
        alone = [embedding(*submit(async_engine, [prompt])) for prompt in prompts[::19]]
        slots = []
        watch_passes(async_engine, lambda: slots.append(async_engine.scheduler.slots[0]))
        with together(async_engine):
            asker, clients = Asker(async_engine, ids(30, 99), tokens=12), submit(async_engine, prompts)
        asker.checked()
        shared = list(map(embedding, clients))
        assert error(np.concatenate(shared[::19]), np.concatenate(alone)) < tolerance("cpu")
        assert slots[0] is asker.state


def test_cancelled_inputs_leave_nothing_behind(tiny):
    with serving(tiny.gguf("qwen3"), context=128) as async_engine:
        passes = watch_passes(async_engine, lambda: [async_engine.cancel(own.state) for own in clients])
        with together(async_engine):
            clients = submit(async_engine, [ids(60, seed) for seed in range(5)])
        wait_until(lambda: passes and not async_engine.scheduler.busy)
        assert (len(passes), async_engine.engine.kv_cache.free) == (1, 128)
        assert not async_engine.scheduler.totals.prefilled


def test_only_the_input_at_fault_fails(tiny, tmp_path):
    table = values_of(tiny.gguf("qwen3"))["token_embd.weight"]
    table[400] = np.nan
    damaged = rewrite(
        tiny.gguf("qwen3"), tmp_path / "damaged.gguf", add=[planned("token_embd.weight", table)]
    )
    with serving(damaged) as async_engine:
        good, bad, other = submit(async_engine, [ids(9, 1), [3, 400, 5], ids(4, 2)])
        assert "embeddings that are not finite" in str(bad.wait()[-1])
        check(tiny, [good, other])


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4-edge", "deepseek4"])
def test_every_family_pools_what_its_output_head_reads(name):
    model = golden(name)
    with serving(model.path) as async_engine:
        rows, engine = embedding(*submit(async_engine, [model.prompt[:20]], "none")), async_engine.engine
        head = values_of(model.path)[engine.model.output.weight.tensor.name]
        logits, cap = rows @ head.T, engine.model._logit_cap
    with headrace.load(model.path, device="cpu", context=64) as engine:
        assert error(cap * np.tanh(logits / cap) if cap else logits, engine.logits(model.prompt[:20])) < 1e-5
