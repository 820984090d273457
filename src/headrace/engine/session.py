"""A growing sequence of tokens."""

import operator
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import count
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from headrace.engine.interrupts import deferred_interrupt
from headrace.engine.sampler import Sampler, Sampling
from headrace.errors import ContextError, HeadraceError
from headrace.kernels.operands import FEW_TOKENS
from headrace.kv_cache.host_state import Frozen, freeze
from headrace.progress import Progress, silent
from headrace.runner.batch import Entry
from headrace.runner.logits import Logits
from headrace.spec_decode.draft import Draft

if TYPE_CHECKING:
    from headrace.engine.engine import Engine


class Session:
    """All of an engine's sessions share its context. One that is closed or dropped gives its part back."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self.draft = Draft()  # of the latest `generate`
        self._sequence = engine._walker.pool.open()
        self._logits: Logits | None = None  # after the sequence's last token
        self._ahead: Logits | None = None  # after each of the sequence's guesses
        self._drawn: list[int] = []  # generated, but not read until something follows

    @property
    def tokens(self) -> list[int]:
        return self._sequence.tokens + self._drawn

    def prefill(self, ids: Iterable[int], progress: Progress = silent) -> Tensor:
        """Append the tokens, and return the logits after the last. If it fails, nothing is appended."""
        return torch.from_numpy(self._append(ids, progress).values.numpy().copy())

    def generate(
        self, max_tokens: int | None = None, *, ignore_eos: bool = False, **sampling: Any
    ) -> Iterator[int]:
        """Append and yield tokens, up to a stop token (which is neither), `max_tokens` or a full context.

        `sampling` takes temperature, top_k, top_p, min_p, repeat_penalty, repeat_last_n,
        presence_penalty, frequency_penalty and seed, with llama.cpp's meanings and defaults.
        """
        if max_tokens is not None and max_tokens < 0:
            raise HeadraceError(f"max_tokens is {max_tokens}; leave it out to have no limit")
        banned = self.engine.tokenizer.banned(ignore_eos)
        self.draft = Draft.up_to(len(self._sequence.tokens) + len(self._drawn), max_tokens)
        return self._generate(Sampler(Sampling(**sampling), banned), max_tokens)

    def rewind(self, length: int) -> int:
        """Forget all after `length` tokens. Returns how many are kept: fewer if the state cannot go there."""
        if length < 0:
            raise HeadraceError(f"cannot rewind to {length} tokens")
        if length >= len(self._sequence.tokens) + len(self._drawn):
            return len(self.tokens)
        with deferred_interrupt():
            self._drawn = []
            if length < len(self._sequence.tokens):
                self._logits = None
            return self.engine._walker.pool.rewind(self._sequence, length)

    def freeze(self) -> Frozen:
        """A copy on the host of the state of all that has been read."""
        return freeze(self.engine._walker.pool, self._sequence)

    def close(self) -> None:
        if not self.engine.closed:
            self.rewind(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _generate(self, sampler: Sampler, max_tokens: int | None) -> Iterator[int]:
        for _ in count() if max_tokens is None else range(max_tokens):
            try:
                logits = self._next_logits()
                self.engine._walker.pool.check_room({self._sequence: len(self._sequence.tokens) + 1})
            except ContextError:
                return
            token = sampler.pick(logits, self._sequence.tokens)
            if token in self.engine.tokenizer.stop_tokens:
                return
            self._drawn = [token]
            yield token

    def _next_logits(self) -> Logits:
        if self._drawn:
            return self._step(self._drawn[0], self.draft)
        if self._logits is not None:
            return self._logits
        if not (tokens := self.tokens):
            raise HeadraceError("there is nothing to continue: prefill a prompt first")
        return self._append(tokens[self.rewind(len(tokens) - 1) :])

    def _step(self, token: int, draft: Draft) -> Logits:
        """Append a token of a reply. If it had been guessed, it has been read already."""
        walker, sequence = self.engine._walker, self._sequence
        with deferred_interrupt(), walker.pool.all_or_nothing(sequence):
            if (logits := self._ahead) is not None and walker.pool.accept(sequence, token):
                draft.accepted += 1
            else:
                (entry,) = self.engine._drafter.extend({draft: Entry(sequence, [token])})
                logits = self._empty_logits(entry.outputs)
                deque(walker.walk([entry], logits), 0)
                self.engine._drafter.stepped()
            self._drawn, self._logits, self._ahead = [], logits[0], logits[1:] if sequence.ahead else None
        return self._logits

    def _append(self, ids: Iterable[int], progress: Progress = silent) -> Logits:
        return self._read(ids, 1, progress)[0]

    def _read(self, ids: Iterable[int], outputs: int, progress: Progress) -> Logits:
        """Logits [outputs, vocabulary] of the last tokens, in the fewest passes that fit the memory."""
        walker, sequence = self.engine._walker, self._sequence
        tokens, start = self._drawn + checked_ids(ids, self.engine.vocabulary_size), len(sequence.tokens)
        if not tokens:
            raise HeadraceError("the prompt is empty")
        walker.pool.check_room({sequence: start + len(tokens)})
        size = -(-len(tokens) // walker.store.plan.passes(len(tokens)))
        layers, silent_rows = len(walker.model.layers), len(tokens) - outputs
        out = self._empty_logits(outputs)
        with deferred_interrupt() as deliver_interrupt, walker.pool.all_or_nothing(sequence):
            for first in range(0, len(tokens), size):
                part = tokens[first : first + size]
                rows = out[max(0, first - silent_rows) : max(0, first + size - silent_rows)]
                with closing(walker.walk([Entry(sequence, part, len(rows))], rows)) as walk:
                    for done in walk:
                        deliver_interrupt()
                        progress("Reading the prompt", first + len(part) * done // layers, len(tokens))
            deliver_interrupt()
            self._drawn, self._logits = [], out[-1]
        return out

    def _empty_logits(self, rows: int) -> Logits:
        pinned = rows <= FEW_TOKENS and self.engine.device.type == "cuda"
        return Logits.empty(rows, self.engine.vocabulary_size, pinned=pinned)


def checked_ids(ids: Iterable[int], vocabulary_size: int) -> list[int]:
    try:
        tokens = list(map(operator.index, ids))
    except TypeError:
        raise HeadraceError(
            "a prompt must be a list of token ids; use engine.tokenizer.encode for text"
        ) from None
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocabulary_size:
            raise HeadraceError(f"token id {token} is outside the vocabulary (0 to {vocabulary_size - 1})")
    return tokens
