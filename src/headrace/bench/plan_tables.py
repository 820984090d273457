"""Formats `plan`'s report as text."""

from collections.abc import Iterator, Sequence
from typing import Any

from headrace.bench.tables import one_line
from headrace.config import DEFAULT_CONTEXTS
from headrace.sizes import format_rate, format_size

Report = dict[str, Any]

_LABELS = {"other_weights": "other weights", "parked_streams": "activations"}  # of the report's keys
_TWICE = [f"2x {name}" for name in ("VRAM", "RAM", "drives", "PCIe")]
_TIERS = {"card": "GPU", "ram": "RAM", "disk": "disk"}
_LEAST_GAIN = 1.05  # in decode. Replays of the expert cache differ by a few percent


def plan_text(report: Report) -> str:
    sections = [_placement(report), _times(report), _decode(report)] if "model" in report else []
    if "splits" in report:
        sections.append(_splits(report["splits"]))
    if "quants" in report:
        sections.append(_quants(report["quants"]))
    return "\n\n".join("\n".join(map(one_line, lines)) for lines in sections)


def _placement(report: Report) -> Iterator[str]:
    sizes, link = report["bytes"], "PCIe" if report["has_card"] else "memcpy"
    rates = {link: report["link_bytes_per_s"], "disk": report["disk_bytes_per_s"]}
    setting = [report["device"], *(f"{name} {format_rate(rate)}" for name, rate in rates.items() if rate)]
    yield f"{report['model']} ({report['architecture']}), with a context of {report['context']}"
    yield f"On {', '.join(setting)}, {report['products']} GEMMs"
    yield from report["warnings"]
    if report["estimated"]:
        yield f"These times are estimates. Not measured: {', '.join(report['estimated'])}"
    if "kernels" in report["estimated"]:
        yield "--probe times this machine's kernels, once, in about a minute"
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
    if report["longest_pass"] < min(report["context"], DEFAULT_CONTEXTS[0]):
        yield f"Memory is tight: experts move again for every {report['longest_pass']} tokens of a prompt"


def _times(report: Report) -> Iterator[str]:
    rows = [["Tokens", "Seconds", "Tokens/s", "Marginal", "Limit", *_TWICE, f"-ub {report['micro_batch']}"]]
    for prompt in report["prompts"]:
        seconds, marginal = _seconds(prompt["seconds"]), prompt["marginal_tokens_per_s"]
        row = [f"{prompt['tokens']:,}", seconds, f"{prompt['tokens_per_s']:,.0f}"]
        row += f"{marginal:,.0f}" if marginal else "-", prompt["limit"]
        doubled = map(_seconds, prompt["seconds_with_twice"].values())
        row += ("same" if other == seconds else other for other in doubled)
        rows.append([*row, _seconds(prompt["micro_batched_seconds"])])
    after = f" after {report['depth']:,} cached" if report["depth"] else ""
    yield f"Time to the first token{after}; then with twice of one part, and in micro-batches:"
    yield from _aligned(rows)


def _decode(report: Report) -> Iterator[str]:
    rows = [["Depth", "Replies", "Tokens/s", "With drafts", "Cache hits", "Limit", *_TWICE]]
    for step in report["decode"]:
        rate, sequences = step["tokens_per_s"], step["sequences"]
        row = [f"{step['depth']:,}", str(sequences), _rate(rate), _drafted(step["drafted_tokens_per_s"])]
        row += f"{step['hit_rate']:.0%}", step["limit"]
        doubled = (sequences / seconds for seconds in step["seconds_with_twice"].values())
        rows.append([*row, *(_rate(other) if other > _LEAST_GAIN * rate else "same" for other in doubled)])
    yield "Decode; then with twice of one part:"
    yield from _aligned(rows)


def _splits(splits: Sequence[Report]) -> Iterator[str]:
    lengths = sorted({prompt["tokens"] for split in splits for prompt in split.get("prompts", ())})
    rows = [[*(f"pp{tokens}" for tokens in lengths), "Decode"]]
    for split in splits:
        rates = [own["tokens_per_s"] for own in (*split["prompts"], split)] if "prompts" in split else []
        rows.append(list(map(_rate, rates)) or ["-"] * len(rows[0]))
    notes = ["", *(f"{'*' if own['chosen'] else ' '} {own['description']}" for own in splits)]
    yield "On several devices, in tokens a second; * is the split that would be used:"
    yield from (f"{row}  {note}".rstrip() for row, note in zip(_aligned(rows), notes, strict=True))
    yield from (f"{split['description']}: {split['problem']}" for split in splits if split["problem"])
    for name, traffic in next(own for own in splits if own["chosen"]).get("per_token", {}).items():
        trips, size = traffic["trips"], format_size(round(traffic["nbytes"]))
        yield f"A decode step exchanges {size} with {name}; round trips: {trips:.3g}"


def _quants(quants: Sequence[Report]) -> Iterator[str]:
    lengths = sorted({prompt["tokens"] for quant in quants for prompt in quant.get("prompts", ())})
    titles = ["Quant", "Size", "Fits", "Experts in", "Context", *(f"pp{tokens}" for tokens in lengths)]
    rows = [[*titles, "Decode", "With drafts"]]
    for quant in quants:
        row = [quant["quant"], format_size(quant["bytes"]), "no" if quant["problem"] else "yes"]
        if "tier" in quant:
            rates = {prompt["tokens"]: _rate(prompt["tokens_per_s"]) for prompt in quant["prompts"]}
            row += _TIERS[quant["tier"]], f"{quant['context']:,}", *(rates.get(n, "-") for n in lengths)
            row += _rate(quant["tokens_per_s"]), _drafted(quant["drafted_tokens_per_s"])
        rows.append(row + ["-"] * (len(rows[0]) - len(row)))
    yield "The repository's quants, in tokens a second; choose one by adding :QUANT to the name:"
    yield from _aligned(rows)
    yield from (f"{quant['quant']}: {quant['problem']}" for quant in quants if quant["problem"])


def _drafted(rates: dict[str, float] | None) -> str:
    return " to ".join(dict.fromkeys(map(_rate, rates.values()))) if rates else "-"


def _rate(rate: float) -> str:
    return f"{rate:.1f}" if rate < 20 else f"{rate:,.0f}"


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f}" if seconds < 100 else f"{seconds:,.0f}"


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.rjust, row, widths)) for row in rows)
