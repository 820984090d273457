"""A text is called too long only if it is."""

import random

import pytest
from support import llama_cpp
from text.vocabularies import byte_pairs, metadata

from headrace.formats.gguf import GgufFile
from headrace.text import tokenizer as length
from headrace.text.tokenizer import Tokenizer

UNITS = [" ", "\r\n", "=", "a", "the ", "7", "\uff10", "水", "🙂", "<|endoftext|>", "</s>", "    x = y\n"]


@pytest.fixture
def always_counting(monkeypatch):
    monkeypatch.setattr(length, "MIB", 0)
    monkeypatch.setattr(length, "_CHUNK", 1000)


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_a_text_that_just_fits_passes(name, always_counting, monkeypatch):
    monkeypatch.setattr(length, "_TOKENS_PER_CUT", length._TOKENS_PER_CUT // 16)  # to show the margin
    with GgufFile(llama_cpp.source() / f"models/ggml-vocab-{name}.gguf") as file:
        tokenizer = Tokenizer(file.metadata)
    draw = random.Random(0)
    mixed = "".join(draw.choice(UNITS) * draw.randint(1, 200) for _ in range(100))
    for text in [mixed, *("x" + unit * (5000 // len(unit)) for unit in UNITS)]:
        assert length.estimate_if_over(tokenizer, [text], len(tokenizer.encode(text, False))) is None


def test_a_cut_keeps_the_groups_of_a_number(always_counting):
    tokenizer = Tokenizer(metadata(byte_pairs(merges=[("1", "2"), ("12", "3")], pre="llama-bpe")))
    text = "xx" + "123" * 10_000
    assert length.estimate_if_over(tokenizer, [text], len(tokenizer.encode(text, False))) is None


def test_counting_stops_at_the_limit(monkeypatch):
    tokenizer, seen = Tokenizer(metadata(byte_pairs())), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **how: seen.append(text) or encode(text, **how))
    assert length.estimate_if_over(tokenizer, ["ab " * 2_000_000], 50_000) == 4_000_000
    assert sum(map(len, seen)) < 100_000
