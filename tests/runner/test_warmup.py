"""What loading compiles and captures, on a fake GPU."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
from support.fake_gpu import FakeGpu
from support.golden import golden
from support.placement import LAYERS, cached_experts, load_with, random_ids

from headrace.config import SpeculativeConfig
from headrace.engine import loader
from headrace.kv_cache.recurrent_state import RecurrentStatePool
from headrace.offload.arena import Arena
from headrace.planner import footprint
from headrace.planner.footprint import GRAPH_BYTES
from headrace.runner import warmup
from headrace.runner.forward import ForwardPass
from headrace.runner.graphs import CudaGraphs

CONTEXT = 100


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu(monkeypatch)


@pytest.fixture
def captured(monkeypatch):
    """The padded tokens of each prefill, and the real ones of each decode step, as they are captured."""
    passes, capture = {"decode": [], "prefill": []}, CudaGraphs.capture

    def spy(graphs, forward):
        entries = forward.batch.entries
        if len(entries[0].tokens) == 1 + entries[0].num_drafts:
            passes["decode"].append(sum(len(entry.tokens) for entry in entries))
        else:
            passes["prefill"].append(forward.batch.rows)
        capture(graphs, forward)

    monkeypatch.setattr(CudaGraphs, "capture", spy)
    return passes


def leave_room(monkeypatch, graphs):
    """For so many graphs beyond those that every plan has room for."""
    fit = loader.fit

    def fit_with_room(*arguments):
        model, plan = fit(*arguments)
        return model, replace(plan, spare_bytes=graphs * GRAPH_BYTES * len(model.layers))

    monkeypatch.setattr(loader, "fit", fit_with_room)


@pytest.mark.parametrize(("room", "longer"), [(0, []), (2, [48, 64]), (99, [48, 64, 80, 96, 112])])
def test_decode_steps_come_first_and_then_prompts_as_far_as_memory_goes(
    gpu, captured, monkeypatch, room, longer
):
    leave_room(monkeypatch, room)
    with load_with(golden("qwen35moe").path, gpu.backend, 99, CONTEXT, slots=3) as engine:
        assert captured == {"decode": [1, 2, 3], "prefill": []}
        while engine.warm_up_further():
            pass
    assert captured == {"decode": [1, 2, 3], "prefill": [2, 4, 8, 16, 32, *longer]}


def test_a_prompt_that_comes_before_its_graph_captures_it(gpu, captured):
    with load_with(golden("qwen35moe").path, gpu.backend, 99, CONTEXT) as engine:
        ids = random_ids(20, 0, 264)
        first, second = engine.logits(ids), engine.logits(ids)
        assert (captured["prefill"], gpu.replays) == ([32], 2) and first.equal(second)


def test_a_deferred_capture_that_fails_costs_only_speed(gpu, monkeypatch, caplog):
    with load_with(golden("qwen35moe").path, gpu.backend, 99, CONTEXT) as engine:
        right = engine.logits(random_ids(20, 0, 264), 9)[:1]
        monkeypatch.setattr(CudaGraphs, "capture", Mock(side_effect=RuntimeError("out of memory")))
        assert engine.logits(random_ids(20, 0, 264)[:10], 9).allclose(right, atol=1e-4)
        assert "no more graphs" in caplog.text and not engine.warm_up_further()


def test_each_count_of_draft_tokens_has_a_graph(gpu, captured):
    speculation = SpeculativeConfig.parse("ngram-simple", 3, None)
    load_with(golden("qwen35moe").path, gpu.backend, 99, CONTEXT, speculation=speculation).close()
    assert captured["decode"] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("ram", "decode", "prefill", "graphs"),
    [(None, [1, 2], [2, 4, 8, 16, 32], 7), (0, [1], [], LAYERS + 1)],  # two tokens' misses overflow a buffer
    ids=["device fetch", "disk"],
)
def test_passes_that_need_the_host_are_captured_piecewise_or_not_at_all(
    gpu, captured, heavy_gguf, monkeypatch, ram, decode, prefill, graphs
):
    leave_room(monkeypatch, 99)
    load_with(heavy_gguf, gpu.backend, 0.8, CONTEXT, ram, slots=2).close()
    assert (captured, len(gpu.graphs)) == ({"decode": decode, "prefill": prefill}, graphs)


@pytest.mark.parametrize(
    ("name", "share"), [("qwen35moe", 99), ("nemotron_h", 99), ("deepseek-v3", 99), ("heavy", 0.5)]
)
def test_no_request_waits_for_a_kernel_to_compile(gpu, heavy_gguf, name, share):
    with load_with(heavy_gguf if name == "heavy" else golden(name).path, gpu.backend, share, 64) as engine:
        at_first_launch = {"update_cache", "fetch"} if name == "heavy" else set()
        assert gpu.compiled_late == at_first_launch
        assert "topk" in gpu.compiled  # which only a server uses
        engine.runner.graphs._by_shape.clear()
        for length in (1, 5, 40):
            engine.logits(random_ids(length, 0, 264), length - 1)
        assert gpu.compiled_late == at_first_launch


def test_attention_is_compiled_for_each_block_of_keys_that_fits_the_context(gpu, monkeypatch):
    monkeypatch.setattr(warmup, "QUERY_BLOCK", 20)
    monkeypatch.setattr(warmup, "KEY_BLOCKS", (96, 64, 32))
    positions, start = [], ForwardPass.start

    def spy(forward, layers):
        positions.append(forward.batch.entries[0].positions)
        return start(forward, layers)

    monkeypatch.setattr(ForwardPass, "start", spy)
    load_with(golden("qwen35moe").path, gpu.backend, 99, CONTEXT).close()
    assert [own for own in positions if own.start] == [range(64, 84), range(32, 52)]


@pytest.mark.parametrize("ram", [None, 0], ids=["device fetch", "disk"])
def test_warm_up_leaves_no_trace(gpu, heavy_gguf, ram):
    with load_with(heavy_gguf, gpu.backend, 0.8, CONTEXT, ram) as engine:
        assert engine.kv_cache.free == CONTEXT
        assert engine.bytes_moved == sum(engine.tiers.uses) == 0
        layers = enumerate(engine.runner.arena.cache.layers)
        assert cached_experts(engine) == {(n, e) for n, own in layers for e in range(len(own.addresses))}


def test_warm_up_copies_no_recurrent_state_to_the_host(gpu, monkeypatch):
    monkeypatch.setattr(footprint, "STATES_BYTES", 0)  # as few on the GPU as a large model gets
    monkeypatch.setattr(RecurrentStatePool, "offload", offload := Mock())
    leave_room(monkeypatch, 99)
    load_with(golden("qwen35moe").path, gpu.backend, 99, CONTEXT).close()
    offload.assert_not_called()


def test_what_the_arena_held_before_loading_counts_as_no_use(gpu, heavy_gguf, monkeypatch):
    """While kernels compile they do not run, so the host reads each router's counts from stale memory."""
    allocate = Arena.__init__

    def dirty(arena, *arguments):
        allocate(arena, *arguments)
        arena.memory.fill_(0x7F)

    monkeypatch.setattr(Arena, "__init__", dirty)
    with load_with(heavy_gguf, gpu.backend, 0.5, CONTEXT) as engine:
        cache = engine.runner.arena.cache
        assert not any(layer._uses.any() for layer in cache.layers)
