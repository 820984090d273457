"""A workload as requests, and the probe of a server's answers."""

import random
from collections.abc import Iterator

from headrace.bench.servers.client import Client, Reply
from headrace.bench.workloads import Workload
from headrace.errors import HeadraceError

DEFAULT_VOCABULARY = 32000
SALT = 4  # ids
PROBE = "A mill stands where a river falls. To bring the water to its wheel, the miller first has to"
PROBE_TOKENS = 32


def play(client: Client, workload: Workload, source: random.Random, vocabulary: int) -> Iterator[Reply]:
    """The replies to the timed requests. A server that does less work than it was asked to is an error."""

    def draw(count: int) -> list[int]:
        return source.choices(range(vocabulary), k=count)

    history: list[int] = []
    for step in (Workload(workload.depth, 0, 0),) * bool(workload.depth) + workload.steps:
        held, count = len(history), max(1, step.generated)
        history += draw(max(1, step.prompt))
        if not held and (workload.depth or workload.turns):
            # The next request has the cache on, and must not find an earlier run in it.
            history[:SALT] = random.choices(range(vocabulary), k=min(SALT, len(history)))
        reply = client.complete(history, count, cache=held > 0)
        if reply.reused > held:
            raise HeadraceError(f"{client.url} reused {reply.reused - held} new tokens; turn its cache off")
        if reply.written != count:
            advice = "it must honour ignore_eos, and have room in its context"
            raise HeadraceError(f"{client.url} wrote {reply.written} tokens of {count}; {advice}")
        unseen = draw(step.generated)  # drawn either way, so that every server gets the same ids next
        history += reply.ids if len(reply.ids) == step.generated else unseen
        if held or not workload.depth:
            yield reply


def probe(client: Client, prompt: str | list[int] = PROBE, count: int = PROBE_TOKENS) -> Reply:
    return client.complete(prompt, count, cache=False, greedy=True)
