"""Turns logits into a reply: samples, applies the grammar, detokenizes and stops."""

import math
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from headrace.engine.request import Deliver, Event, Finished, PrefillProgress, Reason, Request, Token
from headrace.engine.sampler import Sampler, top_k_indices
from headrace.errors import ContextError
from headrace.spec_decode.draft_state import DraftState
from headrace.text.detokenizer import StopStrings

if TYPE_CHECKING:
    from headrace.kv_cache.manager import Sequence
    from headrace.runner.logits import Logits
    from headrace.text.tokenizer import Tokenizer


def check_prompt(request: Request, tokenizer: "Tokenizer", context: int) -> None:
    """Raises unless the prompt is made of tokens, and leaves room for a reply."""
    if len(request.prompt) >= context:
        raise ContextError(len(request.prompt), context)
    tokenizer.check(request.prompt)


class OutputProcessor:
    """Appends to `tokens`, which begin with the prompt. Any thread may make one; a bad grammar raises."""

    def __init__(self, request: Request, tokens: list[int], tokenizer: "Tokenizer", context: int) -> None:
        self.request, self.tokens, self._tokenizer, self._context = request, tokens, tokenizer, context
        banned, grammar = tokenizer.banned(request.ignore_eos), request.grammar
        self._constraint = None if grammar is None else tokenizer.grammars.start(grammar, banned)
        self._sampler = Sampler(request.sampling, banned)
        self._characters, self._stops = tokenizer.stream(request.special), StopStrings(request.stop)
        # Of the highest.
        self.logits_needed = math.inf if self._constraint or request.n_probs else self._sampler.logits_needed
        self.prompt_tokens, self.cached, self.generated = len(request.prompt), 0, 0
        self.draft = DraftState.for_request(len(request.prompt), request.max_tokens)
        self.reason: Reason | None = None  # why the reply has ended
        self.started_at = self._first_at = self._last_at = time.perf_counter()

    @property
    def decode_seconds(self) -> float:
        return self._last_at - self._first_at

    def progress(self, done: int, slot: int = 0) -> PrefillProgress:
        return PrefillProgress(
            self.prompt_tokens, self.cached, done, time.perf_counter() - self.started_at, slot
        )

    def process(self, logits: "Logits") -> Token | None:
        """Samples the next token, unless the reply is to have none at all."""
        complete = self._constraint and self._constraint.complete
        self.reason = "stop_token" if complete else "max_tokens" if self.request.max_tokens == 0 else None
        token = None if self.reason else self._sample(logits)
        self._last_at = time.perf_counter()
        if self.generated <= 1:
            self._first_at = self._last_at
        return token

    def finished(self) -> Finished:
        assert self.reason
        total, generated = self.prompt_tokens, self.generated
        counts = self.cached, total - self.cached, generated, total + max(generated - 1, 0)
        seconds = self._first_at - self.started_at, self.decode_seconds
        drafts = self.draft.drafted, self.draft.accepted, self.draft.verify_steps
        return Finished(self.reason, self._stops.found, *counts, *seconds, *drafts)

    def _sample(self, logits: "Logits") -> Token:
        constraint = self._constraint
        token = self._sampler.sample(logits, self.tokens, constraint.allowed if constraint else None)
        self.tokens.append(token)
        self.generated += 1

        stopped = token in self._tokenizer.stop_tokens
        if constraint and not stopped:
            constraint.advance(token)
        if stopped or (constraint and constraint.complete):
            self.reason = "stop_token"
        elif len(self.tokens) == self._context:
            self.reason = "context"
        elif self.generated == self.request.max_tokens:
            self.reason = "max_tokens"

        text = "" if self.request.special and stopped else self._characters.push(token)
        text = self._stops.push(text + (self._characters.flush() if self.reason else ""))
        if self._stops.found:
            self.reason = "stop_string"
        elif self.reason:
            text += self._stops.flush()
        n_probs = self.request.n_probs
        return _with_logprobs(token, text, logits.values.numpy(), n_probs) if n_probs else Token(token, text)


@dataclass(eq=False)
class RequestState:
    """A request on its way through the scheduler.

    A session's is `detached`: it brings its own sequence, takes no slot, and leaves after each token.
    """

    output: OutputProcessor
    deliver: Deliver
    sequence: "Sequence | None" = None  # while it runs
    detached: bool = False
    logits: "Logits | None" = None  # after the sequence's last token, and after each verified draft token
    first_logit: int | None = None  # from this position on, the prompt's logits go to `prompt_logits`
    prompt_logits: "list[Logits]" = field(default_factory=list)
    cancelled: bool = False  # any thread may set it
    isolated: bool = False  # its last pass failed, so its next is its own
    slot: int = 0
    chunk_tokens: int = 0  # of the prompt, in each pass
    progress: PrefillProgress | None = None  # the latest
    checkpoint_lengths: list[int] = field(default_factory=list)  # to be taken, the most useful first

    def send(self, event: Event | Exception) -> None:
        if not self.cancelled:
            self.deliver(event)


def _with_logprobs(token: int, text: str, logits: np.ndarray, n_probs: int) -> Token:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    ids = top_k_indices(logits, n_probs)
    return Token(
        token, text, float(logprobs[token]), list(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))
    )
