"""Histories that agents send, on llama.cpp's chat templates."""

import re
from dataclasses import replace
from functools import cache

import pytest
from gguf import TokenType
from server.chat.histories import HISTORIES, ODD_TOOLS, calls, result, said, system, user
from server.samples import WEATHER
from server.scripted import ChatEngine
from support import llama_cpp
from text.vocabularies import byte_pairs, metadata

from headrace.errors import HeadraceError
from headrace.kv_cache.entry import common_prefix_length
from headrace.server.chat.conversation import Chat, ToolSet, function_tool
from headrace.server.chat.history import NO_RESULT
from headrace.server.chat.prompt import PromptBuilder
from headrace.text.parts import Reasoning, ToolCall
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer

QWEN, GEMMA, GPT_OSS = "Qwen3.5-4B", "google-gemma-4-31B-it", "openai-gpt-oss-120b"
NEMO = "mistralai-Mistral-Nemo-Instruct-2407"
QUICK = [
    QWEN,
    GEMMA,
    GPT_OSS,
    NEMO,
    "meta-llama-Llama-3.1-8B-Instruct",
    "IFM-K2-Horizon",
    "google-gemma-2-2b-it",
]
TOOLSET = ToolSet([function_tool(**WEATHER)])

every_template = pytest.mark.parametrize("names", [QUICK, pytest.param(None, marks=pytest.mark.thorough)])


def templates(names):
    """All but those for speech and for translation, which take no conversation."""
    found = (path.stem for path in (llama_cpp.source() / "models/templates").glob("*.jinja"))
    return names or sorted(name for name in found if not re.search("-tts$|translate", name))


@cache
def builder(name):
    return PromptBuilder(ChatEngine(name, context=10**7))


def toolsets(name):
    try:
        builder(name).render(Chat([user("a")], TOOLSET))
    except HeadraceError as error:
        assert "no way to show or call them" in str(error)
        return [ToolSet()]
    return [ToolSet(), TOOLSET]


def words(text):
    return re.findall(r"w\d", text)


@every_template
def test_every_message_reaches_the_prompt_in_order(names):
    for name in templates(names):
        for toolset in toolsets(name):
            for case, history in HISTORIES.items():
                found = words(builder(name).render(Chat(history, toolset)))
                expected = sorted(words(repr(history)))
                if name == NEMO:  # it puts the system message into the user's last
                    found.sort()
                if case == "text before a call" and name in (NEMO, "Mistral-Small-3.2-24B-Instruct-2506"):
                    expected.remove("w2")  # they show an assistant's text or its calls
                assert found == expected, (name, case)


@every_template
def test_results_are_paired_by_id(names):
    def prompt(*results):
        turns = [user("Rain?"), calls(a="Oslo", b="Bern"), *results]
        return builder(name).render(Chat(turns, toolsets(name)[-1]))

    wet, dry = result("a", "Wet."), result("b", "Dry.")
    for name in templates(names):
        assert re.findall("Wet|Dry", prompt(dry, wet)) == ["Wet", "Dry"], name
        assert prompt(dry, wet) == prompt(wet, dry) == prompt(result("", "Dry."), wet), name
        assert prompt(dry) == prompt(result("a", NO_RESULT), dry), name


def test_calls_that_share_an_id_get_their_own_tools_results():
    both = replace(said(""), calls=(ToolCall("weather", {}, "0"), ToolCall("tide", {}, "0")))
    text = builder(GEMMA).render(Chat([user("a"), both, result("0", "Wet."), result("0", "Low.")], TOOLSET))
    assert re.findall(r"response:(\w+)\{.*?(Wet|Low)", text) == [("weather", "Wet"), ("tide", "Low")]


@every_template
def test_a_tool_with_an_odd_schema_is_listed(names):
    for name in templates(names):
        for tool in ODD_TOOLS if TOOLSET in toolsets(name) else ():
            text = builder(name).render(Chat([user("a")], ToolSet([tool, *TOOLSET.tools])))
            assert "odd" in text, (name, tool)
            assert "Tells the weather." in text, (name, tool)


def test_what_a_template_cannot_show_of_a_schema_is_described():
    text = builder(GPT_OSS).render(Chat([user("a")], ToolSet(ODD_TOOLS[:1])))
    assert '// JSON Schema: {"enum": [1, 2], "default": 1}\noddity?: number' in text


@every_template
def test_a_last_assistant_message_is_continued(names):
    for name in templates(names):
        assert builder(name).render(Chat([user("Rain?"), said("It is ")])).endswith("It is "), name
        fresh = builder(name).render(Chat([user("Rain?")]))
        assert builder(name).render(Chat([user("Rain?"), said("")])) == fresh, name


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        (GEMMA, "<|channel>thought\n"),
        (GPT_OSS, "<|channel|>analysis<|message|>"),
        ("Qwen-QwQ-32B", "<think>\n"),
    ],
)
def test_unfinished_reasoning_is_continued_even_if_the_template_hides_it(name, opening):
    chat = Chat([user("Rain?"), replace(said(""), reasoning="I think")])
    assert builder(name).render(chat).endswith(f"{opening}I think")
    assert builder(name).build(chat).new_parser().push("\nso.") == [Reasoning("\nso.")]


@pytest.mark.parametrize(("thinking", "opening"), [(True, ""), (False, "<|channel>thought\n<channel|>")])
def test_gemma_gets_a_turn_after_calls_that_came_with_text(thinking, opening):
    def prompt(text):
        turns = [user("Rain?"), replace(calls(a="Oslo"), text=text), result("a", "Wet.")]
        return builder(GEMMA).render(Chat(turns, TOOLSET, thinking=thinking))

    assert prompt("").endswith("<tool_response|>")
    assert prompt("Let me see.") == f"{prompt('')}Let me see.<turn|>\n<|turn>model\n{opening}"


def test_a_variable_may_choose_the_format_of_calls():
    def grammar(**kwargs):
        forced = Chat([user("Rain?")], replace(TOOLSET, mode="required"), template_kwargs=kwargs)
        return builder("IFM-K2-Horizon").build(forced).grammar

    assert "arg_key" in grammar()
    assert "arg_key" not in grammar(tool_call_format="json")
    with pytest.raises(HeadraceError, match=r"^tools: "):
        grammar(tool_call_format="xml_typed")


@every_template
def test_no_field_can_spell_a_token(names):
    """Everything in brackets that the template writes is a control token, and every field holds them all."""

    def chat(text):
        tool = function_tool("weather", text, {"properties": {text: {"type": "string", "description": text}}})
        call = ToolCall("weather", {text: text, "a list": [text], "an object": {text: text}}, "a")
        turn = replace(said(text), reasoning=text, calls=(call,))
        turns = [system(text), user(text), said(text), user(text), turn, result("a", text)]
        return Chat(turns, ToolSet([tool]) if TOOLSET in toolsets(name) else ToolSet())

    for name in templates(names):
        engine = ChatEngine(name, context=10**7)
        markup = sorted(set(re.findall(r"<[^\s<>]{2,30}>|\[/?[A-Z_]+\]", builder(name).render(chat("a b")))))
        keys = metadata(byte_pairs([], dict.fromkeys(markup, TokenType.CONTROL)), engine.template.source)
        engine.tokenizer = tokenizer = Tokenizer(keys)
        engine.template = ChatTemplate(keys, tokenizer)
        prompts = PromptBuilder(engine)

        plain, spelled = (
            prompts.build(chat(text)).ids for text in ("a < b", " ".join(["a <", *markup, "b"]))
        )
        assert plain == tokenizer.encode(prompts.render(replace(chat("a < b"), parse_special=True))), name
        assert [id for id in spelled if id > 255] == [id for id in plain if id > 255], name
        text = tokenizer.decode(spelled)
        assert " ".join(markup) in text, name
        assert "udfff" not in text, name


@pytest.mark.parametrize("name", [QWEN, GEMMA, GPT_OSS, "ibm-granite-granite-4.0"])
def test_a_long_history_is_rendered_once_and_keeps_its_boundaries(name, monkeypatch):
    def rounds(count):
        for n in range(count):
            yield from (replace(calls(a=f"Town {n}"), reasoning="Hm."), result("a", "Wet."))

    engine, sizes = ChatEngine(name, context=10**6), []
    prompts, prompt = PromptBuilder(engine), engine.template.prompt
    history = [system("Rules."), user("Go on."), *rounds(50), said("Done."), user("Go on."), *rounds(50)]
    later = prompts.build(Chat([*history, said("Done."), user("More.")], TOOLSET)).ids
    monkeypatch.setattr(engine.template, "prompt", lambda m, *rest: sizes.append(len(m)) or prompt(m, *rest))

    built = prompts.build(Chat(history, TOOLSET))
    assert sizes[0] == len(history) > sum(sizes[1:])
    assert built.boundaries[-1] + 1 == common_prefix_length(built.ids, later)
