from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from server.scripted import PATIENCE, ScriptedEngine, running, wait_until
from support.serving import Client, together

from headrace.engine.async_engine import Scheduler, UnavailableError
from headrace.engine.request import Reading
from headrace.errors import HeadraceError, ModelError


@pytest.fixture
def scheduler():
    scheduler = Scheduler(queue_limit=2)
    with running(scheduler, lambda: nullcontext(ScriptedEngine())):
        yield scheduler


@pytest.fixture
def slotted():
    scheduler = Scheduler()
    with running(scheduler, lambda: nullcontext(ScriptedEngine(context=256, slots=3))):
        yield scheduler


def stall(scheduler):
    client = Client(scheduler, "~>")
    assert scheduler.engine.stalled.wait(PATIENCE)
    return client


def prompts_read(engine):
    return [text for texts in engine.passes for text in texts if len(text) > 1]


def test_requests_are_answered_in_order_and_a_cancelled_one_frees_its_place(scheduler):
    first, second, third = stall(scheduler), Client(scheduler, "2>"), Client(scheduler, "3>")
    with pytest.raises(UnavailableError, match="2 requests are waiting"):
        Client(scheduler, "4>")
    scheduler.cancel(second.job)
    fifth = Client(scheduler, "5>")
    scheduler.engine.release.set()
    assert [client.text() for client in (first, third, fifth)] == ["Hello"] * 3
    assert prompts_read(scheduler.engine) == ["~>", "3>", "5>"]
    assert second.events.empty()


def test_cancelling_ends_a_prefill_between_layers(scheduler):
    first, second = stall(scheduler), Client(scheduler, "2>")
    scheduler.cancel(first.job)
    assert second.text() == "Hello"
    assert prompts_read(scheduler.engine) == ["2>"]


def test_progress_counts_from_what_is_cached(scheduler):
    Client(scheduler, "abc>").wait()
    events = Client(scheduler, "abcdefghij>").wait()
    readings = [(event.total, event.cached, event.done) for event in events if isinstance(event, Reading)]
    assert readings == [(11, 3, done) for done in (3, 5, 7, 9, 11)]


@pytest.mark.parametrize(("prompt", "kind"), [("!>", HeadraceError), ("^>", ZeroDivisionError)])
def test_a_failed_request_does_not_hurt_the_next(scheduler, prompt, kind):
    assert isinstance(Client(scheduler, prompt).wait()[-1], kind)
    assert Client(scheduler, "2>").text() == "Hello"


@pytest.mark.parametrize("leaver", ["~ab>", "2>"])
def test_of_two_that_share_a_pass_only_the_one_that_leaves_ends(slotted, leaver):
    with together(slotted):
        clients = {prompt: Client(slotted, prompt) for prompt in ("~ab>", "2>")}
    assert slotted.engine.stalled.wait(PATIENCE)
    slotted.cancel(clients.pop(leaver).job)
    wait_until(lambda: None in slotted.slots.jobs[:2])  # while the pass is still stalled
    slotted.engine.release.set()
    assert [client.text() for client in clients.values()] == ["Hello"]
    assert prompts_read(slotted.engine) == list(clients)


def test_a_prompt_that_fails_a_shared_pass_fails_alone(slotted):
    with together(slotted):
        first, bad, last = (Client(slotted, prompt) for prompt in ("1>", "!>", "3>"))
    assert isinstance(bad.wait()[-1], HeadraceError)
    assert first.text() == last.text() == "Hello"


def test_a_request_for_a_busy_slot_holds_up_no_other(slotted):
    with together(slotted):
        clients = Client(slotted, "1>", slot=1), Client(slotted, "2>", slot=1), Client(slotted, "3>")
    assert [client.wait()[0].slot for client in clients] == [1, 1, 0]
    assert prompts_read(slotted.engine) == ["3>", "1>", "2>"]
    with pytest.raises(HeadraceError, match="no slot 3"):
        Client(slotted, "4>", slot=3)


def test_stopping_fails_what_is_unfinished(scheduler):
    clients = [stall(scheduler), Client(scheduler, "2>")]
    scheduler.stop()
    assert all(isinstance(client.wait()[-1], UnavailableError) for client in clients)
    with pytest.raises(UnavailableError, match="stopping"):
        Client(scheduler, "3>")


def test_a_cancelled_errand_is_not_run(scheduler):
    first, errand = stall(scheduler), Mock()
    assert scheduler.schedule(errand, 0).cancel()
    scheduler.engine.release.set()
    first.wait()
    assert scheduler.call(lambda slots: slots.jobs[0], 0) is None
    errand.assert_not_called()


def test_a_failure_to_tidy_does_not_stop_the_engine(scheduler, caplog):
    scheduler.slots.cache.tidy = Mock(side_effect=MemoryError("no room"))
    Client(scheduler, "1>").wait()
    wait_until(lambda: "not tidied: no room" in caplog.text)
    assert Client(scheduler, "2>").text() == "Hello"


def test_a_failed_load_is_raised():
    def load():
        raise ModelError("damaged")

    with pytest.raises(ModelError, match="damaged"):
        Scheduler().run(load)
