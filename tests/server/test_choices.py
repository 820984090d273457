"""Several replies in one response, running timings, and the server's defaults, on a scripted engine."""

import json
from contextlib import contextmanager, nullcontext

import httpx
import pytest
from server.scripted import PATIENCE, ChatEngine, ScriptedEngine, running, wait_until

from headrace.engine.async_engine import AsyncEngine
from headrace.server.app import listening
from headrace.server.options import ServerOptions

HI = [{"role": "user", "content": "Hi"}]
CHATS = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/messages": {"messages": HI, "max_tokens": 99, "thinking": {"type": "adaptive"}},
    "/v1/responses": {"input": HI},
}


@contextmanager
def served(engine, options=None):
    async_engine = AsyncEngine()
    with (
        listening(async_engine, "127.0.0.1", 0, options=options) as url,
        running(async_engine, lambda: nullcontext(engine)),
        httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client,
    ):
        client.engine, client.async_engine = engine, async_engine
        yield client


@pytest.fixture(scope="module")
def two_slots():
    with served(ScriptedEngine("Hi", context=256, slots=2)) as client:
        yield client


def events(reply):
    return [
        json.loads(line[6:])
        for line in reply.raise_for_status().text.split("\n")
        if line.startswith("data: {")
    ]


def said(reply, stream):
    """The reasoning and the answer, from any chat API."""
    texts = {"reasoning": "", "answer": ""}

    def read(value, kind=""):
        if isinstance(value, list):
            for item in value:
                read(item, kind)
        elif isinstance(value, dict) and not str(value.get("type")).endswith(("done", "completed")):
            kind += str(value.get("type", ""))
            for key, item in value.items():
                if not isinstance(item, str):
                    read(item, kind)
                elif key in ("content", "reasoning_content", "text", "thinking", "delta"):
                    texts["reasoning" if "reason" in kind + key or key == "thinking" else "answer"] += item

    read(events(reply) if stream else reply.raise_for_status().json())
    return texts["reasoning"], texts["answer"]


def test_choices_share_one_prefill_and_prompts_count_once(two_slots):
    two_slots.engine.passes.clear()
    reply = two_slots.post("/v1/completions", json={"prompt": ["abcdef>", "uvwxyz12>"], "n": 3}).json()
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == [(n, "Hi") for n in range(6)]
    assert [reply["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [16, 18, 34]
    assert sorted(text for texts in two_slots.engine.passes for text in texts if len(text) > 1) == [
        "abcdef>",
        "uvwxyz12>",
    ]


def test_a_stream_of_choices_has_one_id_and_one_usage(two_slots):
    body = {"prompt": ">", "n": 3, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(two_slots.post("/v1/completions", json=body))
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 9)
    assert {(chunk["id"], "usage" in chunk) for chunk in chunks} == {(last["id"], False)}
    for index in range(3):
        own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert [(one["text"], one["finish_reason"]) for one in own] == [
            ("H", None),
            ("i", None),
            ("", "stop"),
        ]


@pytest.mark.parametrize("stream", [False, True])
def test_one_failure_ends_them_all(two_slots, stream):
    reply = two_slots.post("/completion", json={"prompt": [">", "!>"], "n": 2, "stream": stream})
    assert (events(reply)[-1] if stream else reply.json())["error"]["code"] == 500
    wait_until(lambda: not two_slots.async_engine.scheduler.busy)


def test_a_client_that_leaves_cancels_them_all(two_slots):
    """Without `cache_prompt`, or the prefill would be finished for the client's next try."""
    body = {"prompt": ["a~>", "b~>", "c~>"], "n": 2, "stream": True, "cache_prompt": False}
    with two_slots.stream("POST", "/completion", json=body):
        assert two_slots.engine.stalled.wait(PATIENCE)
    wait_until(lambda: not two_slots.async_engine.scheduler.busy)
    assert two_slots.async_engine.waiting == 0


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 0}, "n: Input should be greater"),
        ({"prompt": [">"] * 9, "n": 8}, "the prompts times n: more than the limit of 64"),
        ({"prompt": [">"] * 65}, "prompt: more than the limit of 64"),
        ({"prompt": [">", [1, 1.5]]}, "prompt.1.1:"),
        ({"prompt": [">", ""]}, "the prompt is empty"),
        ({"prompt": {"prompt_string": ">", "multimodal_data": "AA=="}}, "should be a valid list"),
        ({"logit_bias": {"999": 1}}, "token id 999 is outside the vocabulary"),
        ({"logit_bias": [[1, True]]}, "logit_bias.0.1:"),
        ({"logit_bias": [[1, 1e30]]}, "logit_bias must be from"),
        ({"logit_bias": [[token, False] for token in range(258)]}, "bans every token"),
        ({"logit_bias": {"a" * 70_000: 1}}, "logit_bias: more than the limit"),
    ],
)
def test_a_bad_request_is_refused_whole(two_slots, fields, message):
    reply = two_slots.post("/completion", json={"prompt": ">"} | fields)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def test_each_chat_choice_has_its_own_parser(http, model):
    choices = http.post("/v1/chat/completions", json={"messages": HI, "n": 2}).json()["choices"]
    assert [(one["message"]["reasoning_content"], one["message"]["content"]) for one in choices] == [
        ("Hm.", "Hé")
    ] * 2
    assert http.post("/v1/responses", json={"input": HI, "n": 2}).status_code == 400


@pytest.mark.parametrize("route", CHATS)
def test_timings_come_with_each_token(http, model, route):
    chunks = events(http.post(route, json=CHATS[route] | {"stream": True, "timings_per_token": True}))
    counts = [chunk["timings"]["predicted_n"] for chunk in chunks if "timings" in chunk]
    assert counts == sorted(counts)
    assert {1, 2, 3} < set(counts)
    assert said(http.post(route, json=CHATS[route] | {"stream": True, "timings_per_token": True}), True) == (
        "Hm.",
        "Hé",
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", CHATS)
def test_a_stop_string_in_the_reasoning_leaves_the_answer(http, model, route, stream):
    model.say("One.\nTwo.\n</think>\n\nYes\nNo")
    stops = {"stop_sequences" if "messages" in route else "stop": ["\n"], "stream": stream}
    assert said(http.post(route, json=CHATS[route] | stops), stream) == ("One.\nTwo.", "Yes")


@pytest.mark.parametrize("route", CHATS)
def test_a_budget_comes_from_the_request_or_else_the_server(route):
    options = ServerOptions(fields={"reasoning_budget_tokens": 2, "reasoning_budget_message": "?"})
    with served(ChatEngine(), options) as client:
        client.engine.say("abcdefghijklmnop")
        reply = client.post(route, json=CHATS[route])
        assert said(reply, False) == ("ab?", "lmnop")
        reply = client.post(route, json=CHATS[route] | {"thinking_budget_tokens": 4, "stream": True})
        assert said(reply, True) == ("abcd?", "nop")
