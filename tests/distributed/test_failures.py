"""A worker's process is killed, stopped and delayed in the middle of a request."""

import signal
import socket
import threading
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch
from server.scripted import running
from support.gguf_edit import planned, rewrite, values_of
from support.golden import golden
from support.serving import Asker, ids
from support.workers import wait_for, worker_process, worker_thread

import headrace
from headrace.config import Address
from headrace.distributed import connection, link, protocol, worker
from headrace.distributed.protocol import Kind
from headrace.engine.async_engine import AsyncEngine, UnavailableError
from headrace.errors import WorkerError
from headrace.offload.cpu_workers import CpuTimeoutError
from headrace.server.errors import error_details

WORK = (Kind.LAYERS, Kind.EXPERTS)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(link, "TIMEOUT", 2.5)
    monkeypatch.setattr(connection, "PING_SECONDS", 0.1)


@pytest.fixture(scope="module")
def model():
    return golden("qwen35moe")


@contextmanager
def split_server(model, address, mode):
    options = {"rpc": address, "split_mode": mode, "tensor_split": "1,1", "spec_type": "none"}
    with running(
        server := AsyncEngine(), lambda: headrace.load(model.path, device="cpu", context=512, **options)
    ):
        own = server.engine.runner._stages[0]
        server.connection = getattr(own, "stage", own).connection
        yield server


def in_mid_request(server, act):
    """Does it just before the worker's third piece of work from now."""
    request, calls = server.connection.request, []

    def spy(kind, *arrays):
        calls.extend([kind] * (kind in WORK))
        if len(calls) == 3:
            server.connection.request = request
            act()
        return request(kind, *arrays)

    server.connection.request = spy


def delay(process):
    process.send_signal(signal.SIGSTOP)
    threading.Timer(0.5, process.send_signal, [signal.SIGCONT]).start()


def test_a_worker_with_layers(model, tmp_path):
    def assert_fails(server, reason):
        *_, failure = Asker(server, model.prompt[:30], tokens=9).wait()
        assert isinstance(failure, WorkerError) and f"{process.address} {reason}" in str(failure)
        assert error_details(failure)["code"] == 503
        with pytest.raises(UnavailableError, match="a worker"):
            server.check_health()

    def assert_is_back(server):
        wait_for(lambda: server.connection.link)
        server.check_health()
        turn = Asker(server, [*turns[-1].history, 5])
        assert turn.checked().cached == 0  # the worker may have lost its part
        turns.append(Asker(server, [*turn.history, 5]))
        assert turns[-1].checked().cached > 0

    with (
        worker_process(model.path, tmp_path) as process,
        split_server(model, process.address, "layer") as server,
    ):
        in_mid_request(server, lambda: delay(process))
        (turns := [Asker(server, model.prompt[30:60], tokens=9)])[0].checked()
        assert server.connection.losses == 0

        in_mid_request(server, lambda: process.send_signal(signal.SIGSTOP))
        assert_fails(server, "has stopped answering")
        assert_fails(server, "")
        process.send_signal(signal.SIGCONT)
        assert_is_back(server)

        in_mid_request(server, process.kill)
        assert_fails(server, "")
        with worker_process(model.path, tmp_path, Address.parse(process.address).port):
            assert_is_back(server)


def test_a_worker_with_experts(model, tmp_path):
    with (
        worker_process(model.path, tmp_path) as process,
        split_server(model, process.address, "expert") as server,
    ):
        stage = server.engine.runner._stages[0].stage
        for losses, act in enumerate([lambda: process.send_signal(signal.SIGSTOP), process.kill], 1):
            wait_for(lambda: stage.has_answered_since(server.engine.runner._failed_at))
            in_mid_request(server, act)
            Asker(server, model.prompt[: 30 * losses], tokens=9).checked()
            assert server.connection.losses == losses
            server.check_health()
            process.send_signal(signal.SIGCONT)


def fail_once(monkeypatch, method, error):
    """On any worker of this process."""
    work, left = getattr(worker.Worker, method), [error]

    def failing(*arguments):
        if left:
            raise left.pop()
        return work(*arguments)

    monkeypatch.setattr(worker.Worker, method, failing)


def test_two_workers_with_experts_may_be_lost_together(model, monkeypatch):
    monkeypatch.setattr(connection, "PING_SECONDS", 0.5)
    with headrace.load(model.path, device="cpu", context=512) as alone:
        right = alone.logits(model.prompt[:20])
    with worker_thread(model.path) as first, worker_thread(model.path) as second:
        options = {"rpc": [first, second], "split_mode": "expert", "tensor_split": "1,1,1"}
        with headrace.load(model.path, device="cpu", context=512, **options) as engine:
            stages = [own.stage for own in engine.runner._stages]
            for own in stages:  # each finds out only when it next sends
                own.connection.link.send = Mock(side_effect=WorkerError("has closed its connection"))
            assert torch.equal(engine.logits(model.prompt[:20]), right)
            wait_for(lambda: all(own.connection.losses and own.connection.link for own in stages))


def test_a_request_fails_even_if_the_worker_is_back_before_its_next_pass(model):
    """Or its sequence would begin again, beside what its earlier passes gave."""
    with worker_thread(model.path) as address, split_server(model, address, "layer") as server:
        talker = Asker(server, model.prompt[:20], tokens=400)
        talker.events.get(timeout=60)
        server.schedule(lambda _: setattr(server.connection, "losses", 1)).result()
        assert f"{address} was lost" in str(talker.wait()[-1])

        Asker(server, model.prompt[:20]).checked()
        state = server.schedule(lambda own: own.cache.copy(own.latest[0])).result()
        server.connection.losses = 2
        assert len(server.schedule(lambda own: own.cache.adopt(state, None)).result().tokens) >= 20


def test_a_worker_runs_a_pass_again_that_its_cpu_was_too_slow_for(model, monkeypatch):
    with worker_thread(model.path) as address, split_server(model, address, "layer") as server:
        fail_once(monkeypatch, "_layers", CpuTimeoutError())
        Asker(server, model.prompt[:20]).checked()
        assert server.connection.losses == 0


def test_a_session_computes_its_tokens_again(model, monkeypatch):
    options = {"device": "cpu", "context": 512, "split_mode": "layer", "tensor_split": "1,1"}
    with worker_thread(model.path) as address, headrace.load(model.path, rpc=address, **options) as engine:
        own, right = engine.runner._stages[0].connection, engine.logits(model.prompt[:21])[-1]
        (session := engine.session()).prefill(model.prompt[:20])
        fail_once(monkeypatch, "_layers", MemoryError("out of memory"))
        with pytest.raises(WorkerError, match="has failed: out of memory"):
            session.prefill(model.prompt[20:21])
        wait_for(lambda: own.link)
        with pytest.raises(WorkerError, match="was lost"):
            session.host_state()
        assert torch.allclose(session.prefill(model.prompt[20:21]), right, atol=1e-5)


def test_a_long_layer_is_waited_for_and_a_hung_one_is_not(model, monkeypatch):
    monkeypatch.setattr(link, "TIMEOUT", 1)
    monkeypatch.setattr(worker, "BUSY_SECONDS", 0.1)
    options = {"device": "cpu", "context": 512, "split_mode": "layer", "tensor_split": "1,1"}
    layers, released = worker.Worker._layers, threading.Event()
    with worker_thread(model.path) as address, headrace.load(model.path, rpc=address, **options) as engine:
        monkeypatch.setattr(worker.Worker, "_layers", lambda *own: released.wait(1.5) or layers(*own))
        engine.logits(ids(3, 1))
        monkeypatch.setattr(worker, "LAYER_SECONDS", 0)
        monkeypatch.setattr(worker.Worker, "_layers", lambda *own: released.wait() and layers(*own))
        with pytest.raises(WorkerError, match="has stopped answering"):
            engine.logits(ids(3, 1))
        released.set()
        wait_for(lambda: engine.runner._stages[0].connection.link)


def test_an_idle_link_outlasts_the_workers_patience(model, monkeypatch):
    monkeypatch.setattr(link, "PATIENCE", 1)
    with worker_thread(model.path) as address, split_server(model, address, "layer") as server:
        sent = (own := server.connection.link).messages
        wait_for(lambda: own.messages > sent + 15)
        assert server.connection.link is own


def test_another_model_or_version_is_refused_before_any_work(model, tmp_path, monkeypatch):
    name, values = "blk.1.ffn_down_exps.weight", values_of(model.path)
    tuned = rewrite(model.path, tmp_path / "tuned.gguf", add=[planned(name, values[name] * 1.01)])
    with worker_thread(model.path) as address:
        with pytest.raises(WorkerError, match=f"{address} has another model"):
            headrace.load(tuned, device="cpu", rpc=address)
        with (
            monkeypatch.context() as patch,
            pytest.raises(WorkerError, match=r"runs Headrace .* this is 9\.9"),
        ):
            patch.setattr(protocol, "VERSION", "9.9")
            headrace.load(model.path, device="cpu", rpc=address)
        headrace.load(model.path, device="cpu", rpc=address).close()


def test_a_worker_that_is_not_there_is_named(model, monkeypatch):
    monkeypatch.setattr(connection, "START_SECONDS", 0.3)
    with socket.socket() as unused, pytest.raises(WorkerError, match=r"127\.0\.0\.1:\d+ cannot be reached"):
        unused.bind(("127.0.0.1", 0))
        headrace.load(model.path, device="cpu", rpc=f"127.0.0.1:{unused.getsockname()[1]}")
