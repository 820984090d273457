"""A soak's spells as they end, and then what changed over all of them."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import median

from headrace.bench.servers.soak import Spell
from headrace.bench.tables import figure, markdown_row, markdown_table, one_line
from headrace.sizes import MIB

HEADER = markdown_table(
    (
        *("Time, s", "Requests", "Errors", "Read t/s", "Written t/s", "Probe, s"),
        *("RAM, MiB", "GPU, MiB", "°C", "Throttled by", "Link", "Replays"),
    )
)


def markdown_line(spell: Spell) -> str:
    card = spell.card
    cells = [f"{spell.ended_s:.0f}", str(spell.requests), str(len(spell.errors))]
    cells += figure(spell.read_per_s), figure(spell.written_per_s), _shown(spell.probe_s)
    cells += _shown((spell.private_bytes or 0) / MIB), _shown(spell.gpu_bytes / MIB), str(card.celsius or "")
    link = [f"PCIe {card.generation} x{card.lanes}", str(card.replays)] if card.lanes else ["", ""]
    return markdown_row([*cells, ", ".join(sorted(card.throttles)), *link])


def json_line(spell: Spell) -> str:
    return json.dumps(asdict(spell) | {"card": spell.card._asdict()}, default=sorted)


def findings(spells: Sequence[Spell]) -> Iterator[str]:
    """The first spell fills caches and compiles kernels, so changes count from the second."""
    errors = Counter(error for spell in spells for error in spell.errors)
    requests, mishaps = sum(spell.requests for spell in spells), sum(spell.mishaps for spell in spells)
    yield f"Requests: {requests}, and {mishaps} abandoned or bad on purpose. Errors: {errors.total()}."
    yield from (f"{count} x {one_line(error)}" for error, count in errors.most_common(10))
    if len(settled := spells[1:]) < 2:
        yield "There were too few spells to show a change."
        return
    third = max(1, len(settled) // 3)
    early, late = (median(s.written_per_s for s in part) for part in (settled[:third], settled[-third:]))
    if early:
        yield f"Speed, last third against first: {late / early - 1:+.1%}."
    counted = settled[0].gpu_counted
    for name, sizes in (
        ("RAM", [spell.private_bytes for spell in settled]),
        (f"GPU memory ({counted})", [spell.gpu_bytes for spell in settled if spell.gpu_counted == counted]),
    ):
        read = [size for size in sizes if size]
        yield f"{name} grew by {(read[-1] - read[0]) / MIB:,.0f} MiB." if read else f"{name} was not read."


def _shown(value: float | None) -> str:
    return figure(value) if value else ""
