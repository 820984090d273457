"""`headrace plan`."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from headrace.bench.plan_tables import plan_text
from headrace.bench.workloads import parse_counts
from headrace.cli.console import Display, say
from headrace.cli.options import AsJson, Context, Loader, errors_prefixed, option_group, split_commas
from headrace.config import EngineConfig
from headrace.errors import HeadraceError, ModelError
from headrace.sizes import parse_rate

if TYPE_CHECKING:
    from headrace.bench.plan_report import Hardware


@dataclass(frozen=True)
class PlanLoader(Loader):
    """GPUs that are described take the place of `--device`'s."""

    gpu: Annotated[
        list[str] | None,
        Option(metavar="GPU", help="Estimate for a GPU such as rtx-3090, or a description. May be repeated."),
    ] = None

    def __post_init__(self) -> None:
        if len(self.gpus) > 1:
            object.__setattr__(self, "device", ",".join(f"cuda:{n}" for n in range(len(self.gpus))))
        super().__post_init__()

    @property
    def gpus(self) -> list[str]:
        return [name for text in self.gpu or () for name in _repeated(text)]


@option_group(PlanLoader)
def plan(
    load: PlanLoader,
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
    link: Annotated[
        str | None, Option(metavar="LIST", help="Estimate for links such as pcie4, thunderbolt or 6GB/s.")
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

    from headrace.bench.plan_report import DEFAULT_LENGTHS, FORMAT, plan_report
    from headrace.bench.quant_report import quant_reports, whole_repository
    from headrace.models.resolver import resolve_header

    hardware, *further = local = _hardware(config, load.gpus, split_commas("--link", link), probe, disk_rate)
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
            if further or config.split.workers:
                from headrace.bench.split_report import split_report

                report["splits"] = split_report(file, config, local, lengths or DEFAULT_LENGTHS, depth)
            report = plan_report(file, config.model, hardware, lengths, depth, micro_batch) | report
    except HeadraceError as error:
        if not (quants or "splits" in report):
            raise
        say(f"The {'first device alone' if 'splits' in report else 'default quant'} is not planned: {error}")
    if unlisted:
        say(f"Its other quants are not listed: {unlisted}")
    report |= {"quants": quants} if quants else {}
    print(json.dumps(report, indent=2) if as_json else plan_text(report))


def _repeated(gpu: str) -> list[str]:
    """`4x rtx-3090` is four of them."""
    match = re.fullmatch(r"([1-9][0-9]?)\s*x\s*(.+)", gpu.strip())
    return [match[2]] * int(match[1]) if match else [gpu]


def _hardware(
    config: EngineConfig, gpus: Sequence[str], links: Sequence[str], probe: bool, disk: int | None
) -> list["Hardware"]:
    """One for each of this machine's devices. One link serves them all."""
    from headrace.bench.plan_report import Hardware

    devices = list(zip(config.devices, config.offloads, strict=True))
    if len(links) not in (0, 1, len(gpus) or len(devices)):
        raise HeadraceError(f"--link names {len(links)} links, for {len(devices)} devices")
    described = zip(devices, cycle(gpus or [None]), cycle(links or [None]))
    return [
        Hardware(name, config.products, own, probe, gpu, link, disk) for (name, own), gpu, link in described
    ]
