"""`headrace plan`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from headrace.bench.workloads import parse_counts
from headrace.cli.options import AsJson, Context, Loader, errors_prefixed, loads_a_model
from headrace.errors import HeadraceError
from headrace.sizes import format_rate, format_size, parse_rate

Report = dict[str, Any]

_LABELS = {"other_weights": "other weights", "parked_streams": "activations"}  # of the report's keys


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
    slots: Annotated[int, Option("-np", "--parallel", metavar="N", help="Requests to run at once.")] = 1,
    micro_batch: Annotated[
        int, Option("-ub", "--ubatch-size", min=1, metavar="N", help="The micro-batch to compare with.")
    ] = 2048,
    gpu: Annotated[str | None, Option(metavar="NAME", help="Estimate for a GPU such as rtx-3090.")] = None,
    link: Annotated[
        str | None, Option(metavar="NAME", help="Estimate for a link such as pcie4, thunderbolt or 6GB/s.")
    ] = None,
    disk: Annotated[str | None, Option(metavar="RATE", help="Estimate for a drive such as 7GB/s.")] = None,
    probe: Annotated[bool, Option("--probe", help="Time this machine's kernels, and save that.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show where a model's weights would go and how long prefill would take, from its header alone."""
    lengths = parse_counts("-p", prompts or [])
    if 0 in lengths:
        raise HeadraceError("-p 0 is not a prompt; give lengths of 1 or more")
    config = load.config(context, slots)
    replace(config.model, context=depth + max(lengths, default=1))  # validates that context
    with errors_prefixed("--disk"):
        disk_rate = None if disk is None else parse_rate(disk)

    from headrace.bench.plan_report import Hardware, plan_report
    from headrace.models.resolver import resolve_header

    hardware = Hardware(config.device, config.products, config.offload, probe, gpu, link, disk_rate)
    with resolve_header(load.name) as file:
        report = plan_report(file, config.model, hardware, lengths, depth, micro_batch)
    print(json.dumps(report, indent=2) if as_json else "\n".join([*_placement(report), *_times(report)]))


def _placement(report: Report) -> Iterator[str]:
    sizes, link = report["bytes"], "PCIe" if report["has_card"] else "memcpy"
    rates = {link: report["link_bytes_per_s"], "disk": report["disk_bytes_per_s"]}
    setting = [report["device"], *(f"{name} {format_rate(rate)}" for name, rate in rates.items() if rate)]
    yield f"{report['model']} ({report['architecture']}), with a context of {report['context']}"
    yield f"On {', '.join(setting)}, {report['products']} GEMMs"
    if report["estimated"]:
        yield f"These times are estimates. Not measured: {', '.join(report['estimated'])}"
    if "kernels" in report["estimated"]:
        yield "--probe times this GPU's kernels, once, in about a minute"
    yield ""
    titles = {"card": "GPU" if report["has_card"] else "Arena", "ram": "RAM", "disk": "Disk"}
    for tier, title in titles.items():
        held = dict(sizes[tier])
        budget = f" of {format_size(held.pop('budget'))}" if "budget" in held else ""
        parts = {_LABELS.get(name, name): size for name, size in held.items() if size}
        listed = ", ".join(f"{name} {format_size(size)}" for name, size in parts.items())
        yield f"{title:7}" + (f"{format_size(sum(parts.values()))}{budget}: {listed}" if parts else "nothing")
    if pinning := report["pinning"]["summary"]:
        yield f"Experts in RAM: {pinning}"
    per_token, per_sequence = (format_size(sizes[f"state_per_{name}"]) for name in ("token", "sequence"))
    yield f"{'State':7}{per_token} for each token, and {per_sequence} for each sequence"
    if report["longest_pass"] < report["context"]:
        yield f"Memory is tight: experts move again for every {report['longest_pass']} tokens of a prompt"


def _times(report: Report) -> Iterator[str]:
    twice = [f"2x {name}" for name in ("VRAM", "RAM", "drives", "PCIe")]
    rows = [["Tokens", "Seconds", "Tokens/s", "Marginal", "Limit", *twice, f"-ub {report['micro_batch']}"]]
    for prompt in report["prompts"]:
        seconds, marginal = _seconds(prompt["seconds"]), prompt["marginal_tokens_per_s"]
        row = [f"{prompt['tokens']:,}", seconds, f"{prompt['tokens_per_s']:,.0f}"]
        row += f"{marginal:,.0f}" if marginal else "-", prompt["limit"]
        doubled = map(_seconds, prompt["seconds_with_twice"].values())
        row += ("same" if other == seconds else other for other in doubled)
        rows.append([*row, _seconds(prompt["micro_batched_seconds"])])
    after = f" after {report['depth']:,} cached" if report["depth"] else ""
    yield f"\nTime to the first token{after}; then with twice of one part, and in micro-batches:"
    yield from _aligned(rows)


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f}" if seconds < 100 else f"{seconds:,.0f}"


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.rjust, row, widths)) for row in rows)
