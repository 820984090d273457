import pytest
from support.golden import golden
from support.logits import error, tolerance
from support.placement import load_with, run

from headrace.kv_cache.host_state import HostState, restore_sequence, to_host_state
from headrace.runner.batch import BatchEntry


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
