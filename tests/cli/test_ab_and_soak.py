"""`headrace ab` and `headrace soak`."""

import json
import os
import re
import shlex
import sys
from contextlib import ExitStack
from itertools import count, groupby
from types import SimpleNamespace

import psutil
import pynvml
import pytest
from server.scripted import running
from support import llama_cpp
from support.ledgers import load
from support.simulated_server import VOCABULARY, Machine, Simulated, serving

import headrace
from headrace.bench.serving import client, soak
from headrace.bench.serving.client import PROBE
from headrace.bench.serving.target import Target
from headrace.engine.async_engine import AsyncEngine
from headrace.server.app import listening

GIB = 2**30
SOAK = ["--duration", 20, "--interval", 4, "-p", 800, "-n", 11]


@pytest.fixture
def start(monkeypatch):
    """Serves simulated servers, and puts the commands on their machine's clock."""
    with ExitStack() as stack:

        def urls(*servers):
            monkeypatch.setattr(client, "perf_counter", lambda: servers[0].machine.now)
            monkeypatch.setattr(soak, "monotonic", lambda: servers[0].machine.now)
            return [stack.enter_context(serving(server)) for server in servers]

        yield urls


@pytest.fixture
def gpu(monkeypatch):
    """NVML, for a GPU that hides its count of replays."""

    def hidden(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    state = SimpleNamespace(
        processes=[], used=GIB, celsius=50, reasons=pynvml.nvmlClocksThrottleReasonGpuIdle
    )
    for name, reading in {
        "Init": lambda: None,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetName": lambda _: "Test GPU",
        "DeviceGetMemoryInfo": lambda _: state,
        "DeviceGetComputeRunningProcesses": lambda _: state.processes or hidden(_),
        "DeviceGetTemperature": lambda *_: state.celsius,
        "DeviceGetCurrentClocksThrottleReasons": lambda _: state.reasons,
        "DeviceGetCurrPcieLinkGeneration": lambda _: 4,
        "DeviceGetCurrPcieLinkWidth": lambda _: 8,
        "DeviceGetPcieReplayCounter": hidden,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", reading)
    return state


def after(server, requests, change):
    answer = server.answer

    def changing(path, body):
        return (len(server.machine.requests) >= requests and change()) or answer(path, body)

    server.answer = changing


def test_a_against_a_finds_nothing_on_a_noisy_machine_that_drifts(cli, start):
    (url,) = start(Simulated(Machine(noise=0.02, drift=0.003)))
    flags = ["-p", "100,400", "-n", 8, "-d", "0,50", "--fail-slower", 0, "--fail-changed", "--json"]
    tests = json.loads(cli("ab", url, url, *flags).out)["tests"]
    assert [test["verdict"] for test in tests] == ["within noise"] * 6
    assert all(test["drift"] < 0.75 for test in tests)


@pytest.mark.parametrize("api", ["native", "openai"])
def test_a_planted_slowdown_is_found_under_a_larger_drift(cli, start, api):
    machine = Machine(noise=0.01, drift=0.005)
    urls = start(Simulated(machine), Simulated(machine, 1 / 0.9, api))
    result = cli("ab", *urls, "-p", 500, "-n", 8, "--fail-slower", 5, "--json", status=1)
    for test in json.loads(result.out)["tests"]:
        assert test["verdict"] == "B is slower" and test["low"] < 0.9 < test["high"] and test["drift"] < 0.9
    assert re.search(r"pp500 is \d+\.\d% slower; tg8", result.err)
    cli("ab", *urls, "-p", 500, "-n", 0, "--fail-slower", 15)


def test_visits_alternate_on_the_same_ids_and_cold_runs_stand_apart(cli, start, gpu, tmp_path):
    machine = Machine()
    a, b = Simulated(machine), Simulated(machine, 0.5, "openai", text="waves")
    ledger = ["--ledger", tmp_path / "l.jsonl", "--names", "old,new"]
    ledger += ["--set", "B:store=vram-only", "--set", "store=ram-all"]
    result = cli("ab", *start(a, b), "-p", 500, "-n", 0, "--fail-changed", *ledger, status=1)

    visits = [
        (side, [body for _, body in calls]) for side, calls in groupby(machine.requests, lambda r: r[0])
    ]
    assert [side for side, _ in visits] == [a, b, a, b, a]
    prompts = [[body["prompt"] for body in bodies[:4]] for _, bodies in visits]
    assert all(each == prompts[0] for each in prompts) and len(set(map(tuple, prompts[0]))) == 4
    assert 0.9 * VOCABULARY < max(map(max, prompts[0])) < VOCABULARY
    assert not any(body["cache_prompt"] for _, body in machine.requests)

    assert "| build 1.0 | mill.gguf | 1GiB |" in result.out
    assert "| pp500 | 1,000 t/s | 2,000 t/s | 2.000 (1.998 to 2.002) | B is faster | +0.0% |" in result.out
    assert "| 90.9 t/s, 95.2 t/s |" in result.out
    assert "| a sentence | differs after 2 characters | 3 of 5 shared | same |" in result.out
    assert "the greedy text differs" in result.err
    rows = load((tmp_path / "l.jsonl").read_text())
    assert [row["offload"] for row in rows] == [True, True, False, False]
    assert [row.get("bytes_moved") for row in rows] == [10**9, None, None, None]
    assert rows[0]["io"]["read_gbps"] == pytest.approx(1)
    assert [(row["engine"], row["cold"], round(row["ttft_s"], 6), row["gpu"]) for row in rows] == [
        (engine, cold, seconds + 5 * cold, "Test GPU")
        for engine, seconds in (("old", 0.5), ("new", 0.25))
        for cold in (False, True)
    ]


def test_the_agent_is_timed_as_a_whole_with_the_cache_on(cli, start):
    machine = Machine()
    urls = start(Simulated(machine), Simulated(machine, api="openai"))
    flags = ["-p", 0, "-n", 0, "--agent", "--agent-sizes", "1000,50,11", "-r", 1, "--json"]
    (test,) = json.loads(cli("ab", *urls, *flags).out)["tests"]
    # A turn also prefills the last token of the reply before it, or all of one whose ids were not given.
    assert test["a_seconds"] == pytest.approx(1 + 20 * 0.051 + 21 * 0.1)
    assert test["b_seconds"] == pytest.approx(1 + 20 * 0.061 + 21 * 0.1)
    assert (test["n_prompt"], test["n_gen"], test["n_turns"]) == (2000, 231, 20)


@pytest.mark.parametrize("api", ["native", "openai"])
@pytest.mark.parametrize(
    ("behavior", "message"),
    [({"max_generated": 3}, "generated 3 tokens of 8"), ({"always_caches": True}, "reused 99")],
)
def test_a_server_that_skips_work_is_refused(cli, start, api, behavior, message):
    server = Simulated(Machine(), api=api)
    vars(server).update(behavior)
    complete = server._complete
    server._complete = lambda body: complete(body) and complete(body)  # as if it had seen every prompt before
    (url,) = start(server)
    assert message in cli("ab", url, url, "-p", 100, "-n", 8, status=1).err


def test_headrace_and_a_started_llama_server_agree(cli, tiny_gguf):
    command = shlex.join(map(str, [llama_cpp.tool("llama-server"), "-m", tiny_gguf, "-c", 256, "-t", 1]))
    async_engine, children = AsyncEngine(), psutil.Process().children()
    with (
        listening(async_engine, "127.0.0.1", 0) as url,
        running(
            async_engine, lambda: headrace.load(tiny_gguf, device="cpu", context=256, link_limit="9GB/s")
        ),
    ):
        flags = ["-p", 8, "-n", 2, "-d", 6, "-r", 1, "--api-key", "sluice", "--json"]
        out = cli("ab", url, f"{command} --api-key sluice", *flags).out
    summary = json.loads(out)
    assert [server["build"][:1] for server in summary["servers"]] == ["h", "b"]
    assert [server["emulated"] for server in summary["servers"]] == [True, None]
    assert summary["tests"][0]["tokens_reused"][0] == 6
    assert summary["tests"][0]["traffic"] == [{"bytes_moved": 0, "disk_bytes": 0}, {}]
    (answer,) = summary["answers"]
    assert answer["shared_characters"] > 4 and answer["a_repeats"]  # later, rounding may swap a near tie
    assert "sluice" not in out and psutil.Process().children() == children


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["localhost:8080"], "'localhost:8080' is neither a program nor a URL"),
        (["'open"], "No closing quotation"),
        (["http://127.0.0.1:port"], "is not a URL"),
        ([f'{sys.executable} -c \'exit("no " + "model")\''], "(?s)status 1 before it was ready.*no model"),
        (["true", "--names", "one"], "not two different names"),
        (["true", "--agent", "--agent-sizes", "5,0,1"], "not three counts"),
        (["true", "--set", "store=ram-all"], "--set needs --ledger"),
        (["true", "--ledger", "l.jsonl"], "must say where the weights are"),
        (["true", "--ledger", "l.jsonl", "--set", "id=mine"], "every row the same"),
        (["true", "--ledger", "l.jsonl", "--set", "store=tape"], "--set store is 'tape'"),
    ],
)
def test_mistakes(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    assert re.search(message, cli("ab", words[0], *words, status=1).err)


def test_no_secret_of_a_command_is_printed_or_kept():
    command = "env HF_TOKEN={} serve --decode-key {} --slot-token={} -hft {} --handoff-min-tokens 9"
    assert Target(command.format("a", "'b c'", "d", "e")).description == command.format(*["..."] * 4)


def test_a_tilde_in_a_command_is_the_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "serve").write_text('#!/bin/sh\necho "cannot load $1"')
    (tmp_path / "serve").chmod(0o700)
    assert f"cannot load {tmp_path}/mill.gguf" in cli("soak", "~/serve ~/mill.gguf", status=1).err


def test_a_server_that_a_script_started_is_given_time_to_end(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server = "trap 'sleep 0.1; touch ended' TERM; sleep 9 & sleep 0.02; touch ready; wait"
    (tmp_path / "script").write_text(f"({server}) &\nuntil [ -e ready ]; do sleep 0.01; done")
    cli("soak", "sh script", status=1)
    assert (tmp_path / "ended").exists()


def test_a_steady_server_passes_a_soak(cli, start):
    machine = Machine()
    result = cli("soak", *start(Simulated(machine)), *SOAK, "-np", 3, "--pid", os.getpid(), "--json")
    intervals = load(result.out)
    assert 20 <= intervals[-1]["ended_s"] < 24 and not any(interval["errors"] for interval in intervals)
    abandoned = sum(interval["mishaps"] for interval in intervals) // 2
    assert abandoned == sum("stream" in body for _, body in machine.requests) > 0
    assert (
        sum(interval["requests"] for interval in intervals)
        == len(machine.requests) - abandoned - len(intervals) - 1
    )
    assert [interval["probe_s"] for interval in intervals] == pytest.approx(
        [len(PROBE) / 1000 + 0.31] * len(intervals)
    )
    assert 2**20 < intervals[-1]["private_bytes"] < psutil.Process().memory_info().rss


def test_a_soak_shows_a_gpu_that_throttles_and_memory_that_grows(cli, start, gpu, monkeypatch):
    server, sizes = Simulated(Machine()), count(GIB, GIB)

    def overheat():
        server.slowness, gpu.celsius, gpu.used = 5, 88, 3 * GIB
        gpu.reasons = pynvml.nvmlClocksThrottleReasonSwThermalSlowdown

    after(server, 50, overheat)
    monkeypatch.setattr(soak, "private_bytes", lambda _: next(sizes))
    result = cli("soak", *start(server), *SOAK, "--duration", 40, "-np", 1, "--pid", os.getpid())
    first, *_, last = lines = result.out.splitlines()[2:]
    assert first.endswith("| 1,024 | 1,024 | 50 |  | PCIe 4 x8 | 0 |") and "| 3,072 | 88 | heat |" in last
    assert float(re.search(r"against first: (.*)%", result.err)[1]) < -50
    assert (
        f"RAM grew by {1024 * (len(lines) - 2):,} MiB.\nGPU memory (the whole GPU's) grew by 2,048 MiB."
        in result.err
    )


@pytest.mark.parametrize(
    ("listed", "own", "counted"),
    [([os.getpid(), 1], 3, 5), ([1], 3, 3), ([], 3, 3), ([], 0, GIB)],
    ids=["listed", "under another id", "hidden", "hidden, and not Headrace"],
)
def test_a_soak_counts_the_servers_own_gpu_memory(cli, start, gpu, listed, own, counted):
    server = Simulated(Machine())
    server.device_bytes, gpu.processes = own, [SimpleNamespace(pid=pid, usedGpuMemory=5) for pid in listed]
    result = cli("soak", *start(server), "--duration", 1, "--pid", os.getpid(), "--json")
    assert [interval["gpu_bytes"] for interval in load(result.out)] == [counted]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda server: setattr(server, "text", "wine"), "the greedy answer changed from 'water' to 'wine'"),
        (lambda server: setattr(server, "arguments", '{"city": "Os'), "the tool probe got no valid call"),
        (lambda server: setattr(server, "refusal", 200), "was not refused"),
        (lambda server: (500, {"error": {"message": "out of memory"}}), "answered 500: out of memory"),
    ],
)
def test_a_soak_fails_on_a_server_that_goes_wrong(cli, start, change, message):
    server = Simulated(Machine())
    after(server, 30, lambda: change(server))
    result = cli("soak", *start(server), *SOAK, "-np", 1, "--json", status=1)
    assert message in result.err and not load(result.out)[0]["errors"]
