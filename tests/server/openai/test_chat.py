"""/v1/chat/completions and /v1/models, through OpenAI's client."""

import json

import openai
import pytest
from server.samples import ASK, CALLING, SCHEMA, WEATHER, call_text

TOOLS = [{"type": "function", "function": WEATHER}]
both_ways = pytest.mark.parametrize("stream", [False, True])


def chat(sdk, stream, messages=ASK, **fields):
    if not stream:
        return sdk.chat.completions.create(model="any", messages=messages, **fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in sdk.chat.completions.create(model="any", messages=messages, **options, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@both_ways
def test_a_chat_with_tool_calls_prefills_only_what_is_new(sdk, model, stream):
    model.say(CALLING)
    first = chat(sdk, stream, tools=TOOLS)
    said = first.choices[0].message
    assert first.choices[0].finish_reason == "tool_calls"
    assert (said.reasoning_content.strip(), said.content.strip()) == ("Hm.", "Let me see.")
    assert [json.loads(call.function.arguments)["city"] for call in said.tool_calls] == ["Zürich", "Oslo"]
    assert len({call.id for call in said.tool_calls}) == 2

    model.say("</think>Yes")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Wet"} for call in said.tool_calls]
    second = chat(sdk, stream, [*ASK, said.to_dict(), *results], tools=TOOLS)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Yes", "stop")
    assert model.prompt.count("<tool_response>\nWet") == 2
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert cached == first.usage.total_tokens - 1
    assert stream or second.timings["cache_n"] == cached  # the client's snapshot of a stream drops them


@both_ways
def test_why_a_chat_ends(sdk, model, stream):
    model.say("</think>abcdef")
    for fields, text, reason in (
        ({"max_completion_tokens": 10}, "ab", "length"),
        ({"stop": "de"}, "abc", "stop"),
    ):
        choice = chat(sdk, stream, **fields).choices[0]
        assert (choice.message.content, choice.finish_reason) == (text, reason)


@both_ways
@pytest.mark.parametrize("top", [0, 2])
def test_log_probabilities_of_a_chat(sdk, model, stream, top):
    model.say("Hé")
    reply = chat(sdk, stream, logprobs=True, top_logprobs=top, reasoning_effort="none")
    scored = reply.choices[0].logprobs.content
    assert bytes(byte for entry in scored for byte in entry.bytes).decode() == "Hé"
    assert [(entry.logprob, len(entry.top_logprobs)) for entry in scored] == [(pytest.approx(0), top)] * 3


def test_without_parallel_calls_there_is_one(sdk, model):
    model.say(CALLING)
    assert len(chat(sdk, False, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1


def test_tool_choice_none_hides_the_tools(sdk, model):
    model.say(CALLING)
    assert chat(sdk, False, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None
    assert "weather" not in model.prompt


def test_a_custom_tool_in_a_chat(sdk, model):
    model.say(call_text("patch", "input", "+ a"))
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    said = chat(sdk, False, tools=tools, reasoning_effort="none").choices[0].message
    assert said.tool_calls[0].custom.input == "+ a"
    chat(sdk, False, [*ASK, said, {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": ""}])
    assert call_text("patch", "input", "+ a") in model.prompt


def test_a_forced_call_and_a_schema_overrule_the_model(sdk, model):
    fixed = SCHEMA | {"properties": {"city": {"enum": ["Oslo"]}}, "additionalProperties": False}
    plain = {"reasoning_effort": "none", "temperature": 0, "max_tokens": 300, "parallel_tool_calls": False}
    model.say(call_text("another", value="Oslo"))
    tools = [
        {"type": "function", "function": {"name": name, "parameters": fixed}}
        for name in ("weather", "another")
    ]
    choice = {"type": "function", "function": {"name": "weather"}}
    call = chat(sdk, False, tools=tools, tool_choice=choice, **plain).choices[0].message.tool_calls[0]
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})

    model.say('{"city":"Bern"}')
    shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": fixed}}
    reply = chat(sdk, False, response_format=shape, **plain)
    assert json.loads(reply.choices[0].message.content) == {"city": "Oslo"}
    reply = sdk.responses.create(
        model="any",
        input="Rain?",
        text={"format": {"type": "json_schema", **shape["json_schema"]}},
        reasoning={"effort": "none"},
    )
    assert json.loads(reply.output_text) == {"city": "Oslo"}


def test_the_one_model(sdk):
    assert [model.id for model in sdk.models.list()] == ["scripted.gguf"]
    assert sdk.models.retrieve("scripted.gguf").meta["n_ctx"] == 8192
    with pytest.raises(openai.NotFoundError, match="only 'scripted"):
        sdk.models.retrieve("other")
