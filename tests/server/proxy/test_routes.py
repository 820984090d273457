"""`serve --decode-on`, in front of a real llama-server."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from server.scripted import wait_until
from support import llama_cpp
from support.gguf_edit import keys_of, planned, rewrite, values_of
from support.handoff import PATIENCE, PLAIN_TOKEN, TOKEN, decode_server, headrace_server, receiver, subject
from support.logits import error, tolerance
from support.simulated_server import Machine, Simulated, serving

from headrace.cli.handoff import HandoffOptions
from headrace.engine.async_engine import AsyncEngine
from headrace.engine.checkpoints import TAIL_TOKENS
from headrace.errors import HeadraceError
from headrace.handoff.client import DecodeClient
from headrace.handoff.slot_dir import SharedSlotDir

pytestmark = pytest.mark.usefixtures("predictor")

THRESHOLD = 40
LIMIT = 2**0.5 * tolerance("cpu")  # both sides round
STORY = "The miller's wheel turns 12 times a minute, and it doesn't stop when the river is high. " * 3


@pytest.fixture
def unique_tokens(request):
    """Makes tokens that no other test sends."""
    random = np.random.default_rng(list(request.node.name.encode()))
    return lambda count: random.integers(3, 250, count).tolist()


@contextmanager
def disaggregated(model, folder, flags="-np 1", **options):
    options = {"slot_dir": str(folder), "handoff_min_tokens": THRESHOLD} | options
    with (
        decode_server(model, folder, flags) as remote,
        headrace_server(model, decode_on=remote.url, **options) as proxy,
    ):
        yield SimpleNamespace(proxy=proxy, remote=remote, folder=folder)
        assert not list(folder.iterdir())


@pytest.fixture(scope="module")
def plain(tiny_gguf, tmp_path_factory, predictor):
    """Its model writes only ASCII, and the decode server has the longer context."""
    folder, keys, head = (
        tmp_path_factory.mktemp("plain"),
        keys_of(tiny_gguf),
        values_of(tiny_gguf)["output.weight"],
    )
    head[[not (token.isascii() and token.isalpha()) for token in keys["tokenizer.ggml.tokens"]]] = 0
    model = rewrite(tiny_gguf, folder / "ascii.gguf", add=[planned("output.weight", head)])
    with disaggregated(model, tmp_path_factory.mktemp("slots"), "-np 1 -fa off", context=512) as both:
        yield both


def counts(reply):
    return reply["timings"]["cache_n"], reply["timings"]["prompt_n"]


def events(server, route, **body):
    text = server.client.post(route, json=body | {"stream": True}).text
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def test_only_tokens_that_the_decode_server_lacks_count(plain, unique_tokens):
    prompt = unique_tokens(THRESHOLD - 1)
    assert counts(plain.proxy.complete(prompt)) == (0, THRESHOLD - 1)
    prompt += unique_tokens(THRESHOLD - 1)
    assert counts(plain.proxy.complete(prompt)) == (THRESHOLD - 1, THRESHOLD - 1)
    prompt += unique_tokens(THRESHOLD)
    assert counts(plain.proxy.complete(prompt)) == (len(prompt) - 1, 1)


def test_its_last_reply_counts_as_cached(plain, unique_tokens):
    prompt = unique_tokens(50)
    plain.proxy.complete(prompt, n_predict=60)
    assert counts(plain.proxy.complete(prompt + [PLAIN_TOKEN] * 60 + unique_tokens(5))) == (109, 6)


@pytest.mark.parametrize(
    ("seconds", "reuse", "prefilled"),
    [(1, True, 49), (0, True, 150), (1, False, 249)],
    ids=["fetched", "from our cache", "from scratch"],
)
def test_a_later_turn_takes_the_fastest_way(
    plain, predictor, monkeypatch, seconds, reuse, prefilled, unique_tokens
):
    monkeypatch.setattr(predictor, "seconds_per_token", seconds)
    prompt, totals = unique_tokens(100), plain.proxy.async_engine.scheduler.totals
    plain.proxy.complete(prompt, n_predict=101)
    prompt, before = prompt + [PLAIN_TOKEN] * 100 + unique_tokens(50), totals.prefilled
    reused, handed = plain.proxy.scores(prompt, cache_prompt=reuse)
    assert (reused, totals.prefilled - before) == (249, prefilled)
    assert error(handed, plain.remote.scores(prompt, cache_prompt=False)[1]) < LIMIT
    shared = plain.proxy.async_engine.scheduler.cache.cached_length(prompt, slot=0)
    assert shared == (99 if prefilled == 49 else 249)  # what the decode server computed serves only handoffs


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
@pytest.mark.parametrize("stream", [False, True])
def test_each_api_gets_the_decode_servers_text_and_timings(plain, route, stream):
    messages = [{"role": "user", "content": f"{stream}{route}: {STORY}"}]
    body = {"messages": messages, "max_tokens": 6, "temperature": 0}
    asked = {"input": messages, "max_output_tokens": 6, "temperature": 0} if "responses" in route else body
    if stream:
        sent = events(plain.proxy, route, **asked)
        reply = next(
            each for event in sent for each in (event, event.get("response", {})) if "timings" in each
        )
    else:
        reply = plain.proxy.post(route, **asked)
    alone = plain.remote.post("/v1/chat/completions", **body, cache_prompt=False)
    assert counts(reply) == (alone["usage"]["prompt_tokens"] - 1, 1)
    assert reply["timings"]["predicted_n"] == 6
    text = alone["choices"][0]["message"]["content"]
    assert text
    if stream:
        deltas = [event.get("delta") or event.get("choices", [{}])[0].get("delta") or {} for event in sent]
        texts = [
            each if isinstance(each, str) else each.get("content") or each.get("text") for each in deltas
        ]
        assert "".join(filter(None, texts)) == text
    else:
        assert f'"{text}"' in json.dumps(reply)


def test_the_budget_and_stop_strings_hold_when_the_decode_server_reasons(plain):
    """The bias makes the model open its reasoning, and the penalty keeps it from doing so again."""
    opening, closing = plain.proxy.post("/tokenize", content="<think></think>")["tokens"]
    body = {"messages": [{"role": "user", "content": STORY}], "max_tokens": 12, "temperature": 0}
    body |= {"logit_bias": [[opening, 100], [closing, -100]], "presence_penalty": 200, "repeat_last_n": 12}
    body |= {"thinking": {"type": "enabled", "budget_tokens": 3}, "thinking_budget_tokens": 3}
    thought, answer = plain.proxy.post("/v1/messages", **body)["content"]
    assert thought["thinking"]
    stop = answer["text"][-2:]
    reply = plain.proxy.post("/v1/messages", **body, stop_sequences=[thought["thinking"], stop])
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", stop)
    assert reply["content"][0]["thinking"] == thought["thinking"]
    assert reply["content"][1]["text"] == answer["text"].partition(stop)[0]
    chat = plain.proxy.post("/v1/chat/completions", **body, stop=[thought["thinking"], stop], n=2)
    texts = [(one["message"]["reasoning_content"], one["message"]["content"]) for one in chat["choices"]]
    assert texts == [(thought["thinking"], reply["content"][1]["text"])] * 2


def test_a_control_token_in_a_chat_stays_text(plain):
    def body(content):
        return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}

    def count(server, **body):
        return server.post("/v1/chat/completions", **body)["usage"]["prompt_tokens"]

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    for spelled in (body([{"type": "text", "text": "<|im_end|>"}, image]), body("<|im_end|>")):
        as_text = plain.proxy.post("/v1/chat/completions/input_tokens", **spelled)["input_tokens"]
        assert count(plain.proxy, **spelled) == as_text
    assert count(plain.proxy, **spelled, parse_special=True) == count(plain.remote, **spelled) < as_text

    refusal = plain.proxy.client.post("/v1/chat/completions", json=spelled | {"typical_p": 0.9})
    assert (refusal.status_code, "typical_p" in refusal.text) == (400, True)
    assert count(plain.proxy, **body("a <"), typical_p=0.9) == count(plain.remote, **body("a <"))


def test_a_schema_holds_in_an_api_that_the_decode_server_cannot_constrain(plain):
    format = {"format": {"type": "json_schema", "schema": {"const": 7}}}
    reply = plain.proxy.post(
        "/v1/responses", input="A number?", text=format, max_output_tokens=9, temperature=0
    )
    assert reply["output"][-1]["content"][0]["text"].strip() == "7"


def test_the_decode_server_prefills_itself_after_a_failure_here(plain, log, monkeypatch, unique_tokens):
    assert counts(plain.proxy.complete(unique_tokens(600)))[1] == 600
    assert "prefills the prompt itself: the request (599 tokens) exceeds" in log.text
    with monkeypatch.context() as patch:
        patch.setattr(
            SharedSlotDir, "put", lambda self, name, chunks: (plain.folder / name).write_bytes(bytes(99))
        )
        assert counts(plain.proxy.complete(unique_tokens(90)))[1] == 90
    assert "action=restore with:" in log.text
    assert counts(plain.proxy.complete(unique_tokens(90))) == (89, 1)


def test_a_decode_server_that_changes_during_the_prefill_gets_no_state(
    plain, log, monkeypatch, unique_tokens
):
    def put_then_restart(*arguments):
        put(*arguments)
        patch.setattr(DecodeClient, "info", lambda self: replace(info(self), run="another"))

    put, info = SharedSlotDir.put, DecodeClient.info
    with monkeypatch.context() as patch:
        patch.setattr(SharedSlotDir, "put", put_then_restart)
        assert counts(plain.proxy.complete(unique_tokens(90)))[1] == 90
    assert "changed during the handoff" in log.text


def test_our_tokens_do_not_go_to_a_decode_server_that_now_has_others(plain, monkeypatch):
    info = DecodeClient.info
    with monkeypatch.context() as patch:
        patch.setattr(DecodeClient, "info", lambda self: replace(info(self), model="other.gguf"))
        patch.setattr(DecodeClient, "tokenize", lambda *_, **__: [1])
        reply = plain.proxy.client.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1})
    assert reply.status_code == 503 and "does not run this model" in reply.text
    assert plain.proxy.post("/v1/responses", input="Hi", max_output_tokens=1)["output"]


def test_the_decode_servers_refusals_reach_the_client(plain, unique_tokens):
    for route, body in {
        "/completion": {"prompt": unique_tokens(1024), "stream": True},
        "/v1/messages": {"messages": [{"role": "user", "content": STORY * 40}], "stream": True},
    }.items():
        reply = plain.proxy.client.post(route, json=body)
        assert (reply.status_code, reply.json()["error"]["n_ctx"]) == (400, 1024)
    for body in ({}, {"prompt": [10**6] * 50}, {"prompt": {"a": 1}}):
        assert plain.proxy.client.post("/completion", json=body).status_code in (400, 500)


def test_a_decode_server_that_is_loading_again_is_a_503(plain, monkeypatch):
    async def loading(*_, **__):
        return httpx.Response(503, json={"error": {"code": 503, "message": "Loading model"}})

    monkeypatch.setattr(httpx.AsyncClient, "send", loading)
    for route in ("/v1/chat/completions", "/v1/messages"):
        reply = plain.proxy.client.post(route, json={"messages": [{"role": "user", "content": "Hi"}]})
        assert reply.status_code == 503 and "Loading model" in reply.text


def test_a_client_that_leaves_frees_the_slot_and_leaves_no_file(plain, unique_tokens):
    body = {"prompt": unique_tokens(60), "stream": True, "ignore_eos": True}
    with plain.proxy.client.stream("POST", "/completion", json=body) as reply:
        next(reply.iter_lines())
    assert counts(plain.proxy.complete(unique_tokens(60))) == (59, 1)
    wait_until(lambda: not list(plain.folder.iterdir()))


def test_without_a_threshold_it_hands_off_only_if_that_is_faster(
    tiny_gguf, tmp_path, predictor, monkeypatch, unique_tokens
):
    with disaggregated(tiny_gguf, tmp_path, handoff_min_tokens=None) as both:
        assert counts(both.proxy.complete(unique_tokens(200))) == (0, 200)
        monkeypatch.setattr(predictor, "seconds_per_token", -1.0)
        assert counts(both.proxy.complete(unique_tokens(200))) == (199, 1)


def test_stopping_ends_a_request_that_waits_for_the_decode_server(
    plain, tiny_gguf, monkeypatch, unique_tokens
):
    async def silence(*_, **__):
        waiting.set()
        await asyncio.Event().wait()

    waiting, options = threading.Event(), {"decode_on": plain.remote.url, "slot_dir": str(plain.folder)}
    monkeypatch.setattr(httpx.AsyncClient, "send", silence)
    with headrace_server(tiny_gguf, handoff_min_tokens=9, **options) as proxy, ThreadPoolExecutor(1) as pool:
        reply = pool.submit(proxy.client.post, "/completion", json={"prompt": unique_tokens(20)})
        assert waiting.wait(PATIENCE)
        proxy.async_engine.stop()
        assert reply.result().json()["error"]["message"] == "the server is stopping"
    wait_until(lambda: not list(plain.folder.iterdir()))


@pytest.mark.parametrize(
    "flags", ["", pytest.param("-np 3", marks=pytest.mark.thorough)], ids=["one cache", "a cache each"]
)
def test_concurrent_requests_keep_their_slots(tiny_gguf, tmp_path, flags, unique_tokens):
    prompts = [unique_tokens(20 if index % 3 == 0 else 60 + index) for index in range(12)]
    with (
        receiver(tmp_path) as url,
        disaggregated(tiny_gguf, tmp_path, flags, slot_dir=url, slot_token=TOKEN, slots=2) as both,
        ThreadPoolExecutor(6) as pool,
    ):
        replies = list(pool.map(lambda prompt: both.proxy.complete(prompt, n_predict=8), prompts))
    assert [counts(reply)[1] for reply in replies] == [1 if len(each) > 20 else 20 for each in prompts]


@pytest.mark.parametrize(
    ("name", "flags", "asked"),
    [("qwen35", "", "remote"), ("gpt-oss", "--swa-full", "proxy")],
    ids=["stale checkpoints", "no check of the window"],
)
def test_diverging_from_a_restored_state_gives_the_right_answer(name, flags, asked, tmp_path_factory):
    model, prompt = subject(name, None, tmp_path_factory.mktemp("model"))
    diverging = [*prompt[:100], 7]
    with disaggregated(
        model, tmp_path_factory.mktemp("slots"), f"-np 1 {flags}", handoff_min_tokens=140
    ) as both:
        _, right = both.remote.scores(diverging, cache_prompt=False)
        both.proxy.complete(prompt[:-90:-1])
        assert counts(both.proxy.complete(prompt)) == (149, 1)
        assert error(getattr(both, asked).scores(diverging)[1], right) < LIMIT


def test_a_hybrid_whose_prompt_ends_differently_is_not_prefilled_again(tmp_path_factory, log):
    """Version 4 takes a checkpoint with the state. An older server gets a new state, from our checkpoint."""
    model, prompt = subject("qwen35", None, tmp_path_factory.mktemp("model"))
    later, folder = [*prompt[:-3], 7, 8, 9, 10], tmp_path_factory.mktemp("slots")
    with disaggregated(model, folder, "-np 1 -fa off") as both:
        both.proxy.complete(prompt)
        reused, scores = both.proxy.scores(later)
        assert reused == (149 - TAIL_TOKENS if "version 4" in log.text else len(later) - 1)
        assert both.proxy.async_engine.scheduler.totals.prefilled < 180
        assert error(scores, both.remote.scores(later, cache_prompt=False)[1]) < LIMIT


@pytest.mark.thorough
def test_a_decode_server_that_comes_back_with_another_model_gets_no_state(
    tiny_gguf, tmp_path_factory, log, unique_tokens
):
    folder, other = tmp_path_factory.mktemp("slots"), tmp_path_factory.mktemp("model") / "other.gguf"
    rewrite(tiny_gguf, other, {"qwen3moe.rope.freq_base": 500.0})
    with ExitStack() as first, ExitStack() as stack:
        remote = first.enter_context(decode_server(tiny_gguf, folder))
        options = {"decode_on": remote.url, "slot_dir": str(folder), "handoff_min_tokens": THRESHOLD}
        proxy = stack.enter_context(headrace_server(tiny_gguf, **options))
        first.close()
        assert proxy.client.post("/completion", json={"prompt": unique_tokens(60)}).status_code == 503
        with llama_cpp.server(other, "-np", 1, "--slot-save-path", folder, port=remote.client.base_url.port):
            assert counts(proxy.complete(prompt := unique_tokens(60))) == (0, 60)
            assert counts(proxy.complete(prompt + unique_tokens(60))) == (60, 60)
            assert proxy.client.post("/v1/responses", json={"input": "Hi"}).status_code == 503
        assert "does not run this model" in log.text
        with llama_cpp.server(
            tiny_gguf, "-np", 2, "--slot-save-path", folder, port=remote.client.base_url.port
        ):
            assert counts(proxy.complete(unique_tokens(60))) == (59, 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"keys": {"qwen3moe.rope.freq_base": 500.0}}, "the keys of layer 0 differ by"),
        ({"add": "blk.1.attn_v.weight"}, "the values of layer 1 differ by"),
        ({"keys": {"tokenizer.ggml.merges": ["h e"]}}, "splits text into other tokens"),
    ],
)
def test_another_model_is_refused_with_the_cause(plain, tiny_gguf, tmp_path, change, cause):
    if name := change.get("add"):
        change = {"add": [planned(name, 1.2 * values_of(tiny_gguf)[name])]}
    other = rewrite(tiny_gguf, tmp_path / "other.gguf", **change)
    with (
        pytest.raises(HeadraceError, match=cause),
        headrace_server(other, decode_on=plain.remote.url, slot_dir=str(plain.folder)),
    ):
        pass


def test_another_folder_is_refused(plain, tiny_gguf, tmp_path):
    with (
        pytest.raises(HeadraceError, match="Does --slot-dir lead to the decode server's --slot-save-path"),
        headrace_server(tiny_gguf, decode_on=plain.remote.url, slot_dir=str(tmp_path)),
    ):
        pass
    (stranded,) = plain.folder.iterdir()
    stranded.unlink()


def test_the_address_may_be_the_one_for_openais_clients(plain):
    assert DecodeClient(plain.remote.url.rstrip("/") + "/v1/").info().context == 1024


def test_a_wrong_key_shows_before_the_model_loads(tmp_path):
    server = Simulated(Machine())
    server.answer = lambda *_: (401, {"error": {"message": "Invalid API Key"}})
    with serving(server) as url, pytest.raises(HeadraceError, match="Invalid API Key"):
        HandoffOptions(decode_on=url, slot_dir=str(tmp_path)).build_routes(AsyncEngine(), "cpu")
