import os
import shutil
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch
from support.logits import tolerance
from support.placement import CHOSEN, LAYERS, STORED_BYTES, load_with, present, random_ids

import headrace
from headrace.engine.batching import Entry
from headrace.engine.logits import Logits
from headrace.kernels.mailbox import CROSSING, RENEWAL
from headrace.plan.prices import IDLE, LaneRates, Prices
from headrace.tiers import lane as lane_module
from headrace.tiers.cgroups import cgroup_cores
from headrace.tiers.transport import Transport

HALF = Transport(cpu_share=0.5, threads=1)
LENGTHS = 1, 1, 3, 8, 20, 100, 1, 345, 1  # each kind of pass, up to one that sends its experts ahead


def conversation(engine, lengths=LENGTHS):
    with engine.session() as session:
        return torch.stack([session.prefill(random_ids(length, seed)) for seed, length in enumerate(lengths)])


def assert_close(ours, right, device):
    """But for a position at which other rounding tips a router's near-tie."""
    errors = (ours - right).norm(dim=1) / right.norm(dim=1)
    assert (errors < tolerance(device)).sum() >= len(errors) - (device == "cuda")


@pytest.fixture
def engine(heavy_gguf, device):
    with load_with(heavy_gguf, device, 0.5, transport=HALF) as engine:
        yield engine


def test_any_share_gives_the_logits_of_none(heavy_gguf, device, engine):
    with load_with(heavy_gguf, device, 0.5) as plain:
        right = conversation(plain)
        assert plain.tiers.uses.on_cpu == 0
    store = engine._walker.store
    for share, store.link.reachable in ((0.5, True), (1, False)):
        store.lane.set_prices(Prices.for_share(share))
        before = engine.tiers.uses
        assert_close(conversation(engine), right, device)
        _, fetched, on_cpu = engine.tiers.uses.since(before)
        assert on_cpu / (on_cpu + fetched) == pytest.approx(share, abs=0.15)
    store.lane.set_prices(IDLE)
    assert torch.equal(conversation(engine, LENGTHS[:4]), right[:4])


@pytest.mark.parametrize("reachable", [False, True])
def test_every_use_is_counted_and_the_cache_is_renewed_whatever_the_share(engine, reachable):
    store = engine._walker.store
    store.link.reachable = reachable
    store.lane.set_prices(Prices.for_share(1))
    store.cache.clear()
    for _ in range(steps := CHOSEN * RENEWAL):
        engine.logits([7])
    uses = engine.tiers.uses
    assert sum(uses) == steps * LAYERS * CHOSEN
    assert uses.fetched == len(present(engine)) == engine.bytes_moved / STORED_BYTES > 0
    assert 0.2 < uses.hit_rate < 0.7


def test_experts_on_disk_are_left_to_the_link(heavy_gguf, device):
    with load_with(heavy_gguf, device, 0.5) as plain:
        right, arena = conversation(plain, LENGTHS[:6]), plain.plan.arena_bytes * (device == "cpu")
    ram = arena + 16 * LAYERS * STORED_BYTES
    with load_with(heavy_gguf, device, 0.5, ram=ram, transport=Transport(cpu_share=1, threads=1)) as engine:
        lane = engine._walker.store.lane
        assert_close(conversation(engine, LENGTHS[:6]), right, device)
        assert min(set(lane.desk.box.experts.tolist()) - {-1, 0}) >= min(lane.desk.first_in_ram) > 0
        assert engine.tiers.bytes_read and engine.tiers.uses.on_cpu


def test_a_step_inside_a_prompt_and_a_cancelled_prompt_disturb_nothing(engine, device):
    ids, walker, out = random_ids(150), engine._walker, Logits.empty(1, engine.vocabulary_size)
    right, short = engine.logits(ids, 149), engine.logits([1])
    with closing(walker.walk([Entry(walker.pool.open(), ids)], out)) as cancelled:
        next(cancelled)
    steps = [engine.logits([1]) for _ in walker.walk([Entry(walker.pool.open(), ids)], out)]
    assert_close(torch.cat([out.values, *steps]), torch.cat([right, *[short] * len(steps)]), device)


def test_a_late_reply_fails_only_that_request(engine, device, monkeypatch):
    lane, ids = engine._walker.store.lane, random_ids(21)
    with engine.session() as session:
        right = engine.logits(ids, 20)
        session.prefill(ids[:1])
        lane.team.close()
        with monkeypatch.context() as patch:
            patch.setattr(lane_module, "PATIENCE", 0.01)
            for _ in range(2):  # the second time, the first letter is still unanswered
                with pytest.raises(headrace.HeadraceError, match="the CPU took over"):
                    session.prefill(ids[1:])
        engine.threads = 1
        assert_close(session.prefill(ids[1:])[None], right, device)


def test_the_threads_end_with_the_engine(heavy_gguf, device):
    before = set(threading.enumerate())
    with load_with(heavy_gguf, device, 0.5, transport=Transport(cpu_share=0.5, threads=3)) as engine:
        assert engine.threads == len(
            lane := {t for t in set(threading.enumerate()) - before if "team" in t.name}
        )
    assert not any(thread.is_alive() for thread in lane)


def test_a_slower_link_makes_the_lane_cheaper(engine):
    store, prices = engine._walker.store, []
    store._share = None
    for store.link.limit in (None, 1000):
        store.price_lane()
        prices.append(int(store.lane.desk.box.notes[-2]))
    assert prices[0] > prices[1] == 0
    assert LaneRates(link=12e9, first=48e9, further=96e9).prices == (CROSSING / 4, CROSSING / 8)


def test_a_lane_that_pays_serves_longer_prompts(engine, device):
    store, ids = engine._walker.store, random_ids(345)
    right = engine.logits(ids, 344)
    for further, helps in ((1e7, False), (1e12, True)):
        store.lane_rates, before = LaneRates(1e9, 1e9, further), engine.tiers.uses.on_cpu
        assert_close(engine.logits(ids, 344), right, device)
        assert (engine.tiers.uses.on_cpu > before) == helps


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu_share": 1.5}, "from 0 to 1"),
        ({"cpu_share": float("nan")}, "from 0 to 1"),
        ({"threads": 0}, "from 1 to 1024 threads"),
        ({"cpu_share": 0.5, "deterministic": True}, "cannot go with"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(headrace.HeadraceError, match=message):
        headrace.load("absent.gguf", **options)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000\n", "a/b/cpu.max": "max 100000\n"}, [2]),
        ("4:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "600000", "cpu/a/cpu.cfs_period_us": "100000"}, [6]),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_container_limits_the_cores(tmp_path, groups, files, cores):
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_cores(tmp_path)) == cores


def test_a_file_cut_short_under_the_lane_fails_politely(heavy_gguf, device, tmp_path):
    path = shutil.copy(heavy_gguf, tmp_path)
    with load_with(Path(path), device, 0.5, transport=HALF) as engine:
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
