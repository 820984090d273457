"""Input at a limit passes, and input past it is refused by name. Some limits are lowered, for speed."""

import asyncio
import json
import re
import select
import socket
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from server.samples import ASK
from server.scripted import PATIENCE, ChatEngine, wait_until

from headrace import limits
from headrace.errors import HeadraceError
from headrace.server.admission import in_thread
from headrace.server.anthropic.messages import MessagesBody
from headrace.server.chat.conversation import Chat, Message, ToolSet, function_tool
from headrace.server.chat.prompt import PromptBuilder
from headrace.server.llama_cpp.tokenize import DetokenizeBody, TokenizeBody
from headrace.server.openai.chat import ChatCompletionBody
from headrace.server.openai.completions import TextBody
from headrace.server.openai.responses import ResponsesBody
from headrace.server.protocol import CompletionBody
from headrace.sizes import format_size

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
RENDER, COUNT_MESSAGES, COUNT_INPUT = (
    "/apply-template",
    f"{MESSAGES}/count_tokens",
    f"{RESPONSES}/input_tokens",
)


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def functions(count):
    return [{"type": "function", "name": f"t{n}"} for n in range(count)]


def called(arguments):
    call = {"function": {"name": "t", "arguments": json.dumps(arguments)}}
    return {"messages": [*ASK, {"role": "assistant", "tool_calls": [call]}]}


def allowing(count):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": functions(count)}
    return user("a") | {"tools": functions(min(count, limits.TOOLS)), "tool_choice": choice}


def namespaces(count, name="n"):
    halves = {name: functions(count // 2), "m": functions(count - count // 2)}
    return {"input": "a", "tools": [{"type": "namespace", "name": n, "tools": t} for n, t in halves.items()]}


def message_of(reply, status=400):
    assert reply.status_code == status
    return reply.json()["error"]["message"]


SYSTEM = {"role": "system", "content": "a"}
# The limit, a lower value for it, the route, a body of a given size, and the field that the refusal names.
CASES = [
    ("TOOLS", None, RENDER, lambda n: user("a") | {"tools": functions(n)}, "tools"),
    ("TOOLS", None, RENDER, allowing, "tool_choice.tools"),
    ("TOOLS", 50, COUNT_INPUT, namespaces, "tools"),
    ("MESSAGES", None, RENDER, lambda n: {"messages": [SYSTEM] * (n - 1) + ASK}, "messages"),
    ("NAME_CHARACTERS", None, COUNT_INPUT, lambda n: namespaces(2, "n" * n), "tools.0.name"),
    (
        "NAME_CHARACTERS",
        None,
        COUNT_MESSAGES,
        lambda n: user("a") | {"tools": [{"name": "n" * n}]},
        "tools.0.name",
    ),
    (
        "METADATA_ENTRIES",
        None,
        COUNT_INPUT,
        lambda n: {"input": "a", "metadata": dict.fromkeys(range(n), "")},
        "metadata",
    ),
    ("CHAT_OBJECTS", 50, COUNT_MESSAGES, lambda n: user(["a"] * (n - 1)), "the request's body"),
    (
        "JSON_VALUES",
        500,
        RENDER,
        lambda n: user("a") | {"chat_template_kwargs": {"a": [0] * (n - 6)}},
        "chat_template_kwargs",
    ),
    ("JSON_VALUES", 500, RENDER, lambda n: called({"a": [0] * (n - 12)}), "arguments"),
    ("TOKENS", 9000, "/tokenize", lambda n: {"content": "a" * n, "with_pieces": True}, "content"),
    ("TOKENS", 9000, "/detokenize", lambda n: {"tokens": [1] * n}, "tokens"),
    ("TEXT_CHARACTERS", 500, "/detokenize", lambda n: {"tokens": [256] * 100 + [1] * (n - 300)}, "tokens"),
    ("PROMPT_STRINGS", 50, "/completion", lambda n: {"prompt": [1, 2] + [""] * n}, "prompt"),
    ("STOP_STRINGS", None, MESSAGES, lambda n: user("a") | {"stop_sequences": ["z"] * n}, "stop_sequences"),
    ("STOP_CHARACTERS", None, CHAT, lambda n: user("a") | {"stop": "z" * n}, "stop.0"),
    (
        "RESPONSE_FIELDS",
        None,
        "/completion",
        lambda n: {"prompt": "Hi", "response_fields": ["a"] * n},
        "response_fields",
    ),
    (
        "RESPONSE_FIELD_DEPTH",
        None,
        "/completion",
        lambda n: {"prompt": "Hi", "response_fields": "/".join("a" * n)},
        "response_fields",
    ),
    (
        "REPLY_LOGPROBS",
        None,
        "/completion",
        lambda n: {"prompt": "Hi", "n_probs": n},
        "n_probs times n_predict",
    ),
]


@pytest.mark.parametrize(
    ("name", "lowered", "route", "body", "field"), CASES, ids=[case[0] for case in CASES]
)
def test_each_side_of_a_limit(http, model, monkeypatch, name, lowered, route, body, field):
    limit = lowered or getattr(limits, name)
    monkeypatch.setattr(limits, name, limit)
    assert http.post(route, json=body(limit)).status_code == 200
    refusal = message_of(http.post(route, json=body(limit + 1)))
    assert refusal.startswith(f"{field}: more than the limit of {limit:,} ")


@pytest.mark.parametrize("route", ["/completion", "/v1/completions", CHAT, MESSAGES, RESPONSES])
def test_a_huge_prompt_is_refused_without_being_tokenized_whole(http, model, monkeypatch, route):
    seen, encode = [], model.tokenizer.encode
    monkeypatch.setattr(
        model.tokenizer, "encode", lambda text, **how: seen.append(text) or encode(text, **how)
    )
    text = "word " * 1_400_000
    reply = http.post(
        route,
        json={CHAT: user(text), MESSAGES: user(text), RESPONSES: {"input": text}}.get(
            route, {"prompt": text}
        ),
    )
    error = reply.json()["error"]
    assert (reply.status_code, error["n_ctx"]) == (400, 8192)
    assert error["type"] == ("invalid_request_error" if route == MESSAGES else "exceed_context_size_error")
    assert error["n_prompt_tokens"] == pytest.approx(len(text), rel=0.001)
    assert sum(map(len, seen)) < 100_000


def test_a_prompt_is_counted_beyond_the_context_but_not_without_end(http, monkeypatch):
    monkeypatch.setattr(limits, "TOKENS", 20_000)
    assert http.post(COUNT_MESSAGES, json=user("a" * 19_000)).json()["input_tokens"] > 19_000
    for size in (20_000, 7_000_000):
        assert "20,000 tokens" in message_of(http.post(COUNT_MESSAGES, json=user("a" * size)))


def test_brackets_and_quotes_in_text_are_not_values(http):
    text = '[{"a\\\\"}],' * limits.JSON_VALUES + "\\"
    assert text in http.post(RENDER, json=user(text)).json()["prompt"]
    for value in ([], ""):
        reply = http.post("/completion", json={"prompt": [value] * 3 * limits.JSON_VALUES})
        assert "500,000 JSON values" in message_of(reply)


def test_deep_values_count_for_more(http):
    deep = json.loads("[" * 160 + ",".join("0" * 50_000) + "]" * 160)
    assert message_of(http.post(RENDER, json=user("a") | {"tools": deep})).startswith("tools: more than")


def test_references_cannot_multiply_a_tool(http):
    def referring(count):
        tools = [{"name": "t", "description": "a" * 100_000}]
        return user([{"type": "tool_reference", "tool_name": "t"}] * count) | {"tools": tools}

    assert http.post(COUNT_MESSAGES, json=referring(1)).status_code == 200
    assert message_of(http.post(COUNT_MESSAGES, json=referring(10_000))).startswith(
        "tool_reference: more than"
    )


@pytest.mark.parametrize("template", ["Qwen3.5-4B", "google-gemma-4-31B-it"])
def test_a_tools_schema_cannot_multiply_itself(template):
    builder = PromptBuilder(ChatEngine(template, context=100_000))

    def prompt(count, choice):
        argument = {"anyOf": [{}] * count, "enum": list(range(count))}
        tools = [function_tool("t", "", {"properties": {"a": argument}})]
        return builder.build(Chat([Message("user", "a")], ToolSet(tools, choice)))

    assert prompt(10, "required").grammar
    for choice in ("required", "auto") if template.startswith("Qwen") else ("required",):
        with pytest.raises(HeadraceError, match="tools: more than the limit of 500,000 steps"):
            prompt(800, choice).new_parser()


@pytest.mark.parametrize("template", ["Qwen3.5-4B", "deepseek-ai-DeepSeek-V4", "openai-gpt-oss-120b"])
def test_a_call_can_be_forced_among_hundreds_of_tools(template):
    engine = ChatEngine(template, context=10**6)
    tools = [
        function_tool(f"t{n}", "", {"properties": {f"a{n}_{m}": {"type": "string"} for m in range(10)}})
        for n in range(400)
    ]
    grammar = PromptBuilder(engine).build(Chat([Message("user", "a")], ToolSet(tools, "required"))).grammar
    assert engine.tokenizer.grammars.start(grammar).allowed.size


def test_a_grammar_that_takes_too_much_memory_is_refused(http, model, monkeypatch):
    def letters(count):
        grammar = '%llguidance {}\nstart: "{" /' + r"\p{L}" * count + "/"
        return {"prompt": "Hi", "n_predict": 1, "grammar": grammar}

    monkeypatch.setattr(limits, "COMPILE_BYTES", 64 << 20)
    assert http.post("/completion", json=letters(3)).json()["content"] == "{"
    assert "more than the limit of 64MiB" in message_of(http.post("/completion", json=letters(100_000)))


def test_a_reply_ends_at_the_limit_on_its_logprobs(http, model, monkeypatch):
    monkeypatch.setattr(limits, "REPLY_LOGPROBS", 60)
    reply = http.post(CHAT, json=user("a") | {"logprobs": True, "top_logprobs": 20, "max_tokens": 999}).json()
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (3, "length")


@pytest.mark.parametrize(
    "field", ["n_predict", "top_k", "repeat_last_n", "seed", "id_slot", "n_probs", "top_p"]
)
def test_a_huge_integer_is_harmless(http, model, field):
    reply = http.post("/completion", json={"prompt": "Hi", "repeat_penalty": 1.1, field: 10**4000})
    assert reply.status_code == (400 if field in ("id_slot", "n_probs", "top_p") else 200)


def test_an_error_does_not_repeat_a_whole_body(http):
    assert len(message_of(http.post(CHAT, json=user([{"type": "a" * 100_000}])))) < 2100


@pytest.mark.parametrize(
    "body_type",
    [CompletionBody, TokenizeBody, DetokenizeBody, TextBody, ChatCompletionBody, MessagesBody, ResponsesBody],
)
def test_every_list_stops_at_its_first_bad_item(body_type):
    def lists(node):
        if isinstance(node, dict) and node.get("type") == "list":
            yield node
        for part in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            yield from lists(part)

    assert {schema.get("fail_fast") for schema in lists(body_type.__pydantic_core_schema__)} == {True}


def begin_upload(http, size, sent):
    connection = socket.create_connection((http.base_url.host, http.base_url.port), PATIENCE)
    connection.sendall(
        f"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n".encode()
    )
    connection.sendall(b" " * sent)
    return connection


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(http, monkeypatch):
    size = limits.LARGE_BODY_BYTES + 1
    monkeypatch.setattr(limits, "LARGE_BODIES_BYTES", 2 * size)

    def status(size):
        return http.post("/tokenize", content=b"{}".ljust(size)).status_code

    def is_full():
        # If both bodies arrive together, the upload may be the one that is refused.
        if not uploads or select.select(uploads[-1:], [], [], 0)[0]:
            uploads.append(stack.enter_context(begin_upload(http, 3 * size, size)))
        return status(size + 1) == 503

    uploads = []
    with ExitStack() as stack:
        wait_until(is_full)
        assert status(size) == 200
        assert status(size - 1) == 200
    wait_until(lambda: status(2 * size) == 200)


def test_a_body_that_announces_too_much_is_refused_before_it_comes(http):
    with begin_upload(http, limits.BODY_BYTES + 1, 0) as connection:
        assert connection.recv(1024).split()[1] == b"413"


def test_a_cancelled_request_stays_admitted_until_its_thread_ends():
    release = threading.Event()

    async def cancel():
        task = asyncio.create_task(in_thread(lambda: release.wait(PATIENCE)))
        await asyncio.sleep(0)
        task.cancel()
        assert not (await asyncio.wait([task], timeout=0.01))[0]
        release.set()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(cancel())


def test_the_manual_states_every_limit():
    table = (
        (Path(__file__).parents[2] / "docs/server.md").read_text().split("\n## Limits\n")[1].split("\n## ")[0]
    )
    figures = {figure.replace(" ", "") for figure in re.findall(r"\d+(?:,\d{3})*(?: [KM]iB)?", table)}
    stated = {
        name: format_size(value) if name.endswith("_BYTES") else f"{value:,.0f}"
        for name, value in vars(limits).items()
        if name.isupper() and name not in ("KIB", "MIB")
    }
    assert {name: figure for name, figure in stated.items() if figure not in figures} == {}
