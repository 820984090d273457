from contextlib import nullcontext
from queue import SimpleQueue

import pytest
from server.scripted import PATIENCE, ScriptedEngine, running

from headrace.engine.request import Finished, Reading, Request, Token
from headrace.engine.scheduler import Scheduler, UnavailableError
from headrace.errors import HeadraceError, ModelError


@pytest.fixture
def scheduler():
    scheduler = Scheduler(queue_limit=2)
    with running(scheduler, lambda: nullcontext(ScriptedEngine())):
        yield scheduler


class Client:
    def __init__(self, scheduler, prompt):
        self.events = SimpleQueue()
        self.job = scheduler.submit(Request(scheduler.engine.tokenizer.encode(prompt)), self.events.put)

    def wait(self):
        events = [self.events.get(timeout=PATIENCE)]
        while not isinstance(events[-1], Finished | Exception):
            events.append(self.events.get(timeout=PATIENCE))
        return events

    def text(self):
        return "".join(event.text for event in self.wait() if isinstance(event, Token))


def stall(scheduler):
    client = Client(scheduler, "~>")
    assert scheduler.engine.stalled.wait(PATIENCE)
    return client


def prompts_read(engine):
    return [engine.tokenizer.decode(ids) for ids in engine.passes if len(ids) > 1]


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


def test_stopping_fails_what_is_unfinished(scheduler):
    clients = [stall(scheduler), Client(scheduler, "2>")]
    scheduler.stop()
    assert all(isinstance(client.wait()[-1], UnavailableError) for client in clients)
    with pytest.raises(UnavailableError, match="stopping"):
        Client(scheduler, "3>")


def test_a_failed_load_is_raised():
    def load():
        raise ModelError("damaged")

    with pytest.raises(ModelError, match="damaged"):
        Scheduler().run(load)
