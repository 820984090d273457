import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import torch
from support.golden import golden
from support.workers import wait_for, worker_thread

from headrace.config import Address, ModelConfig
from headrace.distributed import link
from headrace.distributed.connection import Connection
from headrace.distributed.protocol import Identity, Kind, integers, numbers, to_json
from headrace.distributed.stage import Assignment
from headrace.errors import WorkerError
from headrace.formats.gguf import GgufFile
from headrace.planner.split import Share


@pytest.fixture
def pair():
    listener = link.Listener(Address("127.0.0.1", 0))
    with ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(wait_for, listener.accept)
        with closing(link.connect(listener.address)) as server, closing(accepted.result()) as worker:
            yield server, worker, pool


def test_arrays_cross_whole_in_several_frames(pair):
    server, worker, pool = pair
    arrays = [
        torch.randn(700, 1001),
        torch.zeros(0, 3, dtype=torch.int64),
        torch.arange(6).byte().view(2, 3).T,
    ]
    sent, (kind, received) = pool.submit(server.send, 7, *arrays), worker.receive(1 << 22)
    sent.result()
    assert kind == 7 and all(torch.equal(*both) for both in zip(arrays, received, strict=True))


def test_a_message_over_the_limit_is_refused_by_its_header(pair):
    server, worker, _ = pair
    server.send(1, torch.zeros(100, 100))
    with pytest.raises(WorkerError, match=r"39\.07KiB, where 1KiB is the most"):
        worker.receive(1024)


@pytest.mark.parametrize(
    "header", [[1, 9], [1, -1], [1, 1, 5, 1, 1], [1, 1, 0, -1, -1], [1, 1, 0, 0, 1 << 62]]
)
def test_a_malformed_header_is_refused(header):
    with pytest.raises(WorkerError, match="malformed"):
        link._checked_size(header + [0] * 30, 1024)


def test_nothing_listens_beyond_the_address_that_was_named(pair):
    sockets = [own for own in psutil.Process().net_connections() if own.status == psutil.CONN_LISTEN]
    assert sockets and {(own.family, own.laddr.ip) for own in sockets} == {(socket.AF_INET, "127.0.0.1")}


def test_a_worker_refuses_what_lies_outside_its_memory(monkeypatch):
    monkeypatch.setattr("headrace.distributed.connection.PING_SECONDS", 0.02)
    model, assignment = golden("qwen35moe").path, Assignment.of(Share((1,)), ModelConfig(64))
    x, states, tokens = torch.zeros(1, 96), integers([(0, 0, 0), (0, 1, 1)], 3), numbers(5)
    with GgufFile(model) as file, worker_thread(model) as address:
        own = Connection(Address.parse(address), Identity.of(file))
        for problem, *request in [
            ("outside the KV cache", Kind.READ_KV, numbers(0, 65)),
            ("outside the KV cache", Kind.COPY_KV, numbers(0, -3, 2)),
            ("outside the KV cache", Kind.LAYERS, numbers(0), x, numbers(64, 0, 0, 1, 0), states, tokens),
            (
                "outside the vocabulary",
                Kind.LAYERS,
                numbers(0),
                x,
                numbers(0, 0, 0, 1, 0),
                states,
                numbers(999),
            ),
            ("malformed Assignment", Kind.PLAN, to_json("a pickle")),
            ("no request", Kind.DONE, numbers(0)),
        ]:
            wait_for(lambda: own.link)
            own.call(Kind.PLAN, to_json(assignment))
            own.call(Kind.START)
            own.call(Kind.REARRANGE, numbers(64), integers([], 3))
            with pytest.raises(WorkerError, match=problem):
                own.call(*request)
        wait_for(lambda: own.link)
        own.close()
