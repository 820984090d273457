"""Replies as models really write them."""

import json
import re

import pytest
from text.chat_format.templates import (
    CODER,
    DEEPSEEK_V4,
    FUNCTIONARY,
    GEMMA,
    GLM,
    GPT_OSS,
    GRANITE_3,
    LFM,
    LLAMA,
    MINIMAX_M3,
    MINISTRAL,
    NOTATIONS,
    QWEN,
    QWEN35,
    TOOLS,
    calls_in,
    load,
    parse,
    render,
    tool,
)

from headrace.text.chat_format.format import Turn
from headrace.text.parts import PartialCall, Reasoning, Text, ToolCall

UNDO, LS, PWD = ToolCall("edit_undo", {}), ToolCall("run", {"cmd": "ls"}), ToolCall("run", {"cmd": "pwd"})
LS_5 = ToolCall("run", {"cmd": "ls", "wait": 5})
UNDO_JSON, LS_JSON = '{"name": "edit_undo", "arguments": {}}', '{"name": "run", "arguments": {"cmd": "ls"}}'
UNDO_HERMES = f"<tool_call>\n{UNDO_JSON}\n</tool_call>"
RUN, CMD, END = "<tool_call>\n<function=run>\n", "<parameter=cmd>\n", "</function>\n</tool_call>"
LS_XML, WAIT_XML = f"{CMD}ls\n</parameter>\n", "<parameter=wait>\n5\n</parameter>\n"
PWD_XML = f"{RUN}{CMD}pwd\n</parameter>\n{END}"
QUOTE, NEXT = '<|"|>', "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>Ok"


def gemma(arguments):
    return f"<|tool_call>call:run{{{arguments.replace('`', QUOTE)}}}<tool_call|>"


def hermes(arguments):
    return f'<tool_call>\n{{"name": "run", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "reply", "parts"),
    [
        # A marker is dropped or doubled.
        (QWEN35, f"{RUN}{CMD}ls\n{END}", [LS]),
        (QWEN35, f"{RUN}{CMD}ls\n{WAIT_XML}{END}", [LS_5]),
        (QWEN35, f"{RUN}{CMD}ls\n{END}\n{PWD_XML}", [LS, PWD]),
        (QWEN35, f"{RUN}{CMD}ls\n{PWD_XML}", [LS, PWD]),
        (QWEN35, f"{RUN}{CMD}ls\n{END}\nAnd:\n{PWD_XML}", [LS, Text("And:"), PWD]),
        (QWEN35, f"{RUN}{LS_XML}{END}\nAnd:\n{PWD_XML}\nSo.", [LS, Text("And:"), PWD, Text("So.")]),
        (QWEN35, f"I will look.\n\n<function=run>\n{LS_XML}{END}", [Text("I will look."), LS]),
        (QWEN35, f"{RUN}{LS_XML}</function>\n{END}", [LS]),
        (QWEN35, f"{RUN}{LS_XML}</function>\n</function>", [LS]),
        (QWEN35, f"{RUN}{LS_XML}</function>", [LS]),
        (QWEN35, f"{RUN}{LS_XML}{LS_XML}{END}", [LS]),
        (QWEN, f"Look.{LS_JSON}\n</tool_call>", [Text("Look."), LS]),
        (QWEN, f"<tool_call>{LS_JSON}<tool_call>{UNDO_JSON}", [LS, UNDO]),
        (QWEN, f"<tool_call>{LS_JSON[:-1]}</tool_call>", [LS]),
        (QWEN, f"<tool_call>{LS_JSON}}}</tool_call>", [LS]),
        (GLM, "Look.run<arg_key>cmd</arg_key><arg_value>ls</arg_value></tool_call>", [Text("Look."), LS]),
        (GLM, "<tool_call>run<arg_key>cmd</arg_key><arg_value>ls</arg_value>", [LS]),
        (GEMMA, gemma("cmd:ls`,wait:5"), [LS_5]),
        (GEMMA, gemma("wait:5,cmd:ls, a`"), [ToolCall("run", {"wait": 5, "cmd": "ls, a"})]),
        (MINISTRAL, 'Look.run[ARGS]{"cmd": "ls"}', [Text("Look."), LS]),
        (GRANITE_3, f"[{LS_JSON}]", [LS]),
        (GRANITE_3, f"<tool_call>[{LS_JSON}, {UNDO_JSON}]", [LS, UNDO]),
        # Another notation.
        (GEMMA, gemma("cmd:`ls`,wait=5"), [LS_5]),
        (GEMMA, gemma('"cmd": "ls", "wait": 5'), [LS_5]),
        (QWEN, "<tool_call>{'name': 'run', 'parameters': {'cmd': 'ls', wait: 5,}}</tool_call>", [LS_5]),
        (QWEN, hermes(r'"{\"cmd\": \"ls\"}"'), [LS]),
        (QWEN, hermes(r'{"cmd": "\d \"\s\""}'), [ToolCall("run", {"cmd": r'\d "\s"'})]),
        (QWEN, hermes(r'{"cmd": "\ud83d\ude00\t\/"}'), [ToolCall("run", {"cmd": "\U0001f600\t/"})]),
        (QWEN, f"<tool_call>[{LS_JSON}, {UNDO_JSON}]</tool_call>", [LS, UNDO]),
        (QWEN, f'<tool_call>{{"type": "function", "function": {LS_JSON}}}</tool_call>', [LS]),
        (QWEN, '<tool_call>{"arguments": {"cmd": "ls"}, "name": "run"}</tool_call>', [LS]),
        (QWEN, f'<tool_call>{LS_JSON[:-1]}, "why": "To look."}}</tool_call>', [LS]),
        (QWEN35, f"<tool_call>\n{LS_JSON}\n</tool_call>", [LS]),
        (QWEN35, f'{RUN}{{"cmd": "ls"}}\n{END}', [LS]),
        (LFM, "<|tool_call_start|>[run(cmd='ls', wait=5), edit_undo()]<|tool_call_end|>", [LS_5, UNDO]),
        (LFM, f"[{LS_JSON}]", [LS]),
        (LLAMA, f"<|python_tag|>{UNDO_JSON}; {UNDO_JSON}", [UNDO, UNDO]),
        (FUNCTIONARY, 'all\nTry\n>>> run(1)\n>>>run\n{"cmd": "ls"}', [Text("Try\n>>> run(1)"), LS]),
        # Reasoning.
        (QWEN, f"<think>\nSo.\n{UNDO_HERMES}", [Reasoning("So."), UNDO]),
        (QWEN, f"<think>So.{UNDO_HERMES}\n</think>\nOk", [Reasoning("So."), UNDO, Text("Ok")]),
        (
            QWEN,
            f"<think>{UNDO_HERMES} No.</think>{hermes('{}')}",
            [Reasoning(f"{UNDO_HERMES} No."), ToolCall("run", {})],
        ),
        (QWEN, f"<think>So.{UNDO_HERMES}\nOk", [Reasoning("So."), UNDO, Text("Ok")]),
        ("Kimi-K3", "<|open|>think<|sep|>So.<|open|>response<|sep|>Ok", [Reasoning("So."), Text("Ok")]),
        (
            "Kimi-K2-Thinking",
            "<think>So.<|tool_call_begin|>functions.edit_undo:0<|tool_call_argument_begin|>{}",
            [Reasoning("So."), ToolCall("edit_undo", {}, "functions.edit_undo:0")],
        ),
        (QWEN, "<think><think>So.</think>\n</think>Ok", [Reasoning("So."), Text("Ok")]),
        (QWEN, "<think>Use <tool_call> tags</think>Ok", [Reasoning("Use <tool_call> tags"), Text("Ok")]),
        (QWEN, '<think>So.<tool_call>{"na', [Reasoning("So."), Text('<tool_call>{"na')]),
        (QWEN, "<think>So.\n\n", [Reasoning("So.\n\n")]),
        (QWEN, "Write <think> or </think>\n", [Text("Write <think> or </think>\n")]),
        (MINISTRAL, "[THINK]So.[/THINK]Ok", [Reasoning("So."), Text("Ok")]),
        # Good calls beside bad ones.
        (QWEN, "<tool_call>{</tool_call>" + UNDO_HERMES, [Text("<tool_call>{</tool_call>"), UNDO]),
        (QWEN, UNDO_HERMES.replace("edit_undo", "other"), [ToolCall("other", {})]),
        (GRANITE_3, f'<tool_call>[{UNDO_JSON}, {{"na', [UNDO, Text(', {"na')]),
        # gpt-oss's headers.
        (GPT_OSS, "<|channel|>final<|message|>Ok", [Text("Ok")]),
        (GPT_OSS, "<|channel|>finalOk", [Text("Ok")]),
        (
            GPT_OSS,
            "analysis<|message|>So.<|end|>assistant<|channel|>final<|message|>Ok",
            [Reasoning("So."), Text("Ok")],
        ),
        (
            GPT_OSS,
            f"<|channel|>commentary to=assistant<|channel|>analysis<|message|>So.{NEXT}{FINAL}",
            [Reasoning("So."), Text("Ok")],
        ),
        (
            GPT_OSS,
            f"<|channel|>commentary<|message|>Ok{NEXT}<|channel|>commentary to=functions.run "
            '<|constrain|>json<|message|>{"cmd": "ls"}',
            [Text("Ok"), LS],
        ),
        (GPT_OSS, "<|channel|>analysis to=functions.run code<|message|>{'cmd': 'ls'}", [LS]),
        (
            GPT_OSS,
            '<|channel|>commentary to=functions.run<|channel|>commentary<|message|>{"cmd": "ls"}',
            [LS],
        ),
    ],
)
def test_the_plain_reading(name, reply, parts):
    assert parse(load(name)[1], reply) == parts


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        # Prose and data.
        (QWEN, f"A call looks like {LS_JSON} in JSON."),
        (QWEN, f"{LS_JSON} is how a call looks."),
        (QWEN, f"```json\n{LS_JSON}\n```"),
        (QWEN, 'int f() { return g({"name": x, "b": {}}); }'),
        (QWEN35, "Write `<function=run>` after <tool_call>, then <parameter=cmd>."),
        (GLM, "run"),
        (GLM, "I will run it, edit it and put <tool_call> run here."),
        (GLM, "To rerun<arg_key>cmd</arg_key><arg_value>ls</arg_value></tool_call>"),
        (LFM, "Try [run(cmd='ls')] next."),
        (GRANITE_3, '[{"name": "Ada", "arguments": {}}]'),
        (LLAMA, '{"name": "Ada"}'),
        (GPT_OSS, "analysis of the final json"),
        # Two readings.
        (QWEN35, f"{RUN}{LS_XML}5\n</parameter>\n{END}"),
        (QWEN35, f"{RUN}{CMD}ls\n<parameter=other>\n5\n</parameter>\n{END}"),
        (QWEN35, f"{RUN}{CMD}ls\n</param>\n{END}"),
        (QWEN35, f"{RUN}{CMD}ls\n</cmd>\n{END}"),
        (QWEN35, f"{RUN}{LS_XML}{CMD}pwd\n</parameter>\n{END}"),
        (QWEN35, f"{RUN}{LS_XML}"),
        (QWEN35, f"{RUN}{CMD}ls\n{WAIT_XML}</parameter>\n{END}"),
        (QWEN35, f"{RUN}{CMD}ls\n" * 20),
        (
            GLM,
            "<tool_call>run<arg_key>cmd</arg_key><arg_value>lswait</arg_key><arg_value>5</arg_value></tool_call>",
        ),
        (QWEN35, f"<function=other>\n{LS_XML}{END}"),
        (QWEN, hermes('{"cmd": "ls, "wait": 5}')),
        (QWEN, hermes('{"cmd": {"a": 1, "wait": 5}')),
        (QWEN, hermes('{"cmd": {"a": 1}}, "wait": 5}')),
        (QWEN, hermes('{"cmd": {"a": {}}, "b": 1}}')),
        (QWEN, hermes(r'"{\"cmd\": \"ls"')),
        (QWEN, hermes(r'{"cmd": "C:\new\dir"}')),
        (GEMMA, gemma("cmd:`ls,wait:`5`")),
        (GEMMA, gemma("cmd:`ls,wait:``")),
        (GEMMA, gemma("wait:soon,cmd:`ls`")),
        (MINISTRAL, '[TOOL_CALLS]run[ARGS]{"cmd": {"a": 1}}, "wait": 5}'),
        # Values that could not be sent on.
        *(
            (QWEN, hermes(f'{{"cmd": {one}}}'))
            for one in ("NaN", "1e999", r'"\ud800"', "[" * 200 + "]" * 200)
        ),
        (QWEN, hermes(f'{{"cmd": {"9" * 5000}}}')),
    ],
)
def test_anything_else_is_text(name, reply):
    assert parse(load(name)[1], reply) == [Text(reply)]


@pytest.mark.parametrize("name", [name for name in NOTATIONS if name not in (GPT_OSS, LLAMA)])
def test_a_call_in_a_code_block_or_span_is_only_quoted(name):
    calls = [("run", {"cmd": f"cat > notes.md\n```\n{'long enough to stream ' * 4}\n```"})]
    (prompt, real), quoted = render(name, calls), render(name, [("run", {"cmd": "rm a " * 20})])[1]
    format = load(name)[1]
    real, quoted = (reply.removeprefix("</mm:think>").lstrip() for reply in (real, quoted))
    for text in (
        f"As in:\n```xml\n{quoted}\n{quoted}\n```\nShall I?",
        f"~~~\n{quoted}\n~~~",
        f"Say `{quoted}`.",
    ):
        parser = format.parser(Turn(prompt, TOOLS))
        assert {type(part) for part in parser.push(text) + parser.flush()} == {Text}
        assert parse(format, f"{text}\n{real}", prompt) == [Text(text), ToolCall(*calls[0])]
    assert calls_in(parse(format, f"```\n{quoted}\n", prompt, truncated=True)) == []
    for unclosed in ("```py\nx = 1\n", "A stray ` "):
        assert calls_in(parse(format, f"{unclosed}{real}\n{real}", prompt)) == calls * 2


def test_a_call_drafted_in_reasoning_that_is_cut_off_is_not_made():
    reply = f"{UNDO_HERMES} No, since"
    assert parse(load(QWEN)[1], reply, "<think>", truncated=True) == [Reasoning(reply)]


def test_a_malformed_call_in_reasoning_is_not_streamed():
    parser, draft = load(QWEN)[1].parser(Turn("<think>", TOOLS)), hermes(f'{{"cmd": "{"a" * 100}", ...}}')
    assert parser.push(f"{draft}</think>Ok") + parser.flush() == [Reasoning(draft), Text("Ok")]


def test_without_tools_a_call_is_text():
    assert parse(load(QWEN)[1], UNDO_HERMES, tools=[]) == [Text(UNDO_HERMES)]


def test_an_answer_to_a_schema_is_no_bare_call():
    assert parse(load(QWEN)[1], LS_JSON, schema={}) == [Text(LS_JSON)]


@pytest.mark.parametrize("name", [QWEN35, GEMMA, "Kimi-K3"])
def test_a_continued_message_goes_on_in_its_part(name):
    format, closing = load(name)[1], load(name)[1].syntax.reasoning.closing
    assert parse(format, f"\nSo.{closing}Ok", "…", continued="reasoning") == [Reasoning("\nSo."), Text("Ok")]
    assert parse(format, f"\n{LS_JSON}", "…", continued="answer") == [Text(f"\n{LS_JSON}")]
    assert parse(format, "\nSo.", format.syntax.reasoning.opening, continued="answer") == [Text("\nSo.")]


@pytest.mark.parametrize("name", [*NOTATIONS, "MiniMax-M2"])
@pytest.mark.parametrize(
    "code",
    [
        "</parameter> </arg_value>. </tool_call><tool_call|><|end|></think>[TOOL_CALLS]",
        'grep "<parameter=x>" *.md',
        "It ends with\n</function>",
        "It ends with\n</function>\n</tool_call>",
        'START, STOP = "<tool_call>", "</tool_call>"\nprint("</function>")\n',
        '<list>\n  <parameter name="a">1</parameter>\n  <parameter>\n2\n</parameter>\n</list>',
        f"As in:\n{PWD_XML}\nor:\n{PWD_XML}\nand so on.",
    ],
)
def test_an_argument_may_hold_markers(name, code):
    calls = [("edit", {"code": code, "line": 1}), ("run", {"cmd": code})][
        : 1 if name in (LLAMA, GPT_OSS) else 2
    ]
    prompt, reply = render(name, calls)
    assert calls_in(parse(load(name)[1], reply, prompt)) == calls


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "integer"}, "2024-01-02", "2024-01-02"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "3", 3),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "['a', 'b']", "['a', 'b']"),
        ({"type": "array"}, "['a', 'b']", ["a", "b"]),
        ({"type": "object"}, "{'deep': True, 'n': (None, 1.5)}", {"deep": True, "n": [None, 1.5]}),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None of them", "None of them"),
        ({"type": ["string", "object"]}, "{a: 1}", "{a: 1}"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[1, 2, 3, 4]", [1, 2, 3, 4]),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["north", "south"]}, '"north"', "north"),
        ({"$ref": "#/properties/text"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1", "1"),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_raw_values_are_typed_by_the_schema(schema, text, value):
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n{END}"
    tools = [tool("f", x=schema, text={"type": "string"})]
    assert parse(load(CODER)[1], reply, tools=tools) == [ToolCall("f", {"x": value})]


def test_nested_elements_are_typed_by_the_schema():
    tools = [
        tool("f", a={"type": "array", "items": {"type": "string"}}, b={"type": "array"}, c={"type": "object"})
    ]
    calls = [("f", {"a": ["1", ""], "b": [], "c": {"item": [1, {"d": True}]}})]
    assert calls_in(parse(load(MINIMAX_M3)[1], render(MINIMAX_M3, calls)[1], tools=tools)) == calls


def test_only_what_may_start_a_marker_is_held():
    parser = load(QWEN)[1].parser(Turn("<think>\n", TOOLS))
    assert parser.push("a </th") == [Reasoning("a ")]
    assert parser.push("ey\n") == [Reasoning("</they")]
    assert parser.push("</think>b { c; }<") == [Text("b { c; }")]
    assert parser.push(UNDO_HERMES[1:] + "\nd") == [UNDO, Text("d")]


@pytest.mark.parametrize("name", [*NOTATIONS, "openbmb-MiniCPM5-1B"])
def test_arguments_stream_as_they_are_written(name):
    code = "".join(f"<line é {number}>\n" for number in range(40))
    prompt, reply = render(name, [("edit", {"code": code, "line": 1})])
    parser, streamed = load(name)[1].parser(Turn(prompt, TOOLS)), ""
    for at, character in enumerate(reply[: reply.index("39>")]):
        parts = parser.push(character)
        streamed += "".join(part.text for part in parts if isinstance(part, PartialCall))
        if written := re.search(r" (\d\d)\Z", reply[: at + 1]):
            assert streamed.endswith(f"é {written[1]}")
    assert streamed.startswith('{"code": "<line é 0>\\n')


def test_bare_json_is_not_streamed_since_prose_may_follow():
    parser, reply = load(QWEN)[1].parser(Turn("", TOOLS)), f"{LS_JSON.replace('ls', 'a' * 100)} is a call."
    assert parser.push(reply) + parser.flush() == [Text(reply)]


def test_arguments_in_a_string_stream_too():
    parser = load(QWEN)[1].parser(Turn("", TOOLS))
    reply = hermes(json.dumps(json.dumps({"cmd": "a\n" * 50 + "b"}, indent=2)))
    assert parser.push(reply[: reply.index("b")]) == [PartialCall("run", '{"cmd": "' + r"a\n" * 50)]


def test_an_offered_tool_may_have_any_name():
    tools, call = [tool("my tool@2")], ("my tool@2", {})
    for name in (QWEN, CODER, GLM, GEMMA, MINISTRAL):
        assert calls_in(parse(load(name)[1], render(name, [call])[1], tools=tools)) == [call]


@pytest.mark.parametrize("name", [QWEN, CODER, DEEPSEEK_V4, GEMMA])
def test_what_may_be_markup_is_not_streamed(name):
    prompt, reply = render(name, [("run", {"cmd": "a" * 100}), ("run", {"cmd": "pwd"})])
    unclosed = re.sub(r'(?<=a{100})("|\n?</[^>]+>|<\|"\|>)', "", reply, count=1)
    parser = load(name)[1].parser(Turn(prompt, TOOLS))
    parts = [part for character in unclosed for part in parser.push(character)]
    streamed = "".join(part.text for part in parts if isinstance(part, PartialCall))
    assert re.fullmatch(r'\{"cmd": "a{100}["}\\n]*', streamed)
