"""OpenAI's own client, which here also checks every reply against its types."""

import json

import openai
import pytest
from server.samples import ASK, CALLING, SCHEMA, WEATHER, written_call
from server.scripted import PATIENCE

TOOLS = [{"type": "function", "function": WEATHER}]
FLAT_TOOLS = [{"type": "function", "strict": False, **WEATHER}]
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def sdk(chat_server):
    with openai.OpenAI(
        base_url=f"{chat_server[0]}/v1",
        api_key="none",
        max_retries=0,
        timeout=PATIENCE,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    ) as client:
        yield client


def chat(sdk, stream, messages=ASK, **fields):
    if not stream:
        return sdk.chat.completions.create(model="any", messages=messages, **fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in sdk.chat.completions.create(model="any", messages=messages, **options, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def respond(sdk, stream, input="Rain?", **fields):
    if not stream:
        return sdk.responses.create(model="any", input=input, **fields)
    with sdk.responses.stream(model="any", input=input, **fields) as events:
        events = list(events)
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{response.status}"
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
    return response


@both_ways
def test_a_chat_with_tool_calls_reads_only_what_is_new(sdk, model, stream):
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
    model.say(written_call("patch", "input", "+ a"))
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    said = chat(sdk, False, tools=tools, reasoning_effort="none").choices[0].message
    assert said.tool_calls[0].custom.input == "+ a"
    chat(sdk, False, [*ASK, said, {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": ""}])
    assert written_call("patch", "input", "+ a") in model.prompt


def test_a_forced_call_and_a_schema_overrule_the_model(sdk, model):
    fixed = SCHEMA | {"properties": {"city": {"enum": ["Oslo"]}}, "additionalProperties": False}
    plain = {"reasoning_effort": "none", "temperature": 0, "max_tokens": 300, "parallel_tool_calls": False}
    model.say(written_call("another", value="Oslo"))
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
    reply = respond(
        sdk,
        False,
        text={"format": {"type": "json_schema", **shape["json_schema"]}},
        reasoning={"effort": "none"},
    )
    assert json.loads(reply.output_text) == {"city": "Oslo"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_text_completion(sdk, model):
    model.say("é<think>b")
    whole = sdk.completions.create(model="any", prompt="abc", logprobs=1, max_tokens=4).choices[0]
    assert (model.prompt, whole.text, whole.finish_reason) == ("abc", "é<t", "length")
    assert (whole.logprobs.tokens[2:], whole.logprobs.text_offset) == (["<", "t"], [0, 1, 1, 2])

    lenient = sdk.with_options(
        _extra_kwargs={"_strict_response_validation": False}
    )  # its type wants a reason
    ids = model.tokenizer.encode("abc")
    chunks = list(lenient.completions.create(model="any", prompt=ids, echo=True, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "abcé<think>b"
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].usage.prompt_tokens) == ("stop", 3)


def test_the_one_model(sdk):
    assert [model.id for model in sdk.models.list()] == ["scripted.gguf"]
    assert sdk.models.retrieve("scripted.gguf").meta["n_ctx"] == 8192
    with pytest.raises(openai.NotFoundError, match="only 'scripted"):
        sdk.models.retrieve("other")


@both_ways
def test_a_response_with_tool_calls_reads_only_what_is_new(sdk, model, stream):
    model.say(CALLING)
    first = respond(sdk, stream, tools=FLAT_TOOLS)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert json.loads(first.output[2].arguments) == {"city": "Zürich"}
    assert 3 <= first.usage.output_tokens_details.reasoning_tokens <= len("Hm.\n</think>")

    model.say("</think>Yes")
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Wet"} for c in first.output[2:]
    ]
    second = respond(sdk, stream, [*ASK, *first.output, *results], tools=FLAT_TOOLS)
    assert (second.output_text, second.status) == ("Yes", "completed")
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1


@both_ways
def test_a_response_cut_short_with_log_probabilities(sdk, model, stream):
    model.say("abcdef")
    response = respond(sdk, stream, max_output_tokens=3, top_logprobs=2, reasoning={"effort": "none"})
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [entry.token for entry in response.output[0].content[0].logprobs] == list("abc")
    counted = sdk.responses.input_tokens.count(input="Rain?", reasoning={"effort": "none"})
    assert counted.input_tokens == response.usage.input_tokens


@both_ways
def test_codex_s_kinds_of_tool(sdk, model, stream, caplog):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [
        {"type": "namespace", "name": "mcp__sky", "description": "The sky.", "tools": FLAT_TOOLS},
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "web_search"},
    ]
    patch = "*** Begin\n  a"
    written = f"{written_call('mcp__sky__weather')}\n{written_call('apply_patch', 'input', patch)}"
    model.say(f"</think>{written}")
    function, custom = respond(sdk, stream, tools=tools).output
    assert (function.type, function.namespace, function.name) == ("function_call", "mcp__sky", "weather")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert '"name": "mcp__sky__weather"' in model.prompt
    assert "start: PATCH" in model.prompt
    assert "web_search" not in model.prompt
    assert "web_search" in caplog.text

    results = [{"type": f"{c.type}_output", "call_id": c.call_id, "output": "Ok"} for c in (function, custom)]
    respond(sdk, stream, [*ASK, function, custom, *results], tools=tools)
    assert written in model.prompt
