import json
import re

import pytest
from support.paper import header_of

import headrace
from headrace.sizes import GIB


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr("headrace.models.resolver.resolve_header", header_of)
    return "qwen35moe-35b"


def test_the_plan_is_the_engines(cli, heavy_gguf):
    flags = "--device", "cpu", "-c", 256, "--vram", "20M"
    report = json.loads(cli("plan", heavy_gguf, *flags, "--json").out)
    with headrace.load(heavy_gguf, device="cpu", context=256, vram="20M") as engine:
        plan, tiers, gpu = engine.plan, engine.tiers, report["bytes"]["card"]
    assert (gpu.pop("budget"), sum(gpu.values())) == (20 << 20, plan.arena_bytes)
    assert (report["longest_pass"], report["estimated"]) == (plan.longest_pass, [])
    experts = [report["bytes"][tier]["experts"] for tier in ("card", "ram", "disk")]
    assert experts == [tiers.card_bytes, tiers.ram_bytes, tiers.disk_bytes]


def test_the_plan_says_how_experts_are_pinned_and_why(cli, large):
    def pinning(*flags):
        report = json.loads(cli("plan", large, "--gpu", "RTX 3060", "--ram", "64G", *flags, "--json").out)
        return report["bytes"]["ram"]["experts"], report["pinning"]

    held, default = pinning()
    assert (default["in_file"], default["copied"], default["unpinned"]) == (held, 0, 0)
    assert "pinned in a copy, because of --pin copy" in pinning("--pin", "copy")[1]["summary"]
    _, limited = pinning("--pin-limit", "1GiB")
    assert 0 < limited["in_file"] == held - limited["unpinned"] < GIB
    assert limited["why_unpinned"] == "--pin-limit is 1GiB"


def test_another_machine_is_labeled_an_estimate(cli, large):
    flags = "--gpu", "RTX 3060", "--link", "thunderbolt", "--disk", "2GB/s", "--ram", "4G", "-p", "65536,2048"
    report, text = json.loads(cli("plan", large, *flags, "--json").out), cli("plan", large, *flags).out
    assert (report["estimated"], report["context"]) == (["gpu", "link", "disk"], 65536)
    assert (report["link_bytes_per_s"], report["disk_bytes_per_s"]) == (6e9, 2e9)
    assert (report["bytes"]["card"]["budget"], report["products"]) == (11.5 * GIB, "int8")
    short, long = report["prompts"]
    assert long["marginal_tokens_per_s"] == (65536 - 2048) / (long["seconds"] - short["seconds"])
    assert "These times are estimates" in text
    assert re.search(rf"^ 2,048 +{short['seconds']:.2f} .* disk ", text, re.MULTILINE)
    assert re.search(rf"^65,536 +{long['seconds']:.2f} .* compute ", text, re.MULTILINE)


def test_a_budget_of_nothing_is_shown(cli, large):
    out = cli("plan", large, "--gpu", "h100", "--ram", 0, "-p", 1).out
    assert re.search(r"^RAM .* of 0B: embeddings", out, re.MULTILINE)


def test_the_default_lengths_stop_at_the_context(cli, large):
    report = json.loads(cli("plan", large, "--gpu", "h100", "-c", 9000, "-d", 1000, "--json").out)
    assert [prompt["tokens"] for prompt in report["prompts"]] == [512, 2048, 8000]


def test_a_depth_past_the_default_context_leaves_room_for_a_prompt(cli, large):
    report = json.loads(cli("plan", large, "--gpu", "h100", "-d", 100_000, "--json").out)
    assert ([prompt["tokens"] for prompt in report["prompts"]], report["context"]) == ([512], 100_512)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--gpu voodoo-2", "no data sheet here; choose from rtx-3060"),
        ("--gpu h100 --link usb", "neither a rate like 6GB/s nor one of pcie3"),
        ("--disk fast", "--disk 'fast' is not a rate"),
        ("-p 0", "-p 0 is not a prompt"),
        ("--gpu h100 -c 512 -p 500 -d 13", "a context of 513 tokens, and -c gives 512"),
        ("--gpu rtx-4060 -c 262144 -np 4", "is too small for this model"),
        ("-ctk q4_0", "'q4_0' is not implemented"),
    ],
)
def test_a_mistake_is_named(cli, large, line, message):
    assert message in cli("plan", large, *line.split(), status=1).err


def test_bench_reports_the_planned_time_of_a_prompt(cli, tiny_gguf):
    flags = tiny_gguf, "--device", "cpu", "-c", 64, "-p", 40, "-d", 8
    (planned,) = json.loads(cli("plan", *flags, "--json").out)["prompts"]
    prompt, reply = json.loads(cli("bench", *flags, "-n", 1, "-r", 1, "-o", "json").out)
    assert (prompt["predicted_ns"], reply["predicted_ns"]) == (round(1e9 * planned["seconds"]), 0)
