"""Bad requests, failures and clients that leave, over real connections to a scripted engine."""

import json
import socket
from contextlib import nullcontext

import httpx
import pytest
from server.scripted import PATIENCE, ScriptedEngine, running

from headrace.engine.async_engine import AsyncEngine
from headrace.errors import HeadraceError, ModelError
from headrace.limits import BODY_BYTES
from headrace.server.app import listening, serve


def connect(url):
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)


@pytest.fixture(scope="module")
def engine():
    return ScriptedEngine("Hé\n")


@pytest.fixture(scope="module")
def client(engine):
    async_engine = AsyncEngine()
    with (
        listening(async_engine, "127.0.0.1", 0) as url,
        running(async_engine, lambda: nullcontext(engine)),
        connect(url) as client,
    ):
        yield client


def complete(client, **fields):
    return client.post("/completion", json={"prompt": ">"} | fields)


def events(reply):
    assert reply.headers["content-type"].startswith("text/event-stream")
    return [json.loads(event.removeprefix("data: ")) for event in reply.text.split("\n\n")[:-1]]


def refusal(reply, code=400, kind="invalid_request_error"):
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["type"]) == (code, code, kind)
    return error["message"]


def test_a_stream_has_progress_then_every_token_then_the_end(client):
    *chunks, end = events(
        complete(client, prompt="abc>", stream=True, return_progress=True, cache_prompt=False)
    )
    assert [chunk["prompt_progress"]["processed"] for chunk in chunks[:5]] == [0, 1, 2, 3, 4]
    assert [(chunk["content"], len(chunk["tokens"])) for chunk in chunks[5:]] == [
        (text, 1) for text in ("H", "", "é", "\n", "")
    ]
    assert (end["stop"], end["stop_type"], end["has_new_line"], end["content"]) == (True, "eos", True, "")


@pytest.mark.parametrize(
    "headers", [{}, {"content-type": "application/x-www-form-urlencoded"}], ids=["none", "curl"]
)
def test_a_body_is_json_whatever_its_type_and_null_means_the_default(client, headers):
    body = '\ufeff{"prompt": ">",\r\n"n_predict": null, "json_schema": null, "unheard_of": 1}\r\n'
    assert client.post("/completion", content=body, headers=headers).json()["content"] == "Hé\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": ', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud8"}', "not valid JSON"),
        (b'{"prompt": ">", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "recursion limit"),
        (b'{"prompt": [' + b"9" * 100_000 + b"]}", "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b"{}", "prompt: Field required"),
    ],
    ids=range(9),
)
def test_a_malformed_body(client, body, message):
    assert message in refusal(client.post("/completion", content=body))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": []}, "the prompt is empty"),
        ({"prompt": 5}, "prompt"),
        ({"prompt": [1, 2.5]}, "2.5"),
        ({"prompt": [True]}, "True"),
        ({"prompt": [1, -1]}, "token id -1"),
        ({"prompt": [10**30], "stream": True}, f"token id {10**30}"),
        ({"samplers": ["temperature", "top_k"]}, "samplers: only the order"),
        ({"samplers": ["xtc"]}, "samplers: none of them"),
        ({"n_predict": "many"}, "n_predict"),
        ({"n_probs": -1}, "n_probs"),
        ({"top_p": 2}, "top_p"),
        ({"stop": [1]}, "stop"),
        ({"stop": ["a"] * 257}, "stop"),
        ({"grammar": "root ::= missing"}, "'missing' not found"),
        ({"grammar": 'root ::= "a', "stream": True}, "not valid GBNF"),
        ({"grammar": "root ::= " + "(" * 5000 + ")" * 5000}, "1,000 levels"),
        ({"grammar": "%llguidance {}\nstart: missing", "stream": True}, 'unknown name: "missing"'),
        ({"json_schema": {"type": "color"}}, "color"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": {"x-guidance": 1}}, "x-guidance"),
        ({"json_schema": "object"}, "json_schema"),
        ({"json_schema": {}, "grammar": 'root ::= "a"'}, "not both"),
    ],
)
def test_a_bad_field_is_named(client, fields, message):
    assert message in refusal(complete(client, **fields))


@pytest.mark.parametrize("route", ["/tokenize", "/detokenize"])
def test_an_id_outside_the_vocabulary(client, route):
    assert "token id 258" in refusal(client.post(route, json={"content": [258], "tokens": [258]}))


@pytest.mark.parametrize(
    ("name", "off", "on"),
    [
        ("lora", [], [{"id": 0, "scale": 1}]),
        ("mirostat", 0, 2),
        ("typical_p", 1.0, 0.9),
        ("top_n_sigma", -1, 1.5),
        ("adaptive_target", -1, 0),
        ("dry_multiplier", 0.0, "much"),
    ],
)
def test_what_is_not_implemented_is_refused_only_when_on(client, name, off, on):
    assert complete(client, **{name: off}).json()["content"] == "Hé\n"
    assert f"{name} is not implemented" in refusal(complete(client, **{name: on}))


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"grammar": ""}, "Hé\n"),
        ({"grammar": 'root ::= "H" vowel "y"  # a comment\nvowel ::= [\\u00e0-\\u00ff]'}, "Héy"),
        ({"grammar": '%llguidance {}\nstart: "H" /./'}, "Hé"),
        ({"json_schema": {"const": [1]}}, "[1]"),
        ({"json_schema": {}, "n_predict": 1}, "{"),
    ],
)
def test_a_grammar_or_a_schema_shapes_the_reply(client, fields, content):
    assert complete(client, **fields).json()["content"] == content


def test_a_grammar_that_fails_in_mid_reply_fails_that_request_alone(client):
    grammar = '%llguidance {}\nstart: "Hé" endless\nendless: endless "a"'
    assert "the grammar failed" in refusal(complete(client, grammar=grammar), 500, "server_error")
    first, *_, last = events(complete(client, grammar=grammar, stream=True))
    assert first["content"] == "H"
    assert "no token can follow" in last["error"]["message"]
    assert complete(client).json()["content"] == "Hé\n"


def test_the_size_limit_holds_with_or_without_a_stated_length(client):
    body = b'{"prompt": ">", "padding": "'.ljust(BODY_BYTES - 2) + b'"}'
    assert client.post("/completion", content=body).json()["content"] == "Hé\n"
    for content in (body + b" ", iter([body, b" "])):
        assert "64MiB" in refusal(client.post("/completion", content=content), 413)


def test_an_unknown_route_or_method(client):
    refusal(client.get("/nowhere"), 404, "not_found_error")
    refusal(client.get("/completion"), 405)


@pytest.mark.parametrize(("prompt", "message"), [("!>", "the logits are not finite"), ("^>", "a bug")])
def test_a_failure_in_the_engine_ends_only_its_request(client, prompt, message):
    assert refusal(complete(client, prompt=prompt), 500, "server_error") == message
    assert events(complete(client, prompt=prompt, stream=True)) == [
        {"error": {"code": 500, "type": "server_error", "message": message}}
    ]
    assert complete(client).json()["content"] == "Hé\n"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(client, engine, stream):
    body = json.dumps({"prompt": "~>", "stream": stream})
    engine.stalled.clear()
    with socket.create_connection((client.base_url.host, client.base_url.port)) as leaver:
        head = f"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        leaver.sendall((head + body).encode())
        assert engine.stalled.wait(PATIENCE)
        assert client.get("/health").json() == {"status": "ok"}
    assert complete(client).json()["content"] == "Hé\n"  # the stalled prompt is never released


def test_the_port_answers_503_while_loading_and_closes_if_that_fails():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def load():
        with connect(f"http://127.0.0.1:{port}") as client:
            for reply in (client.get("/health"), complete(client), client.post("/tokenize", json={})):
                assert refusal(reply, 503, "unavailable_error") == "Loading model"
        raise ModelError("damaged")

    with pytest.raises(ModelError, match="damaged"):
        serve(AsyncEngine(), load, "127.0.0.1", port)
    socket.create_server(("127.0.0.1", port)).close()


def test_a_port_that_cannot_be_had_is_refused_before_loading(client):
    for port, message in ((client.base_url.port, "in use"), (70000, "0-65535")):
        with pytest.raises(HeadraceError, match=f"cannot listen on 127.0.0.1 port {port}.*{message}"):
            serve(AsyncEngine(), pytest.fail, "127.0.0.1", port)
