"""`headrace bench`."""

from typing import Annotated

from typer import Option

from headrace.cli.console import Display
from headrace.cli.loading import CONTEXT_FLAGS, Loader, loads_a_model
from headrace.errors import HeadraceError
from headrace.measure.bench_report import Format, report
from headrace.measure.workloads import Workload, parse_counts, parse_workloads

MAX_THREADS = 1024

Values = list[str] | None


@loads_a_model
def bench(
    load: Loader,
    prompts: Annotated[
        Values, Option("-p", "--n-prompt", metavar="LIST", help="Prompt lengths. Default: 512.")
    ] = None,
    generated: Annotated[
        Values, Option("-n", "--n-gen", metavar="LIST", help="Tokens to generate. Default: 128.")
    ] = None,
    pairs: Annotated[
        Values, Option("-pg", metavar="PP,TG", help="A prompt and a reply, timed as one.")
    ] = None,
    depths: Annotated[
        Values, Option("-d", "--n-depth", metavar="LIST", help="Tokens already in the context. Default: 0.")
    ] = None,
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
) -> None:
    """Time prefill and decode, as llama-bench does.

    A LIST is like 512,2048 or 0-4096+1024 or 512-8192*2, and its option may be repeated.
    """
    workloads = parse_workloads(prompts or ["512"], generated or ["128"], pairs or [], depths or ["0"])
    largest = max(workloads, key=lambda workload: workload.context)
    if context:
        _check_fits(largest, context)
    thread_counts = parse_counts("-t", threads or [])
    for count in thread_counts:
        if not 1 <= count <= MAX_THREADS:
            raise HeadraceError(f"-t {count} is not a thread count from 1 to {MAX_THREADS}")

    from headrace.measure.bench import Method, bench
    from headrace.measure.gauges import Gauges

    method, gauges = Method(repetitions, not no_warmup, delay, thread_counts), Gauges(load.device)
    with load(largest.context if context is None else context) as engine, Display() as display:
        _check_fits(largest, engine.context)
        display.print_results(report(bench(engine, workloads, method, gauges, display), output))


def _check_fits(workload: Workload, context: int) -> None:
    if workload.context > context:
        raise HeadraceError(
            f"the test {workload.name} needs a context of {workload.context} tokens, and -c gives {context}"
        )
