import json
import random
import re

import pytest
from text.chat_format.templates import (
    CODER,
    EDIT,
    GEMMA,
    GLM,
    GPT_OSS,
    GRANITE_3,
    INTEGER,
    LFM,
    MINIMAX_M3,
    NOTATIONS,
    QUESTION,
    QWEN,
    QWEN35,
    SPAN,
    STRING,
    TOOLS,
    accepts,
    calls_for,
    calls_in,
    every_format,
    load,
    parse_pieces,
    render,
    start_matcher,
    tool,
)

from headrace.errors import HeadraceError
from headrace.text.chat_format.format import Turn

RAW = [CODER, GEMMA, LFM, MINIMAX_M3]


def accepts_calls(name, calls, tools=TOOLS, controls=False, thought=""):
    prompt, reply = render(name, calls, thought)
    if re.search("Seed-OSS|MiniCPM", name):  # they print Python's notation, and are forced to JSON
        reply = reply.replace("'", '"')
    if "command-r-plus" in name:  # it indents JSON
        reply = re.sub(r"(?<=[{\[])\n {8,}|\n {4,}(?=[}\]])", "", reply).replace(",\n" + " " * 8, ", ")
        reply = re.sub(", +", ", ", reply)
    return accepts(name, reply, prompt, controls, tools=tools)


@pytest.mark.parametrize("controls", [False, True])
@pytest.mark.parametrize("name", every_format(*NOTATIONS))
def test_what_the_template_writes_is_allowed(name, controls):
    assert accepts_calls(name, calls_for(name), controls=controls)


@pytest.mark.parametrize("name", every_format(GPT_OSS, QWEN, *RAW)[1:])
def test_whatever_is_allowed_parses_as_calls(name):
    """Not for gpt-oss, whose reasoning no prompt rules out, and in which a random reply would never end."""
    word = {"type": "string", "pattern": "^[a-z ]{0,3}$"}
    pair = {
        "type": "array",
        "items": {"properties": {"on": {"type": "boolean"}}, "required": ["on"]},
        "maxItems": 2,
    }
    tools, draw = [tool("f", ["a"], a=word, b={"enum": [1, 2]}, c=pair), tool("f2")], random.Random(name)
    item = r'\{"on": (true|false)\}'
    valid = {"f": rf'\{{"a": "[a-z ]{{0,3}}"(, "b": [12])?(, "c": \[({item}(, {item})?)?\])?\}}', "f2": "{}"}
    format = load(name)[1]
    turn = Turn(
        load(name)[0].render(QUESTION, tools=tools) + format.reasoning_markers(Turn("")).closing, tools
    )
    for _ in range(10):
        matcher, reply = start_matcher(format.grammar(turn, {})), b""
        while 256 not in matcher.allowed or (not matcher.complete and draw.random() < 0.4):
            matcher.advance(token := int(draw.choice([one for one in matcher.allowed if one < 256])))
            reply += bytes([token])
        parts = parse_pieces(format, turn, [reply.decode()])
        assert parts and len(calls_in(parts)) == len(parts), reply
        for function, arguments in calls_in(parts):
            assert re.fullmatch(valid[function], json.dumps(arguments)), reply


@pytest.mark.parametrize("name", every_format(*NOTATIONS))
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
    "name", [QWEN, QWEN35, GLM, GEMMA, GPT_OSS, "Kimi-K3", "muse-spark", "upstage-Solar-Open-100B"]
)
def test_reasoning_may_come_first(name, controls):
    assert accepts_calls(name, [("edit", EDIT)], controls=controls, thought="If a </ b,\nthen é <")


@pytest.mark.parametrize("name", every_format(QWEN35))
def test_a_call_can_be_forced_among_300_tools_of_ten_arguments(name):
    def numbered(number):
        """No two tools share a key or a schema, and only one argument is required."""
        kinds = [
            STRING,
            INTEGER | {"maximum": 1000 + number},
            {"type": "string", "enum": [f"on{number}", f"off{number}"]},
            {"type": "array", "items": STRING, "maxItems": 2 + number % 7},
            {"type": "boolean"},
        ]
        return tool(
            f"server{number % 9}__tool{number}",
            [f"k{number}_1"],
            **{f"k{number}_{n}": kinds[n % 5] for n in range(10)},
        )

    tools, arguments = (
        list(map(numbered, range(300))),
        {"k299_0": "a", "k299_1": 1299, "k299_7": "on299", "k299_8": ["b"]},
    )
    assert accepts_calls(name, [("server2__tool299", arguments)], tools)
    assert not accepts_calls(name, [("server2__tool299", arguments | {"k299_1": 1300})], tools)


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
        ("Cohere2MoE", "<|START_THINKING|>", 'So.<|END_THINKING|><|START_TEXT|>{"at": 1}', True),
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


@pytest.mark.parametrize("name", [QWEN, *RAW])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "minLength": 2, "maxLength": 3}, "abc", "abcd"),
        ({"type": "string", "maxLength": 500}, "a<" * 250, "a" * 501),
        ({"type": "string", "pattern": "^/a"}, "/ab", "b/a"),
        ({"type": ["integer", "boolean"], "minimum": 3}, True, 2),
        ({"type": "array", "maxItems": 2}, [1.5, ["b"]], [1, 2, 3]),
        ({"type": "array", "minItems": 2, "uniqueItems": True, "items": INTEGER}, [1, 2], [1]),
        ({"prefixItems": [INTEGER, {"const": "a"}]}, [1, "a"], [1, "b"]),
        ({"const": {"a": [1]}}, {"a": [1]}, {"a": [2]}),
        ({"oneOf": [SPAN, INTEGER], "not": {"const": 1}}, {"at": 1}, {"why": "a"}),
        ({"properties": dict.fromkeys("abc", INTEGER)}, {"b": 1, "c": 2}, {"d": 1}),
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
    ("name", "tools", "message"),
    [
        ("google-gemma-2-2b-it", TOOLS, "does not show how it would call"),
        (GEMMA, [tool("f", x={"type": "text"})], "the type 'text'"),
        (QWEN, [], "neither"),
    ],
)
def test_what_cannot_be_forced_is_refused(name, tools, message):
    with pytest.raises(HeadraceError, match=message):
        load(name)[1].grammar(Turn("", tools), {})
