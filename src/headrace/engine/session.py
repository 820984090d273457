"""A growing sequence of tokens, which steps the scheduler on the caller's thread."""

import operator
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from headrace.engine import checkpoints
from headrace.engine.interrupts import deferred_interrupt
from headrace.engine.output import OutputProcessor, RequestState, check_prompt
from headrace.engine.request import Event, PrefillProgress, Request
from headrace.engine.sampler import SamplingParams
from headrace.errors import ContextError, HeadraceError
from headrace.kv_cache.entry import common_prefix_length
from headrace.kv_cache.host_state import HostState, to_host_state
from headrace.kv_cache.manager import Sequence
from headrace.progress import Progress, silent
from headrace.runner.logits import Logits
from headrace.spec_decode.draft_state import DraftState

if TYPE_CHECKING:
    from headrace.engine.engine import Engine


class Session:
    """All of an engine's sessions share its context. One that is closed or dropped gives its part back."""

    def __init__(self, engine: "Engine", sequence: Sequence | None = None) -> None:
        self.engine = engine
        self.draft = DraftState()  # of the latest `generate`
        self._sequence = sequence or engine.kv_cache.open()
        self._tokens = list(self._sequence.tokens)  # and any that are generated but not yet computed
        self._logits: Logits | None = None  # as in a `RequestState`

    @property
    def tokens(self) -> list[int]:
        return list(self._tokens)

    def prefill(self, ids: Iterable[int], progress: Progress = silent) -> Tensor:
        """Appends the tokens, and returns the logits after the last. If it fails, nothing is appended."""
        # PyTorch would copy it on several threads, which then spin on the cores that the next step needs.
        return torch.from_numpy(self.logits(ids, 1, progress).numpy()[0].copy())

    def logits(self, ids: Iterable[int], count: int, progress: Progress = silent) -> Tensor:
        """As `prefill`, but returns the logits [count, vocabulary] after each of the last tokens."""
        new = checked_ids(ids, self.engine.vocabulary_size)
        if not new and len(self._tokens) == len(self._sequence.tokens):
            raise HeadraceError("the prompt is empty")
        with self._all_or_nothing():
            self._tokens += new
            state = self._state(Request(self._tokens, max_tokens=0))
            state.first_logit = len(self._tokens) - count
            self._run(state, None, progress)
        if len(parts := state.prompt_logits) == 1:
            return torch.from_numpy(parts[0].values)
        out = torch.empty(count, self.engine.vocabulary_size)
        for rows in out.split(list(map(len, parts))):  # a part at a time, so that RAM holds the rest once
            rows.copy_(torch.from_numpy(parts.pop(0).values))
        return out

    def generate(
        self, max_tokens: int | None = None, *, ignore_eos: bool = False, **sampling: Any
    ) -> Iterator[int]:
        """Appends and yields tokens, up to a stop token (which is neither), `max_tokens` or a full context.

        `sampling` takes temperature, top_k, top_p, min_p, repeat_penalty, repeat_last_n,
        presence_penalty, frequency_penalty and seed, with llama.cpp's meanings and defaults.
        """
        if max_tokens is not None and max_tokens < 0:
            raise HeadraceError(f"max_tokens is {max_tokens}; leave it out to have no limit")
        # An empty session is refused only when a token is asked for, and may have been prefilled by then.
        state = self._state(
            Request(self._tokens or [0], max_tokens, SamplingParams(**sampling), ignore_eos=ignore_eos)
        )
        self.draft = state.output.draft
        return self._generate(state)

    def answer(self, request: Request, progress: Progress = silent) -> Generator[Event, None, None]:
        """Replaces the tokens with a request's prompt, reusing what the two share, and answers it.

        Yields one `PrefillProgress` before any work, each `Token`, and `Finished`. Raising from `progress`,
        or closing the generator, cancels the request and leaves the session fit for the next.
        """
        check_prompt(request, self.engine.tokenizer, self.engine.context)
        state = self._state(request)
        # The last token is computed again even if it is held, because its logits may be gone.
        shared = common_prefix_length(self._sequence.tokens, request.prompt[:-1])
        kept = self.rewind(shared if request.cache_prompt else 0)
        state.checkpoint_lengths = self._plan_checkpoints(request, shared)
        yield PrefillProgress(len(request.prompt), kept, kept, 0.0)
        with self._all_or_nothing():
            self._tokens += request.prompt[kept:]
            events = self._run(state, None, progress)
        yield from events
        while not state.output.reason:
            with self._all_or_nothing():
                events = self._run(state, self._logits)
            yield from events

    def rewind(self, length: int) -> int:
        """Forgets all after `length` tokens. Returns how many are kept, which may be fewer."""
        if length < 0:
            raise HeadraceError(f"cannot rewind to {length} tokens")
        with deferred_interrupt():
            if length < len(self._sequence.tokens):
                self._logits, length = None, self.engine.kv_cache.rewind(self._sequence, length)
            del self._tokens[length:]
        return len(self._tokens)

    def host_state(self) -> HostState:
        """A copy on the host of the state of all that has been computed."""
        return to_host_state(self.engine.kv_cache, self._sequence)

    def close(self) -> None:
        if not self.engine.closed:
            self.rewind(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _generate(self, state: RequestState) -> Iterator[int]:
        output = state.output
        while output.generated != output.request.max_tokens:
            if not self._tokens:
                raise HeadraceError("there is nothing to continue: prefill a prompt first")
            try:
                self._make_room(len(self._tokens) + 1)
            except ContextError:
                return
            if self._logits is None and len(self._tokens) == len(self._sequence.tokens):
                self.engine.kv_cache.rewind(self._sequence, len(self._tokens) - 1)  # to get logits again
            with self._all_or_nothing():
                self._run(state, self._logits)
                if output.reason == "stop_token":
                    self._tokens.pop()
                    return
            yield self._tokens[-1]

    def _make_room(self, length: int) -> None:
        """Raises unless the sequence can grow to `length`, if need be in place of the cached prompt."""
        kv_cache = self.engine.kv_cache
        if length > self._sequence.reserved + kv_cache.free:
            self.engine.clear_cache(unless=self._sequence)
            kv_cache.check_capacity({self._sequence: length})

    def _plan_checkpoints(self, request: Request, branch: int) -> list[int]:
        """Frees old checkpoints and returns the lengths of new ones, as for a request to the server."""
        kv_cache, held = self.engine.kv_cache, len(self._sequence.tokens)
        new = checkpoints.to_create(request, held, branch, kv_cache.state_pool.slack)
        kept = checkpoints.to_keep(request, self._sequence.checkpoints, kv_cache.state_pool.slack)
        kv_cache.keep_checkpoints(self._sequence, kept | {held}.intersection(new))
        return new

    def _state(self, request: Request) -> RequestState:
        output = OutputProcessor(request, self._tokens, self.engine.tokenizer, self.engine.context)
        return RequestState(output, lambda event: None, self._sequence, detached=True)

    def _run(self, state: RequestState, logits: Logits | None, progress: Progress = silent) -> list[Event]:
        """Steps the scheduler until the request has its next token, or has finished. Returns those events."""
        self._make_room(len(self._tokens))
        scheduler, start = self.engine.scheduler, len(self._sequence.tokens)
        events, results = list[Any](), list[Event]()
        state.deliver, state.logits = events.append, logits
        with self.engine.using_threads(), deferred_interrupt() as deliver_interrupt:
            scheduler.add(state)
            try:
                while state in scheduler:
                    scheduler.step()
                    deliver_interrupt()
                    while events:
                        if isinstance(events[0], Exception):
                            raise events.pop(0)  # a name for it would keep this frame, and the arena, alive
                        if not isinstance(event := events.pop(0), PrefillProgress):
                            results.append(event)
                        elif event.done > start:
                            progress("Reading the prompt", event.done - start, event.total - start)
            except BaseException:
                scheduler.abort(state)
                raise
            self._logits = state.logits
        return results

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        length, logits = len(self._tokens), self._logits
        try:
            with self.engine.kv_cache.rollback_on_error(self._sequence):
                yield
        except BaseException:
            del self._tokens[length:]
            self._logits = logits
            raise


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
