"""The same requests, to llama-server and to Headrace, on the same tiny model."""

import json
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from gguf import TokenType
from server.scripted import PATIENCE, running
from support import llama_cpp
from support.gguf_edit import keys_of, planned, rewrite, values_of
from support.llama_server_suite import stand_in

import headrace
from headrace.engine.async_engine import AsyncEngine
from headrace.formats.gguf import GgufFile
from headrace.server.app import listening
from headrace.text.tokenizer import Tokenizer

CONTEXT = 256
PROMPT = list(range(40, 70))
GREEDY = {"prompt": PROMPT, "n_predict": 12, "temperature": 0, "cache_prompt": False, "return_tokens": True}
SAME = (
    *(
        "index",
        "content",
        "tokens",
        "stop",
        "tokens_predicted",
        "tokens_evaluated",
        "tokens_cached",
        "prompt",
    ),
    *("truncated", "stop_type", "stopping_word", "has_new_line"),
)


@contextmanager
def servers(model, context=CONTEXT, slots=1):
    """Yields a function that posts a body to each server, and returns our reply and theirs."""
    async_engine = AsyncEngine()
    with ExitStack() as stack:
        flags = ["-c", context, "-np", slots, "-t", 1, "--cache-ram", 0, "-n", 16, *["-kvu"] * (slots > 1)]
        theirs = stack.enter_context(llama_cpp.server(model, *flags))
        ours = stack.enter_context(listening(async_engine, "127.0.0.1", 0))
        options = {"device": "cpu", "context": context, "spec_type": "none"}  # theirs does not draft unasked
        stack.enter_context(running(async_engine, lambda: headrace.load(model, slots=slots, **options)))
        client = stack.enter_context(httpx.Client(timeout=PATIENCE, trust_env=False))
        yield lambda route, body=None: [
            client.request("GET" if body is None else "POST", url + route, json=body)
            for url in (ours, theirs)
        ]


@pytest.fixture(scope="module")
def untouched(tiny_gguf):
    with servers(tiny_gguf) as post:
        yield post


@pytest.fixture(scope="module")
def both(tiny_gguf, tmp_path_factory):
    """The two servers on a copy of the model whose whole replies can be compared.

    llama-server fails on a reply that is not UTF-8, so tokens with high bytes are shown as they are spelled.
    Attention adds nothing, since the rounding of keys and values would swap tokens that nearly tie.
    """
    key = "tokenizer.ggml.token_type"
    with GgufFile(tiny_gguf) as file:
        tokenizer, types = Tokenizer(file.metadata), file.metadata.numbers(key).tolist()
    for token in range(tokenizer.size):
        if not tokenizer.piece(token).isascii():
            types[token] = int(TokenType.USER_DEFINED)
    muted = [
        planned(name, 0 * values) for name, values in values_of(tiny_gguf).items() if "attn_output" in name
    ]
    model = rewrite(tiny_gguf, tmp_path_factory.mktemp("server") / "model.gguf", keys={key: types}, add=muted)
    with servers(model) as post:
        yield post


def comparable(reply):
    counts = {name: reply["timings"][name] for name in ("cache_n", "prompt_n", "predicted_n")}
    return {name: reply[name] for name in SAME} | counts


def complete(both, **fields):
    ours, theirs = (reply.raise_for_status().json() for reply in both("/completion", GREEDY | fields))
    assert comparable(ours) == comparable(theirs)
    return ours, theirs


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/tokenize", {}),
        ("/tokenize", {"content": "<|im_start|>Hello, wörld 🙂\r\n<think>"}),
        ("/tokenize", {"content": "<|im_start|>the <think>", "parse_special": False, "add_special": True}),
        ("/tokenize", {"content": ["the", 5, " end"], "add_special": True}),
        ("/tokenize", {"content": "a é<|im_end|>", "with_pieces": True}),
        ("/detokenize", {}),
        ("/detokenize", {"tokens": PROMPT}),
    ],
)
def test_tokenize_and_detokenize(untouched, route, body):
    ours, theirs = (reply.raise_for_status().json() for reply in untouched(route, body))
    assert ours == theirs


def test_detokenize_shows_control_tokens(untouched):
    text = "<|im_start|>é<think><|im_end|>"
    tokens = untouched("/tokenize", {"content": text})[1].json()
    assert [reply.json() for reply in untouched("/detokenize", tokens)] == [{"content": text}] * 2


@pytest.mark.parametrize(
    "prompt", [PROMPT, "<|im_start|>Hello there", ["Hello", 50, " there"], ["Hello"], [PROMPT]]
)
def test_kinds_of_prompt(both, prompt):
    ours, theirs = complete(both, prompt=prompt)
    assert set(ours) == set(theirs)
    assert set(ours["timings"]) == set(theirs["timings"])


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.8},
        {"temperature": 1.5, "top_k": 0, "top_p": 1, "min_p": 0},
        {"temperature": 2, "top_k": 0, "top_p": 0.7, "min_p": 0},
        {"temperature": 1, "top_k": 5, "top_p": 1, "min_p": 0},
        {"temperature": 0.8, "repeat_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5},
        {"temperature": 0, "repeat_penalty": 3, "repeat_last_n": 8},
        {
            "temperature": 1,
            "logit_bias": [[70, 4], [70, 3], [" the", 6.5], [71, False]],
            "repeat_penalty": 1.5,
        },
        {"temperature": 1, "logit_bias": {"70": 7, "the water": 6.5, "71": -100}},
        {"temperature": 0.1, "presence_penalty": 9, "samplers": ["top_k", "top_p"]},
    ],
)
def test_a_seed_gives_the_same_tokens(both, settings):
    ours, _ = complete(both, **settings, seed=42, n_predict=24, ignore_eos=True)
    assert len(ours["tokens"]) == 24


def test_a_stop_string_that_spans_tokens(both):
    settings = {"temperature": 5, "seed": 1}
    whole, _ = complete(both, **settings)
    sixth_ends = len(complete(both, **settings, n_predict=6)[0]["content"])
    stop = whole["content"][sixth_ends - 1 : sixth_ends + 1]
    ours, _ = complete(both, **settings, stop=["never", stop])
    assert (ours["content"], ours["stopping_word"]) == (whole["content"][: sixth_ends - 1], stop)


def test_probabilities(both):
    ours, theirs = (reply["completion_probabilities"] for reply in complete(both, n_predict=1, n_probs=5))
    assert ours[0].keys() == theirs[0].keys()
    for our, their in zip(ours[0]["top_logprobs"], theirs[0]["top_logprobs"], strict=True):
        assert (our["id"], our["bytes"]) == (their["id"], their["bytes"])
        assert our["logprob"] == pytest.approx(their["logprob"], abs=1e-4)


def test_reuse_of_the_last_request(both):
    first, _ = complete(both)
    for prompt, cached in ((PROMPT + first["tokens"] + [9], 41), (PROMPT, 29), ([*PROMPT[:10], 9, 9], 10)):
        assert complete(both, prompt=prompt, cache_prompt=True)[0]["timings"]["cache_n"] == cached


def test_reuse_does_not_change_the_probabilities(untouched):
    def ask(prompt, **fields):
        reply = untouched("/completion", GREEDY | {"prompt": prompt, "n_probs": 1000} | fields)[0].json()
        first = reply["completion_probabilities"][0]["top_logprobs"]
        return reply["timings"]["cache_n"], {entry["id"]: entry["logprob"] for entry in first}

    prompt = [*PROMPT[:20], 9, 8, 7]
    _, fresh = ask(prompt, n_predict=1)
    ask(PROMPT, n_predict=3)
    assert ask(prompt, n_predict=1, cache_prompt=True) == (20, pytest.approx(fresh, abs=1e-3))


def test_a_reply_that_fills_the_context(both):
    ours, _ = complete(both, prompt=(PROMPT * 9)[: CONTEXT - 3], ignore_eos=True)
    assert (ours["truncated"], ours["tokens_predicted"]) == (True, 3)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_fills_the_context(both, stream):
    ours, theirs = both("/completion", {"prompt": [50] * CONTEXT, "stream": stream})
    assert ours.status_code == theirs.status_code == 400
    assert ours.json()["error"] | {"message": ""} == theirs.json()["error"] | {"message": ""}
    assert "exceeds the available context size" in ours.json()["error"]["message"]


def test_response_fields(both):
    fields = ["tokens", "timings/prompt_n", "generation_settings/n_predict", "absent", "tokens/absent"]
    ours, theirs = both("/completion", GREEDY | {"response_fields": fields})
    assert ours.json() == theirs.json()
    assert list(ours.json()) == fields[:3]


def test_a_stream(both):
    replies = both("/completion", GREEDY | {"stream": True, "return_progress": True})
    ours, theirs = (
        [json.loads(line[6:]) for line in reply.content.splitlines() if line] for reply in replies
    )
    assert ours[0].keys() == theirs[0].keys()
    assert ours[0]["prompt_progress"] | {"time_ms": 0} == theirs[0]["prompt_progress"] | {"time_ms": 0}
    assert comparable(ours[-1]) == comparable(theirs[-1])
    assert "".join(event["content"] for event in ours) == complete(both)[0]["content"]


def test_a_banned_token_gives_way(both):
    first = complete(both)[0]["tokens"][0]
    for bias in ([[first, False]], {str(first): -100}):
        ours, theirs = complete(both, logit_bias=bias, ignore_eos=True)
        assert first not in ours["tokens"]
        assert ours["generation_settings"]["logit_bias"] == theirs["generation_settings"]["logit_bias"]


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1.5, "top_k": 8, "min_p": 0.3}])
def test_probabilities_after_sampling(both, settings):
    replies = complete(both, **settings, n_predict=1, n_probs=5, post_sampling_probs=True, seed=3)
    (ours,), (theirs,) = (reply["completion_probabilities"] for reply in replies)
    assert ours.keys() == theirs.keys()
    for our, their in zip([ours, *ours["top_probs"]], [theirs, *theirs["top_probs"]], strict=True):
        assert (our["id"], our["prob"]) == (their["id"], pytest.approx(their["prob"], abs=1e-4))


def test_several_prompts(both):
    prompts = [PROMPT, "Hello", {"prompt_string": "The water"}, [50, " there"]]
    ours, theirs = (reply.json() for reply in both("/completion", GREEDY | {"prompt": prompts}))
    assert list(map(comparable, ours)) == list(map(comparable, theirs))
    assert [reply["index"] for reply in ours] == [0, 1, 2, 3]


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """It can fill in and reason, suggests sampling settings, and has more context than it was trained on."""
    folder = tmp_path_factory.mktemp("coder")
    model = stand_in(folder / "plain.gguf")
    keys = {
        f"general.sampling.{key}": one
        for key, one in {"temp": 1.7, "top_k": 9, "penalty_repeat": 1.3}.items()
    }
    keys |= {
        "llama.context_length": 2560,
        "tokenizer.ggml.fim_rep_token_id": 3,
        "tokenizer.ggml.fim_sep_token_id": 4,
    }
    tokens, types = (keys_of(model)[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    tokens[5:7], types[5:7] = (
        ["<think>", "</think>"],
        [int(TokenType.USER_DEFINED)] * 2,
    )  # which it never writes
    keys |= {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    keys["tokenizer.chat_template"] = (llama_cpp.source() / "models/templates/Qwen3.5-4B.jinja").read_text()
    muted = [planned(name, 0 * values) for name, values in values_of(model).items() if "attn_output" in name]
    with servers(rewrite(model, folder / "model.gguf", keys=keys, add=muted), context=4096, slots=2) as post:
        yield post


def test_the_file_suggests_sampling_settings(coder):
    body = {"prompt": "def", "n_predict": 24, "seed": 5, "top_k": 30}
    ours, theirs = (reply.json() for reply in coder("/completion", body))
    assert ours["content"] == theirs["content"]
    for name, value in {"temperature": 1.7, "top_k": 30, "repeat_penalty": 1.3, "top_p": 0.95}.items():
        assert (
            ours["generation_settings"][name] == pytest.approx(theirs["generation_settings"][name]) == value
        )


def test_a_request_has_no_more_than_the_trained_context(coder):
    for props, slots, models in zip(*map(coder, ("/props", "/slots", "/v1/models")), strict=True):
        assert props.json()["default_generation_settings"]["n_ctx"] == slots.json()[0]["n_ctx"] == 2560
        assert models.json()["data"][0]["meta"]["n_ctx_train"] == 2560
    for route, body in (
        ("/completion", {"prompt": [300] * 2560}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "{" * 2560}]}),
    ):
        assert [reply.json()["error"]["n_ctx"] for reply in coder(route, body)] == [2560] * 2
    for reply in coder("/completion", {"prompt": [300] * 2557}):
        assert (reply.json()["truncated"], reply.json()["tokens_predicted"]) == (True, 3)


@pytest.mark.parametrize("route", ["/completion", "/v1/completions", "/v1/chat/completions"])
def test_each_choice_has_the_next_seed(coder, route):
    body = {
        "prompt": "def",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 8,
        "n": 2,
        "seed": 5,
    }

    def texts(reply):
        choices = reply if isinstance(reply, list) else reply["choices"]
        return [
            (one["index"], one.get("text") or one.get("content") or one["message"]["reasoning_content"])
            for one in choices
        ]

    ours, theirs = (texts(reply.json()) for reply in coder(route, body))
    assert ours == theirs
    assert ours[0][1] != ours[1][1]


@pytest.mark.parametrize("repeats", [1, 200])  # the second is too much of everything
def test_infill_lays_out_its_prompt(coder, repeats):
    files = [{"filename": "a.py", "text": "import os\n" * repeats}, {"text": "<|fim_suffix|>"}]
    body = {
        "input_prefix": "def flow(head):\n" * repeats,
        "input_suffix": "\nflow(2)" * repeats,
        "prompt": " ret",
    }
    ours, theirs = (
        reply.json() for reply in coder("/infill", body | {"input_extra": files, "n_predict": 16})
    )
    assert ours["prompt"] == theirs["prompt"]


def test_infill_as_editors_ask_for_it(coder):
    body = {
        "input_prefix": "def",
        "input_suffix": "",
        "n_predict": 12,
        "top_k": 5,
        "top_p": 0.99,
        "n_indent": 4,
    }
    body |= {"samplers": ["top_k", "top_p", "infill"], "t_max_predict_ms": 60_000, "return_tokens": True}
    lengths = set()
    for seed, bias in enumerate([[], [], [[2, 33]], [[330, 5], [331, 5]], [[330, 4], [2, 32]]]):
        ours, theirs = (reply.json() for reply in coder("/infill", body | {"seed": seed, "logit_bias": bias}))
        assert (ours["tokens"], ours["stop_type"]) == (theirs["tokens"], theirs["stop_type"])
        lengths.add(len(ours["tokens"]))
    assert len(lengths) > 1


def test_infill_needs_its_tokens(both):
    replies = both("/infill", {"input_prefix": "a", "input_suffix": "b"})
    assert [(one.status_code, one.json()["error"]["type"]) for one in replies] == [
        (501, "not_supported_error")
    ] * 2


@pytest.mark.parametrize("budget", [1, 5])
def test_the_reasoning_is_closed_at_the_same_token(coder, budget):
    """llama-server also counts the prompt's tokens after `<think>`, which are two here."""
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16}
    body |= {"temperature": 0, "presence_penalty": 9}  # older builds draw no random number for a forced token
    ours, theirs = (
        coder("/v1/chat/completions", body | {"thinking_budget_tokens": tokens})[server].json()["choices"][0]
        for server, tokens in enumerate([budget, budget + 2])
    )
    assert ours["message"]["reasoning_content"] == theirs["message"]["reasoning_content"]
    assert ours["message"]["content"].strip() == theirs["message"]["content"].strip() != ""
