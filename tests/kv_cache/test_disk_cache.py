"""Conversation files: their limit, damage, and failures to read or write them."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from kv_cache.conversations import MAIN, OTHER, ask
from support.golden import golden
from support.serving import RECURRENT, Asker, ids, serving

from headrace.kv_cache import disk_cache


def test_a_turn_too_large_for_the_disk_leaves_the_earlier_one(tmp_path):
    with serving(RECURRENT, folder=tmp_path) as server:
        Asker(server, MAIN[:90], 1).wait()
    (file,) = tmp_path.iterdir()
    with serving(RECURRENT, folder=tmp_path, disk=file.stat().st_size) as server:
        assert ask(server, MAIN, 1)[0] == 90
    assert list(tmp_path.iterdir()) == [file]


def flip_a_bit(file, model, monkeypatch):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("change", "warned"),
    [
        pytest.param(flip_a_bit, True, id="a bit"),
        pytest.param(lambda file, *_: os.truncate(file, file.stat().st_size // 2), True, id="cut short"),
        pytest.param(lambda *given: given[2].setattr(disk_cache, "FORMAT", 2), True, id="another format"),
        pytest.param(lambda _, model, __: os.utime(model, (0, 0)), False, id="the model is replaced"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_kept_but_not_used(change, warned, tmp_path, monkeypatch, caplog):
    model = shutil.copy(golden(RECURRENT).path, tmp_path / "model.gguf")
    with serving(model, folder=tmp_path) as server:
        Asker(server, MAIN[:80], 1).wait()
    (file,) = tmp_path.glob(f"*{disk_cache.SUFFIX}")
    change(file, model, monkeypatch)
    with serving(model, folder=tmp_path) as server:
        assert ask(server, MAIN[:90])[0] == 0
        assert file.exists()
        assert (f"Ignoring {file}" in caplog.text) == warned


@pytest.mark.parametrize("at_the_start", [True, False])
def test_a_file_that_cannot_be_opened_for_now_is_used_later(at_the_start, tmp_path, monkeypatch):
    def exhausted(path, *rest, **more):
        if failing and path.suffix == disk_cache.SUFFIX:
            raise OSError(errno.EMFILE, "Too many open files")
        return plain_open(path, *rest, **more)

    with serving(RECURRENT, folder=tmp_path) as server:
        Asker(server, MAIN[:80], 1).wait()
    plain_open, failing = Path.open, at_the_start
    monkeypatch.setattr(Path, "open", exhausted)
    with serving(RECURRENT, folder=tmp_path) as server:
        failing = True
        assert ask(server, MAIN[:90])[0] == 0
        failing = False
        assert ask(server, MAIN[:80] + OTHER[:9])[0] == 80


def test_a_killed_servers_temporary_file_goes_and_a_removed_folder_comes_back(tmp_path):
    (folder := tmp_path / "cache").mkdir()
    (folder / f"{'a' * 16}-{'b' * 16}{disk_cache.SUFFIX}.0123abcd.partial").write_bytes(b"a prompt")
    with serving(RECURRENT, folder=folder) as server:
        folder.rmdir()  # which needs it to be empty
        Asker(server, MAIN[:80], 1).wait()
    assert [path.suffix for path in folder.iterdir()] == [disk_cache.SUFFIX]
    assert folder.stat().st_mode & 0o077 == 0


def test_state_computed_with_fewer_experts_is_kept_apart(tiny_gguf, tmp_path):
    reused = []
    for experts_used in (2, None, 2):
        with serving(tiny_gguf, folder=tmp_path, experts_used=experts_used) as server:
            reused.append(Asker(server, MAIN[:80], 1).wait()[-1].cached)
    assert reused == [0, 0, 79]


def test_a_folder_that_cannot_be_written_fails_no_request(tmp_path, caplog):
    (tmp_path / "file").touch()
    with serving(RECURRENT, context=128, ram=0, folder=tmp_path / "file" / "cache") as server:
        assert [ask(server, ids(100, seed), 1)[0] for seed in (0, 1, 0)] == [0, 0, 0]
    assert "not saved" in caplog.text
