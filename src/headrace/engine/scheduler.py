"""The requests being answered. Prompts share a pass, and replies are written in steps of a token or a few."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING

import torch

from headrace.engine import checkpoints
from headrace.engine.gathering import Batch, prompts, step
from headrace.engine.health import Health
from headrace.engine.job import Job, Totals
from headrace.engine.request import Token
from headrace.errors import HeadraceError
from headrace.kernels.operands import LEADERS
from headrace.kv_cache.host_state import SLOT_FILE_CARRIES, freeze
from headrace.kv_cache.manager import Sequence
from headrace.kv_cache.outline import Outline
from headrace.kv_cache.prefix_cache import PrefixCache
from headrace.planner.memory import SHORT_PASS
from headrace.runner.logits import Logits

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

_log = logging.getLogger(__name__)

HEADROOM = 256  # cells for each request to grow into, so that sequences are seldom moved
TURN_SECONDS = 0.05  # that a long pass has to itself between two steps


class Slots:
    """Other threads may read `jobs`, `totals`, `health.fault` and the cache's holdings."""

    def __init__(self, engine: "Engine", cache: PrefixCache) -> None:
        self.jobs: list[Job | None] = [None] * engine.slots
        self.latest: list[Outline | None] = [None] * engine.slots  # the conversation that each has left
        self.cache, self.totals, self.health = cache, Totals(), Health(engine._walker.store)
        self._walker, self._pool, self._drafter = engine._walker, engine._walker.pool, engine._drafter
        self._headroom = min(HEADROOM, engine.context // 32)
        self._sequences: dict[Job, Sequence] = {}  # of the jobs that have started, the oldest first
        self._unsent: list[tuple[Job, Token]] = []
        self._reading = False  # whether the last pass was of prompts
        rows, on_card = max(engine.slots, self._drafter.most_tokens), torch.cuda.is_initialized()
        self._logits = Logits.empty(rows, engine.vocabulary_size, pinned=on_card)
        self._leaders = Logits.leading(rows, pinned=on_card)

    def has_room(self, job: Job) -> bool:
        jobs = [job, *filter(None, self.jobs)]
        cells = sum(len(job.writer.history) + self._headroom for job in jobs)
        return len(jobs) == 1 or cells <= self._pool.context

    def seat(self, job: Job) -> bool:
        """Gives it a slot, if there is one. The work starts with the next `advance`."""
        free = [
            slot for slot, other in enumerate(self.jobs) if not other and job.request.slot in (None, slot)
        ]
        if free:
            job.slot = self.cache.best_slot(job.writer.history, free)
            self.jobs[job.slot] = job
        return bool(free)

    def advance(self) -> list[Job]:
        """One pass: prompts and replies take turns. Returns the jobs that must wait for cells again."""
        displaced = []
        try:
            for job in filter(None, self.jobs):
                if job.cancelled:
                    _log.info("A request was cancelled")
                    self._release(job)
                elif job not in self._sequences:
                    self._start(job)
            displaced = self._make_room()
            replies, plan = step(self._sequences), self._walker.store.plan
            self._reading = len(replies) < len(self._sequences) and not (self._reading and replies)
            if self._reading:
                self._run(prompts(self._sequences, plan, self._pool.slots))
            elif replies:
                entries = self._drafter.extend({job.writer.draft: entry for job, entry in replies.items()})
                self._run(dict(zip(replies, entries, strict=True)), self._drafter.stepped)
        except Exception as error:  # not one request's fault, as when the host has no memory for a copy
            for job in filter(None, self.jobs):
                self._fail(job, error)
        return displaced

    def close(self) -> None:
        for job in filter(None, self.jobs):
            self._release(job)
        self.cache.save()

    def _release(self, job: Job, displaced: bool = False) -> None:
        """Frees its slot, and leaves what it has read and written in the cache."""
        self.jobs[job.slot] = None
        if not (sequence := self._sequences.pop(job, None)):
            return
        computed = job.writer.written or len(sequence.tokens) > job.writer.cached
        if computed and not self.health.check_files():  # its last pass may have read other weights
            self._pool.rewind(sequence, 0)
        else:
            lasting = displaced or job.request.cache_prompt
            self.latest[job.slot] = self.cache.keep(sequence, checkpoints.settled(job.request), lasting)

    def _start(self, job: Job) -> None:
        self._send_tokens()
        request, writer, start = job.request, job.writer, time.perf_counter()
        reuse, slack = request.cache_prompt or writer.written > 0, self._pool.slots.slack
        slot = None if request.returns_state else job.slot
        sequence, branch = self.cache.take(writer.history, reuse, self._sequences.values(), slot)
        self._sequences[job] = sequence
        held = len(sequence.tokens)
        job.snapshots = checkpoints.wanted(request, held, branch, slack)
        kept = checkpoints.retained(request, sequence.snapshots, slack)
        self._pool.thin(sequence, kept | {held}.intersection(job.snapshots))
        if not writer.written:
            writer.start, writer.cached = start, held
            self._report(job, held)

    def _make_room(self) -> list[Job]:
        """If the replies have outgrown the pool between them, the latest request makes way."""
        displaced: list[Job] = []
        while True:
            cells = sum(len(job.writer.history) - len(own.tokens) for job, own in self._sequences.items())
            headroom = self._headroom * len(self._sequences)
            if self.cache.make_room(cells + headroom) or cells <= self._pool.free:
                return displaced
            displaced.append(next(reversed(self._sequences)))
            self._send_tokens()
            self._release(displaced[-1], displaced=True)

    def _run(self, batch: Batch, walked: Callable[[], None] = lambda: None) -> None:
        *rows, end = accumulate((entry.outputs for entry in batch.values()), initial=0)
        brief = max(job.writer.reach for job in batch) <= LEADERS <= self._logits.values.shape[1]
        # They are filled as a pass ends, so a step inside it can use them too.
        logits = (self._leaders if brief else self._logits)[:end]
        try:
            if not self._walk(batch, logits):
                return
        except Exception as error:
            for job, entry in batch.items():
                if len(batch) == 1:
                    self._fail(job, error)
                else:  # only the one at fault is to fail
                    self._run({job: replace(entry)})
            return
        walked()
        self.health.succeeded()
        for row, (job, entry) in zip(rows, batch.items(), strict=True):
            sequence, history = entry.sequence, job.writer.history
            if len(sequence.tokens) == len(history):
                self._write(job, logits[row])
            while job in self._sequences and sequence.ahead and self._pool.accept(sequence, history[-1]):
                job.writer.draft.accepted += 1
                self._write(job, logits[row := row + 1])
            sequence.ahead = []

    def _walk(self, batch: Batch, logits: Logits) -> bool:
        """False if it was given up, because starting again without the cancelled requests is less work."""
        layers, tokens = len(self._walker.model.layers), sum(len(entry.tokens) for entry in batch.values())
        reading = {job: entry.positions for job, entry in batch.items() if not job.writer.written}
        stepped = time.perf_counter()
        with closing(self._walker.walk(list(batch.values()), logits)) as walk:
            for done in walk:
                self._send_tokens()
                for job, positions in reading.items():
                    self._report(job, positions.start + len(positions) * done // layers)
                wanted = sum(len(entry.tokens) for job, entry in batch.items() if not job.cancelled)
                if wanted * layers < tokens * (layers - done):
                    return False
                if tokens > SHORT_PASS and done < layers and time.perf_counter() - stepped >= TURN_SECONDS:
                    self._step_beside(batch)
                    stepped = time.perf_counter()
        return True

    def _step_beside(self, batch: Batch) -> None:
        """Nothing can be moved now, so a reply that has reached its neighbour's cells waits."""
        others = {job: own for job, own in self._sequences.items() if not (job in batch or job.cancelled)}
        if guests := step({job: own for job, own in others.items() if own.reserved < own.room}):
            self._run(guests)
            self._send_tokens()

    def _write(self, job: Job, logits: Logits) -> None:
        try:
            if token := job.writer.write(logits):
                self._unsent.append((job, token))
        except Exception as error:
            self._fail(job, error)
            return
        if job.writer.reason or job.writer.written == 1:
            self._send_tokens()
        if job.writer.reason:
            self.totals.add(end := job.writer.finished())
            if job.request.returns_state:
                end = replace(end, state=freeze(self._pool, self._sequences[job], SLOT_FILE_CARRIES))
            self._release(job)
            job.send(end)

    def _send_tokens(self) -> None:
        """Best done once the next pass is launched: the threads that take them then run beside the card."""
        for job, token in self._unsent:
            job.send(token)
        self._unsent.clear()

    def _report(self, job: Job, done: int) -> None:
        job.reading = job.writer.reading(done, job.slot)
        job.send(job.reading)

    def _fail(self, job: Job, error: Exception) -> None:
        _log.error("A request failed: %s", error, exc_info=not isinstance(error, HeadraceError))
        self.health.failed(error)
        self._send_tokens()
        self._release(job)
        job.send(error)
