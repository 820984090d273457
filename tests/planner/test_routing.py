import numpy as np
import pytest
import torch

from headrace.kernels import task_queue
from headrace.kernels.reference import Kernels
from headrace.planner.cpu_costs import IDLE, CpuRates, ExpertCosts
from headrace.planner.routing import Router, decode_traffic, loads, prompt_traffic

ONE_TOPIC = 256


def hit_rate(router, on_gpu, costs=IDLE):
    traffic = decode_traffic(router, 1, 1, on_gpu, 0, costs, ONE_TOPIC)
    return 1 - (traffic.fetched + traffic.on_cpu).sum() / traffic.used.sum()


@pytest.mark.parametrize(
    ("router", "cached", "measured"),
    [
        (Router(512, 10), 0.12, 0.67),  # as published for LRU, on Qwen3.8-Flash-Next
        (Router(512, 10), 0.25, 0.81),
        (Router(128, 8), 0.19, 0.74),  # and on Qwen3-30B
        (Router(128, 8), 0.64, 0.96),
        (Router(32, 8), 0.5, 0.81),  # this cache, on Granite: see docs/measurements.md
        (Router(32, 8), 0.75, 0.96),
    ],
)
def test_hit_rates_are_near_those_of_trained_models(router, cached, measured):
    assert hit_rate(router, cached * router.experts) == pytest.approx(measured, abs=0.06)


def test_consecutive_tokens_share_experts_as_published():
    """Qwen3.8-Flash-Next's 4, 8 and 16 tokens use up to 28, 45 and 70. Unrelated ones use 39, 75 and 138."""
    used = [(loads(Router(512, 10), tokens) > 0).sum(1).mean() for tokens in (4, 8, 16)]
    assert used == pytest.approx([28, 45, 70], rel=0.1)


@pytest.mark.parametrize(("tokens", "sequences"), [(1, 1), (3, 5), (5000, 1), (1, 32)])
def test_every_token_chooses_its_experts(tokens, sequences):
    assert set(loads(Router(64, 6), tokens, sequences).sum(1)) == {6 * tokens * sequences}


def test_what_the_cpu_computes_does_not_enter_the_cache():
    rates = [hit_rate(Router(64, 4), 16, ExpertCosts.for_share(share)) for share in (0, 0.7, 1)]
    assert rates == sorted(set(rates), reverse=True)


def test_ram_holds_the_experts_that_are_used_next_most():
    traffic = decode_traffic(Router(64, 4), 1, 1, 16, 24, IDLE, ONE_TOPIC)
    assert 0 < traffic.read.sum() < traffic.fetched.sum() / 3  # the disk has half of what the GPU lacks


@pytest.mark.parametrize("rates", [CpuRates(25e9, 50e9, 200e9), CpuRates(42e9, 30e9, 90e9, 20e9)])
def test_the_cpu_takes_as_many_experts_as_the_engine_gives_it(rates):
    router, cached, costs = Router(32, 4), 8, rates.costs
    counters = torch.zeros(task_queue.COUNTER_WORDS, dtype=torch.int64)
    counters[task_queue.FIRST_TOKEN_COST :][: len(costs)], counters[task_queue.CREDIT] = (
        torch.tensor(costs),
        1,
    )
    queue = task_queue.TaskQueue(*[None] * 4, counters, torch.zeros(router.experts, dtype=torch.int32), None)
    taken = []
    for counts in torch.from_numpy(loads(router, 24)):
        slowdown = torch.tensor([task_queue.NO_SLOWDOWN])
        Kernels().assign_cpu_experts(counts, torch.arange(cached), 0, True, torch.zeros(1), slowdown, queue)
        taken.append(int(queue.expert_on_cpu.sum()))
    np.testing.assert_array_equal(prompt_traffic(router, 24, cached, 0, costs).on_cpu, taken)
