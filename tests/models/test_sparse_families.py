"""What the families with sparse attention need beyond the tests in test_logits.py."""

import struct
from contextlib import suppress

import numpy as np
import pytest
from support.gguf_edit import planned, rewrite, values_of
from support.golden import RECENT, golden
from support.handoff import centered, decode_server
from support.logits import error, tolerance
from support.placement import continue_from, load_with, run

import headrace
from headrace.errors import HeadraceError, ModelError
from headrace.formats.gguf_writer import PlannedTensor
from headrace.formats.types import Type
from headrace.handoff.codec import SlotCodec
from headrace.kv_cache.host_state import restore_sequence, to_host_state
from headrace.offload import disk
from headrace.runner.batch import BatchEntry


@pytest.mark.recent
@pytest.mark.parametrize("name", RECENT)
def test_a_current_llama_server_agrees(name, tmp_path, device):
    model = golden(name)
    prompt, ends = model.prompt, range(1, len(model.prompt) + 1)
    with decode_server(model.path, tmp_path, "-np 1 -fa off") as server:
        by_token = np.stack([server.scores(prompt[:end])[1] for end in ends])
        whole = np.stack([server.scores(prompt[:end], cache_prompt=False)[1] for end in ends[::7]])
    with load_with(model.path, device, 99) as engine:
        ours = np.stack([centered(row) for row in engine.logits(prompt)])
    assert max(error(ours, by_token), error(ours[::7], whole)) < 2**0.5 * tolerance(device)


@pytest.mark.parametrize("name", RECENT)
def test_dense_attention_would_be_wrong(name, tmp_path):
    model = golden(name)
    budgets = {f"{name}.attention.indexer.{key}": 256 for key in ("top_k", "candidate_top_k_blocks")}
    with load_with(rewrite(model.path, tmp_path / "dense.gguf", budgets), "cpu", 99) as engine:
        assert error(engine.logits(model.prompt), model.by_transformers) > 10 * tolerance("cpu")


@pytest.mark.parametrize("name", RECENT)
def test_sequences_share_a_batch_and_rewind_to_the_middle_of_a_block(name, device):
    model = golden(name)
    prompt, right = model.prompt, model.by_transformers
    with load_with(model.path, device, 99, slots=2) as engine:
        pool = engine.kv_cache
        first, second = pool.open(), pool.open()
        run(
            engine,
            BatchEntry(first, prompt[:61] + prompt[:20], checkpoints=[61]),
            BatchEntry(second, prompt[:47]),
        )
        assert pool.rewind(first, 61) == 61
        both = run(
            engine,
            BatchEntry(second, prompt[47:48]),
            BatchEntry(first, prompt[61:], outputs=len(prompt) - 61),
        )
    assert error(both, np.vstack([right[47], right[61:]])) < tolerance(device)


@pytest.mark.parametrize("name", RECENT)
def test_a_sequence_continues_from_a_slot_file(name):
    model = golden(name)
    with load_with(model.path, "cpu", 99) as engine, engine.session() as session:
        codec, pool = SlotCodec(engine.model), engine.kv_cache
        session.prefill(model.prompt[:101])
        data = b"".join(codec.encode(to_host_state(pool, session._sequence), codec.sections.native_layout(4)))
        continue_from(
            session, restore_sequence(pool, codec.decode(np.frombuffer(data, np.uint8), "the file")[0])
        )
        assert error(session.prefill(model.prompt[101:131]), model.by_transformers[130]) < tolerance("cpu")


def test_ignoring_the_candidate_blocks_would_be_wrong(tmp_path):
    model, key = golden("deepseek41"), "deepseek41.attention.indexer.candidate_source_layer"
    with load_with(rewrite(model.path, tmp_path / "edited.gguf", {key: None}), "cpu", 99) as engine:
        assert error(engine.logits(model.prompt), model.by_transformers) > 10 * tolerance("cpu")


def test_a_layer_that_reuses_a_selection_may_have_an_indexer_of_its_own(tmp_path):
    model = golden("glm-dsa")
    spare = planned("blk.1.indexer.proj.weight", values_of(model.path)["blk.0.indexer.proj.weight"])
    with load_with(rewrite(model.path, tmp_path / "edited.gguf", add=[spare]), "cpu", 99) as engine:
        assert error(engine.logits(model.prompt), model.by_transformers) < tolerance("cpu")


def test_a_damaged_file_of_compressed_history_never_crashes():
    model, random = golden("deepseek4"), np.random.default_rng(0)
    with load_with(model.path, "cpu", 99) as engine, engine.session() as session:
        codec = SlotCodec(engine.model)
        session.prefill(model.prompt[:6])
        data = b"".join(codec.encode(session.host_state(), codec.sections.native_layout(4)))
    for end in random.integers(len(data), size=20):
        with pytest.raises(HeadraceError, match="ends early"):
            codec.decode(np.frombuffer(data[:end], np.uint8), "the file")
    for header in (struct.pack("<4I", 2, 1, 1, 1), struct.pack("<3I", 1, 4, 8)):  # of entries, and of tokens
        for place in range(data.index(header), data.index(header) + 56, 4):
            with suppress(HeadraceError):
                codec.decode(np.frombuffer(data[:place] + b"\7\0\0\0" + data[place + 4 :], np.uint8), "it")
        with pytest.raises(HeadraceError, match="compressed history is described as"):
            codec.decode(np.frombuffer(data.replace(header, header[::-1]), np.uint8), "the file")


def test_an_mtp_layer_that_is_declared_but_missing_takes_no_layer_away(tmp_path):
    model = golden("deepseek4")
    edited = rewrite(model.path, tmp_path / "edited.gguf", {"deepseek4.nextn_predict_layers": 1})
    with load_with(edited, "cpu", 99) as engine:
        assert error(engine.logits(model.prompt[:9]), model.by_transformers[:9]) < tolerance("cpu")


def test_a_table_that_routes_to_no_expert_is_refused(tmp_path):
    table = np.full((264, 3), 7, np.int32)
    tensor = PlannedTensor("blk.0.ffn_gate_tid2eid.weight", table.shape, Type.I32, lambda: [table])
    with pytest.raises(ModelError, match="weight names an expert that is not among the 7"):
        headrace.load(rewrite(golden("deepseek4").path, tmp_path / "edited.gguf", add=[tensor]), device="cpu")


@pytest.mark.parametrize("name", ["qwen4exp", "glm-dsa"])
def test_sparse_attention_reads_a_quantized_cache(name, device):
    model = golden(name)
    with headrace.load(
        model.path, device=device, context=256, cache_type_k="q8_0", cache_type_v="q8_0"
    ) as engine:
        assert error(engine.logits(model.prompt), model.by_transformers) < tolerance("cuda")


@pytest.mark.parametrize("most", [50, 9999], ids=["by threads", "alone"])
def test_a_scaled_ngram_table_and_unfused_projections(most, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "ROWS_PER_READER", most)
    model = golden("qwen4exp")
    values = values_of(model.path)
    merged = [name for name in values if "down_inject" in name]
    tensors = [
        planned("per_layer_token_embd.weight", 4 * values["per_layer_token_embd.weight"], Type.BF16),
        planned("per_layer_token_embd.scale", np.array([0.25], "f")),
        *(planned(name.replace("_inject", ""), values[name][:-3]) for name in merged),
        *(planned(name.replace("_down", ""), values[name][-3:]) for name in merged),
    ]
    with load_with(
        rewrite(model.path, tmp_path / "edited.gguf", add=tensors, drop=merged), "cpu", 99
    ) as engine:
        assert error(engine.logits(model.prompt), model.by_transformers) < tolerance("cpu")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("attention.compress_ratios", [0, 0, 0], "compress_ratios is 0"),
        ("attention.indexer.top_k", 22, "22 tokens in blocks of 4"),
        ("attention.indexer.key_length", 16, "heads of 16, 24 rotated"),
        ("hyper_connection.count", 1, "1 streams"),
        ("ple.layers", [0, 2], "ple.layers must list 1 "),
        ("ple.layers", [3], "for layer 3"),
        ("ple.ngram_size", 1, "0 heads"),
        ("ple.layer_multipliers", [3, 5], "must list 3 "),
        ("ple.head_vocab_sizes", [0] * 6, "outside"),
        ("ple.head_offsets", [np.uint64(2**64 - 1)] * 6, "outside"),
        ("deepseek4:attention.compress_ratios", [0, 4, 64], "compressed by 64"),
        ("deepseek4:attention.output_group_count", 4, "6 heads of 128 in 4 groups"),
        ("deepseek4:hyper_connection.sinkhorn_iterations", 999, "999 Sinkhorn iterations"),
        ("deepseek4:rope.scaling.attn_factor", 1.5, "attn_factor is not implemented"),
        ("deepseek41:attention.compress_ratios", [0, 2, 2, 1, 4], "compressed by 4"),
        ("deepseek41:attention.compress_ratios", [0, 2, 1, 1, 1], "entries of 1 tokens for layer 2"),
        ("deepseek41:attention.indexer.source_layers", [3, 4], "entries of 2 tokens for layer 1"),
        ("deepseek41:attention.indexer.candidate_source_layer", 2, "layer 2 selects no candidates"),
        ("deepseek41:attention.indexer.candidate_top_k_blocks", 3, "10 entries cannot be selected from 3"),
        ("deepseek41:engram.pad_token_id", 264, "padded with token 264"),
        ("deepseek41:engram.token_map", [0, 1], "token_map must list 264 "),
        ("deepseek41:ple.layers", [3, 1], "not its own in order"),
        ("glm5-next:kda.gate_lower_bound", 5.0, "gate_lower_bound is 5.0"),
        ("glm5-next:kda.head_dim", 48, "heads have 48 values"),
        ("glm5-next:attention.indexer.kpool_select_tail", False, "select the unfinished block"),
        ("glm5-next:rope.dimension_count", 32, "rotated keys"),
        ("glm-dsa:attention.indexer.types", [False, True, True], "layer 0 is to reuse"),
    ],
)
def test_invalid_hyperparameters_are_refused(key, value, message, tmp_path):
    name, key = key.split(":") if ":" in key else ("qwen4exp", key)
    edited = rewrite(golden(name).path, tmp_path / "edited.gguf", {f"{name}.{key}": value})
    with pytest.raises(ModelError, match=message):
        headrace.load(edited, device="cpu")
