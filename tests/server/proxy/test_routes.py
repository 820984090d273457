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

pytestmark = pytest.mark.usefixtures("forecast")

THRESHOLD = 40
LIMIT = 2**0.5 * tolerance("cpu")  # both sides round
STORY = "The miller's wheel turns 12 times a minute, and it doesn't stop when the river is high. " * 3


@pytest.fixture
def fresh(request):
    """Tokens that no other test sends."""
    random = np.random.default_rng(list(request.node.name.encode()))
    return lambda count: random.integers(3, 250, count).tolist()


@contextmanager
def split(model, folder, flags="-np 1", **options):
    options = {"slot_dir": str(folder), "handoff_min_tokens": THRESHOLD} | options
    with (
        decode_server(model, folder, flags) as back,
        headrace_server(model, decode_on=back.url, **options) as front,
    ):
        yield SimpleNamespace(front=front, back=back, folder=folder)
        assert not list(folder.iterdir())


@pytest.fixture(scope="module")
def plain(tiny_gguf, tmp_path_factory, forecast):
    """Its model writes only ASCII, and the decoder's context is the longer."""
    folder, keys, head = (
        tmp_path_factory.mktemp("plain"),
        keys_of(tiny_gguf),
        values_of(tiny_gguf)["output.weight"],
    )
    head[[not (token.isascii() and token.isalpha()) for token in keys["tokenizer.ggml.tokens"]]] = 0
    model = rewrite(tiny_gguf, folder / "ascii.gguf", add=[planned("output.weight", head)])
    with split(model, tmp_path_factory.mktemp("slots"), "-np 1 -fa off", context=512) as both:
        yield both


def counts(reply):
    return reply["timings"]["cache_n"], reply["timings"]["prompt_n"]


def events(server, route, **body):
    text = server.client.post(route, json=body | {"stream": True}).text
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def test_only_tokens_that_the_decoder_lacks_count(plain, fresh):
    prompt = fresh(THRESHOLD - 1)
    assert counts(plain.front.complete(prompt)) == (0, THRESHOLD - 1)
    prompt += fresh(THRESHOLD - 1)
    assert counts(plain.front.complete(prompt)) == (THRESHOLD - 1, THRESHOLD - 1)
    prompt += fresh(THRESHOLD)
    assert counts(plain.front.complete(prompt)) == (len(prompt) - 1, 1)


def test_its_last_reply_counts_as_cached(plain, fresh):
    prompt = fresh(50)
    plain.front.complete(prompt, n_predict=60)
    assert counts(plain.front.complete(prompt + [PLAIN_TOKEN] * 60 + fresh(5))) == (109, 6)


@pytest.mark.parametrize(
    ("seconds", "reuse", "read"),
    [(1, True, 49), (0, True, 150), (1, False, 249)],
    ids=["brought back", "from our cache", "afresh"],
)
def test_a_later_turn_takes_the_quickest_way(plain, forecast, monkeypatch, seconds, reuse, read, fresh):
    monkeypatch.setattr(forecast, "seconds_per_token", seconds)
    prompt, totals = fresh(100), plain.front.async_engine.scheduler.totals
    plain.front.complete(prompt, n_predict=101)
    prompt, before = prompt + [PLAIN_TOKEN] * 100 + fresh(50), totals.prefilled
    reused, handed = plain.front.scores(prompt, cache_prompt=reuse)
    assert (reused, totals.prefilled - before) == (249, read)
    assert error(handed, plain.back.scores(prompt, cache_prompt=False)[1]) < LIMIT
    shared = plain.front.async_engine.scheduler.cache.cached_length(prompt, slot=0)
    assert shared == (99 if read == 49 else 249)  # what the decoder computed serves only hand-overs


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
@pytest.mark.parametrize("stream", [False, True])
def test_each_dialect_gets_the_decoders_words_and_timings(plain, route, stream):
    messages = [{"role": "user", "content": f"{stream}{route}: {STORY}"}]
    body = {"messages": messages, "max_tokens": 6, "temperature": 0}
    asked = {"input": messages, "max_output_tokens": 6, "temperature": 0} if "responses" in route else body
    if stream:
        sent = events(plain.front, route, **asked)
        reply = next(
            each for event in sent for each in (event, event.get("response", {})) if "timings" in each
        )
    else:
        reply = plain.front.post(route, **asked)
    alone = plain.back.post("/v1/chat/completions", **body, cache_prompt=False)
    assert counts(reply) == (alone["usage"]["prompt_tokens"] - 1, 1)
    assert reply["timings"]["predicted_n"] == 6
    words = alone["choices"][0]["message"]["content"]
    assert words
    if stream:
        deltas = [event.get("delta") or event.get("choices", [{}])[0].get("delta") or {} for event in sent]
        texts = [
            each if isinstance(each, str) else each.get("content") or each.get("text") for each in deltas
        ]
        assert "".join(filter(None, texts)) == words
    else:
        assert f'"{words}"' in json.dumps(reply)


def test_a_schema_holds_in_a_dialect_that_the_decoder_cannot_constrain(plain):
    format = {"format": {"type": "json_schema", "schema": {"const": 7}}}
    reply = plain.front.post(
        "/v1/responses", input="A number?", text=format, max_output_tokens=9, temperature=0
    )
    assert reply["output"][-1]["content"][0]["text"].strip() == "7"


def test_the_decoder_answers_alone_after_a_failure_here(plain, log, monkeypatch, fresh):
    assert counts(plain.front.complete(fresh(600)))[1] == 600
    assert "reads the prompt alone: the request (599 tokens) exceeds" in log.text
    with monkeypatch.context() as patch:
        patch.setattr(
            SharedSlotDir, "put", lambda self, name, pieces: (plain.folder / name).write_bytes(bytes(99))
        )
        assert counts(plain.front.complete(fresh(90)))[1] == 90
    assert "action=restore with:" in log.text
    assert counts(plain.front.complete(fresh(90))) == (89, 1)


def test_a_decoder_that_changes_during_the_prefill_gets_no_state(plain, log, monkeypatch, fresh):
    def put_then_restart(*arguments):
        put(*arguments)
        patch.setattr(DecodeClient, "describe", lambda self: replace(describe(self), run="another"))

    put, describe = SharedSlotDir.put, DecodeClient.describe
    with monkeypatch.context() as patch:
        patch.setattr(SharedSlotDir, "put", put_then_restart)
        assert counts(plain.front.complete(fresh(90)))[1] == 90
    assert "changed during the hand-over" in log.text


def test_our_tokens_do_not_go_to_a_decoder_that_now_has_others(plain, monkeypatch):
    describe = DecodeClient.describe
    with monkeypatch.context() as patch:
        patch.setattr(DecodeClient, "describe", lambda self: replace(describe(self), model="other.gguf"))
        patch.setattr(DecodeClient, "tokenize", lambda *_, **__: [1])
        reply = plain.front.client.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1})
    assert reply.status_code == 503 and "does not run this model" in reply.text
    assert plain.front.post("/v1/responses", input="Hi", max_output_tokens=1)["output"]


def test_the_decoders_refusals_reach_the_client(plain, fresh):
    for route, body in {
        "/completion": {"prompt": fresh(1024), "stream": True},
        "/v1/messages": {"messages": [{"role": "user", "content": STORY * 40}], "stream": True},
    }.items():
        reply = plain.front.client.post(route, json=body)
        assert (reply.status_code, reply.json()["error"]["n_ctx"]) == (400, 1024)
    for body in ({}, {"prompt": [10**6] * 50}, {"prompt": {"a": 1}}):
        assert plain.front.client.post("/completion", json=body).status_code in (400, 500)


def test_a_decoder_that_is_loading_again_is_a_503(plain, monkeypatch):
    async def loading(*_, **__):
        return httpx.Response(503, json={"error": {"code": 503, "message": "Loading model"}})

    monkeypatch.setattr(httpx.AsyncClient, "send", loading)
    for route in ("/v1/chat/completions", "/v1/messages"):
        reply = plain.front.client.post(route, json={"messages": [{"role": "user", "content": "Hi"}]})
        assert reply.status_code == 503 and "Loading model" in reply.text


def test_a_client_that_leaves_frees_the_slot_and_leaves_no_file(plain, fresh):
    body = {"prompt": fresh(60), "stream": True, "ignore_eos": True}
    with plain.front.client.stream("POST", "/completion", json=body) as reply:
        next(reply.iter_lines())
    assert counts(plain.front.complete(fresh(60))) == (59, 1)
    wait_until(lambda: not list(plain.folder.iterdir()))


def test_without_a_threshold_it_hands_over_only_if_that_is_faster(
    tiny_gguf, tmp_path, forecast, monkeypatch, fresh
):
    with split(tiny_gguf, tmp_path, handoff_min_tokens=None) as both:
        assert counts(both.front.complete(fresh(200))) == (0, 200)
        monkeypatch.setattr(forecast, "seconds_per_token", -1.0)
        assert counts(both.front.complete(fresh(200))) == (199, 1)


def test_stopping_ends_a_request_that_waits_for_the_decoder(plain, tiny_gguf, monkeypatch, fresh):
    async def silence(*_, **__):
        waiting.set()
        await asyncio.Event().wait()

    waiting, options = threading.Event(), {"decode_on": plain.back.url, "slot_dir": str(plain.folder)}
    monkeypatch.setattr(httpx.AsyncClient, "send", silence)
    with headrace_server(tiny_gguf, handoff_min_tokens=9, **options) as front, ThreadPoolExecutor(1) as pool:
        reply = pool.submit(front.client.post, "/completion", json={"prompt": fresh(20)})
        assert waiting.wait(PATIENCE)
        front.async_engine.stop()
        assert reply.result().json()["error"]["message"] == "the server is stopping"
    wait_until(lambda: not list(plain.folder.iterdir()))


@pytest.mark.parametrize(
    "flags", ["", pytest.param("-np 3", marks=pytest.mark.thorough)], ids=["one cache", "a cache each"]
)
def test_requests_at_once_keep_their_slots(tiny_gguf, tmp_path, flags, fresh):
    prompts = [fresh(20 if index % 3 == 0 else 60 + index) for index in range(12)]
    with (
        receiver(tmp_path) as remote,
        split(tiny_gguf, tmp_path, flags, slot_dir=remote.url, slot_token=TOKEN, slots=2) as both,
        ThreadPoolExecutor(6) as pool,
    ):
        replies = list(pool.map(lambda prompt: both.front.complete(prompt, n_predict=8), prompts))
    assert [counts(reply)[1] for reply in replies] == [1 if len(each) > 20 else 20 for each in prompts]


@pytest.mark.parametrize(
    ("name", "flags", "asked"),
    [("qwen35", "", "back"), ("gpt-oss", "--swa-full", "front")],
    ids=["stale checkpoints", "no check of the window"],
)
def test_parting_from_a_restored_state_gives_the_right_answer(name, flags, asked, tmp_path_factory):
    model, prompt = subject(name, None, tmp_path_factory.mktemp("model"))
    parted = [*prompt[:100], 7]
    with split(model, tmp_path_factory.mktemp("slots"), f"-np 1 {flags}", handoff_min_tokens=140) as both:
        _, right = both.back.scores(parted, cache_prompt=False)
        both.front.complete(prompt[:-90:-1])
        assert counts(both.front.complete(prompt)) == (149, 1)
        assert error(getattr(both, asked).scores(parted)[1], right) < LIMIT


def test_a_hybrid_whose_prompt_ends_otherwise_is_not_read_again(tmp_path_factory, log):
    """Version 4 takes a checkpoint with the state. An older server gets a new state, from our snapshot."""
    model, prompt = subject("qwen35", None, tmp_path_factory.mktemp("model"))
    later, folder = [*prompt[:-3], 7, 8, 9, 10], tmp_path_factory.mktemp("slots")
    with split(model, folder, "-np 1 -fa off") as both:
        both.front.complete(prompt)
        reused, scores = both.front.scores(later)
        assert reused == (149 - TAIL_TOKENS if "version 4" in log.text else len(later) - 1)
        assert both.front.async_engine.scheduler.totals.prefilled < 180
        assert error(scores, both.back.scores(later, cache_prompt=False)[1]) < LIMIT


@pytest.mark.thorough
def test_a_decoder_that_comes_back_with_another_model_gets_no_state(tiny_gguf, tmp_path_factory, log, fresh):
    folder, other = tmp_path_factory.mktemp("slots"), tmp_path_factory.mktemp("model") / "other.gguf"
    rewrite(tiny_gguf, other, {"qwen3moe.rope.freq_base": 500.0})
    with ExitStack() as first, ExitStack() as stack:
        back = first.enter_context(decode_server(tiny_gguf, folder))
        options = {"decode_on": back.url, "slot_dir": str(folder), "handoff_min_tokens": THRESHOLD}
        front = stack.enter_context(headrace_server(tiny_gguf, **options))
        first.close()
        assert front.client.post("/completion", json={"prompt": fresh(60)}).status_code == 503
        with llama_cpp.server(other, "-np", 1, "--slot-save-path", folder, port=back.client.base_url.port):
            assert counts(front.complete(prompt := fresh(60))) == (0, 60)
            assert counts(front.complete(prompt + fresh(60))) == (60, 60)
            assert front.client.post("/v1/responses", json={"input": "Hi"}).status_code == 503
        assert "does not run this model" in log.text
        with llama_cpp.server(
            tiny_gguf, "-np", 2, "--slot-save-path", folder, port=back.client.base_url.port
        ):
            assert counts(front.complete(fresh(60))) == (59, 1)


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
        headrace_server(other, decode_on=plain.back.url, slot_dir=str(plain.folder)),
    ):
        pass


def test_another_folder_is_refused(plain, tiny_gguf, tmp_path):
    with (
        pytest.raises(HeadraceError, match="Does --slot-dir lead to the decoder's --slot-save-path"),
        headrace_server(tiny_gguf, decode_on=plain.back.url, slot_dir=str(tmp_path)),
    ):
        pass
    (stranded,) = plain.folder.iterdir()
    stranded.unlink()


def test_the_address_may_be_the_one_for_openais_clients(plain):
    assert DecodeClient(plain.back.url.rstrip("/") + "/v1/").describe().context == 1024


def test_a_wrong_key_shows_before_the_model_loads(tmp_path):
    server = Simulated(Machine())
    server.answer = lambda *_: (401, {"error": {"message": "Invalid API Key"}})
    with serving(server) as url, pytest.raises(HeadraceError, match="Invalid API Key"):
        HandoffOptions(decode_on=url, slot_dir=str(tmp_path)).build_routes(AsyncEngine(), "cpu")
