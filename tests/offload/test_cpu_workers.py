import os
import shutil
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.logits import GAIN, tolerance
from support.placement import (
    LAYERS,
    STORED_BYTES,
    TOP_K,
    Forward,
    cached_experts,
    let_the_device_fetch,
    load_with,
    random_ids,
)

import headrace
from headrace.config import OffloadConfig
from headrace.kernels.backend import open_backend
from headrace.kernels.task_queue import CREDIT, FIRST_TOKEN_COST, REFRESH_PERIOD, TRANSFER_COST
from headrace.offload import cpu_experts, cpu_workers
from headrace.planner.cpu_costs import IDLE, CpuRates, ExpertCosts
from headrace.runner.batch import BatchEntry

HALF = OffloadConfig(cpu_share=0.5, threads=1)
LENGTHS = 1, 1, 3, 8, 20, 100, 1, 345, 1  # each kind of pass, up to one that prefetches


def conversation(engine, lengths=LENGTHS):
    with engine.session() as session:
        return torch.stack([session.prefill(random_ids(length, seed)) for seed, length in enumerate(lengths)])


def assert_close(ours, right, device):
    """But for one of several positions, at which other rounding tips a router's near-tie."""
    errors = (ours - right).norm(dim=1) / right.norm(dim=1)
    assert (errors < tolerance(device)).sum() >= len(errors) - (device == "cuda" and len(errors) > 1)


@pytest.fixture
def engine(heavy_gguf, device):
    with load_with(heavy_gguf, device, 0.5, offload=HALF) as engine:
        yield engine


def test_any_share_gives_the_logits_of_none(heavy_gguf, device, engine):
    with load_with(heavy_gguf, device, 0.5) as plain:
        right = conversation(plain)
        assert plain.tiers.uses.on_cpu == 0
    runner = engine.runner
    for share, fetches in ((0.5, True), (1, False)):
        let_the_device_fetch(engine, fetches)
        runner.workers.experts.set_costs(ExpertCosts.for_share(share))
        before = engine.tiers.uses
        assert_close(conversation(engine), right, device)
        _, fetched, on_cpu = engine.tiers.uses.since(before)
        assert on_cpu / (on_cpu + fetched) == pytest.approx(share, abs=0.15)
    runner.workers.experts.set_costs(IDLE)
    assert torch.equal(conversation(engine, LENGTHS[:4]), right[:4])


def test_8_bit_inputs_cost_only_their_rounding(heavy_gguf, device, engine):
    """A layer rounds twice, to 127 steps of the largest of 16 values: under three standard deviations."""
    with load_with(heavy_gguf, replace(open_backend(device), cpu_int8=True), 0.5, offload=HALF) as rounding:
        ours, right = (conversation(own, LENGTHS[:-2]) for own in (rounding, engine))
    errors = (ours - right).norm(dim=1) / right.norm(dim=1)
    assert tolerance("cpu") / 10 < errors.median() < GAIN * (LAYERS * 2) ** 0.5 * 3 / 127 / 12**0.5


@pytest.mark.parametrize("device_fetch", [False, True])
def test_every_use_is_counted_and_the_cache_is_renewed_whatever_the_share(engine, device_fetch):
    runner = engine.runner
    let_the_device_fetch(engine, device_fetch)
    runner.workers.experts.set_costs(ExpertCosts.for_share(1))
    runner.arena.cache.clear()
    for _ in range(steps := TOP_K * REFRESH_PERIOD):
        engine.logits([7])
    uses = engine.tiers.uses
    assert sum(uses) == steps * LAYERS * TOP_K
    assert uses.fetched == len(cached_experts(engine)) == engine.bytes_moved / STORED_BYTES > 0
    assert 0.2 < uses.hit_rate < 0.7


def test_the_cpu_computes_only_what_ram_holds_at_the_time(heavy_gguf, device):
    with load_with(heavy_gguf, device, 0.5) as plain:
        right, arena = conversation(plain, LENGTHS[:6]), plain.plan.arena_bytes * (device == "cpu")
    ram = arena + 16 * LAYERS * STORED_BYTES
    with load_with(heavy_gguf, device, 0.5, ram=ram, offload=OffloadConfig(cpu_share=1, threads=1)) as engine:
        assert_close(conversation(engine, LENGTHS[:6]), right, device)
        assert engine.tiers.bytes_read and engine.tiers.uses.on_cpu


def test_interleaved_steps_and_a_cancelled_prefill_disturb_nothing(engine, device):
    ids = random_ids(150)
    right, short = engine.logits(ids, 149), engine.logits([1])
    with closing(Forward(engine, BatchEntry(engine.kv_cache.open(), ids))) as cancelled:
        next(cancelled)
    prefill = Forward(engine, BatchEntry(engine.kv_cache.open(), ids))
    steps = [engine.logits([1]) for _ in prefill]
    assert_close(torch.cat([prefill.values, *steps]), torch.cat([right, *[short] * len(steps)]), device)


def test_a_late_reply_fails_only_that_request(engine, device, monkeypatch):
    workers, ids = engine.runner.workers, random_ids(21)
    with engine.session() as session:
        right = engine.logits(ids, 20)
        session.prefill(ids[:1])
        workers.pool.close()
        with monkeypatch.context() as patch:
            patch.setattr(workers.experts, "timeout", 0.01)
            for _ in range(2):  # the second time, the first request is still unanswered
                with pytest.raises(headrace.HeadraceError, match="the CPU took too long"):
                    session.prefill(ids[1:])
        engine.threads = 1
        assert_close(session.prefill(ids[1:])[None], right, device)


@pytest.fixture
def adaptive(engine, monkeypatch):
    """CPU experts that choose their own share, on a fake clock and with fake rates."""
    machine = SimpleNamespace(now=0.0, free=True, idle=1, rates=CpuRates(pcie=1e4, first=1e4, further=1e5))
    clock = SimpleNamespace(monotonic=lambda: machine.now, sleep=time.sleep)
    for module in (cpu_workers, cpu_experts):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(cpu_workers, "cores_are_free", lambda pool: machine.free)
    monkeypatch.setattr(cpu_workers, "_transfer_rate", lambda *_: machine.rates.pcie)
    monkeypatch.setattr(cpu_experts.CpuExperts, "measure", lambda *_: machine.rates[1:3])
    monkeypatch.setattr(cpu_workers.LoadMeter, "idle_processors", lambda meter: machine.idle)
    machine.workers = engine.runner.workers
    machine.workers.share = None
    machine.workers.calibrate()

    def on_cpu(after):
        """The experts that the CPU computes in a short prompt, so many seconds later."""
        machine.now += after
        engine.runner.arena.cache.clear()
        before = engine.tiers.uses.on_cpu
        engine.logits(random_ids(20))
        return engine.tiers.uses.on_cpu - before

    machine.on_cpu = on_cpu
    return machine


def test_cpu_experts_that_lose_time_are_suspended_with_a_backoff(adaptive):
    experts, costs = adaptive.workers.experts, adaptive.rates.costs
    full = adaptive.on_cpu(after=0)
    for backoff in (0.5, 1, 2, 2):
        experts.set_costs(costs, seconds_saved=-1)  # as if it kept the device waiting for a second
        assert 0 < adaptive.on_cpu(after=0) < full / 2  # the device itself stops asking, after one layer
        assert adaptive.on_cpu(after=0) == adaptive.on_cpu(after=backoff - 0.125) == 0
        assert adaptive.workers.suspended and experts.queue.counters[CREDIT] == 0
        adaptive.now += 0.125
        adaptive.workers.review()
        assert not adaptive.workers.suspended and experts.queue.counters[CREDIT] > 0
    experts.set_costs(costs)
    assert all(adaptive.on_cpu(after=1) > full / 2 for _ in range(2))


def test_suspended_cpu_experts_are_not_tried_while_the_cores_are_seen_to_be_busy(adaptive):
    adaptive.workers.experts.set_credit(0)
    adaptive.idle = 0.25
    assert adaptive.on_cpu(after=0) == adaptive.on_cpu(after=60) == 0
    adaptive.idle = 1
    assert adaptive.on_cpu(after=0.5) > 0


def test_a_cpu_that_was_busy_at_load_is_timed_once_the_cores_are_free(adaptive):
    adaptive.free = False
    adaptive.workers.calibrate()
    assert adaptive.on_cpu(after=0) == adaptive.on_cpu(after=60) == 0
    adaptive.free = True
    assert adaptive.on_cpu(after=60) > 0
    assert adaptive.workers.rates == adaptive.rates


def test_a_pass_that_timed_out_is_run_again_without_cpu_experts(adaptive, engine, heavy_gguf, device):
    with load_with(heavy_gguf, device, 0.5) as plain:
        right = plain.logits(random_ids(40), 39)
    adaptive.rates = adaptive.rates._replace(pcie=1e12, first=1e12, further=1e13)
    adaptive.workers.calibrate()
    adaptive.workers.pool.close()
    adaptive.workers.experts.timeout = 0.05
    assert torch.equal(engine.logits(random_ids(40), 39), right)
    assert adaptive.workers.suspended


@pytest.mark.parametrize(("rates", "threads"), [({3: 1e9, 2: 2e9}, 2), ({3: 3e9, 2: 2e9}, 3)])
def test_efficiency_cores_are_used_only_if_that_is_faster(adaptive, engine, monkeypatch, rates, threads):
    monkeypatch.setattr(cpu_workers, "performance_cores", lambda: 2)
    monkeypatch.setattr(cpu_experts.CpuExperts, "measure", lambda _, pool: (rates[pool.size], 1e9))
    adaptive.workers._given_threads = None
    adaptive.workers._start_pool(3)
    adaptive.workers.calibrate()
    assert engine.threads == threads


def test_the_threads_end_with_the_engine(heavy_gguf, device):
    before = set(threading.enumerate())
    with load_with(heavy_gguf, device, 0.5, offload=OffloadConfig(cpu_share=0.5, threads=3)) as engine:
        assert engine.threads == len(
            pool := {t for t in set(threading.enumerate()) - before if "headrace-pool" in t.name}
        )
    assert not any(thread.is_alive() for thread in pool)


def test_slower_transfers_make_the_cpu_cheaper(engine, monkeypatch):
    monkeypatch.setattr(cpu_workers, "cores_are_free", lambda pool: True)
    runner, costs = engine.runner, []
    runner.workers.share = None
    for runner.streamer.transfers.limit in (None, 1000):
        runner.workers.calibrate()
        costs.append(int(runner.workers.experts.queue.counters[FIRST_TOKEN_COST]))
    assert costs[0] > costs[1] == 0
    assert CpuRates(pcie=12e9, first=48e9, further=96e9).costs[:2] == (TRANSFER_COST / 4, TRANSFER_COST / 8)


def test_a_fast_cpu_serves_longer_prompts(engine, device):
    runner, ids = engine.runner, random_ids(345)
    right = engine.logits(ids, 344)
    for further, helps in ((1e7, False), (1e12, True)):
        runner.workers.rates, before = CpuRates(1e9, 1e9, further), engine.tiers.uses.on_cpu
        assert_close(engine.logits(ids, 344), right, device)
        assert (engine.tiers.uses.on_cpu > before) == helps


def test_a_file_cut_short_under_cpu_experts_fails_clearly(heavy_gguf, device, tmp_path):
    path = shutil.copy(heavy_gguf, tmp_path)
    with load_with(Path(path), device, 0.5, offload=HALF) as engine:
        ids, cutter = random_ids(20), threading.Thread(target=os.truncate, args=(path, 0))
        right = engine.logits(ids, 19)

        def cut_once(*_):
            if not cutter.ident:
                cutter.start()
                cutter.join(0.2)

        assert_close(engine.session().prefill(ids, cut_once)[None], right, device)
        cutter.join()
        with pytest.raises(headrace.HeadraceError, match="was changed while in use"):
            engine.logits(ids)
