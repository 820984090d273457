import random

import pytest
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st
from support import llama_cpp
from text.vocabularies import byte_pairs, character_pairs, metadata, sentence_pieces

from headrace.errors import HeadraceError, ModelError
from headrace.formats.gguf import GgufFile
from headrace.text.pretokenizers import RULES
from headrace.text.tokenizer import _TOKENS_PER_CUT, Tokenizer, estimate_if_over

ADDED = {"<think>": TokenType.USER_DEFINED, "<tool_call>": TokenType.USER_DEFINED, "<pad>": TokenType.UNUSED}
BPE = byte_pairs(added=ADDED)
SPM = sentence_pieces({"▁": -3, "a": -2, "b": -2, "▁a": -1})
GEMMA = character_pairs()
EACH_MODEL = pytest.mark.parametrize(
    "keys", [BPE, SPM | {"add_space_prefix": False}, GEMMA], ids=["bpe", "spm", "gemma"]
)


def build(keys, **changes):
    return Tokenizer(metadata(keys | changes))


@EACH_MODEL
@settings(derandomize=True, deadline=None, database=None)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_text_survives_whole_and_streamed(keys, text):
    tokenizer = build(keys)
    ids = tokenizer.encode(text, parse_special=False)
    stream = tokenizer.stream()
    assert tokenizer.decode(ids) == text
    assert "".join(map(stream.push, ids)) + stream.flush() == text


@EACH_MODEL
def test_a_stream_holds_a_character_until_it_is_whole(keys):
    tokenizer = build(keys)
    ids = tokenizer.encode("🙂", add_special=False)
    stream = tokenizer.stream()
    assert [stream.push(token) for token in [*ids, ids[0]]] == ["", "", "", "🙂", ""]
    assert stream.flush() == "\ufffd"


def test_user_defined_tokens_are_always_whole_and_shown_and_control_tokens_on_request():
    tokenizer = build(BPE)
    think, call, pad = map(BPE["tokens"].index, ADDED)
    assert tokenizer.encode("<think><tool_call>", parse_special=False) == [think, call]
    assert tokenizer.encode("</s>") == [tokenizer.eos]
    assert len(tokenizer.encode("</s>", parse_special=False)) == 4
    assert tokenizer.decode([think, pad, tokenizer.eos]) == "<think>"
    assert tokenizer.decode([think, pad, tokenizer.eos], special=True) == "<think></s>"


def test_suppressed_tokens_are_those_listed_that_exist():
    assert build(GEMMA).suppressed_tokens == set()
    assert build(GEMMA, suppress_tokens=[-1, 0, 261, 262]).suppressed_tokens == {0, 261}


def test_empty_text_is_only_what_the_file_adds():
    assert build(BPE).encode("") == []
    assert build(SPM).encode("") == [1]
    assert build(SPM, add_bos_token=False, add_eos_token=True).encode("") == [2]


@pytest.mark.parametrize("name", ["qwen2", "tekken", "gpt-4o", "refact", "deepseek-coder", "deepseek-v3"])
@pytest.mark.parametrize("character", " \nA")
def test_a_long_run_of_one_character(name, character):
    """At this length, quadratic work would not end."""
    text = character * 200_000 + "!"
    tokenizer = build(BPE, pre=name)
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("name", ["deepseek-llm", "kimi-k2"])
def test_a_long_run_of_spaces_inside_a_word(name):
    text = " " * 200_000 + "1"
    tokenizer = build(BPE, pre=name)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_long_sentence_piece_word_and_many_special_tokens():
    tokenizer = build(sentence_pieces({"▁": 0, "a": 0, "aa": 0}))
    assert tokenizer.encode("a" * 100_000) == [1, 259] + [261] * 50_000
    assert tokenizer.encode("</s>" * 100_000) == [1] + [2] * 100_000


@pytest.mark.parametrize("name", ["qwen2", "gpt-2"])
def test_the_longest_run_of_spaces_that_is_not_refused(name):
    """All but the last space are one word, or the merges would take it."""
    tokenizer = build(byte_pairs([("Ġ", "Ġ")]), pre=name)
    a, space, two_spaces = (tokenizer.encode(text)[0] for text in ("a", " ", "  "))
    assert tokenizer.encode("a" + " " * 1_999_998 + "a") == [a, *[two_spaces] * 999_998, space, space, a]


@pytest.mark.parametrize(("keys", "byte"), [(BPE, "z"), (character_pairs([("a", "b")]), "<0x7A>")])
def test_a_byte_with_no_token_is_dropped_but_keeps_its_neighbors_apart(keys, byte):
    tokens = ["unrelated" if text == byte else text for text in keys["tokens"]]
    tokenizer = build(keys, tokens=tokens, token_type=None)
    assert tokenizer.encode("azb", add_special=False) == [tokens.index("a"), tokens.index("b")]


def test_an_added_token_in_plain_text_does_not_stand_for_a_word():
    keys = byte_pairs([("Ġ", "Ġ")], {"  ": TokenType.UNUSED, "水": TokenType.CONTROL}, pre="glm4")
    assert build(keys).encode("  ") == [keys["tokens"].index("ĠĠ")]
    assert len(build(keys).encode("水", parse_special=False)) == 3


@pytest.mark.parametrize("character", " Aé")
def test_a_run_too_long_for_the_regex_engine_is_refused(character):
    with pytest.raises(HeadraceError, match="unbroken run of 1,000,000"):
        build(BPE, pre="tekken").encode("12 " + character * 12_000_000)


def test_a_sentence_piece_word_past_the_limit_is_refused():
    with pytest.raises(HeadraceError, match="1,000,000 characters in an unbroken run"):
        build(SPM).encode("a" * 1_000_001)


@EACH_MODEL
def test_bad_ids_and_lone_surrogates_are_named(keys):
    tokenizer = build(keys)
    for token in (-1, tokenizer.size):
        for use in (tokenizer.piece, tokenizer.stream().push, lambda token: tokenizer.decode([5, token])):
            with pytest.raises(HeadraceError, match=f"token id {token} is outside"):
                use(token)
    with pytest.raises(HeadraceError, match=r"character 2 is a lone surrogate, U\+D83D"):
        tokenizer.encode("ab\ud83d")


def test_a_character_that_no_token_can_spell_is_named():
    tokenizer = build(SPM, tokens=["<unk>", "<s>", "</s>", "▁"], token_type=None, scores=None)
    with pytest.raises(HeadraceError, match="no token for 'z'"):
        tokenizer.encode("z")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (BPE | {"pre": "qwen99"}, f"'qwen99'.*not implemented.*{min(RULES)}"),
        (BPE | {"pre": None}, "lacks the key tokenizer.ggml.pre"),
        (BPE | {"model": "bert"}, "'bert'.*not implemented"),
        (GEMMA | {"metaspace.prepend_scheme": "first"}, "prepend_scheme = 'first' is not implemented"),
        (BPE | {"tokens": None}, "lacks the key tokenizer.ggml.tokens"),
        (BPE | {"tokens": []}, "no tokens"),
        (BPE | {"tokens": ["a", *BPE["tokens"][1:]]}, "'a' appears twice"),
        (BPE | {"token_type": [1, 1]}, "token_type has 2 entries for 262 tokens"),
        (SPM | {"scores": [0.0]}, "scores has 1 entries for 263 tokens"),
        (BPE | {"eos_token_id": 262}, "eos_token_id is 262, but there are 262 tokens"),
        (SPM | {"bos_token_id": -1}, "bos_token_id is -1"),
        (BPE | {"bos_token_id": None, "add_bos_token": True}, "adds BOS but lacks"),
        (BPE | {"merges": None}, "lacks the key tokenizer.ggml.merges"),
        (BPE | {"merges": ["ab"]}, "the merge 'ab'"),
        (BPE | {"merges": ["b a"]}, "the merge 'b a'"),
        (BPE | {"merges": ["<thi nk>"]}, "the merge '<thi nk>'"),
        (SPM | {"token_type": [int(TokenType.BYTE)] * 263}, "the byte token '<unk>'"),
    ],
)
def test_a_damaged_or_unknown_vocabulary_is_refused(keys, message):
    with pytest.raises(ModelError, match=f"made-up.gguf.*{message}"):
        build(keys)


UNITS = [" ", "\r\n", "=", "a", "the ", "7", "\uff10", "水", "🙂", "<|endoftext|>", "</s>", "    x = y\n"]


@pytest.fixture
def always_counting(monkeypatch):
    monkeypatch.setattr("headrace.text.tokenizer.MIB", 0)
    monkeypatch.setattr("headrace.text.tokenizer._COUNT_CHUNK", 1000)


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_a_text_that_just_fits_passes(name, always_counting, monkeypatch):
    monkeypatch.setattr(
        "headrace.text.tokenizer._TOKENS_PER_CUT", _TOKENS_PER_CUT // 16
    )  # to show the margin
    with GgufFile(llama_cpp.source() / f"models/ggml-vocab-{name}.gguf") as file:
        tokenizer = Tokenizer(file.metadata)
    draw = random.Random(0)
    mixed = "".join(draw.choice(UNITS) * draw.randint(1, 200) for _ in range(100))
    for text in [mixed, *("x" + unit * (5000 // len(unit)) for unit in UNITS)]:
        assert estimate_if_over(tokenizer, [text], len(tokenizer.encode(text, False))) is None


def test_a_cut_keeps_the_groups_of_a_number(always_counting):
    tokenizer = Tokenizer(metadata(byte_pairs(merges=[("1", "2"), ("12", "3")], pre="llama-bpe")))
    text = "xx" + "123" * 10_000
    assert estimate_if_over(tokenizer, [text], len(tokenizer.encode(text, False))) is None


def test_counting_stops_at_the_limit(monkeypatch):
    tokenizer, seen = Tokenizer(metadata(byte_pairs())), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **how: seen.append(text) or encode(text, **how))
    assert estimate_if_over(tokenizer, ["ab " * 2_000_000], 50_000) == 4_000_000
    assert sum(map(len, seen)) < 100_000
