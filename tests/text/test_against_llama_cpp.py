"""The ids and stop tokens are llama.cpp's: by its stored vectors, and by running its tokenizer."""

import itertools
import json
import os
import random
import re
import subprocess
import unicodedata

import pytest
from gguf import TokenType
from support import llama_cpp
from text.vocabularies import byte_pairs, character_pairs, prefixed, sentence_pieces

from headrace.formats.gguf import GgufFile
from headrace.formats.gguf_writer import write_gguf
from headrace.text.bpe import split_words, to_byte_level
from headrace.text.pretokenizers import RULES
from headrace.text.tokenizer import Tokenizer

MARKS = ["e\u0301", "\u0301", "\u0323\u0302", "नमस्ते", "สวัสดี", "\ufe0f"]
ATOMS = [
    *["the", "The", "HTTP", "camelCase", "a", "Z"],
    *["Привет", "ÉCOLE", "ß", "ǅ", "漢字", "かな", "カナ", "한글"],
    *["'s", "'S", "'t", "'re", "'VE", "'m", "'lL", "'ll", "'d", "'\u017f", "'", "\u2019s"],
    *["1", "23", "4567", "12345678901", "٣٤", "²", "Ⅷ", "3.14"],
    *["->", "=>", "::", "//", "...", *"/_(]{\\`$+^|<>@#"],
    *"。€©🙂\u200d\u200b\ufeff▁\x01\x1c\x7f",
    *["  ", "    ", "\n\n", "\r\n", *"   \t\n\r\x0b\x85\xa0\u2028\u3000"],
]
TAGS = ["<s>", "<|endoftext|>", "<|im_end|>", "<fim_prefix>"]
GEMMA_TAGS = ["</s>", "> </", "<turn|>", "<|tool_response>", "<|channel>", "\n" * 40]
CODE = "int *p = node->next->value; // 12345678901234567890 x->y 0.000001 cafe\u0301 Vie\u0323\u0302t\r\n"


def random_text(atoms, count=4000):
    return "".join(random.Random(0).choices(atoms, k=count))


def load(path):
    with GgufFile(path) as file:
        return Tokenizer(file.metadata)


def vocabulary_file(name):
    return llama_cpp.source() / "models" / f"ggml-vocab-{name}.gguf"


def write(tmp_path, keys):
    write_gguf(tmp_path / "vocabulary.gguf", "llama", prefixed(keys), [])
    return tmp_path / "vocabulary.gguf"


def run_llama_cpp(path, text, *flags):
    """Its ids for `text`, and its stop tokens."""
    command = [llama_cpp.tool("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape", *flags]
    verbose = os.environ | {"LLAMA_ARG_LOG_VERBOSITY": "4"}  # a current build lists them only then
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True, env=verbose)
    return json.loads(done.stdout), {int(id) for id in re.findall(rb"EOG token += (\d+)", done.stderr)}


@pytest.mark.parametrize(
    "name",
    [
        *["llama-spm", "phi-3", "llama-bpe", "qwen2", "qwen35", "refact", "starcoder"],
        *["gpt-2", "mpt", "falcon", "deepseek-coder", "deepseek-llm", "gemma-4"],
    ],
)
def test_real_vocabulary(name):
    path = vocabulary_file(name)
    tokenizer = load(path)

    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    vectors = [
        list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special=False, parse_special=False) for text in texts] == vectors

    text = CODE + random_text([*ATOMS, *MARKS, *(GEMMA_TAGS if name == "gemma-4" else TAGS)])
    assert (tokenizer.encode(text), tokenizer.stop_tokens) == run_llama_cpp(path, text)


# Build 9222 misreads the first three, and does not know the others.
RECENT = (
    "pixtral",
    "afmoe",
    "tiny_aya",
    "glm5",
    "cohere2moe",
    "flint",
    "hy_v4",
    "laguna",
    "mellum2",
    "tekken-num3",
)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.recent] * (name in RECENT)) for name in RULES]
)
def test_rule(name, tmp_path):
    """Every two bytes merge, so a word boundary in the wrong place changes the ids."""
    atoms = ATOMS if RULES[name] in (RULES["tekken"], RULES["gpt-4o"]) else ATOMS + MARKS
    letters = sorted(set(to_byte_level("".join(atoms))))
    merges = list(itertools.product(letters, repeat=2))
    random.Random(0).shuffle(merges)
    unreachable = {"the": TokenType.NORMAL, to_byte_level(" the"): TokenType.NORMAL}
    path = write(tmp_path, byte_pairs(merges, unreachable, pre=name))
    text = random_text(atoms)
    ids = load(path).encode(text)
    if name == "glm4":  # llama.cpp's source gives it Llama 3's rule with no BOS; build 9222 always merges
        path = write(tmp_path, byte_pairs(merges, unreachable, pre="llama-bpe", add_bos_token=False))
    assert ids == run_llama_cpp(path, text)[0]


@pytest.mark.parametrize("name", ["deepseek-llm", "kimi-k2"])
def test_rules_that_list_their_letters(name, tmp_path):
    """An "a" merges with whatever byte follows it, unless a word ends there."""
    cased = [code for code in range(0x20000) if unicodedata.category(chr(code)) in ("Lu", "Ll", "Lt")]
    others = [*range(0x2000, 0x2070), *range(0x3000, 0x3010), *range(0xFF00, 0xFF70)]
    edges = [code - step for code in range(0x3400, 0x30100, 0x10) for step in (0, 1)]
    text = "".join(f"a{chr(code)}\n" for code in cased + others + edges if chr(code).isprintable())
    path = write(
        tmp_path, byte_pairs([("a", letter) for letter in sorted(set(to_byte_level(text)))], pre=name)
    )
    assert load(path).encode(text) == run_llama_cpp(path, text)[0]


@pytest.mark.parametrize("name", ["tekken", "pixtral", "gpt-4o"])
def test_marks_stay_in_a_cased_word(name):
    """So say these models' own tokenizers and llama.cpp's source, though build 9222 cuts at each mark."""
    words = ["Vie\u0323\u0302t", "Nam", " नमस्ते", " สวัสดี"]
    assert split_words("".join(words), RULES[name].patterns) == list(map(to_byte_level, words))


@pytest.mark.parametrize("parse_special", [True, False])
def test_special_tokens(parse_special, tmp_path):
    added = {
        **dict.fromkeys(
            ["<think>", "<tool_call>", "ab", "bab<", "aaa", "é>", "<|im_end|>"], TokenType.USER_DEFINED
        ),
        **dict.fromkeys(["<|im_start|>", "<think>ab", "<|channel|>"], TokenType.CONTROL),
        **{"<unk>": TokenType.UNKNOWN, "<pad>": TokenType.UNUSED, "<|fim_prefix|>": TokenType.NORMAL},
    }
    path = write(tmp_path, byte_pairs([("a", "a")], added, add_bos_token=True, add_eos_token=True))
    text = random_text([*added, "a", "b", "<", ">", " ", "<s>"])
    flags = [] if parse_special else ["--no-parse-special"]
    assert load(path).encode(text, parse_special=parse_special) == run_llama_cpp(path, text, *flags)[0]


@pytest.mark.parametrize("add_space_prefix", [None, False])
def test_sentence_pieces_with_tied_scores_and_tokens_that_span_words(add_space_prefix, tmp_path):
    chance = random.Random(0)
    pieces = [
        "".join(letters) for size in (1, 2, 3, 4) for letters in itertools.product("ab]▁é", repeat=size)
    ]
    scores = {piece: -chance.randrange(5) for piece in chance.sample(pieces, 400) if "a▁" not in piece}
    path = write(tmp_path, sentence_pieces(scores, add_space_prefix=add_space_prefix))
    text = random_text([*"aabb]  é🙂\n", "<s>", "<unk>"])
    assert load(path).encode(text) == run_llama_cpp(path, text)[0]


def test_gemma_4_merges_within_lines_and_always_adds_bos(tmp_path):
    merges = [("a", "\n"), ("a", "▁"), ("▁", "b"), ("\n", "\n"), ("a▁", "é"), ("b", "b")]
    path = write(tmp_path, character_pairs(merges, unmerged=["\n\n\n", "ab"], add_bos_token=False))
    text = random_text([*"aabb  é🙂\n\n\n", "<s>"])
    assert load(path).encode(text) == run_llama_cpp(path, text)[0]


def test_a_merge_listed_twice_and_a_byte_with_no_token(tmp_path):
    keys = byte_pairs([("a", "b"), ("b", "c")])
    keys["merges"].append("a b")
    keys["tokens"][keys["tokens"].index("x")] = "unrelated"
    path = write(tmp_path, keys)
    assert load(path).encode("abc axb") == run_llama_cpp(path, "abc axb")[0]


@pytest.mark.parametrize(
    ("texts", "stops"),
    [
        (["<|end|>", "<|call|>", "<|return|>", "<|start|>"], ["<|call|>", "<|return|>"]),  # gpt-oss
        (["[EOS]", "[EOT]", "[PAD]", "[BOS]", "<|im_middle|>"], ["[EOS]", "[EOT]", "[PAD]"]),  # Kimi-K2
        (["<|end|>", "<|user|>"], ["<|end|>"]),
        (["<|eot_id|>", "<|eom_id|>", "<|python_tag|>"], ["<|eot_id|>", "<|eom_id|>"]),
        (["<|fim_prefix|>", "<|fim_pad|>", "<|file_sep|>"], ["<|fim_pad|>", "<|file_sep|>"]),
    ],
)
def test_stop_tokens(texts, stops, tmp_path):
    keys = byte_pairs(added=dict.fromkeys(texts, TokenType.CONTROL))
    path = write(tmp_path, keys)
    expected = {keys["tokens"].index(text) for text in ["</s>", *stops]}
    assert load(path).stop_tokens == expected == run_llama_cpp(path, "a")[1]


@pytest.mark.recent
@pytest.mark.parametrize("pre", ["flint", "qwen2"])
def test_only_flint_stops_at_undeclared_turns(pre, tmp_path):
    path = write(tmp_path, byte_pairs(added=dict.fromkeys(["<|user|>", "<|observation|>"], 3), pre=pre))
    stops = load(path).stop_tokens
    assert stops == run_llama_cpp(path, "a")[1] and len(stops) == (3 if pre == "flint" else 1)


def test_glm_stops_where_the_user_or_a_tool_would_speak(tmp_path):
    texts = ["<|endoftext|>", "<|user|>", "<|observation|>", "[gMASK]", "<|assistant|>"]
    keys = byte_pairs(added=dict.fromkeys(texts, TokenType.CONTROL), pre="glm4")
    ids = map(keys["tokens"].index, texts[:4])
    keys |= {f"{role}_token_id": id for role, id in zip(["eos", "eot", "eom", "bos"], ids, strict=True)}
    path = write(tmp_path, keys)
    tokenizer = load(path)
    assert (tokenizer.encode("[gMASK]a"), tokenizer.stop_tokens) == run_llama_cpp(path, "[gMASK]a")
