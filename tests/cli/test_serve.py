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
        newer = {name for name in totals if name.startswith("llamacpp:spec_decode_")}  # than CI's build
        assert {name for name in totals if name.startswith("llamacpp:")} - newer <= counts(theirs).keys()
        assert totals["llamacpp:prompt_tokens_total"] == 31
        assert totals["headrace:cached_tokens_total"] == 30
        assert totals["llamacpp:tokens_predicted_total"] == 3

        process.terminate()
        assert process.wait(PATIENCE) == 0
        assert "Traceback" not in process.stderr.read()
    with serving(tiny_gguf, context=256, folder=tmp_path / "new") as async_engine:
        assert Client(async_engine, [*REQUEST["prompt"], 70, 71], max_tokens=0).wait()[-1].cached == 31


def test_a_closed_terminal_saves_the_cache(tiny_gguf, tmp_path):
    with started(tiny_gguf, "--device", "cpu", "-c", 256, "--cache-dir", tmp_path) as (process, client):
        process.stderr.close()
        client.post("/completion", json=REQUEST).raise_for_status()
        client.post("/completion", json=REQUEST | {"prompt": [40, 7, 7, 7]}).raise_for_status()  # logs a miss
        process.send_signal(signal.SIGHUP)
        process.wait(PATIENCE)
    assert len(list(tmp_path.glob("*.conversation"))) == 2


@pytest.mark.parametrize(("size", "nbytes"), [("512", 512 << 20), ("2GiB", 2 << 30), ("-1", math.inf)])
def test_a_cache_size_reads_as_in_llama_server(size, nbytes):
    assert _cache_size("--cache-ram", size) == nbytes
