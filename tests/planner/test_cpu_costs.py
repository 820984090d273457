import numpy as np
import pytest

from headrace.kernels.task_queue import TRANSFER_COST
from headrace.planner.cpu_costs import CpuRates
from headrace.planner.footprint import MoESpec


@pytest.mark.parametrize("tokens", [1, 64, 512, 1920])
def test_the_expected_cpu_share_follows_from_the_costs(tokens):
    spec, rates, random = MoESpec(256, 8, 0, 0, 0), CpuRates(20e9, 50e9, 200e9), np.random.default_rng(0)
    counts = np.sort(random.binomial(tokens, random.beta(1, 256 / 8 - 1, 400_000)))
    counts, (first, further, *_) = counts[counts > 0], rates.costs
    transfer = TRANSFER_COST * np.arange(len(counts), 0, -1)
    taken = np.cumsum(first + further * (counts - 1)) < transfer
    assert rates.share(spec, tokens) == pytest.approx(taken.mean(), abs=0.015)
