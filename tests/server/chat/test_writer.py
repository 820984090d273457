"""Tool calls in every API's stream, as the official clients read them."""

import json
import re

import anthropic
import openai
import pytest
from server.samples import ASK, SCHEMA, WEATHER, call_text

CITY = "".join(f'"Zürich" {number}\n' for number in range(10)) + "Oslo"
ARGUMENTS = json.dumps({"city": CITY}, ensure_ascii=False)
LONG = call_text(value=CITY)
MALFORMED = LONG.replace("</parameter>", "</parameter>\nBern\n</parameter>")


def chat_completions(url, max_tokens):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    tools = [{"type": "function", "function": WEATHER}]
    chunks = client.chat.completions.create(
        model="m", messages=ASK, tools=tools, max_tokens=max_tokens, stream=True
    )
    pieces, text = [], ""
    for (choice,) in (chunk.choices for chunk in chunks):
        text += choice.delta.content or ""
        for call in choice.delta.tool_calls or ():
            assert (call.function.name, bool(call.id)) == (
                ("weather", True) if call.index == len(pieces) else (None, False)
            )
            pieces += [[]] * bool(call.id)
            pieces[call.index] = [*pieces[call.index], call.function.arguments]
    return pieces, text, choice.finish_reason == "tool_calls"


def messages(url, max_tokens):
    client = anthropic.Anthropic(base_url=url, api_key="none")
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    pieces, text = [], ""
    with client.messages.stream(model="m", messages=ASK, tools=tools, max_tokens=max_tokens) as stream:
        for event in stream:
            if event.type == "content_block_start" and event.content_block.type == "tool_use":
                pieces.append([])
            elif event.type == "input_json":
                pieces[-1].append(event.partial_json)
            elif event.type == "text":
                text += event.text
        return pieces, text, stream.get_final_message().stop_reason == "tool_use"


def responses(url, max_tokens):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    tools = [{"type": "function", **WEATHER}]
    pieces, text, done = [], "", []
    with client.responses.stream(
        model="m", input="Rain?", tools=tools, max_output_tokens=max_tokens
    ) as stream:
        for event in stream:
            if event.type == "response.output_item.added" and event.item.type == "function_call":
                pieces.append([])
            elif event.type == "response.function_call_arguments.delta":
                pieces[-1].append(event.delta)
            elif event.type == "response.output_item.done" and event.item.type == "function_call":
                done.append(event.item.arguments)
            elif event.type == "response.output_text.delta":
                text += event.delta
    assert done == ["".join(one) for one in pieces][: len(done)]
    return pieces, text, bool(done)


@pytest.fixture(params=[chat_completions, messages, responses])
def ask(request, chat_server, model):
    """Returns each call's pieces of arguments, the text, and whether the client is told to run a call."""

    def streamed(reply, max_tokens=4000):
        model.say(f"</think>{reply}")
        return request.param(chat_server[0], max_tokens)

    return streamed


def test_arguments_arrive_in_pieces(ask):
    pieces, text, called = ask(f"Let me see.\n{LONG}\n{call_text(value='Bern')}")
    assert ["".join(one) for one in pieces] == [ARGUMENTS, '{"city": "Bern"}']
    assert len(pieces[0]) > 50
    assert (text, called) == ("Let me see.", True)


def test_a_call_that_is_cut_off_stays_unclosed_and_its_text_follows(ask):
    (pieces,), text, called = ask(LONG, 150)
    assert ARGUMENTS[:-2].startswith("".join(pieces))
    assert (text.encode(), called) == (LONG.encode()[: 150 - len("</think>")], False)


@pytest.mark.parametrize("route", ["chat/completions", "messages", "responses"])
@pytest.mark.parametrize(
    ("reply", "stop"),
    [(f"{MALFORMED}\n{call_text(value='Lima')}", []), (LONG.partition("Oslo")[0], []), (LONG, ["Oslo"])],
    ids=["malformed", "stop token", "stop string"],
)
def test_a_stream_fails_if_a_call_that_it_has_begun_goes_wrong(http, model, route, reply, stop):
    model.say(f"</think>{reply}")
    tools = [WEATHER | {"input_schema": SCHEMA} | ({} if route == "messages" else {"type": "function"})]
    body = {
        "messages": ASK,
        "input": ASK,
        "tools": tools,
        "stop": stop,
        "stop_sequences": stop,
        "stream": True,
    }
    *events, last = re.findall(r"(?m)^data: (\{.*)", http.post(f"/v1/{route}", json=body).text)
    assert (
        json.loads(last).get("response", json.loads(last))["error"]["message"].startswith("the model wrote")
    )
    assert "".join(events).count('"name":"weather"') - 2 * (route == "responses") == 1  # less its echoes
    assert not re.search(r'content_block_stop|\.done"|finish_reason":"', "".join(events))


def test_a_short_malformed_call_is_only_text(ask):
    assert ask(reply := MALFORMED.replace(CITY, "Oslo")) == ([], reply, False)


@pytest.mark.parametrize("stream", [False, True])
def test_only_the_first_call_is_sent_if_the_client_takes_one(http, model, stream):
    model.say(f"</think>{LONG}\n{LONG.replace('Oslo', 'Lima')}")
    body = {"messages": ASK, "tools": [{"function": WEATHER}], "parallel_tool_calls": False, "stream": stream}
    reply = http.post("/v1/chat/completions", json=body).text
    assert reply.count('"name"') == 1
    assert "Lima" not in reply


def test_without_a_stream_a_malformed_call_is_only_text(http, model):
    model.say(f"</think>{MALFORMED}")
    reply = http.post("/v1/chat/completions", json={"messages": ASK, "tools": [{"function": WEATHER}]})
    assert reply.json()["choices"][0]["message"] == {
        "role": "assistant",
        "content": MALFORMED,
        "refusal": None,
    }


@pytest.mark.parametrize("key", ["input", "renamed"])
def test_a_custom_tools_input_streams_as_plain_text(chat_server, model, key):
    model.say(f"</think>{call_text('patch', key, CITY)}")
    client = openai.OpenAI(base_url=f"{chat_server[0]}/v1", api_key="none")
    events = client.responses.create(
        model="m", input="Mend.", tools=[{"type": "custom", "name": "patch"}], stream=True
    )
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == CITY
    assert len(deltas) > 50 if key == "input" else len(deltas) == 1
