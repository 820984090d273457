"""Slot files to and from a real llama-server, which is the oracle for both directions."""

import pytest
from support.gguf_edit import keys_of, rewrite
from support.golden import FURTHER, NAMES, RECENT
from support.handoff import TWINS, decode_server, subject
from support.logits import BFLOAT16, GAIN, LAYERS, error, tolerance
from support.placement import continue_from
from support.tiny import VARIANTS

import headrace
from headrace.handoff.codec import SlotCodec
from headrace.handoff.files import map_slot, write_slot
from headrace.handoff.model_check import PROBED_TOKENS, find_mismatch, find_prefix_mismatch
from headrace.kv_cache.host_state import restore_sequence, to_host_state
from headrace.layers.attention import kv_cache

Q8_0 = 2.3 / 127 / 12**0.5  # a rounding to it, as derived where the engine's own cache is tested
ROUNDINGS = {"q8_0": Q8_0, "q4_0": Q8_0 * 127 / 8, "bf16": BFLOAT16}
FLAGS = {
    "plain": "-np 1",
    "transposed": "-np 1 -fa off",
    "streams": "-np 2",
    "q8_0": "-np 1 -fa on -ctk q8_0 -ctv q8_0",
    "q4_0": "-np 1 -fa on -ctk q4_0 -ctv q4_0",
    "f32": "-np 1 -fa off -ctk f32 -ctv f32",
    "bf16": "-np 1 -fa off -ctk bf16 -ctv bf16",
}
# Every architecture once, and every layout on each kind of state. The last item is the engine's cache type.
USUAL = [
    ("llama3", "streams", "f16"),
    ("granitemoe", "transposed", "f16"),
    ("qwen3", "q8_0", "q8_0"),
    ("qwen3moe-wide", "q8_0", "f16"),
    ("qwen3moe-wide", "q4_0", "q4_0"),
    ("glm4moe", "plain", "q8_0"),
    ("gpt-oss", "transposed", "f16"),
    ("llama4", "streams", "f16"),
    ("gemma4-edge", "q8_0", "q8_0"),
    ("deepseek-v3", "plain", "f16"),
    ("narrower-latent", "q8_0", "q8_0"),
    ("draft-layer", "q8_0", "q8_0"),
    ("qwen35", "transposed", "f16"),
    ("qwen3next", "streams", "f16"),
    ("nemotron_h", "plain", "f16"),
    ("lfm2moe", "plain", "f16"),
    ("nemotron_h_moe", "transposed", "f16"),
]
# Their heads make no whole blocks of q8_0.
ODD_HEADS = ("llama-biased", "granite", "granite4", "granitemoe", "granitemoeshared")
UNCOMPARABLE = {
    *((name, layout) for name in ODD_HEADS for layout in ("q8_0", "q4_0")),
    # Without flash attention, llama.cpp attends to every token and keeps no keys for the indexer.
    *(("minimax-m3", layout) for layout in FLAGS if "-fa off" in FLAGS[layout]),
}
# A quantized cache tips these models' choices of tokens or of experts, so with one they choose all.
CHOOSING_ALL = {
    "glm-dsa": {"glm-dsa.attention.indexer.top_k": 256},
    "deepseek32": {"deepseek32.attention.indexer.top_k": 256},
    "minimax-m3": {"minimax-m3.attention.indexer.top_k": 16},
    "mixtral": {"llama.expert_used_count": "llama.expert_count"},
}
UNKNOWN_TO_CI = [*RECENT, *(name for name in FURTHER if FURTHER[name].recent)]
OTHERS = [
    pytest.param(
        name, layout, "f16", marks=pytest.mark.recent if name in UNKNOWN_TO_CI else pytest.mark.thorough
    )
    for name in [*VARIANTS, *NAMES, *FURTHER, *TWINS]
    for layout in FLAGS
    if (name, layout, "f16") not in USUAL and (name, layout) not in UNCOMPARABLE
]


@pytest.mark.parametrize(("name", "layout", "cache_type"), USUAL + OTHERS)
def test_each_side_continues_from_the_others_state(
    name, layout, cache_type, tiny, tmp_path, device, monkeypatch
):
    monkeypatch.setattr(kv_cache, "WINDOW_SLACK", 64)  # so that a short prompt wraps around the window
    model, prompt = subject(name, tiny, tmp_path)
    if layout in ("q8_0", "q4_0") and name in CHOOSING_ALL:
        keys = {key: keys_of(model).get(value, value) for key, value in CHOOSING_ALL[name].items()}
        model = rewrite(model, tmp_path / "dense.gguf", keys)
    context, types = 4 * len(prompt), {"cache_type_k": cache_type, "cache_type_v": cache_type}
    roundings = sum(2 * ROUNDINGS.get(type, 0) ** 2 for type in (layout, cache_type))
    limit = (2 * tolerance(device) ** 2 + GAIN**2 * LAYERS * roundings) ** 0.5
    with (
        decode_server(model, tmp_path, FLAGS[layout], context) as server,
        headrace.load(model, device=device, context=context, **types) as engine,
        engine.session() as session,
    ):
        codec, pool = SlotCodec(engine.model), engine.kv_cache
        server.complete(prompt[:-1], id_slot=0)
        server.slot("save", "theirs")
        _, alone = server.scores(prompt, id_slot=0)
        server.slot("erase")
        theirs, learned = codec.decode(map_slot(tmp_path / "theirs"), "theirs")

        with engine.session() as probe:
            probe.prefill(prompt[:PROBED_TOKENS])
            assert find_prefix_mismatch(codec.sections.records, probe.host_state(), theirs, learned) is None
        session.prefill(prompt[:-1])
        ours = to_host_state(pool, session._sequence)
        assert find_mismatch(codec.sections.records, ours, theirs, learned) is None
        write_slot(tmp_path / "ours", codec.encode(ours, learned))
        server.slot("restore", "ours", id=learned.streams - 1)
        reused, handed = server.scores(prompt, id_slot=learned.streams - 1)
        assert reused == len(prompt) - 1
        assert error(handed, alone) < limit

        own = session.prefill(prompt[-1:])
        continue_from(session, restore_sequence(pool, theirs))
        assert session.tokens == prompt[:-1]
        assert error(session.prefill(prompt[-1:]), own) < limit
