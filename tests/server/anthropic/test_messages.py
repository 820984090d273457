"""Anthropic's own client, and the requests that Claude Code makes with it."""

import anthropic
import pytest
from server.samples import ASK, CALLING, SCHEMA, call_text
from server.scripted import PATIENCE

TOOLS = [{"name": "weather", "input_schema": SCHEMA}]
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def sdk(chat_server):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    options = {"max_retries": 0, "timeout": PATIENCE, "_strict_response_validation": True}
    with anthropic.Anthropic(
        base_url=chat_server[0], api_key="none", http_client=direct, **options
    ) as client:
        yield client


def send(api, stream, messages=ASK, max_tokens=500, **fields):
    if not stream:
        return api.messages.create(model="any", messages=messages, max_tokens=max_tokens, **fields)
    with api.messages.stream(model="any", messages=messages, max_tokens=max_tokens, **fields) as events:
        return events.get_final_message()


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@both_ways
def test_a_turn_with_tool_calls_prefills_only_what_is_new(sdk, model, stream):
    model.say(CALLING)
    first = send(sdk, stream, tools=TOOLS)
    thought, text, *calls = first.content
    assert (thought.thinking.strip(), text.text.strip(), first.stop_reason) == (
        "Hm.",
        "Let me see.",
        "tool_use",
    )
    assert [call.input for call in calls] == [{"city": "Zürich"}, {"city": "Oslo"}]
    assert sdk.messages.count_tokens(model="any", messages=ASK, tools=TOOLS).input_tokens == prompt_tokens(
        first
    )

    model.say("</think>Yes")
    wet = [{"type": "text", "text": "Wet"}]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": wet} for call in calls]
    turns = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = send(sdk, stream, turns, tools=TOOLS)
    assert (second.content[0].text, second.stop_reason) == ("Yes", "end_turn")
    assert model.prompt.count("<tool_response>\nWet") == 2
    assert second.usage.cache_read_input_tokens == prompt_tokens(first) + first.usage.output_tokens - 1
    assert prompt_tokens(second) == len(model.prompt.encode())


@both_ways
def test_why_a_message_ends(sdk, model, stream):
    model.say("abcdef")
    plain = {"thinking": {"type": "disabled"}}
    cut = send(sdk, stream, max_tokens=2, **plain)
    assert (cut.content[0].text, cut.stop_reason) == ("ab", "max_tokens")
    stopped = send(sdk, stream, stop_sequences=["de"], **plain)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "abc",
        "stop_sequence",
        "de",
    )


def test_a_last_assistant_message_is_continued(sdk, model):
    model.say(" wet")
    assert send(sdk, False, [*ASK, {"role": "assistant", "content": "It is"}]).content[0].text == " wet"
    assert model.prompt.endswith("</think>\n\nIt is")


def test_claude_code_s_second_turn_reuses_its_first(sdk, model):
    def turn(cch, messages):
        header = f"x-anthropic-billing-header: cc_version=2.1.0.{cch[:3]}; cc_entrypoint=cli; cch={cch};"
        system = [{"type": "text", "text": text} for text in (header, "Be brief.")]
        tools = [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
        return send(sdk.beta, True, messages, system=system, tools=tools, output_config={"effort": "max"})

    model.say(CALLING)
    opening = [*ASK, {"role": "system", "content": "Plan first."}]
    first = turn("1a2b3", opening)
    assert model.prompt.index("Be brief.") < model.prompt.index("Rain?") < model.prompt.index("Plan first.")
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "Wet"}
    later = [{"role": "user", "content": [result]}, {"role": "system", "content": "Now act."}]
    second = turn("9f8e7", [*opening, {"role": "assistant", "content": first.content}, *later])
    assert second.usage.cache_read_input_tokens == prompt_tokens(first) + first.usage.output_tokens - 1
    assert model.prompt.index("Wet") < model.prompt.index("Now act.")


def test_loading_a_deferred_tool_keeps_the_prompt_cached(sdk, model):
    search, deferred = {"name": "search", "input_schema": SCHEMA}, TOOLS[0] | {"defer_loading": True}
    model.say(f"Hm.\n</think>\n\n{call_text('search')}")
    first = send(sdk, False, tools=[search])
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": found}
    turns = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    model.say(CALLING)
    second = send(sdk, False, turns, tools=[search, deferred])
    assert second.usage.cache_read_input_tokens > prompt_tokens(first)
    assert model.prompt.index('"name": "weather"') > model.prompt.index("<tool_response>")
    assert second.content[-1].name == "weather"

    send(sdk, False, tools=[{"type": "tool_search_tool_regex_20251119", "name": "search"}, deferred])
    assert '"name": "weather"' in model.prompt


def test_a_system_message_may_add_and_remove_tools(sdk, model):
    tool = {"type": "tool_reference", "name": "weather"}
    changes = [{"type": kind, "tool": tool} for kind in ("tool_addition", "tool_removal")]
    send(sdk.beta, False, [*ASK, {"role": "system", "content": changes}], tools=TOOLS)
    assert '"required": ["city"]}}}\nThe tool weather is no longer available.' in model.prompt


def test_the_list_of_models(sdk):
    lenient = sdk.with_options(_extra_kwargs={"_strict_response_validation": False})
    assert [model.display_name for model in lenient.models.list()] == ["scripted.gguf"]


def test_a_long_silence_has_more_than_pings_and_the_message_is_the_same(sdk, model, monkeypatch):
    monkeypatch.setattr("headrace.server.sse.KEEP_ALIVE_SECONDS", 0.001)
    model.release.clear()
    with sdk.messages.stream(model="any", messages=ASK, max_tokens=500) as events:
        assert [next(events).type for _ in range(3)] == ["message_start", "message_delta", "message_delta"]
        model.release.set()
        message = events.get_final_message()
    thought, answer = message.content
    assert (thought.thinking, answer.text, message.stop_reason) == ("Hm.", "Hé", "end_turn")
