from types import SimpleNamespace

import pytest
import torch

from headrace.kernels import task_queue as words
from headrace.kernels.reference import Kernels, cpu_experts
from headrace.kernels.task_queue import TRANSFER_COST, TaskQueue

MISSES, TRANSFER_NS = 24, 40_000


def assigned_beside(cpu_ns, monkeypatch, layers=300):
    """The CPU's experts in each layer, if it takes `cpu_ns(layer)` for one and was timed at a transfer's."""
    header, counters = (torch.zeros(n, dtype=torch.int64) for n in (words.HEADER_WORDS, words.COUNTER_WORDS))
    queue = TaskQueue(header, None, None, None, counters, torch.zeros(MISSES, dtype=torch.int32), None)
    counters[words.FIRST_TOKEN_COST], counters[words.TRANSFER_NS] = TRANSFER_COST, TRANSFER_NS
    counters[words.SAVED_NS] = counters[words.CREDIT] = words.MAX_CREDIT
    slowdown, calls, clock = torch.tensor([words.NO_SLOWDOWN]), torch.tensor([0]), SimpleNamespace(now=0)

    def reply_comes(_):
        clock.now, header[words.REPLY_ID] = clock.now + late, counters[words.SENT]

    fake_time = SimpleNamespace(monotonic_ns=lambda: clock.now, sleep=reply_comes)
    monkeypatch.setattr(cpu_experts, "time", fake_time)
    counts, nothing_cached, found = torch.ones(MISSES, dtype=torch.int32), torch.tensor([-1]), []
    for layer in range(layers):
        Kernels().assign_cpu_experts(counts, nothing_cached, 0, False, calls, slowdown, queue)
        found.append(assigned := int(counters[words.ASSIGNED]))
        late = max(0, assigned * cpu_ns(layer) - (MISSES - assigned) * TRANSFER_NS)
        counters[words.SENT] += 1
        Kernels().wait_cpu_reply(queue, slowdown, 5)
    return found


@pytest.mark.parametrize(("times", "best"), [(1, 12), (2, 8), (3, 6)])
def test_the_share_settles_where_the_cpu_and_the_transfers_end_together(monkeypatch, times, best):
    found = assigned_beside(lambda layer: times * TRANSFER_NS, monkeypatch)
    assert found[0] == MISSES / 2
    assert all(abs(count - best) <= 1 for count in found[-50:])


def test_a_cpu_that_recovers_gets_its_share_back(monkeypatch):
    """A reply that is early looks like one that is on time, so this takes some steps of 40 layers."""
    found = assigned_beside(lambda layer: TRANSFER_NS * (4 if layer < 150 else 1), monkeypatch, 40 * 50)
    assert found[149] <= 6
    assert found[-1] >= 11
