"""The engine's one kind of request, and the events that answer it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from headrace.config import Pooling
from headrace.engine.sampler import SamplingParams
from headrace.errors import HeadraceError
from headrace.text.reasoning import ReasoningMarkers

if TYPE_CHECKING:
    import numpy as np

    from headrace.kv_cache.host_state import HostState
    from headrace.vision.tokens import ImageSpan

MAX_BIAS = 1e6  # as for the penalties, so that a logit stays finite


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]  # all of it, including what may be cached
    max_tokens: int | None = None  # None: until the model stops or the context is full
    sampling: SamplingParams = field(default_factory=SamplingParams)
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # by id. Minus infinity bans a token
    infill_sampler: bool = False
    stop: Sequence[str] = ()  # not looked for in the reasoning
    min_indent: int = 0  # the reply ends at a later line that is indented by less
    max_seconds: float = math.inf  # of decoding, after which the reply ends with its line
    ignore_eos: bool = False  # stop tokens are never sampled
    n_probs: int = 0  # how many of the likeliest tokens to report at each step
    post_sampling_probs: bool = False  # report those that the token was drawn by, not the model's own
    timings_per_token: bool = False
    cache_prompt: bool = True  # reuse what the prompt shares with earlier ones
    special: bool = False  # control tokens are spelled out in the text, stop tokens apart
    grammar: str | None = None  # what the reply must match, in llguidance's Lark syntax
    reasoning: ReasoningMarkers | None = None  # if the reply may have any. They need `special`
    reasoning_budget: int | None = None  # tokens, after which the reasoning is closed. None: no limit
    reasoning_budget_message: str = ""  # the reasoning's last words in that case
    boundaries: Sequence[int] = ()  # of messages: where later prompts may diverge from this one, in order
    images: Sequence["ImageSpan"] = ()  # in the prompt, in order
    slot: int | None = None  # None: any
    returns_state: bool = False
    pooling: Pooling | None = None  # the answer is then an embedding, and no slot or prefix cache is used

    def __post_init__(self) -> None:
        if len(self.prompt) == 0:
            raise HeadraceError("the prompt is empty")
        for name in ("max_tokens", "n_probs", "reasoning_budget"):
            if (count := getattr(self, name)) is not None and count < 0:
                raise HeadraceError(f"{name} must be 0 or more, not {count}")
        for bias in self.logit_bias.values():
            if not (abs(bias) <= MAX_BIAS or bias == -math.inf):
                raise HeadraceError(f"logit_bias must be from {-MAX_BIAS:g} to {MAX_BIAS:g}, not {bias}")


class Timings(NamedTuple):
    """Of an unfinished reply. See `Finished`."""

    cached: int
    prefilled: int
    prefill_seconds: float
    generated: int = 0
    decode_seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class PrefillProgress:
    """In tokens. `done` includes `cached`."""

    total: int
    cached: int
    done: int
    seconds: float
    slot: int = 0
    diverged_at: int | None = None  # where the prompt differs from the nearest cached conversation


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # what this token lets out: whole characters, and no part of a stop string
    logprob: float | None = None  # only with n_probs
    top_logprobs: Sequence[tuple[int, float]] = ()  # up to n_probs ids, each with its logprob
    timings: Timings | None = None  # if the request asked for them


# "stop_token" also when the grammar lets nothing more follow, and "max_tokens" for the limits on lines.
Reason = Literal["stop_token", "stop_string", "max_tokens", "context", "pooled"]


@dataclass(frozen=True)
class Finished:
    reason: Reason
    stop_string: str | None
    cached: int  # prompt tokens reused
    prefilled: int  # prompt tokens computed
    generated: int
    held: int  # tokens whose state is kept: the last one generated is not among them
    prefill_seconds: float  # until the first token
    decode_seconds: float  # from the first token to the last, so for `generated - 1` steps
    drafted: int = 0  # draft tokens that were verified
    accepted: int = 0  # those that were right, each of which saved a step
    verify_steps: int = 0  # decode steps that had any
    state: "HostState | None" = None  # if the request asked for it
    embedding: "np.ndarray | None" = None  # of a request with a pooling: what `pool` gives


Event = PrefillProgress | Token | Finished

Deliver = Callable[[Event | Exception], None]
"""Takes a request's events on the engine's thread, so it must neither block nor raise. The last is
`Finished` or an exception, unless the request is cancelled."""


@dataclass
class Totals:
    """What the scheduler has done. The sums are over the requests that have finished."""

    cached: int = 0
    prefilled: int = 0
    generated: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0
    verify_steps: int = 0

    longest: int = 0  # tokens of a prompt and its reply
    prefill_rate: float = 0.0  # tokens a second, of the latest request
    decode_rate: float = 0.0
    passes: int = 0
    sequences: int = 0  # in all the passes together

    def add(self, end: Finished) -> None:
        for name in (*Timings._fields, "verify_steps"):
            setattr(self, name, getattr(self, name) + getattr(end, name))
        self.longest = max(self.longest, end.cached + end.prefilled + end.generated)
        if end.prefill_seconds:
            self.prefill_rate = end.prefilled / end.prefill_seconds
        if end.decode_seconds:
            self.decode_rate = (end.generated - 1) / end.decode_seconds

    def add_pass(self, sequences: int) -> None:
        self.passes += 1
        self.sequences += sequences
