"""What a slot of the decoder is believed to hold. No route tells, short of saving it."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from headrace.handoff.decoder import Json
from headrace.kv_cache.outline import shared_length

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
        shared = shared_length(self.tokens, prompt[:-1])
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
