"""What a slot of the decoder is believed to hold. No route tells, short of saving it."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.handoff.client import Json
from headrace.kv_cache.entry import common_prefix_length

WINDOW_REWIND = 256  # llama-server's ring has a micro-batch of spare cells, by default twice this
CHECKPOINT_GAP = 4  # it takes a checkpoint so far before the end of a prompt that it reads


@dataclass(eq=False)
class Seat:
    """A wrong belief costs time, never the answer: the decoder compares the tokens itself."""

    id: int
    rewind: float  # how far back this model's state can go
    stops: Collection[int]
    tokens: list[int] = field(default_factory=list)
    unseen: int = 0  # tokens after those: a reply, whose ids most dialects leave out
    checkpoint: int = 0
    # A restored state lacks what is before this. Asked to go there, some decoders answer wrongly or abort.
    floor: int = 0
    used: float = 0.0

    def __post_init__(self) -> None:
        self.floor = int(self.rewind < math.inf)  # an earlier run may have restored something

    @property
    def held(self) -> int:
        return len(self.tokens) + self.unseen

    def shared(self, prompt: list[int], hopeful: bool = False) -> int:
        """The reply counts if the prompt has a stop token just where it ended, or if one is `hopeful`."""
        shared = common_prefix_length(self.tokens, prompt[:-1])
        follows = shared == len(self.tokens) and self.held < len(prompt)
        return self.held if follows and (hopeful or prompt[self.held] in self.stops) else shared

    def reusable(self, prompt: list[int], hopeful: bool = False) -> int:
        shared = self.shared(prompt, hopeful)
        if shared >= max(self.floor, self.held - self.rewind):
            return shared
        return self.checkpoint if self.floor <= self.checkpoint <= shared else 0

    def returnable(self, prompt: list[int], hopeful: bool = False) -> int:
        """How much of the prompt a save of the slot would give."""
        shared = self.shared(prompt, hopeful)
        return shared if shared == self.held or self.rewind == math.inf else 0

    def appeal(self, prompt: list[int]) -> tuple[int, float]:
        """Its own conversation has the first claim on it. Others take the one that has rested longest."""
        shared = self.shared(prompt)
        return shared if 2 * shared > len(self.tokens) else 0, -self.used

    def hold(self, tokens: list[int], unseen: int = 0) -> None:
        self.tokens, self.unseen = tokens, unseen
        self.checkpoint *= self.checkpoint <= len(tokens)

    def begin(self, prompt: list[int], reuse: bool) -> bool:
        """A request is about to be sent. Returns whether the decoder may use what it holds."""
        kept = self.reusable(prompt) if reuse else 0
        self.hold(prompt[:kept], unseen=1)  # all that is sure, should it be cut short
        self.used = time.monotonic()
        return reuse and bool(kept or not self.floor)

    def end(self, prompt: list[int], timings: Json) -> None:
        self.hold(prompt, max(0, timings["predicted_n"] - 1))
        if not timings["cache_n"]:
            self.floor = self.checkpoint = 0
        if prompt and timings["prompt_n"] > CHECKPOINT_GAP:
            self.checkpoint = len(prompt) - CHECKPOINT_GAP


# MERGED: Whether handing a prompt over is quicker than letting the decoder read it, and by which way.
MEMORY = 0.75  # the weight that is left to earlier observations by each new one
FEWEST_TIMED = 32  # a shorter prompt shows the decoder's time for a step, and not its rate


@dataclass
class Rate:
    """Large and recent observations count most."""

    amount: float = 0.0
    seconds: float = 0.0

    def observe(self, amount: float, seconds: float) -> None:
        self.amount, self.seconds = MEMORY * self.amount + amount, MEMORY * self.seconds + seconds

    def time_for(self, amount: float) -> float:
        return amount * self.seconds / self.amount


class Lengths(NamedTuple):
    """In tokens."""

    total: int  # to be handed over
    ours: int = 0  # of those, in the engine's cache
    theirs: int = 0  # of those, in the decoder's
    returnable: int = 0  # of those, that a save of its slot would give
    held: int = 0  # by that slot, all of which a save writes


@dataclass
class Costs:
    prefill: Callable[[int, int], float]  # seconds for so many tokens, after so many
    size: Callable[[int], int]  # of a file with so many
    decoder: Rate  # of tokens that it reads
    transfer: Rate  # of bytes
    threshold: int | None = None

    def pays(self, lengths: Lengths) -> bool:
        spared = lengths.total - lengths.theirs
        if spared <= 0:
            return False
        if self.threshold is not None:
            return spared + 1 >= self.threshold
        reading = min(self._reading(lengths.total, lengths.ours), self._bringing_back(lengths))
        return reading + self.transfer.time_for(self.size(lengths.total)) < self.decoder.time_for(spared)

    def brings_back(self, lengths: Lengths) -> bool:
        return self._bringing_back(lengths) < self._reading(lengths.total, lengths.ours)

    def _reading(self, total: int, cached: int) -> float:
        return self.prefill(max(1, total - cached), cached)

    def _bringing_back(self, lengths: Lengths) -> float:
        if lengths.returnable <= lengths.ours:
            return math.inf
        return self.transfer.time_for(self.size(lengths.held)) + self._reading(
            lengths.total, lengths.returnable
        )
