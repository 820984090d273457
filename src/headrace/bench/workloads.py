"""The tests that a benchmark times, parsed from llama-bench's list syntax."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from headrace.errors import HeadraceError

MAX_VALUES = 256  # in one option's list
RUN_LENGTH = 64  # consecutive ids
AGENT_TURNS = 20
AGENT_SIZES = "16384,300,100"  # the first prompt, what each turn adds, and each reply

Values = list[str] | None  # what a repeatable option was given

_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?:([+*])(\d{1,9}))?)?", re.ASCII)
_PAIR = re.compile(r"(\d{1,9}),(\d{1,9})", re.ASCII)
_SIZES = re.compile(",".join([r"([1-9]\d{0,8})"] * 3), re.ASCII)


@dataclass(frozen=True)
class Workload:
    """With `depth` tokens already in the context, prefill `prompt` tokens, then decode `generated`."""

    prompt: int
    generated: int
    depth: int
    turns: tuple["Workload", ...] = ()  # an agent's requests, which add up to the above

    @property
    def requests(self) -> tuple["Workload", ...]:
        return self.turns or (self,)

    @property
    def counts(self) -> dict[str, int]:
        """The fields of a JSON record that describe the test."""
        turns = len(self.requests) - 1
        return {"n_prompt": self.prompt, "n_gen": self.generated, "n_depth": self.depth, "n_turns": turns}

    @property
    def context(self) -> int:
        return self.depth + self.prompt + self.generated

    @property
    def name(self) -> str:
        if self.turns:
            return "agent"
        parts = [f"{kind}{count}" for kind, count in (("pp", self.prompt), ("tg", self.generated)) if count]
        return "+".join(parts) + (f" @ d{self.depth}" if self.depth else "")


def agent(first: int, added: int, reply: int, turns: int = AGENT_TURNS) -> Workload:
    """An agent's task: a long prompt and a reply, then `turns` times `added` new tokens and a reply."""
    requests = [Workload(first, reply, 0)]
    for _ in range(turns):
        requests.append(Workload(added, reply, requests[-1].context))
    return Workload(first + turns * added, (1 + turns) * reply, 0, tuple(requests))


def random_runs(rng: random.Random, vocabulary: int, count: int) -> list[int]:
    """Runs of ids from random starts: noise to a trained model, but topics to a synthetic one's routers."""
    starts = rng.choices(range(vocabulary), k=-(-count // RUN_LENGTH))
    return [(starts[index // RUN_LENGTH] + index % RUN_LENGTH) % vocabulary for index in range(count)]


def parse_workloads(
    prompts: Values, generated: Values, pairs: Values, depths: Values, agent_sizes: str | None = None
) -> list[Workload]:
    """Returns the tests that -p, -n, -pg and -d call for, in llama-bench's order, then the agent's."""
    tests = [
        *((count, 0) for count in parse_counts("-p", prompts or ["512"])),
        *((0, count) for count in parse_counts("-n", generated or ["128"])),
        *map(_parse_pair, pairs or []),
    ]
    workloads = [
        Workload(*test, depth) for depth in parse_counts("-d", depths or ["0"]) for test in tests if any(test)
    ]
    if agent_sizes is not None:
        if not (sizes := _SIZES.fullmatch(agent_sizes)):
            raise HeadraceError(f"--agent-sizes {agent_sizes!r} is not three counts, like {AGENT_SIZES}")
        workloads.append(agent(*map(int, sizes.groups())))
    if not workloads:
        raise HeadraceError("there is nothing to time: give -p, -n or -pg a count above 0")
    return workloads


def parse_counts(flag: str, values: Sequence[str]) -> list[int]:
    """Expands comma-separated lists of `N`, `FIRST-LAST`, `FIRST-LAST+STEP` and `FIRST-LAST*FACTOR`."""
    items = (item.strip() for value in values for item in value.removesuffix(",").split(","))
    counts = list(islice((count for item in items for count in _expand(flag, item)), MAX_VALUES + 1))
    if len(counts) > MAX_VALUES:
        raise HeadraceError(
            f"{flag} lists more than {MAX_VALUES} values; give a range a step, as in 512-8192*2"
        )
    return counts


def _expand(flag: str, item: str) -> Iterator[int]:
    match = _RANGE.fullmatch(item)
    if not match:
        raise HeadraceError(f"{flag} {item!r} is not a count or a range like 512, 0-4096+1024 or 512-8192*2")
    count, last, step = int(match[1]), int(match[2] or match[1]), int(match[4] or 1)
    while True:
        following = count * step if match[3] == "*" else count + step
        if count > last or following <= count:
            raise HeadraceError(f"{flag} {item!r} is a range that does not rise")
        yield count
        if following > last:
            return
        count = following


def _parse_pair(pair: str) -> tuple[int, int]:
    match = _PAIR.fullmatch(pair)
    if not match:
        raise HeadraceError(f"-pg {pair!r} is not a prompt length and a count to generate, like 512,128")
    return int(match[1]), int(match[2])
