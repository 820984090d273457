import pytest
import torch
from support.logits import error, tolerance
from support.placement import load_with, present, random_ids

import headrace
from headrace.blocks.decoder import DecoderLayer
from headrace.blocks.weights import State
from headrace.engine import walk
from headrace.engine.batching import Entry
from headrace.models import families
from headrace.models.qwen3 import qwen3moe

needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card")


def run(engine, *entries):
    out = torch.empty(sum(entry.outputs for entry in entries), engine.vocabulary_size)
    for _ in engine._walker.walk(entries, out):
        pass
    return out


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


class RunningMean:
    """The simplest mixer with recurrent state."""

    def __init__(self, source):
        self.total = source.state(State("sequence", (96,), torch.float32))

    def __call__(self, ops, x, batch):
        out, totals = ops.scratch.take(torch.float32, *x.shape), ops[self.total]
        for row, count, _, past, source, target in [] if x.is_meta else batch.spans.table.tolist():
            sums = totals[source] + x[row : row + count].cumsum(0)
            out[row : row + count] = sums / torch.arange(past + 1, past + count + 1)[:, None]
            totals[target] = sums[-1]
        return out


@pytest.fixture
def recurrent(tiny_gguf, monkeypatch):
    def family(source):
        model = qwen3moe(source)
        assert isinstance(model.layers[1], DecoderLayer)
        model.layers[1].mixer = RunningMean(source)
        return model

    monkeypatch.setitem(families.FAMILIES, "qwen3moe", family)
    monkeypatch.setattr(walk, "PIECE_TOKENS", 8)
    with load_with(tiny_gguf, "cpu", 0, context=128) as engine:
        yield engine


def test_recurrent_state_rolls_back_to_a_named_snapshot(recurrent):
    ids = random_ids(30)
    right, pool = recurrent.logits(ids), recurrent._walker.pool
    sequence = pool.open()
    run(recurrent, Entry(sequence, ids[:11] + [0] * 12, snapshots={5, 11, 16}))
    assert pool.rewind(sequence, 14) == 11
    assert error(run(recurrent, Entry(sequence, ids[11:], 19)), right[11:]) < tolerance("cpu")
    assert pool.rewind(sequence, 10) == 5
    assert error(run(recurrent, Entry(sequence, ids[5:6])), right[5:6]) < tolerance("cpu")


def test_recurrent_state_survives_a_cancel_and_slots_are_reused(recurrent):
    def cancel(stage, done, total):
        if done > 50:
            raise KeyboardInterrupt

    ids = random_ids(40)
    right = recurrent.logits(ids)
    with recurrent.session() as session:
        session.prefill(ids[:9])
        with pytest.raises(KeyboardInterrupt):
            session.prefill([0] * 80, cancel)  # three passes, of which one had committed
        assert error(torch.stack([session.prefill([token]) for token in ids[9:]]), right[9:]) < tolerance(
            "cpu"
        )
