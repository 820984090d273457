"""Both SDKs against `headrace serve` running a trained model. Run with `pytest -m granite`."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from cli.test_serve import started
from models.test_granite import REPOSITORY
from server.samples import SCHEMA, WEATHER

pytestmark = pytest.mark.granite

OPTIONS = {"api_key": "key", "max_retries": 0, "_strict_response_validation": True}
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}
WET = [{"role": "user", "content": "What is the weather in Oslo?"}]


def capital(country):
    return [{"role": "user", "content": f"What is the capital of {country}? Answer in one word."}]


@pytest.fixture(scope="module")
def url():
    with started(REPOSITORY, "-c", 4096, "-np", 4, "--api-key", "key", patience=1200) as (_, client):
        yield str(client.base_url).rstrip("/")


@pytest.fixture
def gpt(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{url}/v1", http_client=direct, **OPTIONS) as client:
        yield client


@pytest.fixture
def claude(url):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=url, http_client=direct, **OPTIONS) as client:
        yield client.messages


def test_four_streams_at_once_each_get_their_own_answer(gpt):
    def answer(country):
        chunks = gpt.chat.completions.create(messages=capital(country), max_tokens=12, stream=True, **GREEDY)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo"}
    with ThreadPoolExecutor(4) as pool:
        for text, city in zip(pool.map(answer, capitals), capitals.values(), strict=True):
            assert city in text


def test_a_second_turn_prefills_only_what_is_new(claude):
    first = claude.create(messages=capital("Spain"), max_tokens=20, **GREEDY)
    assert (first.stop_reason, "Madrid" in first.content[0].text) == ("end_turn", True)
    messages = [*capital("Spain"), {"role": "assistant", "content": first.content}, *capital("Germany")]
    with claude.stream(messages=messages, max_tokens=20, **GREEDY) as events:
        second = events.get_final_message()
    assert "Berlin" in second.content[0].text
    before = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens == before + first.usage.output_tokens - 1
    counted = claude.count_tokens(model="any", messages=messages).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_a_tool_is_called_and_its_result_is_used(claude):
    fields = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "max_tokens": 60, **GREEDY}
    calling = claude.create(messages=WET, tool_choice={"type": "any"}, **fields)
    call = calling.content[-1]
    assert (calling.stop_reason, call.name, call.input["city"]) == ("tool_use", "weather", "Oslo")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Snow, and 17 degrees below zero."}
    turns = [{"role": "assistant", "content": calling.content}, {"role": "user", "content": [result]}]
    assert "17" in claude.create(messages=WET + turns, **fields).content[0].text


def test_a_response_calls_a_tool(gpt):
    tools = [{"type": "function", "strict": False, **WEATHER}]
    with gpt.responses.stream(input=WET, tools=tools, tool_choice="required", **GREEDY) as events:
        call = events.get_final_response().output[-1]
    assert (call.name, json.loads(call.arguments)["city"]) == ("weather", "Oslo")


def test_an_answer_fits_its_schema(gpt):
    shape = {"name": "place", "schema": SCHEMA | {"additionalProperties": False}}
    wanted = {"type": "json_schema", "json_schema": shape}
    reply = gpt.chat.completions.create(messages=capital("Kenya"), response_format=wanted, **GREEDY)
    assert json.loads(reply.choices[0].message.content) == {"city": "Nairobi"}


def test_a_text_completion_ends_at_its_stop_string(gpt):
    reply = gpt.completions.create(prompt="1, 2, 3, 4,", stop=", 8", max_tokens=30, **GREEDY).choices[0]
    assert (reply.text, reply.finish_reason) == (" 5, 6, 7", "stop")
