"""`headrace ab`, and the options of the commands that drive a server."""

import json
import signal
import sys
from typing import Annotated

from typer import Argument, Option

from headrace.bench.workloads import AGENT_SIZES, parse_workloads
from headrace.cli.bench import Agent, AgentSizes, Depths, Generated, Pairs, Prompts
from headrace.cli.console import Display
from headrace.cli.ledger import AddTo, Settings, recorder
from headrace.errors import HeadraceError

SERVER = "A URL, or a command in quotes that starts a server."

ApiKey = Annotated[str | None, Option(metavar="KEY", help="Sent with every request.")]
Gpu = Annotated[int, Option(min=0, metavar="N", help="The card to watch, as nvidia-smi numbers it.")]
Timeout = Annotated[int, Option(min=1, max=86400, help="Seconds to wait for a start or a reply.")]


def ab(
    a: Annotated[str, Argument(metavar="A", help=SERVER)],
    b: Annotated[str, Argument(metavar="B", help=SERVER)],
    prompts: Prompts = None,
    generated: Generated = None,
    pairs: Pairs = None,
    depths: Depths = None,
    agent: Agent = False,
    agent_sizes: AgentSizes = AGENT_SIZES,
    repetitions: Annotated[
        int, Option("-r", "--repetitions", min=1, max=1000, help="Warm runs of each test in a visit.")
    ] = 3,
    rounds: Annotated[int, Option(min=2, max=10, help="Visits to B. A gets one more.")] = 2,
    names: Annotated[str, Option(metavar="A,B", help="What to call the two.")] = "A,B",
    fail_slower: Annotated[
        float | None, Option(min=0, max=100, metavar="PERCENT", help="Fail if B is slower by more than this.")
    ] = None,
    fail_changed: Annotated[bool, Option("--fail-changed", help="Fail if a greedy answer differs.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    ledger: AddTo = None,
    settings: Settings = None,
    api_key: ApiKey = None,
    gpu: Gpu = 0,
    timeout: Timeout = 600,
) -> None:
    """Compare two servers' speeds and answers, visiting them in the order A B A B A."""
    from headrace.bench.servers.ab import alternate
    from headrace.bench.servers.ab_report import ledger_fields, markdown, summarise
    from headrace.bench.servers.target import Target

    workloads = parse_workloads(prompts, generated, pairs, depths, agent_sizes if agent else None)
    sides = [name.strip() for name in names.split(",")]
    if len(sides) != 2 or len(set(sides) - {""}) != 2:
        raise HeadraceError(f"--names {names!r} is not two different names, like old,new")
    targets = [Target(text, api_key, timeout) for text in (a, b)]
    recorders = [recorder(ledger, _settings_of(side, settings or []), "ab") for side in "AB"]

    unwind_on_signals()
    with Display() as display:
        visits = alternate(targets, workloads, rounds, repetitions, gpu, display)
    summary = summarise(sides, targets, visits)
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


def unwind_on_signals() -> None:
    """So that a server which was started is stopped."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:  # not under nohup
            signal.signal(ending, lambda number, _: sys.exit(128 + number))


def _settings_of(side: str, settings: list[str]) -> list[str]:
    """Those for both sides and then, so that they win, those that start with this one's letter."""
    shared = [setting for setting in settings if not setting.startswith(("A:", "B:"))]
    return shared + [setting[2:] for setting in settings if setting.startswith(f"{side}:")]
