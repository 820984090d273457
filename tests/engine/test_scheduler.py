"""Several requests at once, on real models. Every reply is held to a reading of it from the start."""

import random

import pytest
from server.scripted import PATIENCE, running
from support.golden import golden
from support.placement import load_with
from support.serving import RECURRENT, WINDOWED, Asker, ids, serving, together, watch_passes

from headrace.engine import scheduler as slots
from headrace.engine.async_engine import AsyncEngine
from headrace.engine.request import PrefillProgress, Token
from headrace.layers.attention import kv_cache
from headrace.planner import footprint

both_kinds = pytest.mark.parametrize("name", [RECURRENT, WINDOWED])


@pytest.fixture(autouse=True)
def scarce(monkeypatch):
    """Rings of 128, as few carries as a large model gets, and a step after every layer."""
    monkeypatch.setattr(kv_cache, "WINDOW_SLACK", 20)
    monkeypatch.setattr(footprint, "STATES_BYTES", 0)
    monkeypatch.setattr(slots, "PREFILL_SLICE", 0)


@both_kinds
def test_waiting_prompts_share_a_pass_and_their_replies_each_step(name, device):
    lengths = [140, 1, 7, 33, 90, 2, 50, 20]
    with serving(name, device, slots=8) as scheduler:
        passes = watch_passes(scheduler)
        with together(scheduler):
            askers = [Asker(scheduler, ids(length, length), 2 + length % 2) for length in lengths]
        for asker in askers:
            asker.checked()
    assert passes == [lengths, [1] * 8, [1] * 3]


@both_kinds
def test_a_reply_goes_on_between_the_layers_of_a_prompt(name, device):
    log = []
    with serving(name, device, slots=2) as scheduler:
        passes = watch_passes(scheduler)
        with together(scheduler):  # the prompt waits for its slot, so the reply has begun
            reply, brief = (Asker(scheduler, ids(9, n), 10 - 9 * n, log=log, slot=n) for n in (0, 1))
            prompt = Asker(scheduler, ids(200, 2), log=log, slot=1)
        for asker in (reply, brief, prompt):
            asker.checked()
        layers = len(scheduler.engine.model.layers)
    readings = [
        at for at, (asker, event) in enumerate(log) if asker is prompt and isinstance(event, PrefillProgress)
    ]
    between = [event for asker, event in log[readings[1] : readings[-1]] if asker is reply]
    assert [type(event) for event in between] == [Token] * (layers - 1)
    assert passes.count([200]) == 1


@pytest.mark.parametrize("ram", [0, None], ids=["read again", "from RAM"])
def test_replies_that_outgrow_the_context_take_turns(device, ram):
    with serving(RECURRENT, device, context=96, slots=3, ram=ram) as scheduler:
        passes = watch_passes(scheduler)
        with together(scheduler):
            askers = [Asker(scheduler, ids(25, seed), 20) for seed in range(3)]
        assert [asker.checked().reason for asker in askers] == ["max_tokens"] * 3
    assert passes[:2] == [[25] * 3, [1] * 3]
    assert any(max(lengths) > 25 for lengths in passes) == (ram == 0)


def test_the_least_memory_that_loads_serves_the_whole_context(device):
    scheduler = AsyncEngine()
    with running(scheduler, lambda: load_with(golden(RECURRENT).path, device, 0, 256, slots=2)):
        passes = watch_passes(scheduler)
        askers = Asker(scheduler, ids(40, 0)), Asker(scheduler, ids(253, 1))
        assert [asker.checked().reason for asker in askers] == ["max_tokens", "context"]
        assert max(map(sum, passes)) <= scheduler.engine.plan.longest_pass < 253


@both_kinds
def test_a_mixed_load_with_cancellations_in_a_small_context(name, device, tmp_path):
    draw, histories = random.Random(7), [ids(100, 0)]
    with serving(name, device, context=448, slots=3, ram=200_000, folder=tmp_path) as scheduler:
        for turn in range(4):
            askers = []
            for client in range(4):
                old = draw.choice(histories[-6:])
                kept = draw.choice([len(old), len(old), len(old) - 5, draw.randrange(len(old))])
                prompt = old[: min(kept, 180)] + ids(draw.choice([1, 10, 60]), 10 * turn + client + 1)
                askers.append(Asker(scheduler, prompt, draw.randint(1, 6)))
            leaver = askers.pop(draw.randrange(4))
            leaver.events.get(timeout=PATIENCE)
            scheduler.cancel(leaver.job)
            for asker in askers:
                asker.checked()
                histories.append(asker.history)
        assert scheduler.scheduler.totals.cached > 100
