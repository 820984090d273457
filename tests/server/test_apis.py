"""What every API does with odd requests, slow prompts and failures, as clients see it."""

import json
import re
import threading

import pytest
from server.samples import ASK, WEATHER
from server.scripted import PATIENCE, wait_until

from headrace.bench.serving.client import Client
from headrace.bench.serving.soak import tool_probe_errors
from headrace.errors import HeadraceError

CHAT, TEXT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
every_route = pytest.mark.parametrize("route", [CHAT, TEXT, MESSAGES, RESPONSES])


def asking(route, text="Rain?"):
    return {TEXT: {"prompt": text}, RESPONSES: {"input": text}}.get(route) or user(text)


def user(content, key="messages"):
    return {key: [{"role": "user", "content": content}]}


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def error_of(route, reply, status=400):
    body = reply.json()
    assert (reply.status_code, body.get("type")) == (status, "error" if route == MESSAGES else None)
    return body["error"]


def test_null_content_and_lists_of_parts_read_as_plain_strings(http):
    def prompt(said, result):
        call = {
            "id": "a",
            "type": "function",
            "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
        }
        turns = [
            {"role": "assistant", "content": said, "tool_calls": [call]},
            {"role": "tool", "content": result},
        ]
        return http.post("/apply-template", json={"messages": ASK + turns}).json()["prompt"]

    assert prompt(None, [{"type": "text", "text": "Wet"}]) == prompt("", "Wet")
    assert "Oslo" in prompt(None, None)
    assert "None" not in prompt(None, None)


def test_instructions_and_developer_messages_make_one_system_block(http, model):
    turns = [{"role": "developer", "content": "Two."}, *ASK]
    system = {"role": "system", "content": "One."}
    for route, body in (
        (RESPONSES, {"instructions": "One.", "input": turns}),
        (CHAT, {"messages": [system, *turns]}),
    ):
        http.post(route, json=body).raise_for_status()
        assert model.prompt.startswith("<|im_start|>system\nOne.\n\nTwo.<|im_end|>\n<|im_start|>user\nRain?")


@every_route
def test_a_prompt_beyond_the_context_is_refused_with_both_counts(http, route):
    error = error_of(route, http.post(route, json=asking(route, "a" * 9000) | {"stream": route != RESPONSES}))
    assert error["n_prompt_tokens"] >= 9000 > error["n_ctx"] == 8192
    assert "exceeds the available context size" in error["message"]  # the words that OpenCode knows
    known_to_claude_code = re.match(r"prompt is too long: 9\d{3} tokens > 8192 ", error["message"])
    assert bool(known_to_claude_code) == (route == MESSAGES)


@pytest.mark.parametrize(
    ("route", "keep_alive"),
    [
        (CHAT, "chat.completion.chunk"),
        (TEXT, "text_completion"),
        (MESSAGES, "ping"),
        (RESPONSES, "response.in_progress"),
    ],
)
def test_real_events_keep_a_long_prefill_alive(http, model, monkeypatch, route, keep_alive):
    monkeypatch.setattr("headrace.server.sse.KEEP_ALIVE_SECONDS", 0.01)
    model.release.clear()
    with http.stream("POST", route, json=asking(route) | {"stream": True}) as response:
        stream = events(response.iter_lines())
        early = [next(stream) for _ in range(5)]
        model.release.set()
        assert "timings" in json.dumps(list(stream)[-2:])
    assert [event.get("type") or event["object"] for event in early[2:]] == [keep_alive] * 3


def test_the_native_stream_is_kept_alive_too(http, model, monkeypatch):
    monkeypatch.setattr("headrace.server.sse.KEEP_ALIVE_SECONDS", 0.01)
    model.release.clear()
    with http.stream("POST", "/completion", json={"prompt": "Rain?", "stream": True}) as response:
        keep_alive = next(events(response.iter_lines()))
    assert (keep_alive["content"], keep_alive["tokens"], keep_alive["stop"]) == ("", [], False)


def test_a_client_that_leaves_a_silent_stream_frees_the_engine(http, model):
    model.release.clear()
    body = asking(CHAT) | {"stream": True, "return_progress": True, "cache_prompt": False}
    with http.stream("POST", CHAT, json=body) as response:
        assert any("prompt_progress" in event for event in events(response.iter_lines()))
    wait_until(lambda: not http.get("/slots").json()[0]["is_processing"])


def test_a_slow_template_holds_up_no_other_client(http, model, monkeypatch):
    rendering, answered, render = threading.Event(), threading.Event(), model.template.prompt

    def slow(*messages, **variables):
        rendering.set()
        answered.wait(PATIENCE)
        return render(*messages, **variables)

    monkeypatch.setattr(model.template, "prompt", slow)
    asker = threading.Thread(target=lambda: http.post(CHAT, json=asking(CHAT)))
    asker.start()
    assert rendering.wait(PATIENCE)
    assert http.get("/health", timeout=PATIENCE / 3).is_success
    answered.set()
    asker.join()


@every_route
def test_a_failure_of_the_engine(http, model, route):
    model.say(HeadraceError("no logits"))
    error = error_of(route, http.post(route, json=asking(route)), 500)
    assert (error["type"], error["message"]) == (
        "api_error" if route == MESSAGES else "server_error",
        "no logits",
    )
    *_, last = events(http.post(route, json=asking(route) | {"stream": True}).iter_lines())
    assert last.get("type") == {MESSAGES: "error", RESPONSES: "response.failed"}.get(route)
    assert last.get("response", last)["error"]["message"] == "no logits"


@every_route
def test_failures_before_the_body_is_understood(http, route):
    assert "not valid JSON" in error_of(route, http.post(route, content="{"))["message"]
    assert "Field required" in error_of(route, http.post(route, json={}))["message"]
    error_of(route, http.get(route), 405)


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        (CHAT, user([{"type": "smell"}]), "'smell' is not supported"),
        (CHAT, user(5), "messages.0.content: Input should be a string"),
        (CHAT, user([{"type": "text"}]), "needs a string in 'text'"),
        (CHAT, {"messages": []}, "messages: List should have at least 1"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages.0.role"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"functions": [WEATHER]}, "send tools instead"),
        (CHAT, {"tool_choice": "required"}, "no usable tool"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "nil"}}}, "names 'nil'"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a schema"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {"type": "color"}}}, "color"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        (CHAT, {"continue_final_message": True}, "can be continued"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "cannot both be true"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": "false"}}, "must be true or false"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": "many"}}, "thinking.budget_tokens"),
        (TEXT, {"prompt": ["a", 1]}, "not both"),
        (TEXT, {"suffix": "a"}, "suffix is not supported"),
        (TEXT, {"echo": True, "logprobs": 0}, "echo with logprobs"),
        (MESSAGES, user([{"type": "tool_result"}]), "needs 'tool_use_id'"),
        (MESSAGES, {"tools": [{}]}, "needs a name"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id: 'resp_1' was not found"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference: 'a' was not found"),
        (RESPONSES, {"input": [{"type": "mesage"}]}, "'mesage' is not supported"),
        (
            RESPONSES,
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "'web_search'",
        ),
        (
            RESPONSES,
            {"tools": [{"type": kind, "name": "a"} for kind in ("function", "custom")]},
            "two are named",
        ),
    ],
)
def test_what_cannot_be_honored_is_named(http, model, route, fields, message):
    error = error_of(route, http.post(route, json=asking(route) | fields))
    assert error["type"] == "invalid_request_error"
    assert message in error["message"]


def test_the_server_passes_soaks_tool_probe(chat_server, model):
    model.say(
        "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
    )
    assert tool_probe_errors(Client(chat_server[0], None, 60)) == []
