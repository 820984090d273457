import re
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from text.chat_format.templates import (
    CODER,
    EDIT,
    GEMMA,
    GPT_OSS,
    GRANITE_3,
    MINISTRAL,
    QWEN,
    QWEN35,
    SPAN,
    STOPS,
    TOOLS,
    calls_for,
    load,
    render,
    tool,
)

from headrace.errors import HeadraceError
from headrace.text.chat_format.syntax import DSML

# Files differ in which markers are control tokens, so grammars are tried with all of them and with none.
MARKER = re.compile(
    r"(</?(?:think|tool_call|arg_key|arg_value)>|｜DSML｜|<[|｜](?!DSML)[^<>]+>|<[a-z_]+\|>|\[[A-Z_]+\])"  # noqa: RUF001
)


class Vocabulary(SimpleNamespace):
    def __call__(self, text):
        return list(text)


def accepts(name, reply, prompt="", controls=False, **forced):
    markers = sorted(set(MARKER.findall(reply))) if controls else []
    ids = {marker: 257 + index for index, marker in enumerate(markers)}
    tokens = [bytes([byte]) for byte in range(256)] + [text.encode() for text in ["<eos>", *markers]]
    vocabulary = Vocabulary(
        tokens=tokens, eos_token_id=256, bos_token_id=None, special_token_ids=[256, *ids.values()]
    )
    special = ids if ids.keys() & {"[TOOL_CALLS]", DSML} else markers
    grammar = load(name)[1].grammar(prompt, special=special, **forced)
    matcher = LLMatcher(LLTokenizer(TokenizerWrapper(vocabulary), slices=[]), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    pieces = [[ids[piece]] if piece in ids else piece.encode() for piece in MARKER.split(reply)]
    # By the mask, as a sampler goes: only that shows a grammar too costly for the lexer.
    steps = (matcher.compute_logit_bias()[t] and matcher.consume_token(t) for piece in pieces for t in piece)
    return all(steps) and matcher.is_accepting()


def accepts_calls(name, calls, tools=TOOLS, controls=False, thought=""):
    prompt, reply = render(name, calls, thought)
    return accepts(name, reply, prompt, controls, tools=tools)


@pytest.mark.parametrize("controls", [False, True])
@pytest.mark.parametrize("name", STOPS)
def test_what_the_template_writes_is_allowed(name, controls):
    assert accepts_calls(name, calls_for(name), controls=controls)


@pytest.mark.parametrize("name", STOPS)
def test_only_calls_that_fit_are_allowed(name):
    assert accepts_calls(name, [("edit", {"code": "", "line": 1})])
    for call in [
        ("add", EDIT),
        ("edit", {"code": ""}),
        *(("edit", EDIT | odd) for odd in [{"line": "soon"}, {"mode": "a"}, {"spans": [{}]}]),
    ]:
        assert not accepts_calls(name, [call])
    assert not accepts(name, "", tools=TOOLS)


@pytest.mark.parametrize("controls", [False, True])
@pytest.mark.parametrize(
    "name", [QWEN, QWEN35, "GLM-4.6", "GLM-4.7-Flash", "Kimi-K2-Thinking", GEMMA, GPT_OSS]
)
def test_reasoning_may_come_first(name, controls):
    assert accepts_calls(name, [("edit", EDIT)], controls=controls, thought="If a </ b,\nthen é <")


@pytest.mark.parametrize(
    ("name", "prompt", "reply", "allowed"),
    [
        (QWEN, "", '{"at": 1}', True),
        (QWEN, "", '{"at": "1"}', False),
        (QWEN, "<think>\n", '{"at": 1}', False),
        (QWEN, "<think>\n", 'So.</think>\n\n{"at": 1}', True),
        (QWEN, "<think>\n", 'So.</think>Ok</think>{"at": 1}', False),
        (QWEN, "</think>\n\n", '<think>So.</think>{"at": 1}', False),
        (CODER, "", '<think>So.</think>{"at": 1}', False),
        (GPT_OSS, "", '<|channel|>final<|message|>{"at": 1}', True),
        (GPT_OSS, "", '<|channel|>analysis<|message|>{"at": 1}', False),
    ],
)
def test_an_answer_fits_its_schema(name, prompt, reply, allowed):
    assert accepts(name, reply, prompt, schema=SPAN) == allowed


def test_calls_that_templates_do_not_write():
    listed = '<|tool_call|>[{"name": "edit_undo", "arguments": {}}]'
    assert accepts(GRANITE_3, listed, controls=True, tools=TOOLS)
    addressed = "<|channel|>commentary to=functions.edit_undo <|constrain|>json<|message|>{}"
    assert accepts(GPT_OSS, addressed, tools=TOOLS)


@pytest.mark.parametrize("name", [QWEN, CODER, GEMMA])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "minLength": 2, "maxLength": 3}, "abc", "abcd"),
        ({"type": "string", "maxLength": 500}, "a<" * 250, "a" * 501),
        ({"type": "string", "pattern": "^/a"}, "/ab", "b/a"),
        ({"type": ["integer", "null"], "minimum": 3}, None, 2),
        ({"type": "array", "maxItems": 2}, [1.5, {"a": ["b"]}], [1, 2, 3]),
        ({"$ref": "#/$defs/tree"}, [[], [[]]], [[1]]),
    ],
)
def test_a_values_limits_hold(name, schema, good, bad):
    tools = [tool("f", x=schema)]
    tools[0]["function"]["parameters"]["$defs"] = {
        "tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}}
    }
    assert accepts_calls(name, [("f", {"x": good})], tools)
    assert not accepts_calls(name, [("f", {"x": bad})], tools)


@pytest.mark.parametrize(
    ("name", "forced", "message"),
    [
        ("google-gemma-2-2b-it", {"tools": TOOLS}, "no known form"),
        (MINISTRAL, {"tools": TOOLS, "special": ["[TOOL_CALLS]"]}, "only by its id"),
        (GEMMA, {"tools": [tool("f", x={"not": {}})]}, "'not'"),
        (GEMMA, {"tools": [tool("f", x={"type": "array", "minItems": "1"})]}, "malformed"),
        (QWEN, {}, "neither"),
    ],
)
def test_what_cannot_be_forced_is_refused(name, forced, message):
    with pytest.raises(HeadraceError, match=message):
        load(name)[1].grammar("", **forced)
