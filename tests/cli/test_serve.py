"""`headrace serve` as a supervisor runs it: a process, its status routes, and SIGTERM."""

import math
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from server.scripted import PATIENCE, wait_until
from support import llama_cpp
from support.gguf_edit import rewrite
from support.serving import Client, serving

from headrace.cli.serve import _cache_size

REQUEST = {"prompt": list(range(40, 70)), "n_predict": 0}


@contextmanager
def started(*words, patience=PATIENCE):
    command = [sys.executable, "-m", "headrace", "serve", *map(str, words), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if "Listening" in line).split()[-1]
            with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
                wait_until(lambda: client.get("/health").status_code == 200, patience)
                yield process, client
        finally:
            process.kill()


def counts(client):
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_status_is_llama_servers_and_sigterm_saves_the_cache(tiny_gguf, tmp_path):
    flags = "--device", "cpu", "-c", 256, "-np", 1, "--api-key", "one, two", "--cache-dir", tmp_path / "new"
    with (
        started(tiny_gguf, *flags, "--spec-type", "none") as (process, ours),
        llama_cpp.server(tiny_gguf, "-c", 256, "-np", 1, "-t", 1, "--metrics") as url,
        httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as theirs,
    ):
        assert ours.get("/props").status_code == 401
        ours.headers["X-Api-Key"] = "two"

        props, expected = (client.get("/props").json() for client in (ours, theirs))
        for name in ("total_slots", "model_path", "model_alias", "bos_token", "eos_token"):
            assert props[name] == expected[name]
        assert props["default_generation_settings"]["n_ctx"] == 256
        (slot,), (expected,) = (client.get("/slots").json() for client in (ours, theirs))
        assert slot.items() <= expected.items()

        ours.post("/completion", json=REQUEST).raise_for_status()
        ours.post(
            "/completion", json={"prompt": [*REQUEST["prompt"], 70], "n_predict": 3, "ignore_eos": True}
        )
        totals = counts(ours)
        newer = {
            name for name in totals if "spec_decode_" in name or "tokens_cached" in name
        }  # than CI's build
        assert {name for name in totals if name.startswith("llamacpp:")} - newer <= counts(theirs).keys()
        assert totals["llamacpp:prompt_tokens_total"] == 31
        assert totals["headrace:cached_tokens_total"] == totals["llamacpp:prompt_tokens_cached_total"] == 30
        assert (totals["llamacpp:n_decode_total"], totals["llamacpp:n_busy_slots_per_decode"]) == (4, 1)
        assert "llamacpp:n_tokens_max 34\n" in ours.get("/metrics").text
        assert totals["llamacpp:tokens_predicted_total"] == 3

        process.terminate()
        assert process.wait(PATIENCE) == 0
        assert "Traceback" not in process.stderr.read()
    with serving(tiny_gguf, context=256, folder=tmp_path / "new") as async_engine:
        assert Client(async_engine, [*REQUEST["prompt"], 70, 71], max_tokens=0).wait()[-1].cached == 31


def test_a_request_comes_before_the_flags_and_those_before_the_file(tiny_gguf, tmp_path):
    suggested = {
        f"general.sampling.{key}": one for key, one in {"temp": 0.25, "top_k": 7, "top_p": 0.5}.items()
    }
    model, template = rewrite(tiny_gguf, tmp_path / "model.gguf", suggested), tmp_path / "template.jinja"
    source = "{{ river }} {{ enable_thinking }}\r\n{% for one in messages %}{{ one.content }}{% endfor %}\r\n"
    template.write_bytes(source.encode("utf-8-sig"))
    flags = "--top-k", 8, "--top-p", 0.75, "--seed", 3, "-n", 2, "--reasoning-budget", 9, "-a", "mill,zeal"
    flags += "--no-ui", "--no-metrics", "--slots", "--verbose", "-ngl", 99, "-fa", "--jinja"
    flags += "-l", "70+999", "-r", "\\n"
    flags += "--chat-template-file", template, "--chat-template-kwargs", '{"river": "Aire"}', "-rea", "off"
    with started(model, "--device", "cpu", "-c", 256, *flags) as (_, client):
        reply = client.post("/completion", json={"prompt": "a", "top_p": 1, "ignore_eos": True}).json()
        expected = {"temperature": 0.25, "top_k": 8, "min_p": 0.05, "seed": 3, "reasoning_budget_tokens": 9}
        assert reply["generation_settings"].items() >= (expected | {"top_p": 1}).items()
        assert (reply["model"], reply["tokens_predicted"]) == ("mill", 2)
        assert reply["generation_settings"]["stop"] == ["\n"]
        assert client.post("/completion", json={"prompt": "a", "return_tokens": True}).json()["tokens"] == [
            70,
            70,
        ]
        params = client.get("/props").json()["default_generation_settings"]["params"]
        assert params.items() >= (expected | {"top_p": 0.75}).items()
        assert client.get("/v1/models/zeal").json()["id"] == "mill"

        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        assert client.post("/apply-template", json=chat).json()["prompt"] == "Aire False\nHi"
        chat |= {"chat_template_kwargs": {"river": "Don"}, "reasoning_effort": "high"}
        assert client.post("/apply-template", json=chat).json()["prompt"] == "Don True\nHi"
        assert client.post("/v1/chat/completions", json=chat).json()["__verbose"]["prompt"] == "Don True\nHi"
        assert [client.get(path).status_code for path in ("/", "/metrics", "/slots")] == [404, 501, 200]


def test_a_closed_terminal_saves_the_cache(tiny_gguf, tmp_path):
    with started(tiny_gguf, "--device", "cpu", "-c", 256, "--cache-dir", tmp_path) as (process, client):
        process.stderr.close()
        client.post("/completion", json=REQUEST).raise_for_status()
        client.post("/completion", json=REQUEST | {"prompt": [40, 7, 7, 7]}).raise_for_status()
        process.send_signal(signal.SIGHUP)
        process.wait(PATIENCE)
    assert len(list(tmp_path.glob("*.conversation"))) == 2


@pytest.mark.parametrize(("size", "nbytes"), [("512", 512 << 20), ("2GiB", 2 << 30), ("-1", math.inf)])
def test_a_cache_size_reads_as_in_llama_server(size, nbytes):
    assert _cache_size("--cache-ram", size) == nbytes
