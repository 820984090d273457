"""The engine's one kind of request, and how a session answers it."""

import itertools
import operator
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from headrace.engine.sampling import Sampler, Sampling, likeliest
from headrace.errors import ContextError, HeadraceError
from headrace.progress import Progress, silent
from headrace.text.stops import StopStrings

if TYPE_CHECKING:
    from headrace.engine.engine import Engine
    from headrace.engine.session import Session


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]  # all of it, including what the session may already hold
    max_tokens: int | None = None  # None: until the model stops or the context is full
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    ignore_eos: bool = False  # stop tokens are never chosen
    n_probs: int = 0  # how many of the likeliest tokens to report at each step
    cache_prompt: bool = True  # reuse what the prompt shares with the session's tokens
    special: bool = False  # control tokens are spelled out in the text, stop tokens apart
    grammar: str | None = None  # what the reply must match, in llguidance's Lark syntax

    def __post_init__(self) -> None:
        if len(self.prompt) == 0:
            raise HeadraceError("the prompt is empty")
        for name, count in (("max_tokens", self.max_tokens), ("n_probs", self.n_probs)):
            if count is not None and count < 0:
                raise HeadraceError(f"{name} must be 0 or more, not {count}")

    def check(self, engine: "Engine") -> None:
        """Refuses a prompt that `engine` cannot read or has no room to answer, and a bad grammar."""
        if len(self.prompt) >= engine.context:
            raise ContextError(len(self.prompt), engine.context)
        engine.tokenizer.check(self.prompt)
        if self.grammar is not None:
            engine.tokenizer.grammars.check(self.grammar)


@dataclass(frozen=True)
class Reading:
    """How far the prompt has been read, in tokens. `done` includes `cached`."""

    total: int
    cached: int
    done: int
    seconds: float


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # what this token lets out: whole characters, and no part of a stop string
    logprob: float | None = None  # the model's own, before any sampling setting; only with n_probs
    likeliest: Sequence[tuple[int, float]] = ()  # n_probs ids, each with its logprob


Reason = Literal["stop_token", "stop_string", "max_tokens", "context"]


@dataclass(frozen=True)
class Finished:
    reason: Reason  # "stop_token" also when the grammar lets nothing more follow
    stop_string: str | None
    cached: int  # prompt tokens reused
    read: int  # prompt tokens evaluated
    written: int
    held: int  # tokens in the session now: the last one written is not among them
    read_seconds: float  # until the first token
    write_seconds: float  # from the first token to the last, so for `written - 1` steps


Event = Reading | Token | Finished


def answer(session: "Session", request: Request, progress: Progress = silent) -> Generator[Event, None, None]:
    """One `Reading` before any work, a `Token` for each token written, then `Finished`.

    `progress` follows the reading of the prompt. Raising from it, or closing the generator, cancels the
    request and leaves the session fit for the next.
    """
    start = time.perf_counter()
    request.check(session.engine)
    tokenizer = session.engine.tokenizer
    history = list(request.prompt)
    total = len(history)
    banned = tokenizer.banned(request.ignore_eos)
    constraint = None if request.grammar is None else tokenizer.grammars.start(request.grammar, banned)

    # The last token is read again even if it is held, because its logits were not kept.
    shared = min(_shared_length(session.tokens, history), total - 1) if request.cache_prompt else 0
    cached = session.rewind(shared)
    yield Reading(total, cached, cached, time.perf_counter() - start)
    logits = session.prefill(history[cached:], progress)
    first = last = time.perf_counter()

    sampler = Sampler(request.sampling, banned)
    characters, stops = tokenizer.stream(request.special), StopStrings(request.stop)
    reason: Reason | None = "max_tokens" if request.max_tokens == 0 else None
    if constraint and constraint.complete:
        reason = "stop_token"
    while reason is None:
        token = sampler.pick(logits, history, constraint.allowed if constraint else None)
        history.append(token)
        last = time.perf_counter()
        if len(history) == total + 1:
            first = last

        stopped = token in tokenizer.stop_tokens
        if constraint and not stopped:
            constraint.advance(token)
        if stopped or (constraint and constraint.complete):
            reason = "stop_token"
        elif len(history) == session.engine.context:
            reason = "context"
        elif len(history) - total == request.max_tokens:
            reason = "max_tokens"
        hidden = request.special and stopped
        text = stops.push(("" if hidden else characters.push(token)) + (characters.flush() if reason else ""))
        if stops.found:
            reason = "stop_string"
        elif reason:
            text += stops.flush()

        yield _token_event(token, text, logits.numpy(), request.n_probs)
        if reason is None:
            logits = session.prefill([token])

    written = len(history) - total
    held = total + max(written - 1, 0)
    yield Finished(reason, stops.found, cached, total - cached, written, held, first - start, last - first)


def _shared_length(held: Sequence[int], prompt: Sequence[int]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, held, prompt))
    return next(differences, min(len(held), len(prompt)))


def _token_event(token: int, text: str, logits: np.ndarray, n_probs: int) -> Token:
    if n_probs == 0:
        return Token(token, text)
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    ids = likeliest(logits, n_probs)
    return Token(
        token, text, float(logprobs[token]), list(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))
    )
