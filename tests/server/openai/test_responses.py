"""/v1/responses, through OpenAI's client."""

import json

import pytest
from server.samples import ASK, CALLING, WEATHER, call_text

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
