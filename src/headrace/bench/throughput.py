"""Times prefill and decode on random tokens, by llama-bench's method and with its field names."""

import math
import platform
import random
import re
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pynvml
import torch
from gguf import LlamaFileType

from headrace.bench.workloads import RUN_LENGTH, Workload, random_runs
from headrace.calibration.probe import this_machine
from headrace.calibration.rates import measure_peak_rates
from headrace.engine.engine import Engine
from headrace.engine.prediction import cost_model_of
from headrace.engine.session import Session
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import find_device
from headrace.offload.budgets import nvml_handle
from headrace.offload.stats import ExpertUses
from headrace.planner.cost_model import CostModel
from headrace.planner.decode import Drafting
from headrace.planner.flops import FlopCounter
from headrace.progress import Progress, silent
from headrace.version import commit


class HardwareBaseline:
    """What a timing is compared with: the roofline, the planner's prediction, and idle GPU memory.

    Create it before the model loads, while the GPU is idle and empty.
    """

    def __init__(self, device: str) -> None:
        self._device = find_device(device)
        self._others = self._gpu_bytes() if self._device.type == "cuda" else 0
        self.rates = measure_peak_rates(self._device)
        self.machine = this_machine(self._device).with_rates(link=self.rates.pcie)

    def memory(self) -> int:
        """The growth in used GPU memory, as the driver counts it; on a CPU, the resident memory."""
        if self._device.type == "cpu":
            return int(psutil.Process().memory_info().rss)
        return self._gpu_bytes() - self._others

    def floor_seconds(self, engine: Engine, workload: Workload, expert_bytes: int) -> float:
        """The roofline: the transfer time or the compute time, whichever is longer."""
        counter, rates = FlopCounter(engine.model, engine.backend), self.rates
        positions = range(workload.depth, workload.context)
        gemm_flops = counter.gemm_flops(len(positions), outputs=bool(workload.prompt) + workload.generated)
        gemm_seconds = gemm_flops / (rates.int8_ops if engine.backend.int8_gemm else rates.flops)
        return max(expert_bytes / rates.pcie, gemm_seconds + counter.mixer_flops(positions) / rates.flops)

    def _gpu_bytes(self) -> int:
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(nvml_handle(self._device)).used)
        except pynvml.NVMLError:  # this fallback does not count the CUDA context
            free, total = torch.cuda.mem_get_info(self._device)
            return total - free


@dataclass(frozen=True)
class BenchConfig:
    repetitions: int = 5
    warm_up: bool = True
    delay: float = 0.0  # seconds of rest before each test
    threads: Sequence[int] = ()  # every test runs with each count; if empty, with the engine's own
    limits: Mapping[str, int] = field(default_factory=dict)  # memory limits, copied into each record


class Run(NamedTuple):
    nanoseconds: int
    expert_bytes: int
    disk_bytes: int
    waited: float  # seconds that the device stalled for experts
    uses: ExpertUses
    drafted: int = 0
    accepted: int = 0


def bench(
    engine: Engine,
    workloads: Sequence[Workload],
    config: BenchConfig,
    baseline: HardwareBaseline,
    progress: Progress = silent,
) -> Iterator[dict[str, Any]]:
    """Yields a record for each test, as it ends."""
    setting, costs = _describe(engine), cost_model_of(engine, baseline.machine)
    rng = random.Random(0)
    for threads in config.threads or [engine.threads]:
        if threads != engine.threads:
            engine.threads = threads
        for workload in workloads:
            time.sleep(config.delay)
            started = datetime.now(UTC)
            runs = _repeat(engine, workload, config, rng, progress)
            summary = _summarize(runs, workload.prompt + workload.generated)
            floor = baseline.floor_seconds(engine, workload, summary["avg_expert_bytes"])
            yield {
                **setting,
                **config.limits,
                "warm_up": config.warm_up,
                "n_threads": threads,
                **workload.counts,
                "test_time": started.strftime("%Y-%m-%dT%H:%M:%SZ"),
                **summary,
                "floor_ns": round(1e9 * floor),
                "predicted_ns": 0
                if engine.runner.is_split
                else round(1e9 * planned_seconds(costs, workload)),
                "link_bytes_per_s": round(baseline.rates.pcie),
                "disk_bytes_per_s": round(costs.machine.rates.get("disk", 0)),
                "flops": round(baseline.rates.flops),
                "peak_bytes": baseline.memory(),  # nothing is freed while a model is loaded
            }


def planned_seconds(costs: CostModel, workload: Workload) -> float:
    """The planner's time for a test. If it drafts, that is the best case."""
    seconds, speculative = 0.0, costs.costs.model.loader.options.speculation.explicit
    drafting = Drafting(costs)
    for request in workload.requests:
        if request.prompt:
            seconds += costs.prefill(request.prompt, request.depth).seconds
        if request.generated:
            depth = request.depth + request.prompt + request.generated // 2
            drafted = drafting.rates(depth, reply=RUN_LENGTH) if speculative else None
            each = 1 / drafted.informed if drafted else costs.step(depth, reply=RUN_LENGTH).seconds
            seconds += request.generated * each
    return seconds


def _summarize(runs: Sequence[Run], tokens: int) -> dict[str, Any]:
    def deviation(values: Sequence[float]) -> float:
        return statistics.stdev(values) if len(values) > 1 else 0.0

    times = [run.nanoseconds for run in runs]
    rates = [1e9 * tokens / nanoseconds for nanoseconds in times]
    moved = [run.expert_bytes for run in runs]
    uses = ExpertUses(*map(sum, zip(*(run.uses for run in runs), strict=True)))
    return {
        "avg_ns": sum(times) // len(runs),
        "stddev_ns": int(deviation(times)),
        "avg_ts": round(statistics.mean(rates), 6),
        "stddev_ts": round(deviation(rates), 6),
        "avg_expert_bytes": sum(moved) // len(runs),
        "avg_disk_bytes": sum(run.disk_bytes for run in runs) // len(runs),
        "avg_waited_ns": round(1e9 * statistics.mean(run.waited for run in runs)),
        "hit_rate": round(uses.hit_rate, 4),
        "cpu_share": round(uses.cpu_share, 4),
        "n_drafted": sum(run.drafted for run in runs),
        "n_accepted": sum(run.accepted for run in runs),
        "samples_ns": times,
        "samples_ts": [round(rate, 6) for rate in rates],
        "samples_expert_bytes": moved,
    }


def _repeat(
    engine: Engine, workload: Workload, config: BenchConfig, rng: random.Random, progress: Progress
) -> list[Run]:
    brief = [replace(request, generated=min(request.generated, 1)) for request in workload.requests[:2]]
    warm_ups = [brief] if config.warm_up else []
    schedule = [*warm_ups, *[workload.requests] * config.repetitions]
    runs: list[Run] = []
    with engine.session() as session:
        for requests in schedule:
            progress(f"Timing {workload.name}", len(runs), len(schedule))
            runs.append(_run(session, requests, rng))
    return runs[len(warm_ups) :]


def _run(session: Session, requests: Sequence[Workload], rng: random.Random) -> Run:
    """Times one run, on new random tokens: repeating the last run's would inflate the expert cache's hits."""
    engine, depth = session.engine, requests[0].depth
    ids = random_runs(rng, engine.vocabulary_size, requests[-1].context)
    if engine.tokenizer.adds_bos and engine.tokenizer.bos is not None:
        ids[0] = engine.tokenizer.bos
    kept = session.rewind(min(depth, len(session.tokens)))
    if kept < depth:
        session.prefill(ids[kept:depth])

    speculative = engine.model.loader.options.speculation.explicit  # random tokens cannot be drafted
    drafted = accepted = 0
    engine.waited()
    moved, before, start = engine.bytes_moved, engine.tiers, time.perf_counter_ns()
    for request in requests:
        prompt_end = request.depth + request.prompt
        if request.prompt:
            session.prefill(ids[request.depth : prompt_end])
        if request.generated and speculative:
            session.prefill([ids[prompt_end]])
            list(session.generate(request.generated, ignore_eos=True, temperature=0))
            session.rewind(request.context)
            drafted, accepted = drafted + session.draft.drafted, accepted + session.draft.accepted
        else:
            for token in ids[prompt_end : request.context]:
                session.prefill([token])
    nanoseconds, after = time.perf_counter_ns() - start, engine.tiers
    read, uses = after.bytes_read - before.bytes_read, after.uses.since(before.uses)
    return Run(nanoseconds, engine.bytes_moved - moved, read, engine.waited(), uses, drafted, accepted)


def _describe(engine: Engine) -> dict[str, Any]:
    tensors, plan, tiers = engine.file.tensors.values(), engine.plan, engine.tiers
    resident = engine.device.type == "cuda" and not plan.offloads
    return {
        "build_commit": commit(),
        "cpu_info": cpu_name(),
        "gpu_info": "" if engine.device.type == "cpu" else engine.device_name,
        "backends": engine.device.type.upper(),
        "model_filename": str(engine.file.path),
        "model_type": f"{engine.file.metadata.text('general.architecture')} {_quantization(engine.file)}",
        "model_size": sum(tensor.nbytes for tensor in tensors),
        "model_n_params": sum(math.prod(tensor.shape) for tensor in tensors),
        "model_expert_bytes": plan.footprint.expert_bytes,
        "n_ctx": engine.context,
        "n_pass": plan.longest_pass,
        "expert_tier": "disk" if tiers.disk_bytes else "vram" if resident else "ram",
        "n_drives": len(tiers.read_by_drive),
        "link_limit": tiers.link_limit or 0,
        "disk_limit": tiers.disk_limit or 0,
        "emulated": tiers.emulated,
    }


def _quantization(file: GgufFile) -> str:
    """The name of the file's quant mix, or else of the type that holds most of its bytes."""
    mixes = {mix.value: mix.name.partition("_")[2] for mix in LlamaFileType}
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type.name] += tensor.nbytes
    return mixes.get(file.metadata.integer("general.file_type", -1)) or sizes.most_common(1)[0][0]


def cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    name = listing.exists() and re.search(r"^model name\s*: (.*)", listing.read_text(), re.MULTILINE)
    return name[1] if name else platform.machine()
