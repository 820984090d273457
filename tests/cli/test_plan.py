import json
import re

import pytest
from support.hub import REPOSITORY, limit_disk, standing_in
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


def test_the_largest_families_leave_dense_weights_in_ram(cli, large):
    def report(gpu, ram="400G", status=0):
        return cli("plan", "glm52", "--gpu", gpu, "--ram", ram, "-p", 4096, "--json", status=status)

    small, big = (json.loads(report(gpu).out) for gpu in ("RTX 4060", "h100"))
    on_gpu, in_ram = (small["bytes"][tier]["other_weights"] for tier in ("card", "ram"))
    assert in_ram > GIB and big["bytes"]["ram"]["other_weights"] == 0
    assert 1 < (on_gpu + in_ram) / big["bytes"]["card"]["other_weights"] < 1.03  # by the buffer
    assert small["prompts"][0]["passes"] == 1
    assert small["decode"][0]["seconds"] > in_ram / small["link_bytes_per_s"]
    assert "dense weights do not fit on the GPU, and RAM has only" in report("RTX 4060", "1G", 1).err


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
    assert (report["estimated"], report["context"]) == (["gpu", "link", "disk"], 131072)
    assert (report["link_bytes_per_s"], report["disk_bytes_per_s"]) == (6e9, 2e9)
    assert (report["bytes"]["card"]["budget"], report["products"]) == (11.5 * GIB, "int8")
    short, long = report["prompts"]
    assert long["marginal_tokens_per_s"] == (65536 - 2048) / (long["seconds"] - short["seconds"])
    assert "These times are estimates" in text
    assert re.search(rf"^ 2,048 +{short['seconds']:.2f} .* disk ", text, re.MULTILINE)
    assert re.search(rf"^65,536 +{long['seconds']:.2f} .* compute ", text, re.MULTILINE)


def test_a_budget_that_is_cut_is_named(cli, large):
    flags = "--vram", "16GiB", "--ram", "64G", "-c", 512
    assert (
        "--vram 16GiB is cut to the 8GiB that this GPU has" in cli("plan", large, "--gpu", "4060", *flags).out
    )
    report = json.loads(cli("plan", large, "--gpu", "4060,vram=16GiB", *flags, "--json").out)
    assert (report["warnings"], report["bytes"]["card"]["budget"]) == ([], 16 * GIB)


def test_decode_is_shown_for_one_reply_and_for_every_slot(cli, large):
    flags = "--gpu", "h100", "--ram", "64G", "-c", 4096, "-np", 4, "-d", 100
    steps = json.loads(cli("plan", large, *flags, "--json").out)["decode"]
    assert [(step["sequences"], step["depth"]) for step in steps] == [
        (1, 100),
        (1, 4096),
        (4, 100),
        (4, 1024),
    ]
    assert 1 < steps[2]["tokens_per_s"] / steps[0]["tokens_per_s"] < 4
    row = rf"^4,096 +1 +{steps[1]['tokens_per_s']:.0f} +- +100% +compute +same"
    assert re.search(row, cli("plan", large, *flags).out, re.MULTILINE)


def test_a_budget_of_nothing_is_shown(cli, large):
    out = cli("plan", large, "--gpu", "h100", "--ram", 0, "-p", 1).out
    assert re.search(r"^RAM .* of 0B: embeddings", out, re.MULTILINE)


def test_the_default_lengths_stop_at_the_context(cli, large):
    report = json.loads(cli("plan", large, "--gpu", "h100", "-c", 9000, "-d", 1000, "--json").out)
    assert [prompt["tokens"] for prompt in report["prompts"]] == [512, 2048, 8000]


def test_a_depth_past_the_default_context_leaves_room_for_a_prompt(cli, large):
    report = json.loads(cli("plan", large, "--gpu", "h100", "-d", 200_000, "--json").out)
    assert ([prompt["tokens"] for prompt in report["prompts"]], report["context"]) == ([512], 200_512)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--gpu voodoo-2", "no data sheet here; choose from rtx-3050"),
        ("--gpu h100 --link usb", "neither a rate like 6GB/s nor one of pcie3"),
        ("--disk fast", "--disk 'fast' is not a rate"),
        ("-p 0", "-p 0 is not a prompt"),
        ("--gpu h100 -c 512 -p 500 -d 13", "a context of 513 tokens, and -c gives 512"),
        ("--gpu rtx-4060 -c 8000000 -np 4", "is too small for this model"),
        ("-ctk q5_0", "'q5_0' is not implemented"),
    ],
)
def test_a_mistake_is_named(cli, large, line, message):
    assert message in cli("plan", large, *line.split(), status=1).err


def test_bench_reports_the_planned_times(cli, tiny_gguf):
    flags = tiny_gguf, "--device", "cpu", "-c", 64, "-p", 40, "-d", 8
    planned = json.loads(cli("plan", *flags, "--json").out)
    prompt, reply = json.loads(cli("bench", *flags, "-n", 1, "-r", 1, "-o", "json").out)
    assert prompt["predicted_ns"] == round(1e9 * planned["prompts"][0]["seconds"])
    assert reply["predicted_ns"] == round(1e9 * planned["decode"][0]["seconds"])


def test_a_draft_model_is_planned(cli, tiny_gguf, heavy_gguf):
    flags = "--gpu", "rtx-3060", "-c", 64, "-p", 8, "-md", tiny_gguf, "--json"
    step, _ = json.loads(cli("plan", heavy_gguf, *flags).out)["decode"]
    assert (
        step["tokens_per_s"]
        <= step["drafted_tokens_per_s"]["blind"]
        <= step["drafted_tokens_per_s"]["informed"]
    )


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny_gguf, heavy_gguf):
    with standing_in(tmp_path, monkeypatch) as hub:
        hub.serve(["README.md", "mmproj-F16.gguf", "m-Q2_K.gguf"])
        hub.files |= {
            "m-Q4_K_M.gguf": tiny_gguf.read_bytes(),
            "big/m-UD-Q8_K_XL.gguf": heavy_gguf.read_bytes(),
        }
        yield hub


ON_A_GPU = "--gpu", "rtx-3060", "-c", 64, "-p", 8


def test_a_repositorys_quants_are_planned_from_their_headers(cli, hub, heavy_gguf, tmp_path):
    flags = (
        "--device",
        "cpu",
        "-c",
        256,
        "--vram",
        "20M",
        "--ram",
        "20M",
        "--disk",
        "1GB/s",
        "-p",
        8,
        "--json",
    )
    report = json.loads(cli("plan", REPOSITORY, *flags).out)
    damaged, small, large = report["quants"]
    assert report["model"] == f"{REPOSITORY}/m-Q4_K_M.gguf"
    assert [quant["quant"] for quant in report["quants"]] == ["Q2_K", "Q4_K_M", "UD-Q8_K_XL"]
    assert "not a GGUF file" in damaged["problem"] and (small["tier"], large["tier"]) == ("ram", "disk")
    assert hub.sent < large["bytes"] / 4 and not (tmp_path / "hub").exists()
    for model in (heavy_gguf, f"{REPOSITORY}:{large['quant']}"):
        alone = json.loads(cli("plan", model, *flags).out)
        assert "quants" not in alone and large["tokens_per_s"] == alone["decode"][0]["tokens_per_s"]
        assert large["prompts"][0].items() <= alone["prompts"][0].items()


def test_quants_are_listed_where_none_is_the_default(cli, hub):
    hub.files["m-IQ4_XS.gguf"] = hub.files.pop("m-Q4_K_M.gguf")
    printed = cli("plan", REPOSITORY, *ON_A_GPU)
    assert "has no Q4_K_M file" in printed.err
    assert re.search(r"^ +IQ4_XS +\S+ +yes +GPU +64 ", printed.out, re.MULTILINE)
    assert re.search(r"^ +Q2_K +11B +no +- .*^Q2_K: ", printed.out, re.MULTILINE | re.DOTALL)


def test_a_quant_does_not_fit_a_small_gpu_or_a_full_drive(cli, hub, monkeypatch):
    del hub.files["m-Q2_K.gguf"]
    error = cli("plan", REPOSITORY, *ON_A_GPU, "--vram", "100M", status=1).err
    assert "no quant can run; the smallest is Q4_K_M, and --vram (100MiB) is too small" in error
    limit_disk(monkeypatch, len(hub.files["m-Q4_K_M.gguf"]))
    small, large = json.loads(cli("plan", REPOSITORY, "--device", "cpu", "-c", 64, "--json").out)["quants"]
    assert small["problem"] is None and "make room" in large["problem"]


def test_a_downloaded_quant_is_planned_without_the_hub(cli, hub):
    cli("pull", REPOSITORY)
    hub.refusal = 503, ""
    printed = cli("plan", REPOSITORY, *ON_A_GPU)
    assert "m-Q4_K_M.gguf (qwen3moe)" in printed.out and "Its other quants are not listed" in printed.err
