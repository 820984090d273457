import json
import math
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field
from server.scripted import ScriptedEngine

import headrace
from headrace.engine.request import Request
from headrace.engine.sampler import SamplingParams
from headrace.errors import ContextError, HeadraceError
from headrace.text.grammar import from_json_schema


def ask(engine, prompt="Q>", **fields):
    """The texts of the tokens generated, and the end."""
    _, *tokens, end = engine.session.answer(Request(engine.tokenizer.encode(prompt), **fields))
    assert (end.held, end.generated) == (len(engine.tokens), len(tokens))
    return [token.text for token in tokens], end


@pytest.mark.parametrize(
    ("fields", "texts", "reason"),
    [
        ({}, ["a", "", "é", "b", "c", ""], "stop_token"),
        ({"max_tokens": 1}, ["a"], "max_tokens"),
        ({"max_tokens": 2}, ["a", "\ufffd"], "max_tokens"),
        ({"stop": ["éb"]}, ["a", "", "", ""], "stop_string"),
        ({"stop": ["éb"], "max_tokens": 4}, ["a", "", "", ""], "stop_string"),
        ({"stop": ["ébx"]}, ["a", "", "", "", "ébc", ""], "stop_token"),
        ({"stop": ["ébx"], "max_tokens": 4}, ["a", "", "", "éb"], "max_tokens"),
        ({"stop": ["cx", "Q"]}, ["a", "", "é", "b", "", "c"], "stop_token"),
    ],
)
def test_where_a_reply_ends(fields, texts, reason):
    engine = ScriptedEngine("aébc")
    generated, end = ask(engine, **fields)
    assert (generated, end.reason) == (texts, reason)
    assert len(engine.passes) == len(texts)  # none for the last token


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"min_indent": 1}, "a\n\t b\n c\n"),
        ({"min_indent": 2}, "a\n\t b\n "),
        ({"max_seconds": -1}, "a\n"),
    ],
)
def test_limits_on_lines(fields, text):
    texts, end = ask(ScriptedEngine("a\n\t b\n c\nd"), **fields)
    assert ("".join(texts), end.reason) == (text, "max_tokens")


@pytest.mark.parametrize(
    ("grammar", "fields", "texts", "reason"),
    [
        ('"abxy"', {}, ["a", "b", "x", "y"], "stop_token"),  # the model wants to stop after "ab"
        ('"abx"', {"ignore_eos": True}, ["a", "b", "x"], "stop_token"),
        ('"abx"', {"max_tokens": 3}, ["a", "b", "x"], "stop_token"),
        ('"abx"', {"max_tokens": 2}, ["a", "b"], "max_tokens"),
        ("/abx*/", {}, ["a", "b", ""], "stop_token"),
        ("/abx*/", {"ignore_eos": True, "max_tokens": 3}, ["a", "b", "x"], "max_tokens"),
        ('<s> "x"', {"special": True}, ["<s>", "x"], "stop_token"),
        ('"a" </s>', {"special": True}, ["a", ""], "stop_token"),
        ('"ab" (</s> "y" | "x")', {}, ["a", "b", "x"], "stop_token"),
        ('""', {}, [], "stop_token"),
    ],
)
def test_where_a_reply_with_a_grammar_ends(grammar, fields, texts, reason):
    generated, end = ask(ScriptedEngine("ab"), grammar=f"start: {grammar}", **fields)
    assert (generated, end.reason) == (texts, reason)


def test_a_grammar_that_needs_a_banned_token_fails():
    with pytest.raises(HeadraceError, match="no token that may be drawn"):
        ask(ScriptedEngine(), grammar='start: "a" </s>', ignore_eos=True)


def test_no_tokens_only_prefills_the_prompt():
    engine = ScriptedEngine()
    texts, end = ask(engine, max_tokens=0)
    assert (texts, end.reason, end.prefilled, end.held) == ([], "max_tokens", 2, 2)


def test_ignoring_stop_tokens_runs_to_the_end_of_the_context():
    engine = ScriptedEngine("abcdef", context=8)
    texts, end = ask(engine, ignore_eos=True)
    assert ("".join(texts), end.reason) == ("abcdef", "context")

    engine = ScriptedEngine("")
    _, token, _ = engine.session.answer(Request(engine.tokenizer.encode(">"), 1, ignore_eos=True))
    assert token.id not in engine.tokenizer.stop_tokens


@pytest.mark.parametrize(
    ("prompt", "cache_prompt", "cached"),
    [
        ("abc>Hello d>", True, 9),
        ("abx>", True, 2),
        ("abc>", True, 3),
        ("x>", True, 0),
        ("abc>Hello d>", False, 0),
    ],
)
def test_only_the_new_part_of_a_prompt_is_prefilled(prompt, cache_prompt, cached):
    engine = ScriptedEngine("Hello")
    ask(engine, "abc>")
    engine.passes.clear()
    texts, end = ask(engine, prompt, cache_prompt=cache_prompt)
    assert ("".join(texts), end.cached, end.prefilled) == ("Hello", cached, len(prompt) - cached)
    assert engine.passes[0] == [prompt[cached:]]


def test_a_session_that_keeps_less_than_asked():
    engine = ScriptedEngine()
    ask(engine, "abc>")
    rewind = engine.kv_cache.rewind
    engine.kv_cache.rewind = lambda sequence, length: rewind(sequence, min(length, 1))
    assert ask(engine, "abcd>")[1].cached == 1
    assert engine.tokenizer.decode(engine.tokens) == "abcd>Hello"


def test_probabilities_are_the_models_own_even_for_a_banned_token():
    engine = ScriptedEngine("")
    _, token, _ = engine.session.answer(
        Request(engine.tokenizer.encode(">"), 1, ignore_eos=True, n_probs=1000)
    )
    assert token.logprob == pytest.approx(-50)
    assert token.top_logprobs[0] == (engine.tokenizer.eos, pytest.approx(0))
    assert len(token.top_logprobs) == engine.tokenizer.size
    assert sum(math.exp(logprob) for _, logprob in token.top_logprobs) == pytest.approx(1)


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"prompt": []}, HeadraceError, "empty"),
        ({"prompt": [1] * 64}, ContextError, r"64 tokens.*64 tokens"),
        ({"prompt": [1, 258]}, HeadraceError, "token id 258"),
        ({"prompt": [1], "max_tokens": -1}, HeadraceError, "max_tokens"),
        ({"prompt": [1], "n_probs": -1}, HeadraceError, "n_probs"),
        ({"prompt": [1], "grammar": "start: missing"}, HeadraceError, 'unknown name: "missing"'),
    ],
)
def test_a_refused_request_leaves_the_session_alone(fields, kind, message):
    engine = ScriptedEngine()
    ask(engine)
    with pytest.raises(kind, match=message):
        list(engine.session.answer(Request(**fields)))
    assert engine.tokenizer.decode(engine.tokens) == "Q>Hello"


class Gate(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    name: Annotated[str, Field(min_length=1, max_length=5)]
    state: Literal["open", "fermé", "水 門"]
    flows: Annotated[list[Annotated[int, Field(ge=-5, le=300)]], Field(min_length=1, max_length=2)]


@pytest.mark.parametrize("model", ["qwen3moe", "mixtral"], ids=["BPE", "SentencePiece"])
def test_replies_fit_their_schema(tiny, model):
    """Random weights generate noise, so any order in these replies comes from the grammar."""
    grammar, replies = from_json_schema(Gate.model_json_schema()), set()
    with headrace.load(tiny.gguf(model), device="cpu", context=256) as engine, engine.session() as session:
        prompt = engine.tokenizer.encode("A gate:")
        for seed in range(4):
            sampling = SamplingParams(temperature=1, top_k=40 * (seed % 2), seed=seed)
            _, *tokens, end = session.answer(Request(prompt, sampling=sampling, grammar=grammar))
            reply = "".join(token.text for token in tokens)
            assert end.reason == "stop_token"
            assert Gate.model_validate_json(reply).model_dump() == json.loads(reply)
            replies.add(reply)
    assert len(replies) == 4
