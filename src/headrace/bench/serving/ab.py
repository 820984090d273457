"""Times two servers in turn on the same token ids, and reports the result as JSON, Markdown or rows."""

import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import PurePath

from headrace.bench.serving.client import (
    DEFAULT_VOCABULARY,
    PROBE_TOKENS,
    Client,
    Completion,
    Json,
    ServerInfo,
    greedy_probe,
    run_workload,
)
from headrace.bench.serving.gpu_monitor import GpuMonitor
from headrace.bench.serving.intervals import compare
from headrace.bench.serving.target import Target
from headrace.bench.tables import figure, markdown_table
from headrace.bench.workloads import Workload
from headrace.progress import Progress, silent
from headrace.sizes import format_size

PROBED_VISITS = 3  # A, B, and A against itself


@dataclass
class Visit:
    """The measurements from one turn of one server."""

    info: ServerInfo
    runs: dict[Workload, list[list[Completion]]] = field(default_factory=dict)  # the first is the cold one
    traffic: dict[Workload, dict[str, int]] = field(default_factory=dict)  # of an average warm run
    probes: dict[str, Completion] = field(default_factory=dict)
    gpu: str | None = None
    peak_bytes: int = 0  # of GPU memory: its growth for a command, and all that is in use for a URL

    def seconds(self, workload: Workload) -> list[float]:
        return [sum(reply.seconds for reply in run) for run in self.runs[workload]]


def alternate(
    targets: Sequence[Target],
    workloads: Sequence[Workload],
    rounds: int,
    repetitions: int,
    gpu: int,
    progress: Progress = silent,
) -> list[Visit]:
    """Visits A, then B and A again for each round."""
    visits: list[Visit] = []
    for index in range(count := 2 * rounds + 1):
        target, stage = targets[index % 2], f"Visit {index + 1} of {count}, to {'AB'[index % 2]}"
        progress(stage, 0, len(workloads))
        with GpuMonitor(gpu if target.is_local else None, only_memory=True) as monitor:
            others = monitor.now().used_bytes if target.is_command else 0
            with target.running() as client:
                visits.append(visit := Visit(client.identify(), gpu=monitor.name))
                vocabulary = visits[0].info.vocabulary or DEFAULT_VOCABULARY
                for done, workload in enumerate(workloads, 1):
                    _time(client, workload, repetitions, vocabulary, visit)
                    progress(stage, done, len(workloads))
                if index < PROBED_VISITS:
                    visit.probes = _probes(client, workloads, vocabulary)
                visit.peak_bytes = max(0, monitor.take_peak().used_bytes - others)
    return visits


def _time(client: Client, workload: Workload, repetitions: int, vocabulary: int, visit: Visit) -> None:
    def run(index: int) -> list[Completion]:
        return list(run_workload(client, workload, random.Random(f"{workload.name} {index}"), vocabulary))

    cold, before = run(0), client.traffic()
    visit.runs[workload] = [cold, *map(run, range(1, 1 + repetitions))]
    after = client.traffic().items()
    visit.traffic[workload] = {name: (n - before[name]) // repetitions for name, n in after if name in before}


def _probes(client: Client, workloads: Sequence[Workload], vocabulary: int) -> dict[str, Completion]:
    """Completes a sentence, and a prompt of the longest length, which may take other code paths."""
    probes = {"a sentence": greedy_probe(client)}
    if (length := max(workload.requests[0].prompt for workload in workloads) - PROBE_TOKENS) > 0:
        ids = random.Random(0).choices(range(vocabulary), k=length)
        probes[f"{length:,} random ids"] = greedy_probe(client, ids)
    return probes


def summarize(names: Sequence[str], targets: Sequence[Target], visits: Sequence[Visit]) -> Json:
    """Returns what `ab --json` prints."""
    a, b, a_again = visits[:3]
    return {
        "servers": [
            {"name": name, "target": target.description, **asdict(visits[side].info)}
            | {"gpu": visits[side].gpu, "peak_bytes": max(v.peak_bytes for v in visits[side::2]) or None}
            for side, (name, target) in enumerate(zip(names, targets, strict=True))
        ],
        "tests": [_test(workload, visits) for workload in a.runs],
        "answers": [
            {"prompt": name, **_agreement(reply, b.probes[name])}
            | {"a_repeats": reply.text == a_again.probes[name].text}
            for name, reply in a.probes.items()
        ],
    }


def markdown(summary: Json) -> str:
    servers = [
        [
            f"{side}: {s['name']}".removesuffix(f": {side}"),
            s["target"],
            s["build"] + (" (emulated)" if s["emulated"] else ""),
            s["model"],
            format_size(s["peak_bytes"]) if s["peak_bytes"] else "not read",
        ]
        for side, s in zip("AB", summary["servers"], strict=True)
    ]
    tests = [
        [
            test["test"],
            *(_speed(test, test[side]) for side in ("a_seconds", "b_seconds")),
            f"{test['ratio']:.3f} ({test['low']:.3f} to {test['high']:.3f})",
            *(test["verdict"], f"{test['drift'] - 1:+z.1%}"),
            ", ".join(_speed(test, seconds) for seconds in test["cold_seconds"]),
        ]
        for test in summary["tests"]
    ]
    probes = [
        [
            answer["prompt"],
            "same" if answer["same_text"] else f"differs after {answer['shared_characters']} characters",
            f"{answer['shared_top']} of {answer['top']} shared" if answer["top"] else "not reported",
            "same" if answer["a_repeats"] else "differs",
        ]
        for answer in summary["answers"]
    ]
    tables = (
        markdown_table(["Side", "Server", "Build", "Model", "Peak GPU memory"], servers),
        markdown_table(["Test", "A", "B", "B over A (95%)", "Verdict", "A's drift", "Cold: A, B"], tests),
        markdown_table(["Answer to", "Greedy text", "Top first tokens", "A against itself"], probes),
    )
    return "\n\n".join(tables)


def ledger_fields(summary: Json, side: int) -> Iterator[Json]:
    """Yields one side's partial rows: a warm and a cold one for each test that only prefills."""
    server = summary["servers"][side]
    shared = {
        "engine": server["name"],
        "build": server["build"],
        "mode": server["target"],
        "model": PurePath(server["model"]).name.removesuffix(".gguf") or "unknown",
        "gpu": server["gpu"] or "unknown",
        "protocol": "headrace ab: alternating visits, runs of ids, no prompt cache, the client's clock",
        "provenance": "result-json",
        "date": datetime.now(UTC).date().isoformat(),
        "concurrency": 1,
        "emulated": server["emulated"],
    }
    for test in summary["tests"]:
        if test["n_gen"] or test["n_depth"]:
            continue
        warm, traffic = test["b_seconds" if side else "a_seconds"], test["traffic"][side]
        io = {"io": {"read_gbps": traffic["disk_bytes"] / 1e9 / warm}} if traffic.get("disk_bytes") else {}
        yield shared | _timing(test["n_prompt"], warm, cold=False) | traffic | io
        yield shared | _timing(test["n_prompt"], test["cold_seconds"][side], cold=True)


def _timing(tokens: int, seconds: float, cold: bool) -> Json:
    return {"prompt_tokens": tokens, "prefill_tok_s": tokens / seconds, "ttft_s": seconds, "cold": cold}


def _test(workload: Workload, visits: Sequence[Visit]) -> Json:
    warm = [visit.seconds(workload)[1:] for visit in visits]
    ratio = compare(warm)
    return {
        "test": workload.name,
        **workload.counts,
        **asdict(ratio),
        "verdict": ratio.verdict,
        "warm_seconds": warm,
        "cold_seconds": [visit.seconds(workload)[0] for visit in visits[:2]],
        "traffic": [visit.traffic[workload] for visit in visits[:2]],
        "tokens_reused": [sum(r.cached for r in visit.runs[workload][-1]) for visit in visits[:2]],
    }


def _agreement(a: Completion, b: Completion) -> Json:
    return {
        "same_text": a.text == b.text,
        "shared_characters": len(os.path.commonprefix([a.text, b.text])),  # noqa: RUF071
        "top": min(len(set(a.top_tokens)), len(set(b.top_tokens))),
        "shared_top": len(set(a.top_tokens) & set(b.top_tokens)),
    }


def _speed(test: Json, seconds: float) -> str:
    """Formats a rate, or for the agent workload the total time, which is what its user waits for."""
    tokens = test["n_prompt"] + test["n_gen"]
    return f"{figure(seconds)} s" if test["n_turns"] else f"{figure(tokens / seconds)} t/s"
