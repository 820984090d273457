"""Which of the running requests make the next pass."""

from collections.abc import Mapping

from headrace.engine.job import Job
from headrace.kv_cache.manager import Sequence
from headrace.kv_cache.recurrent_state import CarrySlots
from headrace.planner.memory import MemoryPlan
from headrace.runner.batch import Entry

Batch = dict[Job, Entry]


def step(running: Mapping[Job, Sequence]) -> Batch:
    """The last token of each reply. No prompt joins them, so none can change their kernels."""
    return {
        job: Entry(sequence, job.writer.history[-1:])
        for job, sequence in running.items()
        if job.writer.written and len(sequence.tokens) + 1 == len(job.writer.history)
    }


def prompts(running: Mapping[Job, Sequence], plan: MemoryPlan, slots: CarrySlots) -> Batch:
    """As many of the others as there is memory for, so that they share one trip of the experts."""
    replies = step(running)
    readers = [job for job in running if job not in replies]
    # A step may run inside this pass, and each of its sequences reads one carry and writes another.
    tokens, carries = plan.longest_pass, slots.count - plan.footprint.draft_carries - 2 * len(replies)
    batch: Batch = {}
    for place, job in enumerate(readers):
        start, history = len(running[job].tokens), job.writer.history
        size = -(-(len(history) - start) // plan.passes(len(history) - start))
        inside = [length for length in job.snapshots if start < length < start + size]
        ends = 1 + bool(start)  # a new sequence reads no carry
        if batch and (size > tokens or (slots.count and ends + bool(inside) > carries)):
            continue
        share = min(carries, max(ends + 1, carries // (len(readers) - place)))
        inside = inside[: max(0, share - ends)]
        lengths = {*inside, *{start + size}.intersection(job.snapshots)}
        batch[job] = Entry(running[job], history[start : start + size], snapshots=lengths)
        tokens, carries = tokens - size, carries - ends - len(inside)
    return batch
