"""/v1/responses, through OpenAI's client."""

import json

import openai
import pytest
from server.samples import ASK, CALLING, SCHEMA, WEATHER, call_text

from headrace import limits

FLAT_TOOLS = [{"type": "function", "strict": False, **WEATHER}]
both_ways = pytest.mark.parametrize("stream", [False, True])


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
def test_a_response_with_tool_calls_prefills_only_what_is_new(sdk, model, stream):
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
    written = f"{call_text('mcp__sky__weather')}\n{call_text('apply_patch', 'input', patch)}"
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


def events(http, **body):
    reply = http.post("/v1/responses", json=body | {"stream": True})
    assert reply.status_code == 200
    return [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: ")]


@pytest.mark.parametrize(
    ("size", "said"), [(9000, ""), (1_000_000, ""), (8100, "</think>It is"), (8000, f"</think>{call_text()}")]
)
def test_a_stream_reports_an_overflow_as_codex_knows_it(http, model, size, said):
    model.say(said.replace("is", "is" * 99).replace("Zürich", "Zürich" * 99))
    first, *middle, last = events(http, input="a" * size)
    assert (first["type"], last["type"]) == ("response.created", "response.failed")
    assert (last["response"]["status"], last["response"]["error"]["code"]) == (
        "failed",
        "context_length_exceeded",
    )
    assert "8192" in last["response"]["error"]["message"]
    assert bool(middle) == bool(said)


def test_codex_s_other_items(http, model, caplog):
    skipped = ["compaction", "compaction_trigger", "context_compaction", "local_shell_call"]
    items = [
        {"type": "agent_message", "author": "/root", "content": [{"type": "input_text", "text": "Report."}]},
        *(
            {"type": kind, "encrypted_content": "x", "action": {}}
            for kind in [*skipped, "image_generation_call"]
        ),
        {"type": "computer_call_output", "output": {"type": "computer_screenshot"}},
        {"type": "function_call", "name": "cut", "arguments": '{"a": "b', "status": "incomplete"},
        *({"type": "configuration_update", "reasoning": {"effort": effort}} for effort in ("high", "none")),
    ]
    http.post("/v1/responses", json={"input": items, "reasoning": {"effort": "low"}}).raise_for_status()
    assert (
        model.prompt == "<|im_start|>user\nReport.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    assert all(kind in caplog.text for kind in skipped)


@both_ways
def test_stored_responses_give_the_prompt_of_the_whole_history(sdk, model, stream):
    model.say(CALLING)
    first = respond(sdk, stream, tools=FLAT_TOOLS, instructions="Only now.")
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Wet"} for c in first.output[2:]
    ]
    model.say("</think>Yes")
    whole = respond(sdk, stream, [*ASK, *first.output, *results], tools=FLAT_TOOLS)
    expected = model.prompt

    for kind in ({"type": "item_reference"}, {}):
        respond(
            sdk, stream, [*ASK, *(kind | {"id": one.id} for one in first.output), *results], tools=FLAT_TOOLS
        )
        assert model.prompt == expected
    second = respond(sdk, stream, results, previous_response_id=first.id, tools=FLAT_TOOLS)
    assert (model.prompt, second.previous_response_id) == (expected, first.id)

    respond(sdk, stream, [*ASK, *first.output, *results, *whole.output, {"role": "user", "content": "Snow?"}])
    expected = model.prompt
    respond(sdk, stream, "Snow?", previous_response_id=second.id)
    assert model.prompt == expected


def test_the_store_keeps_what_is_used_and_forgets_the_rest(sdk, model, monkeypatch):
    monkeypatch.setattr(limits, "STORE_BYTES", 4000)
    private, forgotten, used = (respond(sdk, False, store=store) for store in (False, True, True))
    with pytest.raises(openai.BadRequestError, match=f"{private.output[0].id}' was not found"):
        respond(sdk, False, [{"id": private.output[0].id}])
    for _ in range(5):
        respond(sdk, False, [*ASK, {"id": used.output[-1].id}, *ASK])
        assert "assistant\nHé<" in model.prompt
    for response in (private, forgotten):
        with pytest.raises(openai.BadRequestError, match=f"{response.id}' was not found"):
            respond(sdk, False, previous_response_id=response.id)


@both_ways
def test_a_stored_response_is_found_only_with_the_same_key(sdk, model, stream):
    first, other = respond(sdk, stream), sdk.with_options(api_key="other")
    for fields in (
        {"input": "So?", "previous_response_id": first.id},
        {"input": [{"id": first.output[0].id}]},
    ):
        assert sdk.responses.input_tokens.count(**fields).input_tokens
        for ask in (other.responses.create, other.responses.input_tokens.count):
            with pytest.raises(openai.BadRequestError, match="was not found"):
                ask(**fields)


def test_references_cannot_multiply_an_item(sdk, model, monkeypatch):
    reference = {"id": respond(sdk, False, "a" * 7000).id}
    monkeypatch.setattr(limits, "BODY_BYTES", 20_000)
    with pytest.raises(openai.BadRequestError, match="20,000 bytes of stored items"):
        respond(sdk, False, [reference] * 3)


def test_every_response_of_a_stream_echoes_the_request(http, sdk, model):
    echoed = {
        "text": {"format": {"type": "json_schema", "name": "place", "schema": SCHEMA, "strict": True}},
        "reasoning": {"effort": "none", "summary": "auto"},
        **{"instructions": "Be brief.", "metadata": {"a": "b"}, "store": False, "truncation": "auto"},
        **{"max_output_tokens": 9, "max_tool_calls": 3, "temperature": 0.5, "top_p": 0.25, "top_logprobs": 1},
        **{"user": "u", "safety_identifier": "s", "prompt_cache_key": "k", "parallel_tool_calls": False},
    }
    responses = [event["response"] for event in events(http, input="Rain?", **echoed) if "response" in event]
    assert [{name: response[name] for name in echoed} for response in responses] == [echoed] * 3

    plain = respond(sdk, False)
    assert (plain.text.format.type, plain.truncation, plain.instructions) == ("text", "disabled", None)
    assert plain.completed_at >= plain.created_at
