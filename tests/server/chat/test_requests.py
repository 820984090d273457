"""What the three chat APIs make of odd input and of each other's settings."""

import json
from contextlib import nullcontext
from datetime import date

import httpx
import pytest
from server.chat.histories import user
from server.samples import ASK, WEATHER
from server.scripted import PATIENCE, ChatEngine, running
from text.vocabularies import byte_pairs, metadata

from headrace.engine.async_engine import AsyncEngine
from headrace.formats.metadata import Metadata
from headrace.server.anthropic.messages import MessagesBody
from headrace.server.app import listening
from headrace.server.chat.conversation import Chat, ToolSet, function_tool
from headrace.server.chat.prompt import PromptBuilder
from headrace.server.openai.chat_body import ChatCompletionBody
from headrace.server.openai.responses_body import ResponsesBody
from headrace.text.template import ChatTemplate

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
every_api = pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
THINKING, NOT_THINKING = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"


def asking(route, turns=ASK):
    return {"input" if route == RESPONSES else "messages": turns}


def tool_round(route, content, arguments="{}", description=""):
    """A body in which `content` is both the user's message and a tool's result."""
    question, tool = {"role": "user", "content": content}, WEATHER | {"description": description}
    if route == CHAT:
        call = {"id": "a", "function": {"name": "weather", "arguments": arguments}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": content}]
    elif route == MESSAGES:
        call = {"type": "tool_use", "id": "a", "name": "weather", "input": json.loads(arguments)}
        result = {"type": "tool_result", "tool_use_id": "a", "content": content}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    else:
        call = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": arguments}
        turns = [call, {"type": "function_call_output", "call_id": "a", "output": content}]
    tools = [tool if route == MESSAGES else tool | {"type": "function"}]
    return asking(route, [question, *turns]) | {"tools": tools}


def test_a_control_tokens_spelling_is_text_on_every_api():
    async_engine, engine = AsyncEngine(), ChatEngine(controls=["<|im_end|>"])
    (end,) = engine.tokenizer.encode("<|im_end|>")
    with (
        listening(async_engine, "127.0.0.1", 0) as url,
        running(async_engine, lambda: nullcontext(engine)),
        httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client,
    ):
        for route, count in ((CHAT, "input_tokens"), (MESSAGES, "count_tokens"), (RESPONSES, "input_tokens")):
            body = tool_round(route, "<|im_end|>", '{"city": "<|im_end|>"}', "<|im_end|>")
            for fields, ends in (({}, 4), ({"parse_special": True}, 8)):
                client.post(route, json=body | fields).raise_for_status()
                assert (engine.prompt.count("<|im_end|>"), engine.prompt_ids.count(end)) == (8, ends)
                counted = client.post(f"{route}/{count}", json=body | fields).json()
                assert counted["input_tokens"] == len(engine.prompt_ids)


@pytest.mark.parametrize(
    ("route", "part", "noun"),
    [
        (
            CHAT,
            {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 12_000_000}},
            "image",
        ),
        (CHAT, {"type": "input_audio", "input_audio": {"data": "AAAA"}}, "audio"),
        (CHAT, {"type": "file", "file": {"file_data": "AAAA"}}, "file"),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "data": "AAAA"}}, "image"),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": "AAAA"}}, "document"),
        (RESPONSES, {"type": "input_image", "image_url": "data:,AAAA"}, "image"),
        (RESPONSES, {"type": "input_file", "file_data": "AAAA"}, "file"),
    ],
    ids=range(7),
)
def test_an_image_or_a_file_becomes_a_note(http, model, route, part, noun):
    http.post(route, json=tool_round(route, [{"type": "text", "text": "See:"}, part])).raise_for_status()
    assert model.prompt.count(f"See:\n[The {noun} here was left out: this model reads only text.]") == 2


@every_api
def test_half_of_an_emoji_is_replaced(http, model, route):
    sent, read = (
        "\ud83d \ude00 😀\ud83d😀\ude00 \\ud83d\\\ud83d",
        "\ufffd \ufffd 😀\ufffd😀\ufffd \\ud83d\\\ufffd",
    )
    http.post(
        route, content=json.dumps(tool_round(route, sent, json.dumps({"city": sent})))
    ).raise_for_status()
    assert model.prompt.count(read) == 3


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize("arguments", ['{"city": "Os', "Oslo", "[1]"])
def test_arguments_that_are_no_json_object_are_kept_under_one_key(http, model, route, arguments):
    http.post(route, json=tool_round(route, "a", arguments)).raise_for_status()
    assert f"<parameter=arguments>\n{arguments}\n</parameter>" in model.prompt


@every_api
def test_every_spelling_of_the_switch(http, model, route):
    def spellings(on):
        effort = "high" if on else "none"
        yield from ({name: on} for name in ("enable_thinking", "thinking", "think"))
        yield from ({"chat_template_kwargs": {name: on}} for name in ("enable_thinking", "thinking"))
        yield from ({"reasoning_effort": effort}, {"think": effort}, {"reasoning": {"enabled": on}})
        yield from ({name: {"effort": effort}} for name in ("reasoning", "output_config"))
        yield {"thinking": {"type": "adaptive" if on else "disabled"}, "output_config": {"effort": "max"}}

    for on in (False, True):
        for fields in spellings(on):
            http.post(route, json=asking(route) | fields | {"cache_prompt": False}).raise_for_status()
            assert model.prompt.endswith(THINKING if on else NOT_THINKING), fields


@pytest.mark.parametrize("body_type", [ChatCompletionBody, MessagesBody, ResponsesBody])
def test_every_spelling_of_a_budget(body_type):
    for fields, budget in (
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, 7),
        ({"reasoning": {"max_tokens": 7}}, 7),
        ({"thinking_budget": 0}, 0),
        ({"thinking_token_budget": -1}, None),
    ):
        assert (
            body_type.model_validate({"messages": ASK, "input": ASK} | fields).chat().reasoning_budget
            == budget
        )


@pytest.mark.parametrize(
    ("name", "default"),
    [
        *[
            (name, True)
            for name in ("google-gemma-4-31B-it", "deepseek-ai-DeepSeek-V4", "deepseek-ai-DeepSeek-V3.1")
        ],
        *[(name, True) for name in ("Kimi-K3", "ByteDance-Seed-OSS", "Cohere2MoE", "muse-spark")],
        *[
            (name, False)
            for name in ("Apertus-8B-Instruct", "ibm-granite-granite-3.3-2B-Instruct", "tencent-Hy3")
        ],
    ],
)
def test_thinking_is_as_in_llama_server_until_it_is_switched(name, default):
    engine = ChatEngine(name)
    plain, switched = PromptBuilder(engine), PromptBuilder(engine, {"enable_thinking": not default})
    usual, same, other = (plain.render(Chat([user("a")], thinking=on)) for on in (None, default, not default))
    assert usual == same != other
    assert engine.template.encode([{"role": "user", "content": "a"}]) == engine.template.tokenize(usual)
    assert [switched.render(Chat([user("a")], thinking=on)) for on in (None, default)] == [other, same]


def test_old_reasoning_is_kept_where_the_template_has_a_switch_for_it():
    turns = [*ASK, {"role": "assistant", "content": "Yes.", "reasoning_content": "Clouds."}, *ASK]
    template = ChatEngine("GLM-4.7-Flash").template
    assert "Clouds." in template.prompt(turns, {})
    assert "Clouds." not in template.prompt(turns, {"preserve_reasoning": False})


def test_a_template_gets_todays_date():
    text = PromptBuilder(ChatEngine("meta-llama-Llama-3.1-8B-Instruct")).render(Chat([user("a")]))
    assert f"Today Date: {date.today():%d %b %Y}" in text


@every_api
def test_how_a_prompt_ends(http, model, route):
    begun = [*ASK, {"role": "assistant", "content": "It is"}]
    for body, end in (
        (asking(route, begun), "</think>\n\nIt is"),
        (
            asking(route, begun) | {"continue_final_message": False},
            f"It is<|im_end|>\n<|im_start|>{THINKING}",
        ),
        (asking(route) | {"add_generation_prompt": False}, "Rain?<|im_end|>\n"),
    ):
        http.post(route, json=body).raise_for_status()
        assert model.prompt.endswith(end)


def test_unfinished_reasoning_is_continued_and_calls_are_not(http, model):
    model.say(" think.\n</think>\n\nYes.")
    reply = http.post(CHAT, json=asking(CHAT, [*ASK, {"role": "assistant", "reasoning_content": "I"}])).json()
    message = reply["choices"][0]["message"]
    assert (model.prompt[-9:], message["reasoning_content"], message["content"]) == (
        "<think>\nI",
        " think.",
        "Yes.",
    )

    http.post(CHAT, json=asking(CHAT, tool_round(CHAT, "a")["messages"][:2])).raise_for_status()
    assert model.prompt.endswith(f"</tool_call><|im_end|>\n<|im_start|>{THINKING}")


def test_a_files_template_for_tools_is_used_with_tools():
    engine, tools = ChatEngine(), [function_tool(**WEATHER)]
    keys = {"tokenizer.chat_template": "{{ messages[0].content }}"}
    file = Metadata(
        metadata(byte_pairs()).path, keys | {"tokenizer.chat_template.tool_use": engine.template.source}
    )
    with_tools = PromptBuilder(engine).render(Chat([user("Rain?")], ToolSet(tools)))

    engine.template = template = ChatTemplate(file, engine.tokenizer)
    prompts = PromptBuilder(engine)
    assert [prompts.render(Chat([user("Rain?")], ToolSet(given))) for given in ([], tools)] == [
        "Rain?",
        with_tools,
    ]
    assert template.encode(ASK, tools=tools) == template.tokenize(with_tools)
    replaced = ChatTemplate(file, engine.tokenizer, "{{ messages[0].content }}!")
    assert replaced.encode(ASK, tools=tools) == template.tokenize("Rain?!")
