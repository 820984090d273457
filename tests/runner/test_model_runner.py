import pytest
import torch
from support.golden import golden
from support.logits import error, tolerance
from support.placement import Forward, cached_experts, load_with, random_ids, run

import headrace
from headrace.runner import batch
from headrace.runner.batch import BatchEntry

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_ragged_batch_cut_into_chunks_matches_transformers(tiny, tiny_gguf, device, monkeypatch):
    monkeypatch.setattr(batch, "CHUNK_TOKENS", 16)
    ids = tiny.prompt("qwen3moe")
    right = tiny.logits("qwen3moe", ids)
    with headrace.load(tiny_gguf, device=device, context=128) as engine:
        a, b, c = (engine.kv_cache.open() for _ in range(3))
        first = run(engine, BatchEntry(a, ids[:21], 2), BatchEntry(b, ids[:1]), BatchEntry(c, ids[:10], 0))
        second = run(
            engine, BatchEntry(c, ids[10:13], 3), BatchEntry(a, ids[21:22]), BatchEntry(b, ids[1:70])
        )
    assert error(torch.cat([first, second]), right[[19, 20, 0, 10, 11, 12, 21, 69]]) < tolerance(device)


def test_decode_goes_on_between_the_layers_of_a_long_prompt(heavy_gguf, device):
    ids = random_ids(400)
    with load_with(heavy_gguf, device, 0.5, 1024) as engine:
        right_long = engine.session().prefill(ids)
        with engine.session() as session:
            right_steps = [session.prefill([token]) for token in (1, 2, 3)]
        with engine.session() as session:
            for done in (out := Forward(engine, BatchEntry(engine.kv_cache.open(), ids))):
                cached = cached_experts(engine)
                assert torch.equal(session.prefill([done]), right_steps[done - 1])
                assert cached_experts(engine) == cached
                with pytest.raises(RuntimeError, match="another pass"):
                    engine.logits(random_ids(100))
    assert torch.equal(out.values[0], right_long)


def test_padding_reaches_no_kv_entry_and_no_expert(tiny, tiny_gguf, triton_backend):
    ids, moved = tiny.prompt("qwen3moe")[:3], {}
    for backend in ("cpu", triton_backend):
        with load_with(tiny_gguf, backend, 0, context=3) as engine:
            assert error(engine.logits(ids), tiny.logits("qwen3moe", ids)) < tolerance("cuda")
            moved[engine.plan.workspace_for(3).tokens] = engine.bytes_moved
    assert moved[4] == moved[3] > 0


@needs_gpu
def test_prompts_around_65536_pairs_agree(tiny_gguf, tmp_path):
    from support.gguf_edit import rewrite

    model = rewrite(tiny_gguf, tmp_path / "eight.gguf", {"qwen3moe.expert_used_count": 8})
    ids = random_ids(8193)
    with headrace.load(model, device="cuda", context=8193) as engine:
        ours = [engine.logits(ids[:length], first=8180) for length in (8191, 8192, 8193)]
    with headrace.load(model, device="cpu", context=8193) as engine:
        right = engine.logits(ids, first=8180)
    assert max(error(logits, right[: len(logits)]) for logits in ours) < tolerance("cuda")


@pytest.mark.parametrize(
    ("name", "cache"), [("heavy", "f16"), ("qwen35moe", "q8_0"), ("gpt-oss", "f16"), ("deepseek-v3", "f16")]
)
def test_a_step_has_the_same_bits_whatever_is_beside_it(name, cache, heavy_gguf, device):
    def started():
        engine.threads = 1  # on a CPU, their count changes a prefill's last bits
        sequences = [engine.kv_cache.open() for _ in range(8)]
        for seed, sequence in enumerate(sequences):
            run(engine, BatchEntry(sequence, random_ids(20 + 60 * seed, seed, 264)))
        return [BatchEntry(sequence, [7]) for sequence in sequences]

    model = heavy_gguf if name == "heavy" else golden(name).path
    with headrace.load(model, device=device, context=4096, slots=8, cache_type_k=cache) as engine:
        alone = torch.cat([run(engine, entry) for entry in started()])
        for threads, count in (1, 2), (2, 3), (2, 8):
            entries, engine.threads = started()[:count], threads
            assert torch.equal(run(engine, *entries), alone[:count])


def test_a_cpus_threads_leave_a_draft_token_the_bits_of_a_plain_step(heavy_gguf):
    def started():
        run(engine, BatchEntry(sequence := engine.kv_cache.open(), random_ids(100)))
        return sequence

    with headrace.load(heavy_gguf, device="cpu", context=256, threads=2) as engine:
        first, second = started(), started()
        plain = torch.cat([run(engine, BatchEntry(first, [token])) for token in (7, 8)])
        assert torch.equal(run(engine, BatchEntry(second, [7, 8], outputs=2, num_drafts=1)), plain)
        with engine.using_threads():
            assert engine.threads == engine.backend.kernels.launcher.pool.size == 2
