"""Restored state reaches other slots and the cache's folder only if this model provably wrote it."""

import os
import shutil

import pytest
from support.gguf_edit import planned, rewrite, values_of
from support.golden import golden
from support.handoff import headrace_server
from support.serving import RECURRENT, WINDOWED, ids

from headrace.engine.async_engine import CacheLimits
from headrace.handoff.files import ATTRIBUTE

TEXT, MORE = ids(100, 0), ids(100, 1)


def reused(server, prompt, **body):
    return server.complete(prompt, logit_bias=None, **body)["timings"]["cache_n"]


def save(model, folder):
    with headrace_server(model, slot_save_path=folder) as server:
        reused(server, TEXT)
        server.slot("save", "own")
    shutil.copyfile(folder / "own", folder / "unproved")  # as llama-server's are


def test_a_file_of_this_model_joins_the_cache(tmp_path):
    save(model := golden(WINDOWED).path, tmp_path)
    if ATTRIBUTE not in os.listxattr(tmp_path / "own"):
        pytest.skip("this file system has no extended attributes")
    with headrace_server(
        model, slots=2, limits=CacheLimits(folder=tmp_path), slot_save_path=tmp_path
    ) as server:
        data = (tmp_path / "own").read_bytes()
        server.slot("restore", "own")
        (tmp_path / "own").write_bytes(data + bytes(1))  # in place, so the attribute stays
        server.slot("restore", "own", id=1)
        assert [outline.imported is None for outline in server.async_engine.scheduler.latest] == [True, False]
        server.slot("erase", id=1)
        assert reused(server, TEXT + MORE[:9], id_slot=1) == 100
    assert len(list(tmp_path.glob("*.conversation"))) == 1


@pytest.mark.parametrize("ram", [0, None])
def test_unproved_state_serves_only_its_slot_and_stays_off_the_disk(tmp_path, ram):
    save(model := golden(WINDOWED).path, tmp_path)
    limits = CacheLimits(ram, tmp_path)
    with headrace_server(model, 256, slots=2, limits=limits, slot_save_path=tmp_path) as server:
        server.slot("restore", "unproved", id=1)
        assert reused(server, TEXT[:20], id_slot=0) == 0
        assert reused(server, TEXT[:90] + MORE[:9]) == 90  # it finds the slot
        assert reused(server, TEXT + MORE[:40]) == 100
        assert reused(server, TEXT + MORE[40:60]) == 100  # another question about the same text
        server.slot("save", "again", id=1)
        assert reused(server, TEXT[:50] + MORE[:9], id_slot=1) == 20  # it only begins alike
        reused(server, ids(250, 2))  # all others make way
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
