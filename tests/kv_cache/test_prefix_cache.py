"""Conversations kept on the GPU, in RAM and on disk."""

import os
import shutil

import pytest
from kv_cache.conversations import MAIN, OTHER, ask
from server.scripted import PATIENCE
from support.golden import golden
from support.serving import RECURRENT, WINDOWED, Asker, ids, serving, watch_passes

from headrace.engine import checkpoints
from headrace.engine.request import PrefillProgress
from headrace.layers.attention import kv_cache

both_kinds = pytest.mark.parametrize("name", [RECURRENT, WINDOWED])


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr(kv_cache, "WINDOW_SLACK", 20)


def conversations_by_tier(server):
    return [tier.conversations for tier in server.scheduler.cache.usage()]


@both_kinds
@pytest.mark.parametrize(
    ("context", "ram", "tiers"),
    [(512, 0, [2, 0, 0]), (288, None, [1, 1, 0]), (288, 0, [1, 0, 1])],
    ids=["GPU", "RAM", "disk"],
)
def test_only_the_tail_is_prefilled_after_another_conversation(
    name, device, context, ram, tiers, tmp_path, monkeypatch
):
    monkeypatch.setattr("headrace.engine.async_engine.IDLE_SECONDS", PATIENCE)  # no `tidy` meanwhile
    with serving(name, device, context, ram=ram, folder=tmp_path) as server:
        _, history = ask(server, MAIN)
        ask(server, OTHER)
        assert conversations_by_tier(server) == tiers
        assert ask(server, history + ids(9, 2))[0] == len(history) - 1


@pytest.mark.parametrize(("name", "reused"), [(RECURRENT, 200 - checkpoints.TAIL_TOKENS), (WINDOWED, 197)])
def test_a_rewritten_reply_is_prefilled_from_near_the_prompts_end_after_a_restart(
    name, reused, device, tmp_path
):
    with serving(name, device, folder=tmp_path) as server:
        ask(server, MAIN, 22)  # more than a sliding window can be rewound
    with serving(name, device, folder=tmp_path) as server:
        assert ask(server, MAIN[:197] + OTHER[:9])[0] == reused
    (file,) = tmp_path.iterdir()  # the later turn has replaced the earlier
    assert file.stat().st_mode & 0o077 == 0


@both_kinds
@pytest.mark.parametrize("context", [288, 1024], ids=["no room for both", "room"])
def test_a_sub_agent_shares_the_system_prompt_and_the_main_conversation_stays(name, device, context):
    with serving(name, device, context) as server:
        _, history = ask(server, MAIN, boundaries=[140, 196])
        assert ask(server, MAIN[:140] + OTHER[:30], boundaries=[140, 166])[0] == 140
        assert ask(server, history + ids(9, 2))[0] == len(history) - 1


def test_a_prefix_that_all_share_does_not_keep_the_oldest_on_the_gpu():
    with serving(WINDOWED, context=200, ram=0) as server:
        prompts = [MAIN[:5] + ids(70, seed) for seed in (1, 2, 3)]
        assert [ask(server, prompt, 1)[0] for prompt in (*prompts, prompts[1])] == [0, 5, 5, 74]


def test_checkpoints_at_intervals_and_where_conversations_diverge_cost_no_pass(device, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_INTERVAL", 70)
    with serving(RECURRENT, device) as server:
        passes, log = watch_passes(server), []
        prompts = MAIN, MAIN[:170] + OTHER[:40], MAIN[:170] + OTHER[40:50]
        assert [ask(server, prompt, 1, log=log)[0] for prompt in prompts] == [0, 140, 170]
    assert passes == [[200], [70], [10]]
    progress = [event for _, event in log if isinstance(event, PrefillProgress)]
    assert {event.diverged_at for event in progress if event.cached == 140} == {170}


def test_a_long_conversation_keeps_few_checkpoints():
    with serving(RECURRENT) as server:
        for length in range(100, 300, 10):
            Asker(server, (MAIN + OTHER)[:length], 1).wait()
        (entry,) = server.scheduler.cache._gpu
    assert 4 <= len(entry.min_lengths) <= checkpoints.NUM_INTERVALS + 2


def test_the_same_prompt_again_and_again():
    with serving(RECURRENT) as server:
        ask(server, MAIN[:190], 1)
        assert [ask(server, MAIN, 1)[0] for _ in range(3)] == [190] * 3


def test_without_cache_prompt_nothing_is_reused_and_only_the_next_request_can_go_on(tmp_path):
    with serving(RECURRENT, folder=tmp_path) as server:
        ask(server, MAIN[:80], 1, cache_prompt=False)
        assert ask(server, MAIN[:90], 1, cache_prompt=False)[0] == 0
        assert conversations_by_tier(server) == [1, 0, 0]
        assert ask(server, MAIN[:99], 1)[0] == 90


def test_each_tier_keeps_to_its_limit_and_loses_the_oldest(tmp_path):
    (tmp_path / "notes.txt").write_text("not the cache's")
    with serving(RECURRENT, context=128) as server:
        ask(server, ids(100, 0), 1)
        size = server.scheduler.cache.usage()[0].nbytes
    with serving(RECURRENT, context=128, ram=2.5 * size, folder=tmp_path, disk=2.9 * size) as server:
        for seed in range(7):
            Asker(server, ids(100, seed), 1).wait()
        assert conversations_by_tier(server)[:2] == [1, 2]
    assert size < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 2.9 * size
    assert (tmp_path / "notes.txt").exists()
    with serving(RECURRENT, context=512, folder=tmp_path) as server:
        assert [ask(server, [*ids(100, seed), 5], 1)[0] for seed in (6, 5, 4)] == [100, 100, 0]


def test_state_computed_while_the_model_changed_is_not_kept(tmp_path):
    model = shutil.copy(golden(RECURRENT).path, tmp_path / "model.gguf")
    with serving(model, folder=tmp_path) as server:
        server.engine.runner.workers.check = lambda plan: os.utime(model, (0, 0))  # as a pass ends
        Asker(server, MAIN[:80], 1).wait()
        assert conversations_by_tier(server) == [0, 0, 0]
