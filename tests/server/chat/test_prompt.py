"""One agent's conversation, through real chat templates."""

import re
from functools import cache

import pytest
from server.samples import WEATHER
from server.scripted import ChatEngine

from headrace.errors import HeadraceError
from headrace.kv_cache.entry import common_prefix_length
from headrace.server.chat.conversation import Chat, Message, ToolSet, function_tool, public_call_id
from headrace.server.chat.prompt import PromptBuilder
from headrace.text.parts import ToolCall

GPT_OSS, MISTRAL = "openai-gpt-oss-120b", "Mistral-Small-3.2-24B-Instruct-2506"
REASONERS = [
    *("Qwen3.5-4B", "Qwen-Qwen3-0.6B", GPT_OSS, "GLM-4.7-Flash", "deepseek-ai-DeepSeek-V3.2"),
    *(
        "google-gemma-4-31B-it",
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ),
]
OTHERS = [
    *("Qwen3-Coder", MISTRAL, "meta-llama-Llama-3.3-70B-Instruct", "deepseek-ai-DeepSeek-V3.1"),
    *("ibm-granite-granite-4.0", "ibm-granite-granite-3.3-2B-Instruct"),
]
TOOLSET = ToolSet([function_tool(**WEATHER), function_tool("bare", "", {})])
CALLS = tuple(ToolCall("weather", {"city": city}, f"toolu_of_{city}_01") for city in ("Oslo", "Bern"))
CONVERSATION = [
    Message("system", "Rules."),
    Message("user", "Context."),
    Message("user", "Question."),
    Message("system", "Reminder."),
    Message("assistant", "Preamble.", "Thought.", CALLS),
    Message("tool", "Wet.", call_id=CALLS[0].id),
    Message("tool", "Dry.", call_id=CALLS[1].id),
]


@cache
def builder(template):
    return PromptBuilder(ChatEngine(template))


def render(template, messages=CONVERSATION, toolset=TOOLSET, **fields):
    return builder(template).render(Chat(messages, toolset, effort=fields.pop("effort", "high"), **fields))


@pytest.mark.parametrize("template", REASONERS + OTHERS)
def test_everything_reaches_the_prompt_in_its_place(template):
    text = render(template, [*CONVERSATION, Message("system", "Nudge."), Message("user", "More.")])
    for words in (
        ["Rules.", "Context.", "Question.", "Reminder.", "Oslo", "Wet.", "Dry.", "Nudge.", "More."],
        ["Bern", "Dry."],
    ):
        assert sorted(words, key=text.index) == words
    assert "Tells the weather." in text
    assert not re.search(r"""\\"city|'city'""", text)  # neither encoded twice nor as Python prints it


@pytest.mark.parametrize("template", REASONERS)
def test_the_reasoning_behind_a_call_is_shown_once(template):
    text = render(template)
    assert (text.count("Thought."), text.count("Preamble.")) == (1, 1)


def test_arguments_are_text_for_a_template_that_takes_nothing_else():
    assert '```json\n{"city": "Oslo"}' in render("deepseek-ai-DeepSeek-R1-Distill-Llama-8B")


def test_calls_without_ids_meet_their_results_in_order():
    calls = tuple(ToolCall(call.name, call.arguments, "") for call in CALLS)
    turns = [Message("assistant", calls=calls), Message("tool", "Wet."), Message("tool", "Dry.")]
    text = render(GPT_OSS, [Message("user", "Rain?"), *turns])
    assert re.findall("Oslo|Bern|Wet|Dry", text) == ["Oslo", "Wet", "Bern", "Dry"]


def test_a_model_gets_back_the_id_that_it_generated():
    ids = {public_call_id(ToolCall("weather", {}, "a1b2c3d4e")) for _ in range(2)}
    assert len(ids) == 2
    call = ToolCall("weather", {}, ids.pop())
    turns = [Message("user", "Rain?"), Message("assistant", calls=(call,)), Message("tool", call_id=call.id)]
    assert render(MISTRAL, turns).count("]a1b2c3d4e[") == 2


@pytest.mark.parametrize(
    ("template", "asked", "given"),
    [
        (GPT_OSS, "max", "high"),
        (GPT_OSS, "minimal", "low"),
        ("tencent-Hy3", "medium", "high"),
        ("IFM-K2-Horizon", "xhigh", "high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(template, asked, given):
    low, high = (
        render(template, effort=None, template_kwargs={"reasoning_effort": e}) for e in ("low", "high")
    )
    assert low != high
    assert render(template, effort=asked) == {"low": low, "high": high}[given]


def test_a_forced_call_may_need_control_tokens():
    engine = ChatEngine(MISTRAL, controls=["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"])
    prompt = PromptBuilder(engine).build(Chat(CONVERSATION[:2], ToolSet(TOOLSET.tools, "required")))
    engine.tokenizer.grammars.start(prompt.grammar)
    assert f"<{engine.tokenizer.encode('[TOOL_CALLS]')}>" in prompt.grammar


def test_results_reach_a_template_that_knows_no_tool_role():
    text = render("microsoft-Phi-3.5-mini-instruct", toolset=ToolSet())
    assert re.findall("Oslo|Bern|Wet|Dry", text) == ["Oslo", "Bern", "Wet", "Dry"]


def test_a_template_with_no_system_role_and_no_tools():
    assert "user\nRules.\n\nContext.<end" in render("google-gemma-2-2b-it", CONVERSATION[:2], ToolSet())
    with pytest.raises(HeadraceError, match="no way to show or call them"):
        render("google-gemma-2-2b-it")


@pytest.mark.parametrize(
    "template", [REASONERS[0], GPT_OSS, "google-gemma-4-31B-it", "ibm-granite-granite-4.0"]
)
def test_boundaries_lie_just_before_where_later_prompts_differ(template):
    def prompt(messages):
        return builder(template).build(Chat(messages, TOOLSET, effort="high"))

    system_end, turn = prompt(CONVERSATION).boundaries
    another = [CONVERSATION[0], Message("user", "Else.")]
    later = [*CONVERSATION, Message("assistant", "Done.", "Thought."), Message("user", "More.")]
    ids = prompt(CONVERSATION).ids
    assert common_prefix_length(ids, prompt(another).ids) == system_end + 1
    assert common_prefix_length(ids, prompt(later).ids) == turn + 1
