"""Turns logits into a reply: samples, applies the grammar, detokenizes and stops."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from headrace.config import MAX_DRAFT_TOKENS
from headrace.engine.infill import narrow_for_infill
from headrace.engine.pooling import pool
from headrace.engine.reasoning_budget import ReasoningBudget
from headrace.engine.request import Deliver, Event, Finished, PrefillProgress, Reason, Request, Timings, Token
from headrace.engine.sampler import Distribution, Sampler, top_k_indices
from headrace.errors import ContextError, HeadraceError
from headrace.spec_decode.draft_state import DraftState
from headrace.text.detokenizer import MinIndent, StopStrings
from headrace.text.reasoning import AnswerStops, ReasoningTracker
from headrace.vision.tokens import ImageSpan, without_images

if TYPE_CHECKING:
    from torch import Tensor

    from headrace.kv_cache.manager import Sequence
    from headrace.runner.logits import Logits
    from headrace.text.tokenizer import Tokenizer


def check_prompt(request: Request, tokenizer: "Tokenizer", context: int) -> None:
    """Raises unless the prompt is made of tokens, and leaves room for a reply."""
    if len(request.prompt) >= context:
        raise ContextError(len(request.prompt), context)
    tokenizer.check(without_images(request.prompt, request.images) if request.images else request.prompt)


class OutputProcessor:
    """Appends to `tokens`, which begin with the prompt. Any thread may make one; a bad grammar raises."""

    def __init__(self, request: Request, tokens: list[int], tokenizer: "Tokenizer", context: int) -> None:
        self.request, self.tokens, self._tokenizer, self._context = request, tokens, tokenizer, context
        tokenizer.check(list(request.logit_bias))
        bias = {**request.logit_bias, **dict.fromkeys(tokenizer.banned(request.ignore_eos), -math.inf)}
        self._banned = {token for token, value in bias.items() if value == -math.inf}
        if len(self._banned) >= tokenizer.size:
            raise HeadraceError("logit_bias bans every token")
        grammar = request.grammar
        self._constraint = None if grammar is None else tokenizer.grammars.start(grammar, self._banned)
        self._sampler = Sampler(request.sampling, bias)
        self._characters, self._stops = tokenizer.stream(request.special), StopStrings(request.stop)
        self._indent = MinIndent(request.min_indent) if request.min_indent else None
        self._budget: ReasoningBudget | None = None
        if request.reasoning and (request.stop or request.reasoning_budget is not None):
            self._stops = AnswerStops(request.stop, tracker := ReasoningTracker(request.reasoning))
            if request.reasoning_budget is not None:
                closing = tokenizer.encode(request.reasoning_budget_message, False, parse_special=False)
                closing += tokenizer.encode(request.reasoning.closing, add_special=False)
                self._budget = ReasoningBudget(request.reasoning_budget, closing, tracker)
        self.prompt_tokens, self.cached, self.generated = len(request.prompt), 0, 0
        self.diverged_at: int | None = None
        self.draft = DraftState.for_request(len(request.prompt), request.max_tokens)
        self.reason: Reason | None = None  # why the reply has ended
        self.started_at = self._first_at = self._last_at = time.perf_counter()

    @property
    def decode_seconds(self) -> float:
        return self._last_at - self._first_at

    @property
    def logits_needed(self) -> float:
        """How many of each row's highest logits the next pass must return."""
        if self._constraint or (self.request.n_probs and not self.request.post_sampling_probs):
            return math.inf
        return self._sampler.logits_needed(self.tokens, MAX_DRAFT_TOKENS)

    def progress(self, done: int, slot: int = 0) -> PrefillProgress:
        seconds = time.perf_counter() - self.started_at
        return PrefillProgress(self.prompt_tokens, self.cached, done, seconds, slot, self.diverged_at)

    def process(self, logits: "Logits") -> Token | None:
        """Samples the next token, unless the reply is to have none at all."""
        complete = self._constraint and self._constraint.complete
        self.reason = "stop_token" if complete else "max_tokens" if self.request.max_tokens == 0 else None
        token = None if self.reason else self._sample(logits)
        self._last_at = time.perf_counter()
        if self.generated <= 1:
            self._first_at = self._last_at
        if token and self.request.timings_per_token:
            return replace(token, timings=self._timings())
        return token

    def finished(self) -> Finished:
        assert self.reason
        return Finished(
            self.reason,
            self._stops.found,
            held=self.prompt_tokens + max(self.generated - 1, 0),
            verify_steps=self.draft.verify_steps,
            **self._timings()._asdict(),
        )

    def pooled(self, hidden_states: list[np.ndarray], share: float) -> Finished:
        """Ends a request with a pooling, given the rows of each of its passes.

        It is charged its `share` of the time, so that the times of inputs that ran together add up.
        """
        assert self.request.pooling
        seconds, embedding = time.perf_counter() - self.started_at, pool(self.request.pooling, hidden_states)
        return Finished(
            "pooled", None, 0, self.prompt_tokens, 0, 0, share * seconds, 0.0, embedding=embedding
        )

    def _timings(self) -> Timings:
        prefill = self.cached, self.prompt_tokens - self.cached, self._first_at - self.started_at
        return Timings(*prefill, self.generated, self.decode_seconds, self.draft.drafted, self.draft.accepted)

    def _sample(self, logits: "Logits") -> Token:
        constraint, request = self._constraint, self.request
        token, drawn_from = self._choose(logits, constraint.allowed if constraint else None)
        self.tokens.append(token)
        self.generated += 1

        stopped = token in self._tokenizer.stop_tokens
        if constraint and not stopped:
            constraint.advance(token)
        if stopped or (constraint and constraint.complete):
            self.reason = "stop_token"
        elif len(self.tokens) == self._context:
            self.reason = "context"
        elif self.generated == request.max_tokens:
            self.reason = "max_tokens"

        text = self._cut("" if request.special and stopped else self._characters.push(token))
        if not request.n_probs:
            return Token(token, text)
        if drawn_from and request.post_sampling_probs:
            return _with_sampling_probs(token, text, drawn_from, request.n_probs)
        return _with_logprobs(token, text, logits.values, request.n_probs)

    def _choose(self, logits: "Logits", allowed: np.ndarray | None) -> tuple[int, Distribution | None]:
        """The next token and, unless there was no need to build it, the distribution that it came from."""
        sampler, request = self._sampler, self.request
        forced = self._budget.next_token(self._characters.mid_character, allowed) if self._budget else None
        if forced is not None:
            choices = Distribution.only(forced)
        elif request.infill_sampler or request.post_sampling_probs:
            choices = sampler.distribution(logits, self.tokens, allowed)
            if request.infill_sampler:
                stops = self._tokenizer.stop_tokens - self._banned
                stops = frozenset(token for token in stops if allowed is None or token in allowed)
                choices = narrow_for_infill(choices, self._tokenizer, stops)
        else:
            return sampler.sample(logits, self.tokens, allowed), None
        return sampler.draw(*choices), choices

    def _cut(self, text: str) -> str:
        """Returns what a token's text lets out, and ends the reply at a stop string or a limit on lines."""
        if "\n" in text and self.generated > 1 and self.decode_seconds > self.request.max_seconds:
            self.reason = self.reason or "max_tokens"
        if self.reason:
            text += self._characters.flush()
        if self._indent:
            text = self._indent.push(text)
            self.reason = "max_tokens" if self._indent.found else self.reason
        text = self._stops.push(text)
        if self._stops.found:
            self.reason = "stop_string"
        elif self.reason:
            text += self._stops.flush()
        return text


@dataclass(eq=False)
class RequestState:
    """A request on its way through the scheduler.

    A session's is `detached`: it brings its own sequence, takes no slot, and leaves after each token.
    One with a pooling takes no slot either, and its sequence is dropped at its end.
    """

    output: OutputProcessor
    deliver: Deliver
    sequence: "Sequence | None" = None  # while it runs
    detached: bool = False
    logits: "Logits | None" = None  # after the sequence's last token, and after each verified draft token
    first_logit: int | None = None  # from this position on, the prompt's logits go to `prompt_logits`
    prompt_logits: "list[Logits]" = field(default_factory=list)
    hidden_states: list[np.ndarray] = field(default_factory=list)  # in their place, with a pooling
    cancelled: bool = False  # any thread may set it
    isolated: bool = False  # its last pass failed, so its next is its own
    slot: int = 0
    chunk_tokens: int = 0  # of the prompt, in each pass
    progress: PrefillProgress | None = None  # the latest
    checkpoint_lengths: list[int] = field(default_factory=list)  # to be taken, the most useful first
    images: "dict[ImageSpan, Tensor | None]" = field(init=False)  # with embeddings, for their passes alone

    def __post_init__(self) -> None:
        self.images = dict.fromkeys(self.output.request.images)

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


def _with_sampling_probs(token: int, text: str, drawn_from: Distribution, n_probs: int) -> Token:
    possible = drawn_from.weights > 0
    ids, logprobs = drawn_from.ids[possible], np.log(drawn_from.weights[possible] / drawn_from.weights.sum())
    top = top_k_indices(logprobs, n_probs)
    top_logprobs = list(zip(ids[top].tolist(), logprobs[top].tolist(), strict=True))
    return Token(token, text, logprobs[ids == token].item(), top_logprobs)
