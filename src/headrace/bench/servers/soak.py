"""Keeps a server's slots busy, and between spells of that, checks that it still answers as it did."""

import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Event
from time import monotonic

from headrace.bench.servers.card import Card, Reading
from headrace.bench.servers.client import Client, find, parsed
from headrace.bench.servers.play import DEFAULT_VOCABULARY, play, probe
from headrace.bench.servers.target import family, private_bytes
from headrace.bench.workloads import Workload, agent
from headrace.errors import HeadraceError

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
    if load.tools and (faults := tool_faults(client)):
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
    faults = tool_faults(client) if tools else []
    try:
        reply = probe(client)
    except HeadraceError as error:
        return None, [*faults, f"the greedy probe failed: {error}"]
    if reply.text != expected:
        faults.append(f"the greedy answer changed from {expected!r} to {reply.text!r}")
    return reply.seconds, faults


def tool_faults(client: Client) -> list[str]:
    try:
        message = find(client.chat(_TOOL_PROBE), dict, "choices", 0, "message")
    except HeadraceError as error:
        return [f"the tool probe failed: {error}"]
    call = find(message, dict, "tool_calls", 0, "function")
    city = find(parsed(find(call, str, "arguments") or ""), str, "city")
    if find(call, str, "name") == _TOOL["name"] and city in _CITIES:
        return []
    return [f"the tool probe got no valid call: {message!r:.300}"]
