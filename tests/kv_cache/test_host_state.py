import pytest
from support.golden import golden
from support.logits import error, tolerance
from support.placement import load_with, run

from headrace.kv_cache.host_state import HostState, restore_sequence, to_host_state
from headrace.runner.batch import BatchEntry


@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss"])
def test_a_copy_goes_on_as_its_source_would(name, device):
    model = golden(name)
    ids, right = model.prompt, model.by_transformers
    with load_with(model.path, device, 99, 4096) as engine:
        pool = engine.kv_cache
        sequence = pool.open()
        run(engine, BatchEntry(sequence, ids[:140], checkpoints={100}))
        frozen = to_host_state(pool, sequence)
        bare = HostState.of(frozen.tokens, frozen.arrays)
        for source, length in ((frozen, 140), (frozen, 100), (bare, 140), (sequence, 100), (sequence, 140)):
            copy = restore_sequence(pool, source, length)
            assert copy.tokens == ids[:length]
            assert error(run(engine, BatchEntry(copy, ids[length:])), right[-1:]) < tolerance(device)
        assert error(run(engine, BatchEntry(sequence, ids[140:])), right[-1:]) < tolerance(device)
