"""A soak test: keeps a server's slots busy, and after each interval checks that its answers are unchanged."""

import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from statistics import median
from threading import Event
from time import monotonic

from headrace.bench.serving.client import DEFAULT_VOCABULARY, Client, find, greedy_probe, parsed, run_workload
from headrace.bench.serving.gpu_monitor import GpuMonitor, GpuSample
from headrace.bench.serving.target import private_bytes, process_tree
from headrace.bench.tables import figure, markdown_row, markdown_table, one_line
from headrace.bench.workloads import Workload, agent
from headrace.errors import HeadraceError
from headrace.sizes import MIB

TURNS = 3  # after a conversation's first prompt
SPREAD = 16  # the longest first prompt over the shortest

_BAD_PROMPTS = ([2**31 - 1], {"not": "a prompt"}, 0.5)

_CITIES = ["Oslo", "Lima"]
_ARGUMENTS = {"type": "object", "properties": {"city": {"enum": _CITIES}}, "required": ["city"]}
_TOOL = {"name": "get_weather", "parameters": _ARGUMENTS | {"additionalProperties": False}}
_TOOL_PROBE = {
    "messages": [{"role": "user", "content": "What is the weather in Oslo?"}],
    "tools": [{"type": "function", "function": _TOOL | {"description": "Today's weather in a city."}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "chat_template_kwargs": {"enable_thinking": False},
    "temperature": 0,
    "max_tokens": 512,
}


# The keys of `soak --json` are the fields of `Interval` and `GpuSample`, except for these.
_JSON_KEYS = {
    "bad_requests": "mishaps",
    "prefill_per_s": "read_per_s",
    "decode_per_s": "written_per_s",
    "gpu": "card",
}
HEADER = markdown_table(
    (
        *("Time, s", "Requests", "Errors", "Prefill t/s", "Decode t/s", "Probe, s"),
        *("RAM, MiB", "GPU, MiB", "°C", "Throttled by", "PCIe", "Replays"),
    )
)


@dataclass(frozen=True)
class SoakConfig:
    seconds: float
    interval: float  # between probes
    slots: int
    prompt: int  # the longest first prompt
    generated: int  # in each reply
    tools: bool


@dataclass(frozen=True)
class Interval:
    ended_s: float
    requests: int
    bad_requests: int  # further requests, abandoned or invalid on purpose
    prefill_per_s: float
    decode_per_s: float
    probe_s: float | None
    errors: list[str]
    private_bytes: int | None
    gpu_bytes: int
    gpu_counted: str  # whose memory `gpu_bytes` is, and who counted it
    gpu: GpuSample


@dataclass
class _SlotResult:
    """What became of one slot's requests in an interval."""

    completed: list[Workload] = field(default_factory=list)
    bad_requests: int = 0
    errors: list[str] = field(default_factory=list)


def soak(client: Client, config: SoakConfig, monitor: GpuMonitor, pid: int | None) -> Iterator[Interval]:
    """Yields each interval as it ends. The probes run with no other load, which could change rounding."""
    vocabulary, expected = client.identify().vocabulary or DEFAULT_VOCABULARY, greedy_probe(client).text
    if config.tools and (errors := tool_probe_errors(client)):
        raise HeadraceError(f"{errors[0]}; --no-tools skips this probe")
    start, stopped = monotonic(), Event()

    def run_slot(rng: random.Random, deadline: float) -> _SlotResult:
        """Holds one conversation after another, until the deadline or an error."""
        result = _SlotResult()
        try:
            while True:
                first = max(1, round(config.prompt / SPREAD ** rng.random()))
                workload = agent(first, max(1, first // 8), config.generated, TURNS)
                replies = run_workload(client, workload, rng, vocabulary)
                for request, reply in zip(workload.requests, replies, strict=True):
                    result.completed.append(request)
                    abandon_after = reply.seconds * rng.uniform(0.01, 1)
                    if monotonic() >= deadline or stopped.is_set():
                        return result
                prompt = rng.choices(range(vocabulary), k=first)
                client.abandon(prompt, config.generated, abandon_after, stream=rng.random() < 0.5)
                if not client.refuses(bad := rng.choice(_BAD_PROMPTS)):
                    raise HeadraceError(f"the prompt {bad} was not refused")
                result.bad_requests += 2
        except HeadraceError as error:
            result.errors.append(str(error))
            return result

    pool, rngs = ThreadPoolExecutor(config.slots), [random.Random(slot) for slot in range(config.slots)]
    try:
        while (began := monotonic()) < start + config.seconds:
            deadline = min(began + config.interval, start + config.seconds)
            results = list(pool.map(run_slot, rngs, [deadline] * config.slots))
            requests = [request for result in results for request in result.completed]
            seconds, (probe_s, errors) = monotonic() - began, _probe(client, expected, config.tools)
            yield Interval(
                monotonic() - start,
                len(requests),
                sum(result.bad_requests for result in results),
                sum(request.prompt for request in requests) / seconds if requests else 0,
                sum(request.generated for request in requests) / seconds if requests else 0,
                probe_s,
                [error for result in results for error in result.errors] + errors,
                private_bytes(pid) if pid else None,
                *_gpu_memory(client, monitor, pid),
                monitor.take_peak(),
            )
            if not requests:
                return  # the server has gone, or cannot take this load
    finally:
        stopped.set()
        pool.shutdown(wait=False)


def _gpu_memory(client: Client, monitor: GpuMonitor, pid: int | None) -> tuple[int, str]:
    """Returns bytes and their source: the server's own if possible, since others may share the GPU."""
    if pid and (used := monitor.used_by([process.pid for process in process_tree(pid)])):
        return used, "the server's, as the driver counts"
    if used := client.metrics().get("headrace:device_bytes", 0):
        return used, "the server's, as it counts"
    return monitor.now().used_bytes, "the whole GPU's"


def _probe(client: Client, expected: str, tools: bool) -> tuple[float | None, list[str]]:
    """Returns the greedy probe's seconds, and the errors of both probes."""
    errors = tool_probe_errors(client) if tools else []
    try:
        reply = greedy_probe(client)
    except HeadraceError as error:
        return None, [*errors, f"the greedy probe failed: {error}"]
    if reply.text != expected:
        errors.append(f"the greedy answer changed from {expected!r} to {reply.text!r}")
    return reply.seconds, errors


def tool_probe_errors(client: Client) -> list[str]:
    try:
        message = find(client.chat(_TOOL_PROBE), dict, "choices", 0, "message")
    except HeadraceError as error:
        return [f"the tool probe failed: {error}"]
    call = find(message, dict, "tool_calls", 0, "function")
    city = find(parsed(find(call, str, "arguments") or ""), str, "city")
    if find(call, str, "name") == _TOOL["name"] and city in _CITIES:
        return []
    return [f"the tool probe got no valid call: {message!r:.300}"]


def markdown_line(interval: Interval) -> str:
    gpu = interval.gpu
    optional = interval.probe_s, (interval.private_bytes or 0) / MIB, interval.gpu_bytes / MIB
    cells = [f"{interval.ended_s:.0f}", str(interval.requests), str(len(interval.errors))]
    cells += figure(interval.prefill_per_s), figure(interval.decode_per_s)
    cells += (figure(value) if value else "" for value in optional)
    pcie = [f"PCIe {gpu.generation} x{gpu.lanes}", str(gpu.replays)] if gpu.lanes else ["", ""]
    return markdown_row([*cells, str(gpu.celsius or ""), ", ".join(sorted(gpu.throttles)), *pcie])


def json_line(interval: Interval) -> str:
    record = asdict(interval) | {"gpu": interval.gpu._asdict()}
    return json.dumps({_JSON_KEYS.get(name, name): value for name, value in record.items()}, default=sorted)


def findings(intervals: Sequence[Interval]) -> Iterator[str]:
    """Yields the summary. Changes count from the second interval: the first fills caches and compiles."""
    errors = Counter(error for each in intervals for error in each.errors)
    requests, bad = sum(each.requests for each in intervals), sum(each.bad_requests for each in intervals)
    yield f"Requests: {requests}, and {bad} abandoned or bad on purpose. Errors: {errors.total()}."
    yield from (f"{count} x {one_line(error)}" for error, count in errors.most_common(10))
    if len(warm := intervals[1:]) < 2:
        yield "There were too few intervals to show a change."
        return
    third = max(1, len(warm) // 3)
    early, late = (median(each.decode_per_s for each in part) for part in (warm[:third], warm[-third:]))
    if early:
        yield f"Speed, last third against first: {late / early - 1:+.1%}."
    counted = warm[0].gpu_counted
    for name, sizes in (
        ("RAM", [each.private_bytes for each in warm]),
        (f"GPU memory ({counted})", [each.gpu_bytes for each in warm if each.gpu_counted == counted]),
    ):
        read = [size for size in sizes if size]
        yield f"{name} grew by {(read[-1] - read[0]) / MIB:,.0f} MiB." if read else f"{name} was not read."
