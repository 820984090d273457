"""Two servers, timed in turn on the same token ids."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from headrace.bench.servers.card import Card
from headrace.bench.servers.client import Client, Identity, Reply
from headrace.bench.servers.play import DEFAULT_VOCABULARY, PROBE_TOKENS, play, probe
from headrace.bench.servers.target import Target
from headrace.bench.workloads import Workload
from headrace.progress import Progress, silent

PROBED_VISITS = 3  # A, B, and A against itself


@dataclass
class Visit:
    identity: Identity
    runs: dict[Workload, list[list[Reply]]] = field(default_factory=dict)  # the first is the cold one
    traffic: dict[Workload, dict[str, int]] = field(default_factory=dict)  # of an average warm run
    answers: dict[str, Reply] = field(default_factory=dict)
    gpu: str | None = None
    peak_bytes: int = 0  # the card's growth under a command; all that it holds under a URL

    def seconds(self, workload: Workload) -> list[float]:
        return [sum(reply.seconds for reply in run) for run in self.runs[workload]]


def alternate(
    targets: Sequence[Target],
    workloads: Sequence[Workload],
    rounds: int,
    repetitions: int,
    gpu: int,
    progress: Progress = silent,
) -> list[Visit]:
    """A, then B and A again for each round."""
    visits: list[Visit] = []
    for index in range(count := 2 * rounds + 1):
        target, stage = targets[index % 2], f"Visit {index + 1} of {count}, to {'AB'[index % 2]}"
        progress(stage, 0, len(workloads))
        with Card(gpu if target.is_local else None, only_memory=True) as card:
            others = card.now().used_bytes if target.is_started else 0
            with target.running() as client:
                visits.append(visit := Visit(client.identify(), gpu=card.name))
                vocabulary = visits[0].identity.vocabulary or DEFAULT_VOCABULARY
                for done, workload in enumerate(workloads, 1):
                    _time(client, workload, repetitions, vocabulary, visit)
                    progress(stage, done, len(workloads))
                if index < PROBED_VISITS:
                    visit.answers = _answers(client, workloads, vocabulary)
                visit.peak_bytes = max(0, card.take().used_bytes - others)
    return visits


def _time(client: Client, workload: Workload, repetitions: int, vocabulary: int, visit: Visit) -> None:
    def run(index: int) -> list[Reply]:
        return list(play(client, workload, random.Random(f"{workload.name} {index}"), vocabulary))

    cold, before = run(0), client.traffic()
    visit.runs[workload] = [cold, *map(run, range(1, 1 + repetitions))]
    after = client.traffic().items()
    visit.traffic[workload] = {name: (n - before[name]) // repetitions for name, n in after if name in before}


def _answers(client: Client, workloads: Sequence[Workload], vocabulary: int) -> dict[str, Reply]:
    """To a sentence, and to the longest prompt, which may take other paths through an engine."""
    answers = {"a sentence": probe(client)}
    if (length := max(workload.steps[0].prompt for workload in workloads) - PROBE_TOKENS) > 0:
        answers[f"{length:,} random ids"] = probe(
            client, random.Random(0).choices(range(vocabulary), k=length)
        )
    return answers
