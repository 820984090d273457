"""The cache's policy on a trained model's routing. Run with `pytest -m granite -s`."""

import argparse
import inspect
from unittest.mock import patch

import numpy as np
import pytest
from support.granite import TEXT, q4_k_m
from support.placement import bare_cache

import headrace
from headrace.planner.footprint import MoESpec
from headrace.runner.moe import run_experts

pytestmark = pytest.mark.granite

TOKENS, EXPERTS, TOP_K = 1024, 32, 8
TEXTS = {"prose": TEXT, "code": inspect.getsource(argparse.HelpFormatter)}


@pytest.fixture(scope="module")
def traces():
    """For each text, bool [layers, tokens, experts]."""
    masks = []

    def spy(ops, plan, weights, layer, spec, experts, routing, *rest):
        masks.append(np.eye(EXPERTS, dtype=bool)[routing.experts.numpy()].any(1))
        run_experts(ops, plan, weights, layer, spec, experts, routing, *rest)

    with headrace.load(q4_k_m(), device="cpu", context=TOKENS) as engine:
        for text in TEXTS.values():
            with patch("headrace.runner.forward.run_experts", spy), engine.session() as session:
                session.prefill(engine.tokenizer.encode(text)[:TOKENS])
    return dict(zip(TEXTS, np.split(np.array(masks), len(TEXTS)), strict=True))


def hits_of_the_cache(trace, capacity):
    (cache,), hits = bare_cache([MoESpec(EXPERTS, 0, 1, 0, 0)], range(capacity)).layers, 0
    for wanted in trace:
        hits += np.count_nonzero(wanted & cache.present)
        cache.count_uses(wanted, 1)
        missed, free = np.flatnonzero(wanted & ~cache.present), cache.evict_for(wanted)
        cache.put(missed[: len(free)], free)
    return hits


def hits_of_lru(trace, capacity):
    last_used, hits = np.full(EXPERTS, -1), 0
    for now, wanted in enumerate(trace):
        hits += np.count_nonzero((wanted & (last_used >= 0))[np.argsort(-last_used)[:capacity]])
        last_used[wanted] = now
    return hits


def hits_of_most_used(trace, capacity, sample):
    return trace[:, np.argsort(-sample.sum(0))[:capacity]].sum()


def hits_with_foresight(trace, capacity):
    """Belady's rule, which no policy can beat: keep those that are wanted soonest."""
    uses = np.where(trace, np.arange(len(trace))[:, None], len(trace))
    next_uses, held, hits = np.minimum.accumulate(uses[::-1])[::-1], np.zeros(EXPERTS, bool), 0
    for wanted, following in zip(trace, [*next_uses[1:], next_uses[-1]], strict=True):
        hits += np.count_nonzero(wanted & held)
        held |= wanted
        held[np.argsort(np.where(held, following, np.inf))[capacity:]] = False
    return hits


@pytest.mark.parametrize("capacity", [8, 16, 24])
@pytest.mark.parametrize(("name", "other"), [("prose", "code"), ("code", "prose")])
def test_the_cache_beats_lru_and_a_fixed_share(traces, name, other, capacity):
    layers, uses = traces[name], traces[name].sum()
    lru = sum(hits_of_lru(trace, capacity) for trace in layers) / uses
    ours, best = (
        sum(rule(t, capacity) for t in layers) / uses for rule in (hits_of_the_cache, hits_with_foresight)
    )
    pairs = zip(layers, traces[other], strict=True)
    most_used = sum(hits_of_most_used(trace, capacity, sample) for trace, sample in pairs) / uses
    print(f"{name}, {capacity} cached: {ours:.1%}; LRU {lru:.1%}; fixed {most_used:.1%}; optimal {best:.1%}")
    assert capacity / EXPERTS < ours <= best
    assert capacity == TOP_K or ours > max(lru, most_used)  # with room for one token's, there is no choice
