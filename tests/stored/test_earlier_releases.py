"""What users stored with release 0.1.0 (commit 7d35c61) opens in any later one. Never rewrite these files.

The model is a tiny hybrid whose weights repeat, so that it compresses. That release's `serve --cache-dir
--slot-save-path` read `PROMPT` with it, and its probe wrote the profile. The names below are its results too.
"""

import lzma
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.handoff import headrace_server
from support.serving import Asker, serving

from headrace import version
from headrace.calibration import probe
from headrace.models.convert.cache import convert_cached
from headrace.offload import disk
from headrace.progress import silent

STORED = Path(__file__).with_name("0.1.0")
PROMPT = list(range(10, 100))
MODIFIED = 1_700_000_000  # the time of the model and of the checkpoint, which their identities include


@pytest.fixture(autouse=True)
def a_later_release(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    current = version.VERSION
    for name, module in list(sys.modules.items()):
        if name.startswith("headrace") and vars(module).get("VERSION") == current:
            monkeypatch.setattr(module, "VERSION", "9.9.9")


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(lzma.decompress((STORED / "model.gguf.xz").read_bytes()))
    os.utime(path, (MODIFIED, MODIFIED))
    return path


def test_a_conversation(model, tmp_path):
    shutil.copy(*STORED.glob("*.conversation"), tmp_path)
    with serving(model, context=256, folder=tmp_path) as scheduler:
        assert Asker(scheduler, [*PROMPT, 7]).checked().cached == len(PROMPT)


def test_a_slot_file(model, tmp_path):
    shutil.copy(STORED / "prompt.slot", tmp_path)
    with headrace_server(model, 256, slot_save_path=tmp_path) as server:
        server.slot("restore", "prompt.slot")
        server.slot("save", "again.slot")
        assert Asker(server.async_engine, [*PROMPT, 7]).checked().cached == len(PROMPT)
    again = (tmp_path / "again.slot").read_bytes()
    assert (STORED / "prompt.slot").read_bytes().partition(b"SCKP")[0] == again  # a restore omits checkpoints


def test_a_profile(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "cache_folder", lambda: tmp_path)
    (tmp_path / "profiles").mkdir()
    shutil.copy(STORED / "cpu-1-threads.json", tmp_path / "profiles")
    assert probe.has_profile(torch.device("cpu"))


def test_a_converted_checkpoint(tmp_path):
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
        os.utime(tmp_path / name, (MODIFIED, MODIFIED))
    stored = tmp_path / "headrace/converted/model-a0f9a151d4cf/model-Q8_0-c39a8e49bba7.gguf"
    stored.parent.mkdir(parents=True)
    stored.touch()
    assert convert_cached(tmp_path, "owner/model", silent) == stored


def test_a_mirrors_verdict(monkeypatch):
    """A file's time of change cannot be set, so only the name is compared."""
    files = [SimpleNamespace(path=Path(f"/{name}/model.gguf"), _cached=-1) for name in ("models", "mirror")]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", lambda _: SimpleNamespace(st_size=5, st_ctime_ns=MODIFIED * 10**9))
        name = disk._identity(*files)
    assert name == "7233724c391322815a80c408cffb3520e0637b0dd473b992b53db3ec8dfc6e14"
