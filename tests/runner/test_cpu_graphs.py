import pytest
import torch
from support.golden import golden
from support.placement import Forward, random_ids, run

import headrace
from headrace.runner.batch import BatchEntry
from headrace.runner.forward import ForwardPass


@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss", "nemotron_h", "deepseek-v3", "gemma4-edge"])
def test_graphs_give_the_bits_of_the_calls_that_they_replace(name, monkeypatch):
    def conversation(*lengths):
        with engine.session() as other, engine.session() as session:
            other.prefill([1] * lengths[0])
            return torch.stack([session.prefill(random_ids(n, n, 264)) for n in lengths])

    with headrace.load(golden(name).path, device="cpu", context=256) as engine:
        conversation(1, 3, 8)  # in other cells, at other positions
        with monkeypatch.context() as patched:
            patched.setattr(ForwardPass, "_layer", None)
            replayed = conversation(8, 1, 1, 3, 1)
        engine.runner.graphs._recorder = None
        assert torch.equal(conversation(8, 1, 1, 3, 1), replayed)


def test_a_step_cancelled_while_it_is_recorded_or_replayed_leaves_no_trace():
    def steps(*, cancelling):
        with headrace.load(golden("qwen35moe").path, device="cpu", context=64) as engine:
            sequence = engine.kv_cache.open()
            for token in (5, 6, 7):
                if cancelling:
                    forward = Forward(engine, BatchEntry(sequence, [9]))
                    assert next(forward) == 1
                    forward.close()
                yield run(engine, BatchEntry(sequence, [token]))

    assert torch.equal(torch.cat([*steps(cancelling=True)]), torch.cat([*steps(cancelling=False)]))
