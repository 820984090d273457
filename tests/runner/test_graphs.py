from contextlib import closing

import pytest
import torch
from support.fake_gpu import FakeGpu
from support.golden import golden
from support.placement import (
    LAYERS,
    Forward,
    cached_experts,
    let_the_device_fetch,
    load_with,
    random_ids,
    run,
)

import headrace
from headrace.config import OffloadConfig
from headrace.kernels.gpu.attention import prefix
from headrace.runner import graphs
from headrace.runner.batch import BatchEntry
from headrace.runner.forward import ForwardPass

CONTEXT = 128


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu(monkeypatch)


def prefill_each(engine, lengths=(3, 1, 1, 1)):
    with engine.session() as other, engine.session() as session:
        other.prefill([1] * 2)  # so that the indices differ from those captured
        return torch.stack([session.prefill(random_ids(n, seed, 264)) for seed, n in enumerate(lengths)])


def forget_graphs(engine):
    engine.runner.graphs._by_shape.clear()
    engine.runner.graphs.deferred.clear()


@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss", "nemotron_h", "deepseek-v3", "gemma4-edge"])
def test_cpu_graphs_give_the_bits_of_the_calls_that_they_replace(name, monkeypatch):
    def conversation(*lengths):
        with engine.session() as other, engine.session() as session:
            other.prefill([1] * lengths[0])
            return torch.stack([session.prefill(random_ids(n, n, 264)) for n in lengths])

    with headrace.load(golden(name).path, device="cpu", context=256) as engine:
        conversation(1, 3, 8)  # at other KV indices, at other positions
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
                    # The first step is recorded layer by layer. A replay is one call.
                    assert next(forward) == (1 if token == 5 else len(engine.model.layers))
                    forward.close()
                yield run(engine, BatchEntry(sequence, [token]))

    assert torch.equal(torch.cat([*steps(cancelling=True)]), torch.cat([*steps(cancelling=False)]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss", "nemotron_h", "deepseek-v3"])
def test_cuda_graphs_give_the_bits_of_the_launches_that_they_replace(name, monkeypatch):
    def conversation():
        with engine.session() as other, engine.session() as session:
            other.prefill([1] * 77)  # so that the KV and state indices differ from those captured
            return torch.stack(
                [session.prefill(random_ids(n, n, 264)) for n in (700, 1, 1, 3, 17, 40, 2100, 1)]
            )

    with headrace.load(golden(name).path, device="cuda", context=4096) as engine:
        while engine.warm_up_further():
            pass
        with monkeypatch.context() as patched:
            patched.setattr(ForwardPass, "_run_layers", None)
            replayed = conversation()
        forget_graphs(engine)
        assert torch.equal(conversation(), replayed)


@pytest.mark.parametrize(
    ("model", "share", "options", "replays"),
    [
        pytest.param("qwen35moe", 9, {}, 7, id="resident"),
        pytest.param("gpt-oss", 9, {}, 7, id="resident, sliding window"),
        pytest.param("llama4", 9, {}, 7, id="resident, inputs scaled beside the shared expert"),
        pytest.param("heavy", 0.5, {}, 5, id="device fetch"),
        pytest.param("heavy", 0.5, {"offload": OffloadConfig(cpu_share=0.5, threads=1)}, 5, id="CPU experts"),
        pytest.param("heavy", 0.8, {"ram": 0}, 3 * (LAYERS + 1), id="piecewise"),  # the decode steps alone
    ],
)
def test_a_replay_gives_the_bits_and_transfers_of_an_eager_pass(
    gpu, heavy_gguf, model, share, options, replays
):
    path, results = heavy_gguf if model == "heavy" else golden(model).path, []
    lengths = (3, 1, 1, 1) if model == "heavy" else (20, 1, 1, 3, 35, 1)
    for eager in (False, True):
        with load_with(path, gpu.backend, share, CONTEXT, **options) as engine:
            if eager:
                forget_graphs(engine)
            results.append((prefill_each(engine, lengths), cached_experts(engine), engine.tiers.uses))
            assert (engine.bytes_moved > 0) == (model == "heavy")
            assert (engine.tiers.uses.on_cpu > 0) == ("offload" in options)
        assert gpu.replays == replays
    (replayed, *transfers), (launched, *same_transfers) = results
    assert torch.equal(replayed, launched)
    assert transfers == same_transfers


def test_a_dense_models_piecewise_graph_prefetches(gpu, tiny):
    with load_with(tiny.gguf("qwen3"), gpu.backend, 0, CONTEXT) as engine:
        replayed = prefill_each(engine)
        assert gpu.replays == 3 * (len(engine.model.layers) + 1) and engine.bytes_moved > 0
        forget_graphs(engine)
        assert torch.equal(prefill_each(engine), replayed)


def test_one_graph_serves_several_sequences_or_the_draft_tokens_of_one(gpu):
    def steps():
        first, second = sequences = [engine.kv_cache.open() for _ in range(2)]
        run(engine, *(BatchEntry(own, random_ids(9 + n, n, 264)) for n, own in enumerate(sequences)))
        together = run(engine, BatchEntry(first, [7]), BatchEntry(second, [8]))
        return torch.cat([together, run(engine, BatchEntry(second, [9, 10], outputs=2, num_drafts=1))])

    with load_with(golden("qwen35moe").path, gpu.backend, 9, CONTEXT, slots=2) as engine:
        replayed = steps()
        assert [graph.replays for graph in gpu.graphs if graph.replays] == [2]
        forget_graphs(engine)
        assert torch.equal(steps(), replayed)


def test_a_pass_whose_plan_has_changed_since_the_capture_runs_eagerly(gpu, heavy_gguf):
    with load_with(heavy_gguf, gpu.backend, 0.8, CONTEXT) as engine:
        right, replays = prefill_each(engine, (1, 2)), gpu.replays
        let_the_device_fetch(engine, False)
        assert torch.equal(prefill_each(engine, (1, 2)), right)
        assert gpu.replays == replays > 0


def test_a_pass_whose_prefix_goes_to_cudnn_runs_eagerly(gpu, monkeypatch):
    with load_with(golden("qwen35moe").path, gpu.backend, 9, CONTEXT) as engine, engine.session() as session:
        monkeypatch.setattr(prefix, "QUERY_BLOCK", 16)
        monkeypatch.setattr(prefix, "KEY_BLOCKS", (32,))
        for length, replays in (16, 1), (16, 2), (16, 2), (15, 3):
            session.prefill([1] * length)
            assert gpu.replays == replays


@pytest.mark.parametrize("ram", [None, 0], ids=["full", "piecewise"])
def test_replays_between_the_layers_of_a_prefill_disturb_nothing(gpu, heavy_gguf, ram):
    ids = random_ids(350)
    with load_with(heavy_gguf, gpu.backend, 0.8, 384, ram) as engine:
        right, steps = engine.logits(ids, 349), [engine.logits([token]) for token in range(LAYERS + 1)]
        for done in (prefill := Forward(engine, BatchEntry(engine.kv_cache.open(), ids))):
            replays = gpu.replays
            assert torch.equal(run(engine, BatchEntry(engine.kv_cache.open(), [done])), steps[done])
            assert gpu.replays > replays
        assert torch.equal(prefill.values, right)


def test_a_cancelled_replay_has_read_its_inputs_before_the_next_are_written(gpu):
    with load_with(golden("qwen35moe").path, gpu.backend, 9, CONTEXT) as engine:
        gpu.compute.stalled = True
        for finished in range(3):
            with closing(Forward(engine, BatchEntry(engine.kv_cache.open(), [7]))) as forward:
                next(forward)
            assert gpu.replays == finished


def test_an_eager_pass_stays_only_so_far_ahead_of_the_gpu(gpu, monkeypatch):
    monkeypatch.setattr(graphs, "LAYERS_AHEAD", 2)
    with load_with(golden("qwen35moe").path, gpu.backend, 9, CONTEXT) as engine:
        forget_graphs(engine)
        gpu.compute.stalled = True
        forward = Forward(engine, BatchEntry(engine.kv_cache.open(), [7]))
        assert [len(gpu.compute.pending) for _ in forward] == [1, 2, 2]
