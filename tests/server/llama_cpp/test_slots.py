"""`serve --slot-save-path`, beside a llama-server with the same folder."""

import os
import select
import shutil
import socket
import threading
from contextlib import ExitStack

import pytest
from server.scripted import wait_until
from support.gguf_edit import planned, rewrite, values_of
from support.golden import golden
from support.handoff import PATIENCE, decode_server, headrace_server, subject
from support.logits import error, tolerance
from support.serving import RECURRENT, WINDOWED, ids

from headrace.engine.async_engine import CacheLimits
from headrace.handoff.files import ORIGIN_ATTRIBUTE
from headrace.limits import WAITING_REQUESTS


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slots")
    model, prompt = subject("qwen35moe", None, folder)
    with decode_server(model, folder) as theirs:
        theirs.complete(prompt[:-1])
        theirs.slot("save", "theirs")
        with headrace_server(model, slots=2, slot_save_path=folder, slot_like=folder / "theirs") as ours:
            yield ours, theirs, prompt, folder


def test_each_server_restores_what_the_other_saved(both):
    ours, theirs, prompt, folder = both
    _, right = theirs.scores(prompt, cache_prompt=False)
    ours.complete(prompt[:-1], id_slot=1, logit_bias=None)
    saved = ours.slot("save", "ours", id=1)
    assert (saved["n_saved"], saved["n_written"]) == (149, (folder / "ours").stat().st_size)
    assert theirs.slot("restore", "ours")["n_restored"] == 149
    assert [ours.slot("erase", id=1)["n_erased"] for _ in range(2)] == [149, 0]
    assert ours.slot("restore", "theirs")["n_restored"] == 149
    for reused, scores in (theirs.scores(prompt), ours.scores(prompt, logit_bias=None)):
        assert reused == 149
        assert error(scores, right) < 2**0.5 * tolerance("cpu")


def test_an_empty_slot_goes_both_ways(both):
    ours, theirs, *_ = both
    for source, target in ((ours, theirs), (theirs, ours)):
        source.slot("erase")
        assert source.slot("save", "empty")["n_saved"] == 0
        assert target.slot("restore", "empty")["n_restored"] == 0


@pytest.mark.parametrize(
    ("route", "name", "message"),
    [
        ("2?action=save", "a", "there is no slot '2'"),
        ("0?action=burn", "a", "save, restore or erase"),
        ("0?action=save", "../a", "not a plain file name"),
        ("0?action=restore", "absent", "No such file"),
        ("0?action=restore", "twin.gguf", "not a slot file"),
        ("0?action=save", "twin.gguf", "not a slot file"),
    ],
)
def test_a_mistake_is_refused(both, route, name, message):
    ours, *_, folder = both
    (folder / "twin.gguf").write_bytes(b"GGUF")
    reply = ours.client.post(f"/slots/{route}", json={"filename": name})
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]
    assert (folder / "twin.gguf").read_bytes() == b"GGUF"


def test_an_emptied_slot_does_not_replace_its_file(both):
    ours, _, prompt, folder = both
    ours.complete(prompt[:20], id_slot=0, logit_bias=None)
    size = ours.slot("save", "good")["n_written"]
    ours.slot("erase")
    reply = ours.client.post("/slots/0?action=save", json={"filename": "good"})
    assert reply.status_code == 400 and "the slot is empty" in reply.text
    assert (folder / "good").stat().st_size == size


def test_abandoned_saves_of_a_busy_slot_hold_up_nothing_and_are_dropped(both):
    ours, _, _, folder = both
    address, release = (ours.client.base_url.host, ours.client.base_url.port), threading.Event()
    save = b"POST /slots/0?action=save HTTP/1.1\r\nHost: localhost\r\nContent-Length: 19\r\n\r\n"
    ours.async_engine.schedule(lambda _: release.wait(PATIENCE))
    with ExitStack() as stack:
        clients = [
            stack.enter_context(socket.create_connection(address)) for _ in range(WAITING_REQUESTS + 2)
        ]
        for client in clients:
            client.sendall(save + b'{"filename":"left"}')
        (refused,), _, _ = select.select(clients, [], [], PATIENCE)
        assert refused.recv(12) == b"HTTP/1.1 503"
        assert ours.post("/tokenize", content="Hi")["tokens"]
    wait_until(lambda: not ours.async_engine._calls)
    assert ours.post("/tokenize", content="Hi")["tokens"]
    release.set()
    ours.slot("erase")
    assert not (folder / "left").exists()


# Restored state reaches other slots and the cache's folder only if this model provably wrote it.
TEXT, MORE = ids(100, 0), ids(100, 1)


def reused(server, prompt, **body):
    return server.complete(prompt, logit_bias=None, **body)["timings"]["cache_n"]


def save(model, folder):
    with headrace_server(model, slot_save_path=folder) as server:
        reused(server, TEXT)
        server.slot("save", "own")
    shutil.copyfile(folder / "own", folder / "untrusted")  # as llama-server's are


def test_a_file_of_this_model_joins_the_cache(tmp_path):
    save(model := golden(WINDOWED).path, tmp_path)
    if ORIGIN_ATTRIBUTE not in os.listxattr(tmp_path / "own"):
        pytest.skip("this file system has no extended attributes")
    with headrace_server(
        model, slots=2, limits=CacheLimits(folder=tmp_path), slot_save_path=tmp_path
    ) as server:
        data = (tmp_path / "own").read_bytes()
        server.slot("restore", "own")
        (tmp_path / "own").write_bytes(data + bytes(1))  # in place, so the attribute stays
        server.slot("restore", "own", id=1)
        assert [entry.imported is None for entry in server.async_engine.scheduler.latest] == [True, False]
        server.slot("erase", id=1)
        assert reused(server, TEXT + MORE[:9], id_slot=1) == 100
    assert len(list(tmp_path.glob("*.conversation"))) == 1


@pytest.mark.parametrize("ram", [0, None])
def test_untrusted_state_serves_only_its_slot_and_stays_off_the_disk(tmp_path, ram):
    save(model := golden(WINDOWED).path, tmp_path)
    limits = CacheLimits(ram, tmp_path)
    with headrace_server(model, 256, slots=2, limits=limits, slot_save_path=tmp_path) as server:
        server.slot("restore", "untrusted", id=1)
        assert reused(server, TEXT[:20], id_slot=0) == 0
        assert reused(server, TEXT[:90] + MORE[:9]) == 90  # it finds the slot
        assert reused(server, TEXT + MORE[:40]) == 100
        assert reused(server, TEXT + MORE[40:60]) == 100  # another question about the same text
        server.slot("save", "again", id=1)
        assert reused(server, TEXT[:50] + MORE[:9], id_slot=1) == 20  # it only shares a prefix
        reused(server, ids(250, 2))  # this evicts all others
    assert not os.listxattr(tmp_path / "again")
    with headrace_server(model, 256, limits=limits) as server:
        assert reused(server, TEXT + MORE[:41]) == 50


@pytest.mark.parametrize("name", [RECURRENT, WINDOWED])
def test_a_file_of_another_model_with_the_same_shapes_is_refused(name, tmp_path):
    model = golden(name).path
    shuffled = planned("token_embd.weight", values_of(model)["token_embd.weight"][::-1].copy())
    save(rewrite(model, tmp_path / "other.gguf", add=[shuffled]), tmp_path)
    with headrace_server(model, slot_save_path=tmp_path) as server:
        reused(server, MORE)
        reply = server.client.post("/slots/0?action=restore", json={"filename": "own"})
        assert reply.status_code == 400 and "is another model's: the keys of layer" in reply.text
        assert [reused(server, [*prompt, 7]) for prompt in (TEXT, MORE)] == [0, 100]
