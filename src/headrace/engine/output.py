"""Writing a reply, a token for each row of logits."""

import math
import time
from collections.abc import Generator
from typing import TYPE_CHECKING

import numpy as np

from headrace.engine.request import Event, Finished, Reading, Reason, Request, Token
from headrace.engine.sampler import Sampler, likeliest
from headrace.errors import ContextError
from headrace.kv_cache.outline import shared_length
from headrace.progress import Progress, silent
from headrace.spec_decode.draft import Draft
from headrace.text.stops import StopStrings

if TYPE_CHECKING:
    from headrace.engine.engine import Engine
    from headrace.engine.session import Session
    from headrace.runner.logits import Logits


class Writer:
    """Any thread may make one. That refuses a bad grammar, and a prompt that the engine cannot answer."""

    def __init__(self, engine: "Engine", request: Request) -> None:
        self._tokenizer, self._context, self._request = engine.tokenizer, engine.context, request
        if len(request.prompt) >= engine.context:
            raise ContextError(len(request.prompt), engine.context)
        engine.tokenizer.check(request.prompt)
        banned, grammar = engine.tokenizer.banned(request.ignore_eos), request.grammar
        self._constraint = None if grammar is None else engine.tokenizer.grammars.start(grammar, banned)
        self._sampler = Sampler(request.sampling, banned)
        self._characters, self._stops = engine.tokenizer.stream(request.special), StopStrings(request.stop)

        self.reach = math.inf if self._constraint or request.n_probs else self._sampler.reach
        self.history = list(request.prompt)
        self.cached = 0
        self.draft = Draft.up_to(len(request.prompt), request.max_tokens)
        self.reason: Reason | None = None  # why the reply has ended
        self.start = self._first = self._last = time.perf_counter()

    @property
    def written(self) -> int:
        return len(self.history) - len(self._request.prompt)

    @property
    def write_seconds(self) -> float:
        return self._last - self._first

    def reading(self, done: int, slot: int = 0) -> Reading:
        return Reading(len(self._request.prompt), self.cached, done, time.perf_counter() - self.start, slot)

    def write(self, logits: "Logits") -> Token | None:
        """The token after the history, unless the reply is to have none at all."""
        complete = self._constraint and self._constraint.complete
        self.reason = "stop_token" if complete else "max_tokens" if self._request.max_tokens == 0 else None
        token = None if self.reason else self._draw(logits)
        self._last = time.perf_counter()
        if self.written <= 1:
            self._first = self._last
        return token

    def finished(self) -> Finished:
        assert self.reason
        total, written = len(self._request.prompt), self.written
        counts = self.cached, total - self.cached, written, total + max(written - 1, 0)
        seconds = self._first - self.start, self.write_seconds
        guessing = self.draft.drafted, self.draft.accepted, self.draft.checks
        return Finished(self.reason, self._stops.found, *counts, *seconds, *guessing)

    def _draw(self, logits: "Logits") -> Token:
        constraint = self._constraint
        token = self._sampler.pick(logits, self.history, constraint.allowed if constraint else None)
        self.history.append(token)

        stopped = token in self._tokenizer.stop_tokens
        if constraint and not stopped:
            constraint.advance(token)
        if stopped or (constraint and constraint.complete):
            self.reason = "stop_token"
        elif len(self.history) == self._context:
            self.reason = "context"
        elif self.written == self._request.max_tokens:
            self.reason = "max_tokens"

        piece = "" if self._request.special and stopped else self._characters.push(token)
        text = self._stops.push(piece + (self._characters.flush() if self.reason else ""))
        if self._stops.found:
            self.reason = "stop_string"
        elif self.reason:
            text += self._stops.flush()
        n_probs = self._request.n_probs
        return _scored(token, text, logits.values.numpy(), n_probs) if n_probs else Token(token, text)


def answer(session: "Session", request: Request, progress: Progress = silent) -> Generator[Event, None, None]:
    """One `Reading` before any work, a `Token` for each token written, then `Finished`.

    `progress` follows the reading of the prompt. Raising from it, or closing the generator, cancels the
    request and leaves the session fit for the next.
    """
    writer = Writer(session.engine, request)
    # The last token is read again even if it is held, because its logits were not kept.
    shared = shared_length(session.tokens, writer.history[:-1]) if request.cache_prompt else 0
    writer.cached = session.rewind(shared)
    yield writer.reading(writer.cached)
    logits = session._append(writer.history[writer.cached :], progress)
    while token := writer.write(logits):
        yield token
        if writer.reason:
            break
        logits = session._step(token.id, writer.draft)
    yield writer.finished()


def _scored(token: int, text: str, logits: np.ndarray, n_probs: int) -> Token:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    ids = likeliest(logits, n_probs)
    return Token(
        token, text, float(logprobs[token]), list(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))
    )
