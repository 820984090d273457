import csv
import json
import re

import numpy as np
import pytest
from support import llama_cpp

from headrace.engine.session import Session

TESTS = ["-p", "4-8*2", "-n", "2", "-pg", "3,2", "-d", "0,5", "-r", "3", "-t", "1"]
OUR_OWN = {"n_ctx", "avg_expert_bytes", "samples_expert_bytes", "avg_waited_ns", "peak_bytes"}
OUR_OWN |= {"hit_rate", "cpu_share"}
OUR_OWN |= {"predicted_ns"}
OUR_OWN |= {"floor_ns", "link_bytes_per_s", "flops", "n_turns", "n_pass", "warm_up", "model_expert_bytes"}
OUR_OWN |= {"expert_tier", "vram_limit", "ram_limit", "link_limit", "disk_limit", "emulated"}
OUR_OWN |= {"n_drives", "avg_disk_bytes", "disk_bytes_per_s", "n_drafted", "n_accepted"}


@pytest.fixture
def both(cli, tiny_gguf):
    """Our output and llama-bench's, for the same command line."""

    def run(format):
        flags = ["-m", tiny_gguf, *TESTS, "-o", format]
        return cli("bench", *flags, "--device", "cpu").out, llama_cpp.run(
            llama_cpp.tool("llama-bench"), *flags
        )

    return run


@pytest.mark.parametrize("format", ["json", "jsonl"])
def test_records_have_llama_benchs_fields_and_arithmetic(both, format):
    ours, theirs = (
        json.loads(text) if format == "json" else [json.loads(line) for line in text.splitlines()]
        for text in both(format)
    )
    for record, expected in zip(ours, theirs, strict=True):
        assert record.keys() - expected.keys() == OUR_OWN
        assert all(type(record[name]) is type(expected[name]) for name in record.keys() - OUR_OWN)
        same = ["model_filename", "model_size", "model_n_params", "n_threads", "n_prompt", "n_gen", "n_depth"]
        assert [record[name] for name in same] == [expected[name] for name in same]
        assert (record["model_type"], record["backends"], record["n_ctx"]) == ("qwen3moe F32", "CPU", 13)
    for record in ours + theirs:
        times = np.array(record["samples_ns"])
        rates = 1e9 * (record["n_prompt"] + record["n_gen"]) / times
        assert len(times) == 3
        assert record["avg_ns"] == pytest.approx(times.mean(), abs=1)
        assert record["avg_ts"] == pytest.approx(rates.mean(), abs=1e-5)
        assert record["stddev_ts"] == pytest.approx(rates.std(ddof=1), abs=1e-3)


def test_csv_has_llama_benchs_columns(both):
    ours, theirs = (list(csv.DictReader(text.splitlines())) for text in both("csv"))
    assert ours[0].keys() - theirs[0].keys() == OUR_OWN - {"samples_expert_bytes"}
    for name in ("model_size", "n_prompt", "n_gen", "n_depth"):
        assert [row[name] for row in ours] == [row[name] for row in theirs]


def test_markdown_has_llama_benchs_cells(both):
    ours, theirs = ([line.split("|") for line in text.splitlines() if "|" in line] for text in both("md"))
    for row, expected in zip(ours, theirs, strict=True):
        assert (row[2:4], row[-3], len(row[-2])) == (expected[2:4], expected[-3], len(expected[-2]))
    assert all(re.fullmatch(r" +\d+\.\d\d ± \d+\.\d\d ", row[-2]) for row in ours[2:])


@pytest.mark.parametrize("warm_up", [True, False])
def test_each_run_starts_at_the_depth_and_counts_only_its_own_bytes(cli, tiny_gguf, monkeypatch, warm_up):
    calls, prefill = [], Session.prefill

    def recording(session, ids):
        before, held = session.engine.bytes_moved, len(session.tokens)
        logits = prefill(session, ids)
        calls.append((held, len(ids), session.engine.bytes_moved - before))
        return logits

    monkeypatch.setattr(Session, "prefill", recording)
    flags = [
        "-p",
        0,
        "-n",
        0,
        "-pg",
        "6,2",
        "-d",
        5,
        "-r",
        2,
        "-o",
        "jsonl",
        *["--no-warmup"] * (not warm_up),
    ]
    record = json.loads(cli("bench", tiny_gguf, "--device", "cpu", *flags).out)
    run = [(5, 6), (11, 1), (12, 1)]
    assert [call[:2] for call in calls] == [(0, 5), *run[:2] * warm_up, *run, *run]
    moved = [call[2] for call in calls]
    assert record["samples_expert_bytes"] == [sum(moved[-6:-3]), sum(moved[-3:])]
