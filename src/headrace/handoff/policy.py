"""Decides whether a handoff is faster, from what the decode server has cached and from measured rates."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.handoff.client import Json
from headrace.kv_cache.entry import common_prefix_length

WINDOW_REWIND = 256  # llama-server's sliding-window cache has a spare micro-batch, by default twice this
CHECKPOINT_GAP = 4  # it takes a checkpoint this far before the end of a prompt that it prefills
DECAY = 0.75  # the weight that each new observation leaves to earlier ones


@dataclass(eq=False)
class RemoteSlot:
    """An estimate of what a slot of the decode server holds. No route tells, short of saving the slot.

    A wrong estimate costs time but never changes the reply, since the server compares the tokens itself.
    """

    id: int
    max_rewind: float  # how far this model's state can be rewound
    stop_tokens: Collection[int]
    tokens: list[int] = field(default_factory=list)
    unseen: int = 0  # tokens after those: a reply, whose ids most APIs leave out
    checkpoint: int = 0
    # A restored state cannot be rewound below this. Asked to, some builds answer wrongly or abort.
    min_length: int = 0
    last_used: float = 0.0

    def __post_init__(self) -> None:
        self.min_length = int(self.max_rewind < math.inf)  # an earlier run may have restored something

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unseen

    def common_prefix(self, prompt: list[int], optimistic: bool = False) -> int:
        """The unseen reply counts if the prompt has a stop token just where it ended, or if `optimistic`."""
        common = common_prefix_length(self.tokens, prompt[:-1])
        extends = common == len(self.tokens) and self.length < len(prompt)
        return self.length if extends and (optimistic or prompt[self.length] in self.stop_tokens) else common

    def reusable(self, prompt: list[int], optimistic: bool = False) -> int:
        """How much of the prompt the server could reuse."""
        common = self.common_prefix(prompt, optimistic)
        if common >= max(self.min_length, self.length - self.max_rewind):
            return common
        return self.checkpoint if self.min_length <= self.checkpoint <= common else 0

    def fetchable(self, prompt: list[int], optimistic: bool = False) -> int:
        """How much of the prompt a save of the slot would give."""
        common = self.common_prefix(prompt, optimistic)
        return common if common == self.length or self.max_rewind == math.inf else 0

    def priority(self, prompt: list[int]) -> tuple[int, float]:
        """Ranks the slot of the prompt's own conversation first, and then the least recently used."""
        common = self.common_prefix(prompt)
        return common if 2 * common > len(self.tokens) else 0, -self.last_used

    def set_tokens(self, tokens: list[int], unseen: int = 0) -> None:
        self.tokens, self.unseen = tokens, unseen
        self.checkpoint *= self.checkpoint <= len(tokens)

    def begin(self, prompt: list[int], reuse: bool) -> bool:
        """Records that a request is about to be sent. Returns whether the server may use its cache."""
        kept = self.reusable(prompt) if reuse else 0
        self.set_tokens(prompt[:kept], unseen=1)  # all that is certain if the request is aborted
        self.last_used = time.monotonic()
        return reuse and bool(kept or not self.min_length)

    def end(self, prompt: list[int], timings: Json) -> None:
        self.set_tokens(prompt, max(0, timings["predicted_n"] - 1))
        if not timings["cache_n"]:
            self.min_length = self.checkpoint = 0
        if prompt and timings["prompt_n"] > CHECKPOINT_GAP:
            self.checkpoint = len(prompt) - CHECKPOINT_GAP


@dataclass
class Rate:
    """A moving average, in which large and recent observations count most."""

    amount: float = 0.0
    seconds: float = 0.0

    def observe(self, amount: float, seconds: float) -> None:
        self.amount, self.seconds = DECAY * self.amount + amount, DECAY * self.seconds + seconds

    def time_for(self, amount: float) -> float:
        return amount * self.seconds / self.amount


class TokenCounts(NamedTuple):
    total: int  # to be handed off
    local: int = 0  # of those, in the engine's cache
    remote: int = 0  # of those, in the decode server's
    fetchable: int = 0  # of those, that a save of its slot would give
    slot_length: int = 0  # all that such a save writes


@dataclass
class HandoffPolicy:
    prefill_seconds: Callable[[int, int], float]  # for a number of new tokens, after a number of cached ones
    file_size: Callable[[int], int]  # for a number of tokens
    remote_prefill: Rate  # in tokens
    transfer: Rate  # in bytes
    min_tokens: int | None = None  # replaces the prediction

    def should_hand_off(self, counts: TokenCounts) -> bool:
        missing = counts.total - counts.remote
        if missing <= 0:
            return False
        if self.min_tokens is not None:
            return missing + 1 >= self.min_tokens
        prefill = min(self._prefill(counts.total, counts.local), self._fetch_and_prefill(counts))
        return prefill + self._transfer(counts.total) < self.remote_prefill.time_for(missing)

    def should_fetch(self, counts: TokenCounts) -> bool:
        """Whether to continue from the decode server's state rather than from the engine's cache."""
        return self._fetch_and_prefill(counts) < self._prefill(counts.total, counts.local)

    def _prefill(self, total: int, cached: int) -> float:
        return self.prefill_seconds(max(1, total - cached), cached)

    def _transfer(self, tokens: int) -> float:
        return self.transfer.time_for(self.file_size(tokens))

    def _fetch_and_prefill(self, counts: TokenCounts) -> float:
        if counts.fetchable <= counts.local:
            return math.inf
        return self._transfer(counts.slot_length) + self._prefill(counts.total, counts.fetchable)
