from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
from server.scripted import PATIENCE, ScriptedEngine, running, wait_until
from support.serving import Client, together

from headrace.engine.async_engine import AsyncEngine, UnavailableError
from headrace.engine.request import PrefillProgress
from headrace.errors import HeadraceError, ModelError


@pytest.fixture
def async_engine():
    async_engine = AsyncEngine(queue_limit=2)
    with running(async_engine, lambda: nullcontext(ScriptedEngine())):
        yield async_engine


@pytest.fixture
def three_slots():
    async_engine = AsyncEngine()
    with running(async_engine, lambda: nullcontext(ScriptedEngine(context=256, slots=3))):
        yield async_engine


def stall(async_engine):
    client = Client(async_engine, "~>")
    assert async_engine.engine.stalled.wait(PATIENCE)
    return client


def prefilled(engine):
    return [text for texts in engine.passes for text in texts if len(text) > 1]


def test_requests_are_answered_in_order_and_a_cancelled_one_frees_its_place(async_engine):
    first, second, third = stall(async_engine), Client(async_engine, "2>"), Client(async_engine, "3>")
    with pytest.raises(UnavailableError, match="2 requests are waiting"):
        Client(async_engine, "4>")
    async_engine.cancel(second.state)
    fifth = Client(async_engine, "5>")
    async_engine.engine.release.set()
    assert [client.text() for client in (first, third, fifth)] == ["Hello"] * 3
    assert prefilled(async_engine.engine) == ["~>", "3>", "5>"]
    assert second.events.empty()


def test_cancelling_ends_a_prefill_between_layers(async_engine):
    first, second = stall(async_engine), Client(async_engine, "2>")
    async_engine.cancel(first.state)
    assert second.text() == "Hello"
    assert prefilled(async_engine.engine) == ["2>"]


@pytest.mark.parametrize("pause", [False, True], ids=["at once", "after a pause"])
def test_a_prompt_that_is_sent_again_after_a_timeout_goes_on_from_what_was_read(async_engine, pause):
    first = Client(async_engine, "~abcdef>")
    assert async_engine.engine.stalled.wait(PATIENCE)
    async_engine.cancel(first.state)
    if pause:
        async_engine.engine.release.set()
        wait_until(lambda: not async_engine.scheduler.busy)
    again = Client(async_engine, "~abcdef>")
    async_engine.engine.release.set()
    assert again.wait()[-1].cached == len("~abcdef")
    assert prefilled(async_engine.engine) == ["~abcdef>"]


def test_progress_counts_from_what_is_cached(async_engine):
    Client(async_engine, "abc>").wait()
    events = Client(async_engine, "abcdefghij>").wait()
    progress = [
        (event.total, event.cached, event.done) for event in events if isinstance(event, PrefillProgress)
    ]
    assert progress == [(11, 3, done) for done in (3, 5, 7, 9, 11)]


@pytest.mark.parametrize(("prompt", "kind"), [("!>", HeadraceError), ("^>", ZeroDivisionError)])
def test_a_failed_request_does_not_hurt_the_next(async_engine, prompt, kind):
    assert isinstance(Client(async_engine, prompt).wait()[-1], kind)
    assert Client(async_engine, "2>").text() == "Hello"


@pytest.mark.parametrize("cancelled", ["~ab>", "2>"])
def test_of_two_that_share_a_pass_only_the_one_that_is_cancelled_ends(three_slots, cancelled):
    with together(three_slots):
        clients = {prompt: Client(three_slots, prompt) for prompt in ("~ab>", "2>")}
    assert three_slots.engine.stalled.wait(PATIENCE)
    three_slots.cancel(clients.pop(cancelled).state)
    wait_until(lambda: None in three_slots.scheduler.slots[:2])  # while the pass is still stalled
    three_slots.engine.release.set()
    assert [client.text() for client in clients.values()] == ["Hello"]
    assert prefilled(three_slots.engine) == list(clients)


def test_a_prompt_that_fails_a_shared_pass_fails_alone(three_slots):
    with together(three_slots):
        first, bad, last = (Client(three_slots, prompt) for prompt in ("1>", "!>", "3>"))
    assert isinstance(bad.wait()[-1], HeadraceError)
    assert first.text() == last.text() == "Hello"


def test_a_request_for_a_busy_slot_holds_up_no_other(three_slots):
    with together(three_slots):
        clients = (
            Client(three_slots, "1>", slot=1),
            Client(three_slots, "2>", slot=1),
            Client(three_slots, "3>"),
        )
    assert [client.wait()[0].slot for client in clients] == [1, 1, 0]
    assert prefilled(three_slots.engine) == ["1>", "3>", "2>"]
    with pytest.raises(HeadraceError, match="no slot 3"):
        Client(three_slots, "4>", slot=3)


def test_stopping_fails_what_is_unfinished(async_engine):
    clients = [stall(async_engine), Client(async_engine, "2>")]
    async_engine.stop()
    assert all(isinstance(client.wait()[-1], UnavailableError) for client in clients)
    with pytest.raises(UnavailableError, match="stopping"):
        Client(async_engine, "3>")


def test_a_cancelled_call_is_not_made(async_engine):
    first, call = stall(async_engine), Mock()
    assert async_engine.schedule(call, 0).cancel()
    async_engine.engine.release.set()
    first.wait()
    assert async_engine.schedule(lambda scheduler: scheduler.slots[0], 0).result() is None
    call.assert_not_called()


def test_a_failure_to_tidy_does_not_stop_the_engine(async_engine, caplog):
    async_engine.scheduler.cache.tidy = Mock(side_effect=MemoryError("no room"))
    Client(async_engine, "1>").wait()
    wait_until(lambda: "not tidied: no room" in caplog.text)
    assert Client(async_engine, "2>").text() == "Hello"


def test_an_interrupt_ends_the_pass_under_way_before_the_engine_closes():
    async_engine, engine, in_pass = AsyncEngine(), ScriptedEngine(), []

    @contextmanager
    def load():
        try:
            yield engine
        finally:
            in_pass.append(async_engine.scheduler.in_pass)

    def take_work(scheduler):
        if scheduler.in_pass:
            raise KeyboardInterrupt
        Client(async_engine, "~>")
        AsyncEngine._take_work(async_engine, scheduler)

    async_engine._take_work = take_work
    with pytest.raises(KeyboardInterrupt):
        async_engine.run(load)
    assert in_pass == [False]


def test_a_failed_load_is_raised():
    def load():
        raise ModelError("damaged")

    with pytest.raises(ModelError, match="damaged"):
        AsyncEngine().run(load)
