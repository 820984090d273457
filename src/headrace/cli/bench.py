"""`headrace bench`."""

from typing import Annotated

from typer import Option

from headrace.bench.bench_report import Format, report
from headrace.bench.workloads import AGENT_SIZES, Values, Workload, parse_counts, parse_workloads
from headrace.cli.console import Display
from headrace.cli.ledger import AddTo, Settings, recorder
from headrace.cli.loading import CONTEXT_FLAGS, Loader, loads_a_model
from headrace.config import MAX_THREADS
from headrace.errors import HeadraceError
from headrace.sizes import parse_size

Prompts = Annotated[Values, Option("-p", "--n-prompt", metavar="LIST", help="Prompt lengths. Default: 512.")]
Generated = Annotated[
    Values, Option("-n", "--n-gen", metavar="LIST", help="Tokens to generate. Default: 128.")
]
Pairs = Annotated[Values, Option("-pg", metavar="PP,TG", help="A prompt and a reply, timed as one.")]
Depths = Annotated[
    Values, Option("-d", "--n-depth", metavar="LIST", help="Tokens already in the context. Default: 0.")
]
Agent = Annotated[bool, Option("--agent", help="Also time a long prompt and twenty turns, as a whole.")]
AgentSizes = Annotated[
    str,
    Option(metavar="FIRST,NEW,REPLY", help="The agent's first prompt, each turn's new tokens, each reply."),
]


@loads_a_model
def bench(
    load: Loader,
    prompts: Prompts = None,
    generated: Generated = None,
    pairs: Pairs = None,
    depths: Depths = None,
    agent: Agent = False,
    agent_sizes: AgentSizes = AGENT_SIZES,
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
    workloads = parse_workloads(prompts, generated, pairs, depths, agent_sizes if agent else None)
    largest = max(workloads, key=lambda workload: workload.context)
    if context:
        _check_fits(largest, context)
    thread_counts = parse_counts("-t", threads or [])
    for count in thread_counts:
        if not 1 <= count <= MAX_THREADS:
            raise HeadraceError(f"-t {count} is not a thread count from 1 to {MAX_THREADS}")
    rows = recorder(ledger, settings, "bench")

    from headrace.bench.bench import Method, bench
    from headrace.bench.gauges import Gauges

    limits = {"vram_limit": parse_size(load.vram or 0), "ram_limit": parse_size(load.ram or 0)}
    method, gauges = Method(repetitions, not no_warmup, delay, thread_counts, limits), Gauges(load.device)
    with load(largest.context if context is None else context) as engine, Display() as display:
        _check_fits(largest, engine.context)
        records = bench(engine, workloads, method, gauges, display)
        display.print_results(report(rows.following(records) if rows else records, output))


def _check_fits(workload: Workload, context: int) -> None:
    if workload.context > context:
        raise HeadraceError(
            f"the test {workload.name} needs a context of {workload.context} tokens, and -c gives {context}"
        )
