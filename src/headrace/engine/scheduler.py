"""Batches requests into forward passes. Prompts share a prefill, and replies share decode steps."""

import logging
import math
import time
from dataclasses import dataclass, replace
from itertools import accumulate, starmap

from headrace.engine.admission import Admission, pools
from headrace.engine.health import Health
from headrace.engine.output import RequestState
from headrace.engine.request import Token, Totals
from headrace.errors import HeadraceError, WorkerError
from headrace.kernels.operands import TOP_LOGITS
from headrace.kv_cache.host_state import SLOT_FILE_STATES, to_host_state
from headrace.kv_cache.manager import KVCacheManager, Sequence
from headrace.kv_cache.prefix_cache import PrefixCache
from headrace.offload.cpu_workers import CpuTimeoutError
from headrace.planner.memory import SHORT_PASS
from headrace.runner.allocation import Allocation
from headrace.runner.batch import BatchEntry
from headrace.runner.logits import HiddenStates, Logits
from headrace.runner.model_runner import ForwardHandle, ModelRunner
from headrace.spec_decode.proposer import Proposer

_log = logging.getLogger(__name__)

PREFILL_SLICE = 0.05  # seconds that a long prefill has to itself between two decode steps

Scheduled = dict[RequestState, BatchEntry]


@dataclass
class _Pass:
    batch: Scheduled
    allocation: Allocation
    handle: ForwardHandle[Logits] | ForwardHandle[HiddenStates]
    speculative: bool  # the proposer has had its say, and wants the time


class Scheduler:
    """It has no thread. Others may read `slots`, `totals`, `health.fault` and the cache's usage."""

    def __init__(
        self,
        runner: ModelRunner,
        kv_cache: KVCacheManager,
        proposer: Proposer,
        cache: PrefixCache,
        slots: int,
    ) -> None:
        self.cache, self.totals, self.health = cache, Totals(), Health(runner, kv_cache.store)
        self._runner, self._kv_cache, self._proposer = runner, kv_cache, proposer
        self._admission = admission = Admission(kv_cache, cache, self.health, slots)
        self.slots, self.latest = admission.slots, admission.latest
        self._waiting, self._running = admission.waiting, admission.running  # which only it changes
        self._passes: list[_Pass] = []  # one, or a prefill and the decode step between two of its layers
        self._unsent: list[tuple[RequestState, Token]] = []
        self._prefilled_last, self._decode_due, self._decoded_at = False, False, 0.0

    def __contains__(self, state: RequestState) -> bool:
        return state in self._running or state in self._waiting

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def in_pass(self) -> bool:
        """Whether a pass is under way, in which case no sequence may be moved."""
        return bool(self._passes)

    def add(self, state: RequestState) -> None:
        self._waiting.append(state)

    def abort(self, state: RequestState) -> None:
        state.cancelled = True
        self._drop_cancelled()

    def step(self) -> None:
        """Starts a pass if one is due, and launches one layer or graph. After the last, it samples."""
        try:
            self._drop_cancelled()
            if not self._passes:
                if self.busy:
                    self.recover()
                self._admit()
                self._schedule()
            elif self._decode_due:
                self._decode_due = False
                self._launch(self._decode_batch(interleaved=True))
            if self._passes:
                self._advance(self._passes[-1])
        except Exception as error:  # not one request's fault, as when the host has no memory for a copy
            self.cancel_passes()
            for state in [*self._running] or [*self._waiting]:
                self._fail(state, error)

    def recover(self) -> None:
        """Gives up whatever relied on state that a worker has lost. Raises until that worker is back."""
        if lost := self._kv_cache.recover():
            self.cache.drop_lost()
            for state in list(self._running):
                self._fail(state, lost)

    def cancel_passes(self) -> None:
        """Their requests stay, and are scheduled again."""
        while self._passes:
            self._cancel_last_pass()

    def close(self) -> None:
        self.cancel_passes()
        for state in list(self._running):
            self._release(state)
        self.cache.save()

    # Who runs.

    def _admit(self) -> None:
        for state, outcome in self._admission.admit(self._send_tokens):
            if isinstance(outcome, Exception):
                self._fail(state, outcome)
            else:
                self._start(state, outcome)

    def _start(self, state: RequestState, sequence: Sequence) -> None:
        new = max(1, len(state.output.tokens) - len(sequence.tokens))
        state.chunk_tokens = -(-new // self._runner.memory_plan.passes(new))
        if not state.output.generated:
            state.output.cached = len(sequence.tokens)
            self._report(state, len(sequence.tokens))
        self._generate(state, sequence)  # a session may have its logits already

    def _release(self, state: RequestState) -> None:
        self._send_tokens()
        self._admission.release(state)

    def _drop_cancelled(self) -> None:
        """A pass is given up if starting again without its cancelled requests is less work."""
        while self._passes:
            handle, batch = self._passes[-1].handle, self._passes[-1].batch
            wanted = sum(starmap(self._wanted_tokens, batch.items()))
            if wanted * handle.layers >= _tokens(batch) * (handle.layers - handle.done):
                break
            self._cancel_last_pass()
        for state in [*self._waiting, *(() if self._passes else self._running)]:
            if state.cancelled:
                self._release(state)

    def _wanted_tokens(self, state: RequestState, entry: BatchEntry) -> int:
        """A client that has timed out sends its prompt again, and the prefix cache should then have it.

        So a cancelled prompt goes on for a waiting request that shares it, or while none needs the GPU.
        """
        output = state.output
        if not state.cancelled:
            return len(entry.tokens)
        if state.detached or output.generated or not output.request.cache_prompt:
            return 0
        if all(other.cancelled for other in (*self._running, *self._waiting)):
            return len(entry.tokens)
        prompt = output.tokens[: entry.positions.stop]
        retries = (other.output for other in self._waiting if other.output.request.cache_prompt)
        return len(entry.tokens) * any(retry.tokens[: len(prompt)] == prompt for retry in retries)

    def _cancel_last_pass(self) -> None:
        last = self._passes.pop()
        try:
            last.handle.cancel()
        except Exception as error:  # a transfer that it had started has failed, or the GPU has
            self.health.failed(error)
        finally:
            last.allocation.release()

    # What runs next.

    def _schedule(self) -> None:
        """Prefill and decode take turns."""
        decode = self._decode_batch()
        self._prefilled_last = len(decode) < len(self._running) and not (self._prefilled_last and decode)
        if self._prefilled_last:
            if not self._encode_an_image(batch := self._prefill_batch(decode), wait=not decode):
                self._launch(batch)
        elif decode := _without_mixing_isolated(decode):
            entries = self._proposer.propose({state.output.draft: entry for state, entry in decode.items()})
            self._launch(dict(zip(decode, entries, strict=True)), speculative=True)

    def _decode_batch(self, interleaved: bool = False) -> Scheduled:
        """The last token of each reply. No prompt joins them, so none can change their kernels.

        Nothing can be moved during a prefill, so a reply that has reached its neighbor's KV entries waits.
        """
        return {
            state: BatchEntry(own, state.output.tokens[-1:], images=state.images)
            for state, own in self._running.items()
            if state.output.generated and len(own.tokens) + 1 == len(state.output.tokens)
            if not (interleaved and (state.cancelled or state.isolated or own.reserved >= own.capacity))
        }

    def _prefill_batch(self, decode: Scheduled) -> Scheduled:
        """As many prompts as there is memory for, so that they share one transfer of the experts.

        A pass gives logits or hidden states, whichever its oldest prompt needs.
        """
        plan, places = self._runner.memory_plan, self._kv_cache.state_pool.count
        prompts = [(state, own) for state, own in self._running.items() if state not in decode]
        prompts = [(state, own) for state, own in prompts if pools(state) == pools(prompts[0][0])]
        # A decode step may be interleaved, and each of its sequences reads one state and writes another.
        tokens, states = plan.longest_pass, places - plan.footprint.draft_states - 2 * len(decode)
        batch: Scheduled = {}
        for number, (state, sequence) in enumerate(prompts):
            start = len(sequence.tokens)
            stop = start + len(new := state.output.tokens[start : self._pass_end(state, start)])
            inside = [length for length in state.checkpoint_lengths if start < length < stop]
            ends = 1 + bool(start)  # a new sequence reads no state
            if batch and (len(new) > tokens or (places and ends + bool(inside) > states)):
                continue
            inside = inside[: max(0, min(states, max(ends + 1, states // (len(prompts) - number))) - ends)]
            outputs = 1 if state.first_logit is None else max(1, stop - max(start, state.first_logit))
            lengths = {*inside, *{stop}.intersection(state.checkpoint_lengths)}
            batch[state] = BatchEntry(sequence, new, outputs, lengths, images=state.images)
            tokens, states = tokens - len(new), states - ends - len(inside)
        return batch

    def _pass_end(self, state: RequestState, start: int) -> int:
        """A pass cannot end within an image whose tokens see each other."""
        stop, encoder = start + state.chunk_tokens, self._runner.image_encoder
        for span in state.images if encoder and encoder.projector.bidirectional else ():
            if span.start < stop < span.stop:
                return span.start if span.start > start else span.stop
        return stop

    # Running it.

    def _encode_an_image(self, batch: Scheduled, *, wait: bool) -> bool:
        """Returns False if the batch lacks none. One takes a whole turn, so that replies go on meanwhile.

        Unless it may `wait`, it passes up the turn while the image's file is being decoded.
        """
        for state, entry in batch.items():
            for span, embeddings in state.images.items():
                if embeddings is None and span.overlap(entry.positions):
                    encoder = self._runner.image_encoder
                    assert encoder
                    try:
                        if wait or encoder.decoding(span.tile).done():
                            state.images[span] = encoder(span.tile)
                    except Exception as error:
                        self._fail(state, error)
                    return True
        return False

    def _launch(self, batch: Scheduled, speculative: bool = False) -> None:
        self._decoded_at, batch = time.perf_counter(), _without_mixing_isolated(batch)
        if not batch:
            return
        entries = list(batch.values())
        needed = max(math.inf if state.detached else state.output.logits_needed for state in batch)
        try:
            allocation = Allocation(self._kv_cache, entries)
        except Exception as error:
            self._retry_or_fail(batch, error)
            return
        runner, encodes = self._runner, pools(next(iter(batch)))
        top_k_only = needed <= TOP_LOGITS <= runner.model.vocabulary_size
        handle = runner.encode(entries) if encodes else runner.forward(entries, top_k_only=top_k_only)
        self._passes.append(_Pass(batch, allocation, handle, speculative))

    def _advance(self, current: _Pass) -> None:
        handle = current.handle
        try:
            handle.advance()
            self._send_tokens()
            for state, entry in current.batch.items():
                if not state.output.generated:
                    share = len(entry.tokens) * handle.done // handle.layers
                    self._report(state, entry.positions.start + share)
            if handle.done < handle.layers:
                long = _tokens(current.batch) > SHORT_PASS
                self._decode_due = long and time.perf_counter() - self._decoded_at >= PREFILL_SLICE
                return
            outputs = handle.result()
        except BaseException as error:
            self._cancel_last_pass()
            if not isinstance(error, Exception):
                raise
            self._retry_or_fail(current.batch, error)
            return
        self._passes.pop().allocation.commit()
        self._process(current, outputs)

    def _process(self, finished: _Pass, outputs: Logits | HiddenStates) -> None:
        if finished.speculative:
            self._proposer.end_step()
        self.health.succeeded()
        self.totals.add_pass(len(finished.batch))
        ends = accumulate(entry.outputs for entry in finished.batch.values())
        for end, (state, entry) in zip(ends, finished.batch.items(), strict=True):
            state.isolated, sequence = False, entry.sequence
            if not state.output.generated:
                state.images |= {span: None for span in state.images if span.stop <= len(sequence.tokens)}
            if isinstance(outputs, HiddenStates):
                state.hidden_states.append(outputs.values[end - entry.outputs : end])
                self._pool(state, sequence, len(entry.tokens) / _tokens(finished.batch))
                continue
            if state.first_logit is not None and len(sequence.tokens) > state.first_logit:
                state.prompt_logits.append(outputs[end - entry.outputs : end])
            if len(sequence.tokens) == len(state.output.tokens):
                state.logits = outputs[end - 1 - entry.num_drafts : end]
                self._generate(state, sequence)
        if self._passes:  # back to the prefill, whose next layer may be slow to launch
            self._decoded_at = time.perf_counter()
            self._send_tokens()

    def _generate(self, state: RequestState, sequence: Sequence) -> None:
        """Samples a token, and goes on for as long as each is the draft token that was verified next."""
        output = state.output
        while state.logits is not None and state in self._running:
            if missing := len(output.tokens) - len(sequence.tokens):
                if missing > 1 or not self._kv_cache.accept(sequence, output.tokens[-1]):
                    state.logits = None
                    return
                state.logits, output.draft.accepted = state.logits[1:], output.draft.accepted + 1
            try:
                if token := output.process(state.logits[0]):
                    self._unsent.append((state, token))
                end = output.finished() if output.reason else None
                if end and output.request.returns_state:
                    end = replace(end, state=to_host_state(self._kv_cache, sequence, SLOT_FILE_STATES))
            except Exception as error:
                self._fail(state, error)
                return
            if end or state.detached:
                self._release(state)
            elif output.generated == 1:
                self._send_tokens()
            if end:
                self.totals.add(end)
                state.send(end)

    def _pool(self, state: RequestState, sequence: Sequence, share: float) -> None:
        if len(sequence.tokens) == len(state.output.tokens):
            end = state.output.pooled(state.hidden_states, share)
            self._release(state)
            self.totals.add(end)
            state.send(end)

    def _send_tokens(self) -> None:
        """Best done once the next pass is launched: the threads that take them then run beside the GPU."""
        for state, token in self._unsent:
            state.send(token)
        self._unsent.clear()

    def _report(self, state: RequestState, done: int) -> None:
        state.progress = state.output.progress(done, state.slot)
        state.send(state.progress)

    def _retry_or_fail(self, batch: Scheduled, error: Exception) -> None:
        """Only the request at fault is to fail. A time-out, as after Ctrl-Z, may be nobody's.

        A pass that has lost a worker's experts does without them the second time.
        """
        for state in batch:
            if len(batch) > 1 or (isinstance(error, CpuTimeoutError | WorkerError) and not state.isolated):
                state.isolated = True
            else:
                self._fail(state, error)

    def _fail(self, state: RequestState, error: Exception) -> None:
        if not state.detached:
            _log.error(
                "A request failed: %s", error, exc_info=None if isinstance(error, HeadraceError) else error
            )
            self.health.failed(error)
        self._release(state)
        state.send(error)


def _tokens(batch: Scheduled) -> int:
    return sum(len(entry.tokens) for entry in batch.values())


def _without_mixing_isolated(batch: Scheduled) -> Scheduled:
    return next(({state: entry} for state, entry in batch.items() if state.isolated), batch)
