from unittest.mock import Mock

import pytest
import torch
from support.fake_gpu import FakeGpu
from support.golden import golden
from support.logits import error, tolerance
from support.placement import load_with, run

from headrace.kv_cache.host_state import HostState, restore_sequence, to_host_state
from headrace.planner import footprint
from headrace.runner.batch import BatchEntry


@pytest.fixture
def gpu(monkeypatch):
    """A real one if there is one."""
    monkeypatch.setattr("headrace.runner.startup.capture_graphs", lambda *_: None)
    return "cuda" if torch.cuda.is_available() else FakeGpu(monkeypatch).backend


def test_a_checkpoint_is_copied_behind_the_reply_and_leaves_the_gpu_at_once(gpu, monkeypatch):
    monkeypatch.setattr(footprint, "STATES_BYTES", 0)  # three places
    model = golden("qwen35moe")
    ids = model.prompt
    with load_with(model.path, gpu, 99, 256) as engine:
        manager = engine.kv_cache
        sequence = manager.open()
        run(engine, BatchEntry(sequence, ids[:110], checkpoints={100}))
        (checkpoint := sequence.recurrent_states[100]).backup.result()
        monkeypatch.setattr(engine.runner.copier, "download", Mock(side_effect=AssertionError))
        run(engine, BatchEntry(sequence, ids[110:140], checkpoints={130}))
        assert checkpoint.state_index is None
        assert manager.rewind(sequence, 120) == 100
        logits = run(engine, BatchEntry(sequence, ids[100:]))
        assert error(logits, model.by_transformers[-1:]) < tolerance("cuda" if gpu == "cuda" else "cpu")


@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss"])
def test_a_restored_sequence_continues_as_its_source_would(name, device):
    model = golden(name)
    ids, right = model.prompt, model.by_transformers
    with load_with(model.path, device, 99, 4096) as engine:
        manager = engine.kv_cache
        sequence = manager.open()
        run(engine, BatchEntry(sequence, ids[:140], checkpoints={100}))
        host = to_host_state(manager, sequence)
        bare = HostState.of(host.tokens, host.arrays)
        for source, length in ((host, 140), (host, 100), (bare, 140), (sequence, 100), (sequence, 140)):
            copy = restore_sequence(manager, source, length)
            assert copy.tokens == ids[:length]
            assert error(run(engine, BatchEntry(copy, ids[length:])), right[-1:]) < tolerance(device)
        assert error(run(engine, BatchEntry(sequence, ids[140:])), right[-1:]) < tolerance(device)
