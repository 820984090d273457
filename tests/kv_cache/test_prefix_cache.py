"""Conversations kept on the card, in RAM and on disk."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from server.scripted import PATIENCE
from support.golden import golden
from support.serving import RECURRENT, WINDOWED, Asker, ids, serving, watch_passes

from headrace.engine import checkpoints
from headrace.kv_cache import disk_cache
from headrace.layers.attention import kv_cache

MAIN, OTHER = ids(200, 0), ids(200, 1)
both_kinds = pytest.mark.parametrize("name", [RECURRENT, WINDOWED])


@pytest.fixture(autouse=True)
def short_rings(monkeypatch):
    monkeypatch.setattr(kv_cache, "WINDOW_SLACK", 20)


def ask(scheduler, prompt, tokens=2, **fields):
    """How many tokens were reused, and the prompt with its reply."""
    asker = Asker(scheduler, prompt, tokens, **fields)
    return asker.checked().cached, asker.history


def held(scheduler):
    return [tier.conversations for tier in scheduler.scheduler.cache.usage()]


@both_kinds
@pytest.mark.parametrize(
    ("context", "ram", "tiers"),
    [(512, 0, [2, 0, 0]), (288, None, [1, 1, 0]), (288, 0, [1, 0, 1])],
    ids=["card", "RAM", "disk"],
)
def test_only_the_tail_is_read_after_another_conversation(
    name, device, context, ram, tiers, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "headrace.engine.async_engine.IDLE_SECONDS", PATIENCE
    )  # or it may be tidied meanwhile
    with serving(name, device, context, ram=ram, folder=tmp_path) as scheduler:
        _, history = ask(scheduler, MAIN)
        ask(scheduler, OTHER)
        assert held(scheduler) == tiers
        assert ask(scheduler, history + ids(9, 2))[0] == len(history) - 1


@pytest.mark.parametrize(("name", "reused"), [(RECURRENT, 200 - checkpoints.TAIL_TOKENS), (WINDOWED, 197)])
def test_a_rewritten_reply_is_read_from_near_the_prompts_end_after_a_restart(name, reused, device, tmp_path):
    with serving(name, device, folder=tmp_path) as scheduler:
        ask(scheduler, MAIN, 22)  # more than a ring can go back
    with serving(name, device, folder=tmp_path) as scheduler:
        assert ask(scheduler, MAIN[:197] + OTHER[:9])[0] == reused
    (file,) = tmp_path.iterdir()  # the later turn has replaced the earlier
    assert file.stat().st_mode & 0o077 == 0


@both_kinds
@pytest.mark.parametrize("context", [288, 1024], ids=["no room for both", "room"])
def test_a_sub_agent_shares_the_system_prompt_and_the_main_conversation_stays(name, device, context):
    with serving(name, device, context) as scheduler:
        _, history = ask(scheduler, MAIN, boundaries=[140, 196])
        assert ask(scheduler, MAIN[:140] + OTHER[:30], boundaries=[140, 166])[0] == 140
        assert ask(scheduler, history + ids(9, 2))[0] == len(history) - 1


def test_a_beginning_that_all_share_does_not_keep_the_oldest_on_the_card():
    with serving(WINDOWED, context=200, ram=0) as scheduler:
        prompts = [MAIN[:5] + ids(70, seed) for seed in (1, 2, 3)]
        assert [ask(scheduler, prompt, 1)[0] for prompt in (*prompts, prompts[1])] == [0, 5, 5, 74]


def test_snapshots_at_intervals_and_where_conversations_part_cost_no_pass(device, monkeypatch, caplog):
    monkeypatch.setattr(checkpoints, "SHORTEST_INTERVAL", 70)
    caplog.set_level("INFO")
    with serving(RECURRENT, device) as scheduler:
        passes = watch_passes(scheduler)
        prompts = MAIN, MAIN[:170] + OTHER[:40], MAIN[:170] + OTHER[40:50]
        assert [ask(scheduler, prompt, 1)[0] for prompt in prompts] == [0, 140, 170]
    assert passes == [[200], [70], [10]]
    assert "miss at token 170 of 210" in caplog.text


def test_a_long_conversation_keeps_few_snapshots():
    with serving(RECURRENT) as scheduler:
        for length in range(100, 300, 10):
            Asker(scheduler, (MAIN + OTHER)[:length], 1).wait()
        (outline,) = scheduler.scheduler.cache._card
    assert 4 <= len(outline.reaches) <= checkpoints.PARTS + 2


def test_the_same_prompt_again_and_again():
    with serving(RECURRENT) as scheduler:
        ask(scheduler, MAIN[:190], 1)
        assert [ask(scheduler, MAIN, 1)[0] for _ in range(3)] == [190] * 3


def test_without_cache_prompt_nothing_is_reused_and_only_the_next_request_can_go_on(tmp_path):
    with serving(RECURRENT, folder=tmp_path) as scheduler:
        ask(scheduler, MAIN[:80], 1, cache_prompt=False)
        assert ask(scheduler, MAIN[:90], 1, cache_prompt=False)[0] == 0
        assert held(scheduler) == [1, 0, 0]
        assert ask(scheduler, MAIN[:99], 1)[0] == 90


def test_each_tier_keeps_to_its_limit_and_loses_the_oldest(tmp_path):
    (tmp_path / "notes.txt").write_text("not the cache's")
    with serving(RECURRENT, context=128) as scheduler:
        ask(scheduler, ids(100, 0), 1)
        size = scheduler.scheduler.cache.usage()[0].nbytes
    with serving(RECURRENT, context=128, ram=2.5 * size, folder=tmp_path, disk=2.9 * size) as scheduler:
        for seed in range(7):
            Asker(scheduler, ids(100, seed), 1).wait()
        assert held(scheduler)[:2] == [1, 2]
    assert size < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 2.9 * size
    assert (tmp_path / "notes.txt").exists()
    with serving(RECURRENT, context=512, folder=tmp_path) as scheduler:
        assert [ask(scheduler, [*ids(100, seed), 5], 1)[0] for seed in (6, 5, 4)] == [100, 100, 0]


def test_a_turn_too_large_for_the_disk_leaves_the_earlier_one(tmp_path):
    with serving(RECURRENT, folder=tmp_path) as scheduler:
        Asker(scheduler, MAIN[:90], 1).wait()
    (file,) = tmp_path.iterdir()
    with serving(RECURRENT, folder=tmp_path, disk=file.stat().st_size) as scheduler:
        assert ask(scheduler, MAIN, 1)[0] == 90
    assert list(tmp_path.iterdir()) == [file]


def flip_a_bit(file, model, monkeypatch):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("change", "warned"),
    [
        pytest.param(flip_a_bit, True, id="a bit"),
        pytest.param(lambda file, *_: os.truncate(file, file.stat().st_size // 2), True, id="cut short"),
        pytest.param(lambda *given: given[2].setattr(disk_cache, "FORMAT", 2), True, id="another format"),
        pytest.param(lambda _, model, __: os.utime(model, (0, 0)), False, id="the model is replaced"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_kept_but_not_used(change, warned, tmp_path, monkeypatch, caplog):
    model = shutil.copy(golden(RECURRENT).path, tmp_path / "model.gguf")
    with serving(model, folder=tmp_path) as scheduler:
        Asker(scheduler, MAIN[:80], 1).wait()
    (file,) = tmp_path.glob(f"*{disk_cache.SUFFIX}")
    change(file, model, monkeypatch)
    with serving(model, folder=tmp_path) as scheduler:
        assert ask(scheduler, MAIN[:90])[0] == 0
        assert file.exists()
        assert (f"Ignoring {file}" in caplog.text) == warned


@pytest.mark.parametrize("at_the_start", [True, False])
def test_a_file_that_cannot_be_opened_for_now_is_used_later(at_the_start, tmp_path, monkeypatch):
    def exhausted(path, *rest, **more):
        if failing and path.suffix == disk_cache.SUFFIX:
            raise OSError(errno.EMFILE, "Too many open files")
        return plain_open(path, *rest, **more)

    with serving(RECURRENT, folder=tmp_path) as scheduler:
        Asker(scheduler, MAIN[:80], 1).wait()
    plain_open, failing = Path.open, at_the_start
    monkeypatch.setattr(Path, "open", exhausted)
    with serving(RECURRENT, folder=tmp_path) as scheduler:
        failing = True
        assert ask(scheduler, MAIN[:90])[0] == 0
        failing = False
        assert ask(scheduler, MAIN[:80] + OTHER[:9])[0] == 80


def test_a_killed_servers_temporary_file_goes_and_a_removed_folder_comes_back(tmp_path):
    (folder := tmp_path / "cache").mkdir()
    (folder / f"{'a' * 16}-{'b' * 16}{disk_cache.SUFFIX}.0123abcd.partial").write_bytes(b"a prompt")
    with serving(RECURRENT, folder=folder) as scheduler:
        folder.rmdir()  # which needs it to be empty
        Asker(scheduler, MAIN[:80], 1).wait()
    assert [path.suffix for path in folder.iterdir()] == [disk_cache.SUFFIX]
    assert folder.stat().st_mode & 0o077 == 0


def test_state_computed_while_the_model_changed_is_not_kept(tmp_path):
    model = shutil.copy(golden(RECURRENT).path, tmp_path / "model.gguf")
    with serving(model, folder=tmp_path) as scheduler:
        scheduler.engine.runner.workers.check = lambda plan: os.utime(model, (0, 0))  # as a pass ends
        Asker(scheduler, MAIN[:80], 1).wait()
        assert held(scheduler) == [0, 0, 0]


def test_what_was_read_with_fewer_experts_is_kept_apart(tiny_gguf, tmp_path):
    reused = []
    for experts_used in (2, None, 2):
        with serving(tiny_gguf, folder=tmp_path, experts_used=experts_used) as scheduler:
            reused.append(Asker(scheduler, MAIN[:80], 1).wait()[-1].cached)
    assert reused == [0, 0, 79]


def test_a_folder_that_cannot_be_written_fails_no_request(tmp_path, caplog):
    (tmp_path / "file").touch()
    with serving(RECURRENT, context=128, ram=0, folder=tmp_path / "file" / "cache") as scheduler:
        assert [ask(scheduler, ids(100, seed), 1)[0] for seed in (0, 1, 0)] == [0, 0, 0]
    assert "not saved" in caplog.text
