"""Tool loops with trained models, greedy. Run with `pytest -m granite`."""

import json

import pytest
from cli.test_serve import started
from server.samples import WEATHER
from support import granite

pytestmark = pytest.mark.granite


def reply(client, messages, tool, **fields):
    body = {"messages": messages, "tools": [{"type": "function", "function": tool}], "temperature": 0}
    answer = client.post("/v1/chat/completions", json=body | {"max_tokens": 60} | fields, timeout=1200)
    messages.append(answer.json()["choices"][0]["message"])
    return messages[-1]


def answer_call(messages, result):
    """Returns the arguments of the last message's one call."""
    (call,) = messages[-1]["tool_calls"]
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return json.loads(call["function"]["arguments"])


def test_granite_3_makes_a_second_call():
    messages = []
    with started(granite.q4_k_m(), "-c", 2048, patience=1200) as (_, client):
        for city in ("Oslo", "Lima"):
            messages.append({"role": "user", "content": f"What is the weather in {city}?"})
            reply(client, messages, WEATHER)
            assert answer_call(messages, "Rain, 4 degrees.") == {"city": city}
            assert "4" in reply(client, messages, WEATHER)["content"]


def test_granite_4_calls_a_tool_and_then_answers_in_json():
    def one(key, kind):
        return {"type": "object", "properties": {key: {"type": kind}}, "required": [key]}

    tool = {"name": "read_file", "description": "Reads a file.", "parameters": one("path", "string")}
    wanted = {"type": "json_schema", "json_schema": {"name": "port", "schema": one("port", "integer")}}
    messages = [{"role": "user", "content": "Which port does the file settings.txt set?"}]
    with started(granite.granite_4(), "-c", 2048, patience=1200) as (_, client):
        reply(client, messages, tool, response_format=wanted)
        assert answer_call(messages, "port = 7431") == {"path": "settings.txt"}
        assert json.loads(reply(client, messages, tool, response_format=wanted)["content"]) == {"port": 7431}
