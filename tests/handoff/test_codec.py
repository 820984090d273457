"""What a slot file keeps, and how a damaged one is refused."""

import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.golden import golden
from support.placement import continue_from

import headrace
from headrace.errors import HeadraceError
from headrace.formats.slot_file import SlotReader
from headrace.formats.types import Type
from headrace.handoff.codec import SlotCodec
from headrace.handoff.layout import SlotLayout
from headrace.handoff.sections import WINDOW_SLACK
from headrace.kv_cache.host_state import restore_sequence, to_host_state

PLAIN = SlotLayout(4, Type.F16, Type.F16)
TOKENS = 100


class Saved:
    def __init__(self, name, context=4096):
        self.engine = headrace.load(golden(name).path, device="cpu", context=context)
        self.codec, self.prompt = SlotCodec(self.engine.model), golden(name).prompt[:TOKENS]
        with self.engine.session() as session:
            session.prefill(self.prompt)
            self.state = to_host_state(self.engine.kv_cache, session._sequence)
        self.data = self.encode(self.state)

    def encode(self, state, layout=PLAIN):
        return b"".join(self.codec.encode(state, layout))

    def decode(self, data):
        return self.codec.decode(np.frombuffer(data, np.uint8), "the file")


@pytest.fixture(scope="module")
def hybrid():
    return Saved("qwen35moe")


@pytest.mark.parametrize("layout", [PLAIN, SlotLayout(2, Type.F32, Type.F16, streams=3, transposed=True)])
def test_a_state_round_trips_bit_for_bit_with_its_layout(hybrid, layout):
    state, learned = hybrid.decode(hybrid.encode(hybrid.state, layout))
    assert replace(learned, rotated=True) == layout
    assert state.tokens == hybrid.prompt
    assert all(torch.equal(state.arrays[key], array) for key, array in hybrid.state.arrays.items())


@pytest.mark.parametrize("context", [128, 4096], ids=["full cache", "sliding-window cache"])
def test_a_restored_window_rewinds_only_as_far_as_its_kv_entries(context):
    saved = Saved("gpt-oss", context)
    state, _ = saved.decode(saved.data)
    assert saved.encode(state) == saved.data
    kv_cache, min_length = saved.engine.kv_cache, TOKENS - WINDOW_SLACK
    assert len(restore_sequence(kv_cache, state, min_length - 1).tokens) == 0
    with saved.engine.session() as session:
        continue_from(session, restore_sequence(kv_cache, state, min_length))
        assert len(session.tokens) == min_length
        restored = session.prefill(saved.prompt[min_length:])
        continue_from(session, kv_cache.open())
        session.prefill(saved.prompt[:min_length])
        assert torch.allclose(restored, session.prefill(saved.prompt[min_length:]), atol=1e-2)


def test_a_file_cut_anywhere_or_with_any_word_changed_never_crashes(hybrid):
    data, random = hybrid.data, np.random.default_rng(0)
    for end in [*range(40), *random.integers(len(data), size=40), len(data) - 1]:
        with pytest.raises(HeadraceError, match=r"ends early|not a slot file"):
            hybrid.decode(data[:end])
    refused, cache, head = 0, 12 + 4 * TOKENS, 20 + 28 * TOKENS
    for place in [4, 8, 12, *range(cache, cache + 32, 4), *range(head, head + 28, 4)]:
        for word in (0, 3, 2**31 - 1, 2**32 - 1):
            try:
                hybrid.decode(data[:place] + struct.pack("<I", word) + data[place + 4 :])
            except HeadraceError:
                refused += 1
    assert refused > 40  # the rest are words that nothing reads, or that were right


def test_values_that_are_not_numbers_are_refused(hybrid):
    with pytest.raises(HeadraceError, match="the matrices of layer 2 are not all finite"):
        hybrid.decode(hybrid.data[:-4] + struct.pack("<f", np.nan))


def test_another_models_file_is_refused(hybrid):
    with pytest.raises(
        HeadraceError, match=r"another model's: the history of layer 0 should have 960 values"
    ):
        hybrid.decode(Saved("qwen35").data)


@pytest.mark.parametrize(("media", "tokens"), [(0, [7, 8]), (1, None)])
def test_wrapped_tokens(media, tokens):
    data = np.frombuffer(struct.pack("<4sII6i", b"qsgg", 4, 6, -1, 1, 2, 7, 8, media), np.uint8)
    if media:
        with pytest.raises(HeadraceError, match="holds images"):
            SlotReader(data, "it")
    else:
        assert SlotReader(data, "it").tokens == tokens
