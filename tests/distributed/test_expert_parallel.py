"""Divided experts differ from one device's only by the order of their sums."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.drafting import foretell
from support.golden import golden
from support.logits import error, tolerance
from support.placement import EXPERTS, LAYERS, random_ids, watch_transfers
from support.serving import ids
from support.workers import ROOM, conversation, describe_untimed, load_on_fake_gpus, worker_thread

import headrace
from headrace.config import DeviceConfig, OffloadConfig, SplitConfig
from headrace.distributed import connection, stage
from headrace.planner.split import Share, Split
from headrace.planner.split_costs import Network, SplitCosts
from headrace.runner import batch

load = partial(headrace.load, context=512, split_mode="expert", products="fp16")
ORDER_OF_SUMS = 1e-4  # float32's rounding, over a few layers that each amplify it


# Plain; with biases; with fused gate and up, and scales; and after a dense layer, in a latent space.
@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss", "gemma4-moe", "nemotron_h_moe-latent"])
def test_a_device_and_a_worker(name, monkeypatch):
    monkeypatch.setattr(batch, "CHUNK_TOKENS", 50)
    model = golden(name)
    with load(model.path, device="cpu") as engine:
        right = conversation(engine, model.prompt[:120])
    with (
        worker_thread(model.path, "fp16") as address,
        load(model.path, device="cpu,cpu", vram=ROOM, rpc=address, tensor_split="1,1,1") as engine,
    ):
        link = engine.runner._stages[1].stage.connection.link
        before, ours = link.nbytes, conversation(engine, model.prompt[:120])
        assert link.nbytes > before and error(ours, right) < ORDER_OF_SUMS


def test_drafts_are_verified():
    model = golden("qwen35moe")
    with load(model.path, device="cpu,cpu", vram=ROOM, tensor_split="1,1") as engine:
        (session := engine.session()).prefill(model.prompt[:30])
        history = model.prompt[:30] + list(session.generate(16, temperature=0, ignore_eos=True))
        foretell(engine, [history], wrong=lambda position: position % 5 == 0)
        (session := engine.session()).prefill(model.prompt[:30])
        assert list(session.generate(16, temperature=0, ignore_eos=True)) == history[30:]
        assert session.draft.accepted


def test_the_first_device_fetches_none_of_the_others_experts(heavy_gguf):
    with load(heavy_gguf, device="cpu,cpu", vram="22MiB", tensor_split="1,1") as engine:
        theirs, sent = engine.runner._stages[0].experts, watch_transfers(engine)
        for count in (400, 40, 1):  # ahead of the routers, and on demand
            engine.session().prefill(random_ids(count))
        assert [len(own) for own in theirs.values()] == [EXPERTS // 2] * LAYERS
        assert sent and not any(expert in theirs[layer] for layer, expert in sent)


def test_a_pass_that_would_be_slower_leaves_them_out(deep):
    with worker_thread(deep) as address, load(deep, device="cpu", rpc=address, tensor_split="1,1") as engine:
        link, engine.runner._pays = engine.runner._stages[0].stage.connection.link, lambda tokens: tokens < 8
        before = link.nbytes
        (session := engine.session()).prefill(ids(8, 1))
        assert link.nbytes == before
        session.prefill([5])
        assert link.nbytes > before


@pytest.mark.parametrize("proportions", ["1,1", "1,7"])
def test_trips_and_bytes_are_as_the_planner_predicts(heavy_gguf, proportions, monkeypatch):
    """With an eighth of the experts, two layers in three make no trip."""
    monkeypatch.setattr(connection, "PING_SECONDS", 1000)
    with ExitStack() as stack:
        address = stack.enter_context(worker_thread(heavy_gguf))
        engine = stack.enter_context(load(heavy_gguf, device="cpu", rpc=address, tensor_split=proportions))
        (own,), steps = engine.runner._stages, 150
        link = own.stage.connection.link
        before = np.array([link.messages, link.nbytes])
        for token in range(steps):  # each alone, since a shared context would favor some experts
            engine.logits([token])
        measured = (np.array([link.messages, link.nbytes]) - before) / steps
        ranges = tuple((layer, experts.start, experts.stop) for layer, experts in own.experts.items())
        split = Split("expert", (Share(tuple(range(LAYERS))), Share(experts=ranges)))
        devices = [
            here := describe_untimed("cpu", None, OffloadConfig()),
            replace(here, network=Network(1, 1)),
        ]
        predicted = SplitCosts(engine.model, split, devices, engine.backend).traffic(1, 1)
    assert measured == pytest.approx(tuple(predicted), rel=0.25)


@pytest.mark.parametrize("share", [0.2, 9])
def test_simulated_gpus_break_their_graphs_around_the_experts(deep, share, monkeypatch):
    with load_on_fake_gpus(deep, monkeypatch, share) as (engine, _):
        right = conversation(engine, ids(90, 1))
    split = SplitConfig((DeviceConfig("second", None, None),), (), "expert", (1, 1))
    with load_on_fake_gpus(deep, monkeypatch, share, split) as (engine, gpu):
        assert error(conversation(engine, ids(90, 1)), right) < tolerance("cpu")
        (session := engine.session()).prefill(ids(9, 1))
        launches, replays = gpu.launches, gpu.replays
        session.prefill([5])
        assert gpu.replays - replays == 1 + 3 * 9 and gpu.launches - launches < 5  # those of the output head


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_reaches_a_workers_cpu_experts(heavy_gguf, deterministic, monkeypatch):
    shares, start = [], stage.start_runner
    monkeypatch.setattr(stage, "start_runner", lambda *own: shares.append(own[5].cpu_share) or start(*own))
    with worker_thread(heavy_gguf, cpu_share=0.5) as address:
        load(heavy_gguf, device="cpu", rpc=address, deterministic=deterministic).close()
    assert shares == [0 if deterministic else 0.5]
