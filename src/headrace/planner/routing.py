"""Which experts a pass uses, and where it finds them, on routing with a trained model's locality.

A header says nothing of what a router will choose. So a trace is drawn in which each expert's score is a sum
of four parts: one that never changes, a topic that drifts, a phrase that soon passes, and the token's own.
Every figure is an array, with a value for each sample of one layer's pass.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from headrace.kernels.eviction import HALF_LIFE
from headrace.kernels.operands import MAX_GEMV_TOKENS
from headrace.kernels.task_queue import REFRESH_PERIOD, STAGED_REFRESH_PERIOD, TRANSFER_COST
from headrace.planner.cpu_costs import IDLE, ExpertCosts
from headrace.planner.footprint import MoESpec

# The parts' shares of the variance, and the tokens over which two of them are forgotten. With these, an LRU
# cache of experts hits about as often as has been published for Qwen's models.
COMMON, TOPIC, PHRASE, OWN = 0.1, 0.4, 0.3, 0.2
TOPIC_LENGTH, PHRASE_LENGTH = 256, 2
PASSAGE, REPLY = 64, 128  # tokens after which the topic changes outright: in a prompt, and in decode

TRACE_TOKENS, WINDOWS = 4096, 64
CACHES, WARM_UP = 16, 64  # that replay parts of the trace side by side, and their tokens that do not count


class Router(NamedTuple):
    experts: int
    top_k: int

    @staticmethod
    def of(spec: MoESpec) -> "Router":
        return Router(spec.count, spec.top_k)


class Traffic(NamedTuple):
    """Counts of experts."""

    used: np.ndarray
    fetched: np.ndarray  # over PCIe
    read: np.ndarray  # of those, from disk
    on_cpu: np.ndarray
    further: np.ndarray  # the tokens of those on the CPU, beyond each one's first


def loads(router: Router, tokens: int, sequences: int = 1) -> np.ndarray:
    """[samples, experts]: the tokens that choose each expert, of `tokens` from each of the sequences."""
    starts = np.arange(0, TRACE_TOKENS, TRACE_TOKENS // WINDOWS)
    return _loads(_running_loads(router, PASSAGE), starts, tokens, sequences)


def prompt_traffic(router: Router, tokens: int, on_gpu: int, on_disk: int, costs: ExpertCosts) -> Traffic:
    """The caches are full, but know nothing of the prompt."""
    chosen, rank = loads(router, tokens), np.arange(router.experts)
    missed = (chosen > 0) & (rank >= on_gpu)
    read = missed & (rank < on_gpu + on_disk)
    return _traffic(chosen, missed, read, _cpu_experts(chosen, missed, read, costs, rank / router.experts, 0))


@lru_cache(maxsize=256)
def decode_traffic(
    router: Router, tokens: int, sequences: int, on_gpu: float, on_disk: float, costs: ExpertCosts, reply: int
) -> Traffic:
    """Replays steps of `tokens` for each sequence through the expert cache. Its sizes are means over layers.

    What the CPU computes does not enter the cache, so the more it takes, the more is missed. With experts on
    disk, RAM is a second cache, and the disk has the least used.
    """
    running, starts = _running_loads(router, reply), np.arange(0, TRACE_TOKENS, TRACE_TOKENS // CACHES)
    rounding, random = (np.arange(CACHES)[:, None] + 0.5) / CACHES, np.random.default_rng(0)
    capacity, lacking = (on_gpu + rounding).astype(int), (on_disk + 1 - rounding).astype(int)
    uses = np.tile(running[-1] / TRACE_TOKENS * HALF_LIFE, (CACHES, 1))
    uses += random.random(router.experts) / TRACE_TOKENS  # so that no two are equal
    held, steps = _least(-uses, capacity), []
    period = STAGED_REFRESH_PERIOD if costs.staging else REFRESH_PERIOD
    for step, first in enumerate(range(-WARM_UP, TRACE_TOKENS // CACHES, tokens)):
        chosen = _loads(running, starts + first, tokens, sequences)
        missed = (chosen > 0) & ~held
        read = missed & _least(np.where(held, np.inf, uses), lacking) if on_disk else missed & False
        ties = random.random(router.experts)
        on_cpu = _cpu_experts(chosen, missed, read, costs, ties, step % period == 0)
        uses = uses * 2 ** (-min(tokens * sequences, MAX_GEMV_TOKENS) / HALF_LIFE) + chosen + ties * 1e-6
        worth = np.where(held | (missed & ~on_cpu), uses + uses.max() * (chosen > 0), -1)  # in use, it stays
        held = _least(-worth, capacity)
        if first >= 0:
            steps.append(_traffic(chosen, missed, read, on_cpu))
    return Traffic(*map(np.concatenate, zip(*steps, strict=True)))


def _cpu_experts(
    chosen: np.ndarray,
    missed: np.ndarray,
    read: np.ndarray,
    costs: ExpertCosts,
    ties: np.ndarray,
    least_fetched: int,
) -> np.ndarray:
    """The CPU takes the misses with the fewest tokens, for as long as that shortens the layer's time.

    `ties` has a different fraction for each expert, which orders those with as many tokens.
    """
    if costs == IDLE:
        return np.zeros_like(missed)
    by_load = np.where(missed & ~read, chosen + ties, np.inf)
    ordered = np.sort(by_load)[:, : missed.sum(1).max()]
    each = costs.first + costs.further * (np.floor(ordered.clip(max=TRACE_TOKENS)) - 1)
    cpu = each.cumsum(1) - costs.device * (chosen > 0).sum(1, keepdims=True)
    left = missed.sum(1, keepdims=True) - np.arange(ordered.shape[1])
    faster = (each < costs.staging) | (cpu + costs.staging * (left - 1) < TRANSFER_COST * left)
    takes = np.logical_and.accumulate(faster & (left > least_fetched) & np.isfinite(ordered), axis=1)
    return np.asarray(by_load <= ordered.max(1, where=takes, initial=0, keepdims=True))


def _traffic(chosen: np.ndarray, missed: np.ndarray, read: np.ndarray, on_cpu: np.ndarray) -> Traffic:
    masks = chosen > 0, missed & ~on_cpu, read, on_cpu, on_cpu * (chosen - 1)
    return Traffic(*(mask.sum(1) for mask in masks))


def _least(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A mask of each row's least values, so many for each."""
    limits = np.take_along_axis(np.sort(values), np.maximum(counts - 1, 0), 1)
    return np.asarray((values <= limits) & (counts > 0))


def _loads(running: np.ndarray, starts: np.ndarray, tokens: int, sequences: int) -> np.ndarray:
    """The trace repeats, and sequences follow it far apart."""
    firsts = starts[:, None] + np.arange(sequences) * (TRACE_TOKENS // sequences)
    laps, places = np.divmod([firsts, firsts + tokens], TRACE_TOKENS)
    before, after = laps[..., None] * running[-1] + running[places]
    return np.asarray((after - before).sum(1))


@lru_cache(maxsize=8)
def _running_loads(router: Router, passage: int) -> np.ndarray:
    """[TRACE_TOKENS + 1, experts]: how many of the earlier tokens have chosen each expert."""
    random, shape = np.random.default_rng(0), (TRACE_TOKENS // passage, passage, router.experts)
    scores = COMMON**0.5 * random.standard_normal(router.experts) + OWN**0.5 * random.standard_normal(shape)
    for share, length in (TOPIC, TOPIC_LENGTH), (PHRASE, PHRASE_LENGTH):
        walk, kept = random.standard_normal(shape), np.exp(-1 / length)
        for token in range(1, passage):
            walk[:, token] = kept * walk[:, token - 1] + (1 - kept**2) ** 0.5 * walk[:, token]
        scores += share**0.5 * walk
    scores = scores.reshape(TRACE_TOKENS, -1)
    chosen = scores >= np.partition(scores, -router.top_k)[:, -router.top_k, None]
    return np.pad(chosen.cumsum(0, np.int32), ((1, 0), (0, 0)))
