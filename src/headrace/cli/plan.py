"""`headrace plan`."""

import json
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from headrace.bench.plan_tables import plan_text
from headrace.bench.workloads import parse_counts
from headrace.cli.console import Display, say
from headrace.cli.options import AsJson, Context, Loader, errors_prefixed, loads_a_model
from headrace.errors import HeadraceError, ModelError
from headrace.sizes import parse_rate


@loads_a_model
def plan(
    load: Loader,
    prompts: Annotated[
        list[str] | None,
        Option("-p", "--n-prompt", metavar="LIST", help="Prompt lengths. Default: 512 to 32768."),
    ] = None,
    depth: Annotated[
        int, Option("-d", "--n-depth", min=0, metavar="N", help="Tokens already in the context.")
    ] = 0,
    context: Context = None,
    slots: Annotated[
        int, Option("-np", "--parallel", metavar="N", help="Requests at once; -1: as serve.")
    ] = 1,
    micro_batch: Annotated[
        int, Option("-ub", "--ubatch-size", min=1, metavar="N", help="The micro-batch to compare with.")
    ] = 2048,
    gpu: Annotated[
        str | None, Option(metavar="GPU", help="Estimate for a GPU such as rtx-3090, or for a description.")
    ] = None,
    link: Annotated[
        str | None, Option(metavar="NAME", help="Estimate for a link such as pcie4, thunderbolt or 6GB/s.")
    ] = None,
    disk: Annotated[str | None, Option(metavar="RATE", help="Estimate for a drive such as 7GB/s.")] = None,
    probe: Annotated[bool, Option("--probe", help="Time this machine's kernels, and save that.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show where a model's weights would go and how fast it would be, from its header alone.

    For a repository on the hub, also show which of its quants fit.
    """
    lengths = parse_counts("-p", prompts or [])
    if 0 in lengths:
        raise HeadraceError("-p 0 is not a prompt; give lengths of 1 or more")
    config = load.config(context, slots)
    replace(config.model, context=depth + max(lengths, default=1))  # validates that context
    with errors_prefixed("--disk"):
        disk_rate = None if disk is None else parse_rate(disk)

    from headrace.bench.plan_report import FORMAT, Hardware, plan_report
    from headrace.bench.quant_report import quant_reports, whole_repository
    from headrace.models.resolver import resolve_header

    hardware = Hardware(config.device, config.products, config.offload, probe, gpu, link, disk_rate)
    hardware.machine  # noqa: B018  # its errors are no quant's
    quants, unlisted = [], None
    try:
        if revision := whole_repository(load.name):
            with Display() as display:
                quants = list(quant_reports(revision, config.model, hardware, lengths, depth, display))
    except ModelError as error:  # a downloaded quant can still be planned
        unlisted = error
    if quants and not any("tier" in quant for quant in quants):
        raise HeadraceError(
            f"no quant can run; the smallest is {quants[0]['quant']}, and {quants[0]['problem']}"
        )
    report: dict[str, Any] = {"format": FORMAT}
    try:
        with resolve_header(load.name) as file:
            report = plan_report(file, config.model, hardware, lengths, depth, micro_batch)
    except HeadraceError as error:
        if not quants:
            raise
        say(f"The default quant is not planned: {error}")
    if unlisted:
        say(f"Its other quants are not listed: {unlisted}")
    report |= {"quants": quants} if quants else {}
    print(json.dumps(report, indent=2) if as_json else plan_text(report))
