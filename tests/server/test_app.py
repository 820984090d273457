"""The server's health, and clients that are idle, slow or too many."""

import errno
import os
import shutil
import socket
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import Mock

import httpx
import pytest
import torch
from server.scripted import PATIENCE, ScriptedEngine, running, wait_until
from support.serving import serving

from headrace import limits
from headrace.engine import async_engine as scheduling
from headrace.engine.async_engine import AsyncEngine
from headrace.server import connections
from headrace.server.app import listening


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(scheduling, "WATCH_SECONDS", 0.01)
    monkeypatch.setattr(connections, "POLL_SECONDS", 0.01)


@contextmanager
def client_of(async_engine):
    with (
        listening(async_engine, "127.0.0.1", 0) as url,
        httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client,
    ):
        yield client


@pytest.fixture
def async_engine():
    async_engine = AsyncEngine()
    with running(async_engine, lambda: nullcontext(ScriptedEngine())):
        yield async_engine


def connect(client):
    return socket.create_connection((client.base_url.host, client.base_url.port), PATIENCE)


def test_health_fails_once_the_models_file_is_changed(tiny_gguf, tmp_path):
    model = shutil.copy(tiny_gguf, tmp_path / "model.gguf")
    with serving(model, context=64) as async_engine, client_of(async_engine) as client:
        assert client.get("/health").status_code == 200
        os.truncate(model, 100)
        wait_until(lambda: client.get("/health").status_code == 503)
        assert "the model's file was changed" in client.get("/v1/health").text


def test_health_fails_after_a_sticky_cuda_error_but_not_after_any_failure(async_engine, monkeypatch):
    def health_after_a_failure():
        assert client.post("/completion", json={"prompt": "^>"}).status_code == 500
        return client.get("/health")

    with client_of(async_engine) as client:
        assert health_after_a_failure().status_code == 200
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "synchronize", Mock(side_effect=RuntimeError("illegal address")))
        reply = health_after_a_failure()
        assert reply.status_code == 503 and "the GPU has failed" in reply.text


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_health_fails_once_the_engines_thread_has_died(async_engine):
    async_engine.scheduler.step = Mock(side_effect=RuntimeError("a bug"))
    with client_of(async_engine) as client:
        assert client.post("/completion", json={"prompt": "1>"}).status_code == 503
        assert client.get("/health").status_code == 503


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET /health HT", b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"],
    ids=["nothing", "part of the headers", "part of the body"],
)
def test_a_client_that_stalls_is_dropped_but_one_that_waits_is_not(async_engine, monkeypatch, sent):
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.3)
    with client_of(async_engine) as client, connect(client) as waiting:
        waiting.sendall(
            b'POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: 15\r\n\r\n{"prompt":"~>"}'
        )
        assert async_engine.engine.stalled.wait(PATIENCE)
        with connect(client) as stalled:
            stalled.sendall(sent)
            assert stalled.recv(1) == b""
        async_engine.engine.release.set()
        assert waiting.recv(12) == b"HTTP/1.1 200"


def test_idle_connections_are_evicted_with_one_warning(async_engine, monkeypatch, caplog):
    monkeypatch.setattr(limits, "CONNECTIONS", 4)
    monkeypatch.setattr(connections, "CROWDED_SECONDS", 0.2)
    with client_of(async_engine) as client, ExitStack() as stack:
        idle = [stack.enter_context(connect(client)) for _ in range(9)]
        assert client.get("/health").status_code == 200
        assert idle[0].recv(1) == b""
    assert caplog.text.count("New connections have to wait") == 1


def test_running_out_of_descriptors_is_one_line_of_log(async_engine, monkeypatch, caplog):
    def accept(listener):
        if failures:
            raise failures.pop()
        return plain_accept(listener)

    plain_accept, failures = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files")] * 5
    monkeypatch.setattr(socket.socket, "accept", accept)
    with client_of(async_engine) as client:
        assert client.get("/health").status_code == 200
    (record,) = (record for record in caplog.records if record.levelname in ("WARNING", "ERROR"))
    assert record.getMessage().endswith("Too many open files")
