import pytest
import torch
from support.logits import error, tolerance
from support.placement import load_with, present, random_ids, run

import headrace
from headrace.engine import walk
from headrace.engine.batching import Entry

needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card")


def test_a_ragged_batch_cut_into_pieces_matches_transformers(tiny, tiny_gguf, device, monkeypatch):
    monkeypatch.setattr(walk, "PIECE_TOKENS", 16)
    ids = tiny.prompt("qwen3moe")
    right = tiny.logits("qwen3moe", ids)
    with headrace.load(tiny_gguf, device=device, context=128) as engine:
        a, b, c = (engine._walker.pool.open() for _ in range(3))
        first = run(engine, Entry(a, ids[:21], 2), Entry(b, ids[:1]), Entry(c, ids[:10], 0))
        second = run(engine, Entry(c, ids[10:13], 3), Entry(a, ids[21:22]), Entry(b, ids[1:70]))
    assert error(torch.cat([first, second]), right[[19, 20, 0, 10, 11, 12, 21, 69]]) < tolerance(device)


def test_decode_goes_on_between_the_layers_of_a_long_prompt(heavy_gguf, device):
    ids = random_ids(400)
    with load_with(heavy_gguf, device, 0.5, 1024) as engine:
        right_long = engine.session().prefill(ids)
        with engine.session() as session:
            right_steps = [session.prefill([token]) for token in (1, 2, 3)]
        out = torch.empty(1, engine.vocabulary_size)
        with engine.session() as session:
            for done in engine._walker.walk([Entry(engine._walker.pool.open(), ids)], out):
                cached = present(engine)
                assert torch.equal(session.prefill([done]), right_steps[done - 1])
                assert present(engine) == cached
                with pytest.raises(RuntimeError, match="another pass"):
                    engine.logits(random_ids(100))
    assert torch.equal(out[0], right_long)


@needs_card
def test_one_captured_step_replays_at_other_positions(tiny_gguf):
    ids = random_ids(40)
    with headrace.load(tiny_gguf, device="cuda", context=64) as engine, engine.session() as session:
        session.prefill(ids[:39])
        right = session.prefill(ids[39:])
        session.rewind(3)
        walker, graph, out = engine._walker, torch.cuda.CUDAGraph(), torch.empty(1, engine.vocabulary_size)
        with walker.begin([Entry(session._sequence, ids[39:])]) as step:
            with torch.cuda.graph(graph):
                list(step.layers(range(len(walker.model.layers))))
            batch = step.pieces[0].batch
            batch.positions[0] = batch.cells[0] = batch.spans.table[0, 3] = 39
            graph.replay()
            step.write_logits(out)
    assert torch.equal(out[0], right)


@needs_card
def test_prompts_around_65536_pairs_agree(tiny_gguf, tmp_path):
    from support.twins import rewrite

    model = rewrite(tiny_gguf, tmp_path / "eight.gguf", {"qwen3moe.expert_used_count": 8})
    ids = random_ids(8193)
    with headrace.load(model, device="cuda", context=8193) as engine:
        ours = [engine.logits(ids[:length], first=8180) for length in (8191, 8192, 8193)]
    with headrace.load(model, device="cpu", context=8193) as engine:
        right = engine.logits(ids, first=8180)
    assert max(error(logits, right[: len(logits)]) for logits in ours) < tolerance("cuda")
