"""Every template that has tools gets a parser, which reads what the template writes."""

import pytest
from text.chat_format.templates import (
    DEEPSEEK_V4,
    EDIT,
    FORMATS,
    GEMMA,
    GLM,
    GPT_OSS,
    QWEN,
    QWEN35,
    TOOLS,
    calls_for,
    calls_in,
    load,
    parse,
    render,
    template_of,
)

from headrace.errors import HeadraceError
from headrace.text.chat_format.format import Turn, detect_format
from headrace.text.parts import Reasoning, Text, ToolCall

UNDO = ToolCall("edit_undo", {})
WRAPPED = [
    "Cohere2MoE",
    "Kimi-K3",
    "muse-spark",
    "thinkingmachines-Inkling-2-Small",
    "upstage-Solar-Open-100B",
]


def round_trip(name, calls, **message):
    prompt, reply = render(name, calls, **message)
    return parse(load(name)[1], reply, prompt)


def made_up(call, before="", after=""):
    """The format of a template that writes `call` for each call `c`, between `before` and `after`."""
    calls = f"{before}{{% for c in m.tool_calls | map(attribute='function') %}}{call}{{% endfor %}}{after}"
    turn = f"<turn>{{{{ m.content or '' }}}}{{% if m.tool_calls %}}{calls}{{% endif %}}<stop>"
    return detect_format(template_of(f"{{% for m in messages %}}{turn}{{% endfor %}}"))


@pytest.mark.parametrize("name", FORMATS)
def test_calls_come_back_from_the_template(name):
    parts = round_trip(name, calls_for(name))
    assert calls_in(parts) == calls_for(name)
    assert len(parts) == len(calls_for(name))


@pytest.mark.parametrize(
    "name", [QWEN, QWEN35, GLM, DEEPSEEK_V4, "MiniMax-M3", "tencent-Hy3", *WRAPPED[1:-1]]
)
def test_reasoning_and_text_come_back_without_markup(name):
    parts = round_trip(name, [("edit_undo", {})], thought="So.\n\nYes.", content="Do\n\n  a < b")
    assert parts[:-1] == [Reasoning("So.\n\nYes."), Text("Do\n\n  a < b")]
    assert parts[-1].name == "edit_undo"


@pytest.mark.parametrize("name", [*WRAPPED, GPT_OSS, "ByteDance-Seed-OSS", "IFM-K2-Horizon"])
def test_an_answer_comes_back_without_markup(name):
    assert round_trip(name, [], thought="So.", content="all <b>") == [Reasoning("So."), Text("all <b>")]


@pytest.mark.parametrize("name", [GEMMA, GPT_OSS, "Cohere2MoE"])
def test_reasoning_before_a_call(name):
    assert round_trip(name, [("edit", EDIT)], thought="So.") == [Reasoning("So."), ToolCall("edit", EDIT)]


@pytest.mark.parametrize(
    ("name", "id"),
    [
        ("Kimi-K2-Instruct", "functions.edit:0"),
        ("moonshotai-Kimi-K2", "functions.edit:0"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "abcdefghi"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "abcdefghi"),
    ],
)
def test_the_models_id_is_kept(name, id):
    assert round_trip(name, [("edit", EDIT)]) == [ToolCall("edit", EDIT, id)]


def test_text_before_a_call_that_the_template_would_not_show():
    name = "upstage-Solar-Open-100B"
    reply = (
        render(name, [], content="Ok")[1] + "<|end|><|begin|>assistant" + render(name, [("edit_undo", {})])[1]
    )
    assert parse(load(name)[1], reply) == [Text("Ok"), ToolCall("edit_undo", {}, "abcdefghi")]


def test_dsml_says_which_values_are_strings_and_v41_spells_it_with_spaces():
    arguments, dsml = {"line": "12", "code": 12, "spans": [" a "]}, "\uff5cDSML\uff5c"
    prompt, reply = render(DEEPSEEK_V4, [("edit", arguments), ("edit_undo", {})])
    source = load(DEEPSEEK_V4)[0].source.replace(dsml, dsml + " ").replace("tool_calls>", "calls>")
    later = reply.replace(dsml, dsml + " ").replace("tool_calls", "calls")
    for format, text in ((load(DEEPSEEK_V4)[1], reply), (detect_format(template_of(source)), later)):
        assert parse(format, text, prompt) == [ToolCall("edit", arguments), UNDO]


def test_a_format_that_no_model_has_yet():
    pair = "<key>{{ k }}<is>{{ v }}</is>"
    format = made_up(f"<do>{{{{ c.name }}}}{{% for k, v in c.arguments.items() %}}{pair}{{% endfor %}}</do>")
    reply = "Ok<do>run<key>cmd<is>ls</is><key>wait<is>3</is></do><do>edit_undo</do>"
    assert parse(format, reply) == [Text("Ok"), ToolCall("run", {"cmd": "ls", "wait": 3}), UNDO]


def test_llama_4_wraps_the_text_before_its_calls():
    call = '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}'
    turn = (
        "<|header_start|>{% if m.tool_calls %}<|python_start|>{{ m.content or '' }}<|python_end|>"
        f"{{% for c in m.tool_calls | map(attribute='function') %}}{call}{{% endfor %}}"
        "{% else %}{{ m.content }}{% endif %}<|eot|>"
    )
    format = detect_format(template_of(f"{{% for m in messages %}}{turn}{{% endfor %}}"))
    undo = '{"name": "edit_undo", "parameters": {}}'
    assert parse(format, f"<|python_start|>Ok<|python_end|>{undo}{undo}") == [Text("Ok"), UNDO, UNDO]
    assert parse(format, undo) == [UNDO]


def test_a_prompt_may_open_a_variant_of_the_reasoning_tag():
    template, format = load("IFM-K2-Horizon")
    prompt = template.render([{"role": "user", "content": "Hi"}], reasoning_effort="medium")
    for closing in ("</ifm|think_fast>", "</ifm|think>"):
        assert parse(format, f"So.{closing}Ok", prompt) == [Reasoning("So."), Text("Ok")]


def test_tools_are_refused_where_calls_could_not_be_parsed():
    prose = "Call {{ c.name }} with {{ c.arguments.values() | join(' and ') }}."
    for format in (load("google-gemma-2-2b-it")[1], made_up(prose), detect_format(template_of("{% if"))):
        assert parse(format, "<think>So.</think>Ok", tools=[]) == [Reasoning("So."), Text("Ok")]
        with pytest.raises(HeadraceError, match="tools: this model's chat template"):
            format.parser(Turn("", TOOLS))
