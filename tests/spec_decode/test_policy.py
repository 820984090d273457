import random

import pytest

from headrace.spec_decode.policy import AcceptanceRates, DraftPolicy


def test_acceptance_rates_follow_the_outcomes():
    rates = AcceptanceRates([0.5, 0.9])
    for turn in range(200):
        rates.record(turn % 2, turn % 2 == 0)
    assert rates[0] > 0.95 and rates[1] < 0.1
    assert rates.expected_gain() == pytest.approx(0.5, abs=0.05)
    assert rates.expected_gain(0.5, 0.6) == 0


@pytest.mark.parametrize(
    ("cost", "acceptance", "least"),
    [(0.1, 0.9, 3), (0.1, 0, 0.999), (0.9, 0.6, 0.98), (0.9, 0.3, 0.99), (0.5, 0.9, 1.2)],
)
def test_the_policy_drafts_as_many_tokens_as_raise_throughput(cost, acceptance, least):
    """On a simulated machine whose steps take about a second, and whose first verification stalls."""
    policy, draw, tokens, seconds, delay = DraftPolicy(), random.Random(0), 0, 0, 5
    for step in range(1000):
        drafts = 0
        if policy.begin_step(1, step == 0):
            while drafts < 7 and policy.try_add(acceptance ** (drafts + 1)):
                drafts += 1
        took = 1 + cost * drafts
        policy.end_step(drafts, took * draw.uniform(0.9, 1.1) + delay * bool(drafts))
        delay *= not drafts
        tokens, seconds = tokens + sum(acceptance**right for right in range(drafts + 1)), seconds + took
    assert tokens / seconds >= least
