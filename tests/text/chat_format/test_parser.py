import time

import pytest
from text.chat_format.templates import (
    CODER,
    DEEPSEEK_V4,
    EDIT,
    GEMMA,
    GPT_OSS,
    GRANITE_3,
    LLAMA,
    MINISTRAL,
    QWEN,
    QWEN35,
    STOPS,
    TOOLS,
    calls_for,
    load,
    parse,
    render,
    tool,
)

from headrace.text.chat_format.format import detect_format
from headrace.text.chat_format.syntax import DSML
from headrace.text.parts import Reasoning, Text, ToolCall

UNDO = ToolCall("edit_undo", {})
UNDO_JSON = '{"name": "edit_undo", "arguments": {}}'
UNDO_HERMES = f"<tool_call>\n{UNDO_JSON}\n</tool_call>"
NOTATIONS = [QWEN, CODER, "GLM-4.6", GEMMA, GPT_OSS, LLAMA, MINISTRAL]


def round_trip(name, calls, **message):
    prompt, reply = render(name, calls, **message)
    return parse(load(name)[1], reply, prompt)


@pytest.mark.parametrize("name", STOPS)
def test_calls_come_back_from_the_template(name):
    parts = round_trip(name, calls_for(name))
    assert [(part.name, part.arguments) for part in parts] == calls_for(name)


def test_dsml_says_which_values_are_strings_and_v41_spells_it_with_spaces():
    arguments = {"line": "12", "code": 12, "spans": [" a "]}
    prompt, reply = render(DEEPSEEK_V4, [("edit", arguments), ("edit_undo", {})])
    later = reply.replace(DSML, DSML + " ").replace("tool_calls", "calls")
    for format, text in ((load(DEEPSEEK_V4)[1], reply), (detect_format(later), later)):
        assert parse(format, text, prompt) == [ToolCall("edit", arguments), UNDO]


@pytest.mark.parametrize("name", [QWEN, QWEN35, "GLM-4.6", "GLM-4.7-Flash", "Kimi-K2-Thinking", DEEPSEEK_V4])
def test_reasoning_and_text_come_back_without_padding(name):
    parts = round_trip(name, [("edit_undo", {})], thought="So.\n\nYes.", content="Do\n\n  a < b")
    assert parts[:-1] == [Reasoning("So.\n\nYes."), Text("Do\n\n  a < b")]
    assert parts[-1].name == "edit_undo"


@pytest.mark.parametrize("name", [GEMMA, GPT_OSS])
def test_reasoning_in_a_channel(name):
    assert round_trip(name, [("edit", EDIT)], thought="So.") == [Reasoning("So."), ToolCall("edit", EDIT)]


@pytest.mark.parametrize(
    ("name", "id"),
    [
        ("Kimi-K2-Instruct", "functions.edit:0"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "abcdefghi"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "abcdefghi"),
    ],
)
def test_the_models_id_is_kept(name, id):
    assert round_trip(name, [("edit", EDIT)]) == [ToolCall("edit", EDIT, id)]


@pytest.mark.parametrize(
    ("name", "reply", "parts"),
    [
        (QWEN, f"<think>\nSo.\n{UNDO_HERMES}", [Reasoning("So."), UNDO]),
        (QWEN, f"<think>So.{UNDO_HERMES}\n</think>\nOk", [Reasoning("So."), UNDO, Text("Ok")]),
        (QWEN, "<think>Use <tool_call> tags</think>Ok", [Reasoning("Use <tool_call> tags"), Text("Ok")]),
        (QWEN, '<think>So.<tool_call>{"na', [Reasoning("So."), Text('<tool_call>{"na')]),
        (QWEN, "Write <think> or </think>\n", [Text("Write <think> or </think>\n")]),
        (QWEN, "<tool_call>{</tool_call>" + UNDO_HERMES, [Text("<tool_call>{</tool_call>"), UNDO]),
        (QWEN, '<tool_call>{"name": "edit_undo", "arguments": "{}"}</tool_call>', [UNDO]),
        (GRANITE_3, f"<|tool_call|>[{UNDO_JSON}, {UNDO_JSON}]", [UNDO, UNDO]),
        (GRANITE_3, f'<tool_call>[{UNDO_JSON}, {{"na', [UNDO, Text(', {"na')]),
        (LLAMA, f"<|python_tag|>{UNDO_JSON}; {UNDO_JSON}", [UNDO, UNDO]),
        (LLAMA, '{"name": "Ada"}', [Text('{"name": "Ada"}')]),
        (MINISTRAL, "[THINK]So.[/THINK]Ok", [Reasoning("So."), Text("Ok")]),
        (GPT_OSS, "<|channel|>final<|message|>Ok", [Text("Ok")]),
        (GPT_OSS, "Ok", [Text("Ok")]),
        (
            GPT_OSS,
            "<|channel|>commentary<|message|>Ok<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.edit_undo <|constrain|>json<|message|>{}",
            [Text("Ok"), UNDO],
        ),
        ("google-gemma-2-2b-it", f"<think>So.</think>{UNDO_HERMES}", [Reasoning("So."), Text(UNDO_HERMES)]),
    ],
)
def test_what_templates_do_not_write(name, reply, parts):
    assert parse(load(name)[1], reply) == parts


def test_llama_4_wraps_the_text_before_its_calls():
    reply = f"<|python_start|>Ok<|python_end|>{UNDO_JSON}{UNDO_JSON}"
    assert parse(detect_format("<|python_start|>"), reply) == [Text("Ok"), UNDO, UNDO]


def test_without_tools_a_call_is_text():
    assert parse(load(QWEN)[1], UNDO_HERMES, tools=[]) == [Text(UNDO_HERMES)]


@pytest.mark.parametrize("name", NOTATIONS)
def test_an_argument_may_hold_markers(name):
    arguments = {"code": "</parameter> </arg_value>. </tool_call><tool_call|><|end|></think>[TOOL_CALLS]"}
    assert round_trip(name, [("edit", arguments)]) == [ToolCall("edit", arguments)]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, "2024-01-02", "2024-01-02"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "3", 3),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"$ref": "#/properties/text"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1", "1"),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_raw_values_are_typed_by_the_schema(schema, text, value):
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    tools = [tool("f", x=schema, text={"type": "string"})]
    assert parse(load(CODER)[1], reply, tools=tools) == [ToolCall("f", {"x": value})]


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_call_cut_off_anywhere_is_text(name):
    prompt, reply = render(name, [("edit", {"code": "a\n", "line": 1})])
    reply = reply.removeprefix("\n<think></think>").lstrip("\n")
    for cut in range(5, len(reply)):
        parser = load(name)[1].parser(prompt, TOOLS)
        if name != GPT_OSS or "to=functions" in reply[:cut]:
            assert "".join(part.text for part in parser.push(reply[:cut]) + parser.flush()) == reply[:cut]


@pytest.mark.parametrize("value", ["NaN", r'"\ud800"', "1,", "[" * 200 + "]" * 200, "[" * 2000 + "]" * 2000])
def test_arguments_that_cannot_be_sent_on_are_text(value):
    reply = f'Ok\n\n<tool_call>{{"name": "edit", "arguments": {{"code": {value}}}}}</tool_call>'
    assert parse(load(QWEN)[1], reply) == [Text(reply)]


def test_only_what_may_start_a_marker_is_held():
    parser = load(QWEN)[1].parser("<think>\n", TOOLS)
    assert parser.push("a </th") == [Reasoning("a ")]
    assert parser.push("ey\n") == [Reasoning("</they")]
    assert parser.push("</think>b<") == [Text("b")]
    assert parser.push(UNDO_HERMES[1:]) == [UNDO]


@pytest.mark.parametrize("opening", ["a", '<tool_call>{"a": "'])
def test_time_is_linear(opening):
    def seconds(pieces):
        parser, start = load(QWEN)[1].parser("", TOOLS), time.process_time()
        for piece in [opening, *["\n" * 100] * pieces]:
            parser.push(piece)
        return time.process_time() - start

    assert seconds(16_000) < 60 * seconds(1_000)
