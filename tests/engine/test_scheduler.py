"""Several requests at once, on real models. Every reply is checked against one prefill of it."""

import random
from concurrent.futures import Future

import pytest
from server.scripted import PATIENCE, running
from support.golden import golden
from support.placement import load_with, random_ids
from support.serving import RECURRENT, WINDOWED, Asker, ids, serving, together, watch_passes

from headrace.config import OffloadConfig
from headrace.engine import scheduler
from headrace.engine.async_engine import AsyncEngine
from headrace.engine.output import OutputProcessor, RequestState
from headrace.engine.request import Finished, PrefillProgress, Request, Token
from headrace.errors import ModelError
from headrace.kernels.task_queue import TIMED_OUT
from headrace.kv_cache.prefix_cache import PrefixCache
from headrace.layers.attention import kv_cache
from headrace.planner import footprint

both_kinds = pytest.mark.parametrize("name", [RECURRENT, WINDOWED])


@pytest.fixture(autouse=True)
def scarce(monkeypatch):
    """Window caches of 128, as few recurrent states as a large model gets, and a step after every layer."""
    monkeypatch.setattr(kv_cache, "WINDOW_SLACK", 20)
    monkeypatch.setattr(footprint, "STATES_BYTES", 0)
    monkeypatch.setattr(scheduler, "PREFILL_SLICE", 0)


@both_kinds
def test_waiting_prompts_share_a_pass_and_their_replies_each_step(name, device):
    lengths = [140, 1, 7, 33, 90, 2, 50, 20]
    with serving(name, device, slots=8) as async_engine:
        passes = watch_passes(async_engine)
        with together(async_engine):
            askers = [Asker(async_engine, ids(length, length), 2 + length % 2) for length in lengths]
        for asker in askers:
            asker.checked()
    assert passes == [lengths, [1] * 8, [1] * 3]


@both_kinds
def test_a_reply_goes_on_between_the_layers_of_a_prompt(name, device):
    log = []
    with serving(name, device, slots=2) as async_engine:
        async_engine.engine.runner.graphs._by_shape.clear()  # a GPU would replay the prompt in one go
        passes = watch_passes(async_engine)
        with together(async_engine):  # the prompt waits for its slot, so the reply has begun
            reply, brief = (Asker(async_engine, ids(9, n), 10 - 9 * n, log=log, slot=n) for n in (0, 1))
            prompt = Asker(async_engine, ids(200, 2), log=log, slot=1)
        for asker in (reply, brief, prompt):
            asker.checked()
        layers = len(async_engine.engine.model.layers)
    reports = [
        at for at, (asker, event) in enumerate(log) if asker is prompt and isinstance(event, PrefillProgress)
    ]
    between = [event for asker, event in log[reports[1] : reports[-1]] if asker is reply]
    assert [type(event) for event in between] == [Token] * (layers - 1)
    assert passes.count([200]) == 1


@pytest.mark.parametrize("ram", [0, None], ids=["recomputed", "from RAM"])
def test_replies_that_outgrow_the_context_are_preempted(device, ram):
    with serving(RECURRENT, device, context=96, slots=3, ram=ram) as async_engine:
        passes = watch_passes(async_engine)
        with together(async_engine):
            askers = [Asker(async_engine, ids(25, seed), 20) for seed in range(3)]
        assert [asker.checked().reason for asker in askers] == ["max_tokens"] * 3
    assert passes[:2] == [[25] * 3, [1] * 3]
    assert any(max(lengths) > 25 for lengths in passes) == (ram == 0)


def test_the_least_memory_that_loads_serves_the_whole_context(device):
    async_engine = AsyncEngine()
    with running(async_engine, lambda: load_with(golden(RECURRENT).path, device, 0, 256, slots=2)):
        passes = watch_passes(async_engine)
        askers = Asker(async_engine, ids(40, 0)), Asker(async_engine, ids(253, 1))
        assert [asker.checked().reason for asker in askers] == ["max_tokens", "context"]
        assert max(map(sum, passes)) <= async_engine.engine.plan.longest_pass < 253


@both_kinds
def test_a_mixed_load_with_cancellations_in_a_small_context(name, device, tmp_path):
    draw, histories = random.Random(7), [ids(100, 0)]
    with serving(name, device, context=448, slots=3, ram=200_000, folder=tmp_path) as async_engine:
        for turn in range(4):
            askers = []
            for client in range(4):
                old = draw.choice(histories[-6:])
                kept = draw.choice([len(old), len(old), len(old) - 5, draw.randrange(len(old))])
                prompt = old[: min(kept, 180)] + ids(draw.choice([1, 10, 60]), 10 * turn + client + 1)
                askers.append(Asker(async_engine, prompt, draw.randint(1, 6)))
            cancelled = askers.pop(draw.randrange(4))
            cancelled.events.get(timeout=PATIENCE)
            async_engine.cancel(cancelled.state)
            for asker in askers:
                asker.checked()
                histories.append(asker.history)
        assert async_engine.scheduler.totals.cached > 100


class Stepper:
    """A server's scheduler, which the test steps on its own thread."""

    def __init__(self, engine):
        self._engine = engine
        self.scheduler = engine.serving(PrefixCache(engine.kv_cache, engine.slots, 0, None))

    def add(self, prompt, tokens):
        """The request's state, and the list that gets its events."""
        request, events = Request(prompt, tokens, ignore_eos=True), []
        output = OutputProcessor(request, list(prompt), self._engine.tokenizer, self._engine.context)
        self.scheduler.add(state := RequestState(output, events.append))
        return state, events

    def until(self, condition):
        for _ in range(100):
            if condition():
                return
            self.scheduler.step()
        pytest.fail("the scheduler makes no progress")


def test_a_step_that_times_out_between_the_layers_of_a_prefill_is_run_again(heavy_gguf, device):
    offload = OffloadConfig(cpu_share=1, threads=1)
    with load_with(heavy_gguf, device, 0.5, offload=offload, slots=2) as engine:
        stepper = Stepper(engine)
        reply, events = stepper.add([1, 2, 3], 6)
        stepper.until(lambda: reply.output.generated)
        prompt, _ = stepper.add(random_ids(345), 1)  # long enough to prefetch
        stepper.until(lambda: prompt.progress and prompt.progress.done)
        engine.runner.workers.experts.queue.counters[TIMED_OUT] = 1
        stepper.until(lambda: reply.isolated)
        stepper.until(lambda: not stepper.scheduler.busy)
    assert isinstance(events[-1], Finished) and events[-1].generated == 6


def test_cancelling_a_prefill_whose_prefetch_has_failed_hurts_no_other_request(heavy_gguf, device):
    with load_with(heavy_gguf, device, 0.5) as engine:
        stepper, transfers = Stepper(engine), engine.runner.streamer.transfers
        (prompt, _), (_, events) = stepper.add(random_ids(345), 1), stepper.add([1, 2, 3], 2)
        stepper.until(lambda: stepper.scheduler.in_pass)
        transfers.wait(transfers.latest)
        transfers.latest = Future()
        transfers.latest.set_exception(ModelError("the disk is gone"))
        prompt.cancelled = True
        stepper.until(lambda: not stepper.scheduler.busy)
    assert isinstance(events[-1], Finished)
