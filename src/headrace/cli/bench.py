"""The commands that measure speed: `headrace bench`, `ab` and `soak`."""

import json
import signal
import sys
from dataclasses import dataclass
from typing import Annotated

from typer import Argument, Option

from headrace.bench.throughput_report import Format, report
from headrace.bench.workloads import AGENT_SIZES, Values, Workload, parse_counts, parse_workloads
from headrace.cli.console import Display, say
from headrace.cli.ledger import AddTo, Settings, recorder
from headrace.cli.options import CONTEXT_FLAGS, AsJson, Loader, loads_a_model, option_group
from headrace.config import MAX_THREADS
from headrace.errors import HeadraceError

SERVER = "A URL, or a command in quotes that starts a server."

ApiKey = Annotated[str | None, Option(metavar="KEY", help="Sent with every request.")]
Gpu = Annotated[int, Option(min=0, metavar="N", help="The GPU to watch, as nvidia-smi numbers it.")]
Timeout = Annotated[int, Option(min=1, max=86400, help="Seconds to wait for a start or a reply.")]


@dataclass(frozen=True)
class WorkloadOptions:
    """The tests that `bench` and `ab` time."""

    prompts: Annotated[
        Values, Option("-p", "--n-prompt", metavar="LIST", help="Prompt lengths. Default: 512.")
    ] = None
    generated: Annotated[
        Values, Option("-n", "--n-gen", metavar="LIST", help="Tokens to generate. Default: 128.")
    ] = None
    pairs: Annotated[Values, Option("-pg", metavar="PP,TG", help="Prefill and decode, timed as one.")] = None
    depths: Annotated[
        Values, Option("-d", "--n-depth", metavar="LIST", help="Tokens already in the context. Default: 0.")
    ] = None
    agent: Annotated[bool, Option("--agent", help="Also time a long prompt and 20 turns, as one.")] = False
    agent_sizes: Annotated[
        str, Option(metavar="FIRST,NEW,REPLY", help="The agent's first prompt, each turn, and each reply.")
    ] = AGENT_SIZES

    def parse(self) -> list[Workload]:
        sizes = self.agent_sizes if self.agent else None
        return parse_workloads(self.prompts, self.generated, self.pairs, self.depths, sizes)


@loads_a_model
@option_group(WorkloadOptions)
def bench(
    load: Loader,
    tests: WorkloadOptions,
    threads: Annotated[Values, Option("-t", "--threads", metavar="LIST", help="CPU threads.")] = None,
    repetitions: Annotated[
        int, Option("-r", "--repetitions", min=1, max=10**6, help="Runs of each test.")
    ] = 5,
    output: Annotated[Format, Option("-o", "--output", help="The format of the results.")] = Format.MD,
    no_warmup: Annotated[bool, Option("--no-warmup", help="Skip the untimed run before each test.")] = False,
    delay: Annotated[int, Option(min=0, max=86400, help="Seconds of rest before each test.")] = 0,
    context: Annotated[
        int | None,
        Option(*CONTEXT_FLAGS, min=0, metavar="N", help="Context in tokens. Default: the largest test's."),
    ] = None,
    ledger: AddTo = None,
    settings: Settings = None,
) -> None:
    """Time prefill and decode, as llama-bench does.

    A LIST is like 512,2048 or 0-4096+1024 or 512-8192*2, and its option may be repeated.
    """
    workloads = tests.parse()
    largest = max(workloads, key=lambda workload: workload.context)
    if context:
        _check_fits(largest, context)
    thread_counts = parse_counts("-t", threads or [])
    for count in thread_counts:
        if not 1 <= count <= MAX_THREADS:
            raise HeadraceError(f"-t {count} is not a thread count from 1 to {MAX_THREADS}")
    rows = recorder(ledger, settings, "bench")

    from headrace.bench.throughput import BenchConfig, HardwareBaseline, bench

    first = load.config(None)  # of the devices
    limits = {"vram_limit": first.offload.vram or 0, "ram_limit": first.offload.ram or 0}
    config = BenchConfig(repetitions, not no_warmup, delay, thread_counts, limits)
    baseline = HardwareBaseline(first.device)
    with load(largest.context if context is None else context) as engine, Display() as display:
        _check_fits(largest, engine.context)
        records = bench(engine, workloads, config, baseline, display)
        display.print_results(report(rows.record_each(records) if rows else records, output))


def _check_fits(workload: Workload, context: int) -> None:
    if workload.context > context:
        raise HeadraceError(
            f"the test {workload.name} needs a context of {workload.context} tokens, and -c gives {context}"
        )


@option_group(WorkloadOptions)
def ab(
    a: Annotated[str, Argument(metavar="A", help=SERVER)],
    b: Annotated[str, Argument(metavar="B", help=SERVER)],
    tests: WorkloadOptions,
    repetitions: Annotated[
        int, Option("-r", "--repetitions", min=1, max=1000, help="Warm runs of each test in a visit.")
    ] = 3,
    rounds: Annotated[int, Option(min=2, max=10, help="Visits to B. A gets one more.")] = 2,
    names: Annotated[str, Option(metavar="A,B", help="What to call the two.")] = "A,B",
    fail_slower: Annotated[
        float | None, Option(min=0, max=100, metavar="PERCENT", help="Fail if B is slower by more than this.")
    ] = None,
    fail_changed: Annotated[bool, Option("--fail-changed", help="Fail if a greedy answer differs.")] = False,
    as_json: AsJson = False,
    ledger: AddTo = None,
    settings: Settings = None,
    api_key: ApiKey = None,
    gpu: Gpu = 0,
    timeout: Timeout = 600,
) -> None:
    """Compare two servers' speeds and answers, visiting them in the order A B A B A."""
    from headrace.bench.serving.ab import alternate, ledger_fields, markdown, summarize
    from headrace.bench.serving.target import Target

    workloads = tests.parse()
    sides = [name.strip() for name in names.split(",")]
    if len(sides) != 2 or len(set(sides) - {""}) != 2:
        raise HeadraceError(f"--names {names!r} is not two different names, like old,new")
    targets = [Target(text, api_key, timeout) for text in (a, b)]
    recorders = [recorder(ledger, _settings_of(side, settings or []), "ab") for side in "AB"]

    _exit_on_signals()
    with Display() as display:
        visits = alternate(targets, workloads, rounds, repetitions, gpu, display)
    summary = summarize(sides, targets, visits)
    print(json.dumps(summary, indent=2) if as_json else markdown(summary), flush=True)
    for side, rows in enumerate(recorders):
        if rows:
            rows.add(ledger_fields(summary, side))

    failures = [
        f"{test['test']} is {1 - test['ratio']:.1%} slower"
        for test in summary["tests"]
        if fail_slower is not None and test["high"] < 1 and test["ratio"] < 1 - fail_slower / 100
    ]
    if fail_changed and not all(answer["same_text"] for answer in summary["answers"]):
        failures.append("the greedy text differs")
    if failures:
        raise HeadraceError(f"under B, {'; '.join(failures)}")


def _exit_on_signals() -> None:
    """Turns SIGTERM and SIGHUP into exceptions, so that a server which was started is stopped."""
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signum) is signal.SIG_DFL:  # not under nohup
            signal.signal(signum, lambda number, _: sys.exit(128 + number))


def _settings_of(side: str, settings: list[str]) -> list[str]:
    """Returns the shared --set values and then, so that they win, those prefixed with this side's letter."""
    shared = [setting for setting in settings if not setting.startswith(("A:", "B:"))]
    return shared + [setting[2:] for setting in settings if setting.startswith(f"{side}:")]


def soak(
    server: Annotated[str, Argument(metavar="SERVER", help=SERVER)],
    duration: Annotated[int, Option(min=1, max=10**7, help="Seconds to run for.")] = 600,
    interval: Annotated[int, Option(min=1, max=10**7, help="Seconds of load between probes.")] = 30,
    slots: Annotated[int, Option("-np", "--parallel", min=1, max=256, help="Conversations at once.")] = 4,
    prompt: Annotated[
        int, Option("-p", "--n-prompt", min=1, max=10**7, help="The longest first prompt.")
    ] = 2048,
    generated: Annotated[int, Option("-n", "--n-gen", min=1, max=10**6, help="Tokens in a reply.")] = 64,
    no_tools: Annotated[bool, Option("--no-tools", help="Skip the tool-call probe.")] = False,
    pid: Annotated[
        int | None, Option(min=1, max=2**31 - 1, help="The process behind a URL, to watch its memory.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON line per interval.")] = False,
    api_key: ApiKey = None,
    gpu: Gpu = 0,
    timeout: Timeout = 600,
) -> None:
    """Keep a server busy, and report errors, changed answers, speed, memory and the GPU's state."""
    from headrace.bench.serving.gpu_monitor import GpuMonitor
    from headrace.bench.serving.soak import HEADER, SoakConfig, findings, json_line, markdown_line, soak
    from headrace.bench.serving.target import Target, private_bytes

    target, finished = Target(server, api_key, timeout), []
    if pid and private_bytes(pid) is None:
        raise HeadraceError(f"--pid {pid} is not a running process")
    config = SoakConfig(duration, interval, slots, prompt, generated, tools=not no_tools)
    _exit_on_signals()
    with target.running() as client, GpuMonitor(gpu if target.is_local else None) as monitor:
        say(f"Watching {monitor.name}" if monitor.name else "No GPU is watched")
        if not as_json:
            print(HEADER, flush=True)
        try:
            for each in soak(client, config, monitor, pid or target.pid):
                finished.append(each)
                print(json_line(each) if as_json else markdown_line(each), flush=True)
        finally:
            if finished:
                say("\n".join(findings(finished)))
        if any(each.errors for each in finished):
            raise HeadraceError("the soak found errors")
