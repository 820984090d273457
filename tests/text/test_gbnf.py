from collections import Counter

import pytest
from support import llama_cpp
from text.grammars import accepts, calls_in

from headrace.text.grammar import from_gbnf
from headrace.text.grammar_limits import GrammarError

SAMPLES = {  # for each of llama.cpp's grammars, a text that fits and one that does not
    "arithmetic": ("a+1=2\n(x1 *3)= y\n", "a+1=2"),
    "c": ("int f(char c){int x = g(1, c)+2;/* so */while(x<3){x = -x;}return x;}", "int f(){return;}"),
    "chess": ("1. e4 e5\n2. Nf3 O-O+\n", "1. e9 e5\n2. Nf3 Nc6\n"),
    "english": ("It's [1] \\ ok, isn't it?", "two  spaces"),
    "japanese": ("こんにちは 世界。", "hello"),
    "json": ('{"a": [1.5e3, "\\u00e9 水", null],\n  "b": {}}', '{"a": 01}'),
    "json_arr": ('[\n{"a": 1},\n2]', "[1]"),
    "list": ("- one\n- two\n", "- one\u2028\n"),
}
THINK, END_THINK = (1, b"<think>"), (2, b"</think>")


def test_llama_cpps_grammars():
    paths = sorted((llama_cpp.source() / "grammars").glob("*.gbnf"))
    assert [path.stem for path in paths] == list(SAMPLES)
    for path in paths:
        grammar = from_gbnf(path.read_text())
        assert [accepts(grammar, text) for text in SAMPLES[path.stem]] == [True, False], path.stem


def parts_of(expression):
    """Text is bytes. `token(ID)` and `token(ID, PIECE)` become pairs."""
    for item in expression:
        if isinstance(item, list):
            id = int(item[0][0])
            yield id, item[1][0] if item[1:] else b"<[%d]>" % id
        elif item != "token":
            yield item


def test_the_cases_of_llama_cpps_integration_test():
    count, wrong = 0, []
    for (name,), source, *lists in calls_in("test-grammar-integration.cpp", "test_grammar"):
        grammar = from_gbnf(b"".join(source).decode())
        for (texts,), fits in zip(lists, (True, False), strict=True):
            count += len(texts)
            cases = [list(parts_of(text)) for text in texts]
            wrong += [name.decode() for parts in cases if accepts(grammar, *parts) != fits]
    # llguidance takes a token that fits both a token rule and text as the token, and lets it hold any bytes.
    assert Counter(wrong) == {
        "byte-split characters under token rules": 1,
        "token rule alternative after a char rule": 1,
        "tokens named by a negated set are opaque to char rules": 4,
    }
    assert count > 150


@pytest.mark.parametrize("recursion", ["", '\nunused ::= "(" unused ")" | "x"'], ids=["regular", "recursive"])
@pytest.mark.parametrize(
    ("source", "fitting", "others"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', ["ss", "mills"], ["s", "mill"]),
        ('root ::= ("ab" | "abcd") "ce"', ["abce", "abcdce"], ["abcd"]),
        (r'root ::= [a\-z/] "\-\[\x41\u00e9\U0001F999"', ["--[Aé🦙", "/-[Aé🦙"], ["b-[Aé🦙"]),
        (r"root ::= [^\uD000-\uDFFF^] [+-] [z-a&]", ["a-&"], ["^-&", "\ud000-&", "a-b"]),
        ("root ::= . .", ["\n水"], ["a"]),
        ('root ::= | "a"{ 2 , 3 }? "b"{0} "c"{0,}', ["", "aa", "aaacc"], ["a", "aab"]),
        ('root ::= "ab"{2} ()', ["abab"], ["abb"]),
        (
            '\ufeff# "x\r\n\r\nroot ::= "#" # y\r\n  | start\r\nstart ::= "a"\r\nstart ::= "b"',
            ["#", "b"],
            ["a"],
        ),
        ('root ::= "%json {" "<gbnf:a>" [ ]*', ["%json {<gbnf:a> "], []),
    ],
)
def test_it_means_what_it_does_in_llama_cpp(source, fitting, others, recursion):
    grammar = from_gbnf(source + recursion)
    assert [text for text in fitting + others if accepts(grammar, text)] == fitting


def test_tokens_by_their_text():
    grammar = from_gbnf('root ::= <think> !</think>* </think> "a"')
    assert accepts(grammar, THINK, "so", THINK, END_THINK, "a")
    assert not accepts(grammar, THINK, END_THINK, END_THINK, "a")
    assert not accepts(grammar, "<think>", THINK, END_THINK, "a")
    with pytest.raises(GrammarError, match="names <think>, which is not one token"):
        accepts(grammar, "a")


def test_long_and_wide_grammars():
    words = " | ".join(f'"w{n}"' for n in range(2400))
    assert accepts(from_gbnf(f'root ::= "[" root "]" | {words}'), "[w77]")
    assert not accepts(from_gbnf(f'root ::= "{"water " * 30_000}"'), "water ")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('start ::= "a"', "'root' not found"),
        ("root ::= missing", "'missing' not found"),
        ('"a"', "expected a name and ::= in line 1"),
        ('\nroot ::= "a', "unexpected text in line 2"),
        (r'root ::= "\d"', r"unknown escape \\d"),
        (r"root ::= [\x4]", r"unknown escape \\x"),
        ('root ::= ("a"', r"expected \)"),
        ('root ::= "a")', r"nothing comes before \)"),
        ("root ::= *", r"nothing comes before \*"),
        ('root ::= "a"{3,2}', "wrong order"),
        ("root ::= " + "(" * 2000 + '"a"' + ")" * 2000, "1,000 levels"),
        ("root ::= " + ". " * 50_000, "50,000 symbols"),
        ("#" * (2**20 + 1), "1,048,576 characters"),
    ],
    ids=range(13),
)
def test_what_is_refused(source, message):
    with pytest.raises(GrammarError, match=message):
        accepts(from_gbnf(source), "a")
