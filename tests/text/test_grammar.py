import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from gguf import TokenType
from text.vocabularies import byte_pairs, metadata

from headrace.text.grammar import from_json_schema
from headrace.text.grammar_limits import GrammarError
from headrace.text.tokenizer import Tokenizer

ADDED = {"<think>": TokenType.USER_DEFINED, "<|tool|>": TokenType.CONTROL, "<|im_end|>": TokenType.CONTROL}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(metadata(byte_pairs(added=ADDED)))


def allowed(tokenizer, grammar, after=""):
    matcher = tokenizer.grammars.start(grammar)
    for token in tokenizer.encode(after):
        matcher.advance(token)
    return {tokenizer.piece(token) for token in matcher.allowed}


def chain(length, link="{}"):
    rules = [f'r{n}: "a" ' + link.format(f"r{n + 1}") for n in range(length)]
    return "\n".join(["start: r0", *rules, f'r{length}: "b"'])


def references(length):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def test_only_control_tokens_are_special(tokenizer):
    assert tokenizer.control_texts == {"<s>", "</s>", "<|tool|>", "<|im_end|>"}
    assert allowed(tokenizer, "start: <|tool|>") == {b"<|tool|>"}
    assert allowed(tokenizer, 'start: "<|tool|>"') == {b"<"}
    assert allowed(tokenizer, 'start: "<think>"') == {b"<", b"<think>"}
    with pytest.raises(GrammarError, match="unknown special token"):
        tokenizer.grammars.start("start: <think>")


def test_every_stop_token_is_allowed_where_the_grammar_accepts(tokenizer):
    assert allowed(tokenizer, "start: /x+/") == {b"x"}
    assert allowed(tokenizer, "start: /x+/", "x") == {b"x", b"</s>", b"<|im_end|>"}


def test_a_stop_token_that_is_ordinary_text_cannot_end_a_reply_early():
    tokenizer = Tokenizer(metadata(byte_pairs(eos_token_id=256)))
    assert tokenizer.piece(tokenizer.eos) == b"ab"
    assert allowed(tokenizer, 'start: "abc"') == {b"a"}


@pytest.mark.parametrize(
    "grammar",
    [from_json_schema({"x-guidance": {"whitespace_pattern": r"\s+"}}), "start: %json {} // no %json here"],
    ids=["schema", "lark"],
)
def test_json_cannot_run_on_in_whitespace(tokenizer, grammar):
    assert b" " in allowed(tokenizer, grammar, '{"a":')
    for text in ("", "{", '{"a"', '{"a": ', "[1", "[1, ", "[1]"):
        assert not any(piece.isspace() for piece in allowed(tokenizer, grammar, text))


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('start: "' + "a" * 2**20 + '"', "1,048,576 characters"),
        ("start: " + '"a"? ' * 5000, "5,000 symbols in one rule"),
        ("".join(f"r{n}: " + '"a" ' * 4000 + "\n" for n in range(13)), "50,000 symbols"),
        (chain(5000), "1,000 levels"),
        (chain(5000, '\n\n| {} | "c" start'), "1,000 levels"),
        (chain(300, "(" * 25 + "{}" + ")" * 25), "1,000 levels"),
        ("start: %lark { " + chain(5000) + "\n}", "1,000 levels"),
        ("start: %json " + json.dumps(references(900)), "nested too deeply"),
        ("start: %json " + '{"items":' * 101 + "{}" + "}" * 101, "100 levels of nesting"),
        ("start: %json " + json.dumps({"properties": dict.fromkeys(range(1001), True)}), "1,000 members"),
        ("start: %json " + json.dumps({"required": list(map(str, range(50_000)))}), "4,000 properties"),
        ("start: %json " + json.dumps({"patternProperties": dict.fromkeys(range(101), True)}), "100 pattern"),
        ("start: %json " + "[" * 100_000, "not valid JSON"),
        ('start: "\ud800"', "lone surrogate"),
    ],
    ids=range(14),
)
def test_what_is_refused_before_it_is_compiled(tokenizer, grammar, message):
    with pytest.raises(GrammarError, match=message):
        tokenizer.grammars.start(grammar)


def test_grammars_near_the_limits_compile_on_a_thread(tokenizer):
    wide = "start: " + " | ".join(f"r{n}" for n in range(1500)) + "\n"
    wide += "\n".join(f'r{n}: "a" ("{n}")' for n in range(1500))
    grammars = [chain(995), wide, from_json_schema(references(120))]
    with ThreadPoolExecutor() as pool:
        firsts = list(pool.map(lambda grammar: allowed(tokenizer, grammar), grammars))
    assert firsts == [{b"a"}, {b"a"}, {b"["}]


def test_threads_share_one_view_of_the_vocabulary():
    tokenizer = Tokenizer(metadata(byte_pairs()))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: tokenizer.grammars, range(8)))) == 1


def test_llguidance_is_imported_only_for_a_grammar():
    modules = "headrace.text.tokenizer, headrace.text.grammar, headrace.engine.request"
    code = f"import sys, {modules}; sys.exit('llguidance' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
