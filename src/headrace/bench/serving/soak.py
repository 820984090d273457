"""Keeps a server's slots busy, and between spells of that, checks that it still answers as it did."""

import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from statistics import median
from threading import Event
from time import monotonic

from headrace.bench.serving.client import DEFAULT_VOCABULARY, Client, find, parsed, play, probe
from headrace.bench.serving.gpu_monitor import Card, Reading
from headrace.bench.serving.target import family, private_bytes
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


@dataclass(frozen=True)
class Load:
    seconds: float
    interval: float  # between probes
    slots: int
    prompt: int  # the longest first prompt
    generated: int  # in each reply
    tools: bool


@dataclass(frozen=True)
class Spell:
    ended_s: float
    requests: int
    mishaps: int  # more requests, abandoned or bad on purpose
    read_per_s: float
    written_per_s: float
    probe_s: float | None
    errors: list[str]
    private_bytes: int | None
    gpu_bytes: int
    gpu_counted: str  # as whose, and by whom
    card: Reading


@dataclass
class Outcome:
    """What became of one slot's requests in a spell."""

    answered: list[Workload] = field(default_factory=list)
    mishaps: int = 0
    errors: list[str] = field(default_factory=list)


def soak(client: Client, load: Load, card: Card, pid: int | None) -> Iterator[Spell]:
    """The probes run alone: a batch may round differently, and that is no fault."""
    vocabulary, expected = client.identify().vocabulary or DEFAULT_VOCABULARY, probe(client).text
    if load.tools and (faults := tool_probe_errors(client)):
        raise HeadraceError(f"{faults[0]}; --no-tools skips this probe")
    start, stopped = monotonic(), Event()

    def converse(source: random.Random, deadline: float) -> Outcome:
        """An error ends the slot's spell."""
        outcome = Outcome()
        try:
            while True:
                first = max(1, round(load.prompt / SPREAD ** source.random()))
                workload = agent(first, max(1, first // 8), load.generated, TURNS)
                for step, reply in zip(
                    workload.steps, play(client, workload, source, vocabulary), strict=True
                ):
                    outcome.answered.append(step)
                    patience = reply.seconds * source.uniform(0.01, 1)
                    if monotonic() >= deadline or stopped.is_set():
                        return outcome
                prompt = source.choices(range(vocabulary), k=first)
                client.abandon(prompt, load.generated, patience, stream=source.random() < 0.5)
                if not client.refuses(bad := source.choice(_BAD_PROMPTS)):
                    raise HeadraceError(f"the prompt {bad} was not refused")
                outcome.mishaps += 2
        except HeadraceError as error:
            outcome.errors.append(str(error))
            return outcome

    pool, sources = ThreadPoolExecutor(load.slots), [random.Random(slot) for slot in range(load.slots)]
    try:
        while (began := monotonic()) < start + load.seconds:
            deadline = min(began + load.interval, start + load.seconds)
            outcomes = list(pool.map(converse, sources, [deadline] * load.slots))
            steps = [step for outcome in outcomes for step in outcome.answered]
            seconds, (probe_s, faults) = monotonic() - began, _probe(client, expected, load.tools)
            yield Spell(
                monotonic() - start,
                len(steps),
                sum(outcome.mishaps for outcome in outcomes),
                sum(step.prompt for step in steps) / seconds if steps else 0,
                sum(step.generated for step in steps) / seconds if steps else 0,
                probe_s,
                [error for outcome in outcomes for error in outcome.errors] + faults,
                private_bytes(pid) if pid else None,
                *_gpu_memory(client, card, pid),
                card.take(),
            )
            if not steps:
                return  # the server has gone, or cannot take this load
    finally:
        stopped.set()
        pool.shutdown(wait=False)


def _gpu_memory(client: Client, card: Card, pid: int | None) -> tuple[int, str]:
    """The server's alone, if that can be had, since others may share the card."""
    if pid and (held := card.held_by([process.pid for process in family(pid)])):
        return held, "the server's, as the driver counts"
    if held := client.metrics().get("headrace:device_bytes", 0):
        return held, "the server's, as it counts"
    return card.now().used_bytes, "the whole card's"


def _probe(client: Client, expected: str, tools: bool) -> tuple[float | None, list[str]]:
    faults = tool_probe_errors(client) if tools else []
    try:
        reply = probe(client)
    except HeadraceError as error:
        return None, [*faults, f"the greedy probe failed: {error}"]
    if reply.text != expected:
        faults.append(f"the greedy answer changed from {expected!r} to {reply.text!r}")
    return reply.seconds, faults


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


# MERGED: A soak's spells as they end, and then what changed over all of them.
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
