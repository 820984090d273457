"""The draft policy on simulated machines. The costs of the first two were measured on a GPU."""

import pytest
from support.simulated_decode import Machine, Simulation

from headrace.spec_decode.policy import AcceptanceRates

MACHINES = {
    "resident": Machine(first=0.4, later=0.22, head=0.1, noise=0.03),
    "offloaded": Machine(first=0.55, later=0.5, head=0.08, noise=0.25, cold=1.5),
    "from disk": Machine(first=0.9, later=0.9, head=0.03, noise=0.4, cold=1),
    "cheap after the first": Machine(first=0.6, later=0.04, head=0.1, noise=0.03),
    "slow drafter": Machine(first=0.4, later=0.22, head=0.4, noise=0.1),
}


def test_acceptance_rates_follow_the_outcomes():
    rates = AcceptanceRates([0.5, 0.9, 0.9])
    for turn in range(200):
        rates.record(turn % 2, turn % 2 == 0)
    assert rates.distribution() == [pytest.approx(each, abs=0.06) for each in [(0.5, 1), (0.5, 0)]]


@pytest.mark.parametrize("name", MACHINES)
@pytest.mark.parametrize("accuracy", [0, 0.5, pytest.param(0.25, marks=pytest.mark.thorough)])
def test_a_head_that_is_confident_and_wrong_costs_under_five_percent(name, accuracy):
    for replies, length, clients in [(10, 100, 1), (60, 15, 1), (6, 100, 3)]:
        assert Simulation(MACHINES[name], accuracy).speedup(replies, length, clients) > 0.95


@pytest.mark.parametrize(
    ("name", "accuracy"),
    [
        ("resident", 0.75),
        ("offloaded", 0.9),
        ("cheap after the first", 0.75),
        ("slow drafter", 1),
    ],
)
def test_a_good_head_gains_nearly_as_much_as_with_the_best_draft_length(name, accuracy):
    machine = MACHINES[name]
    best = max(
        sum(accuracy**right for right in range(n + 1)) / (machine.step(1 + n) + n * machine.head)
        for n in range(8)
    )
    assert best > 1.2
    assert Simulation(machine, accuracy).speedup(20) > 0.92 * best


def test_a_head_that_knows_when_it_is_wrong_pays_where_one_that_does_not_cannot():
    assert Simulation(MACHINES["offloaded"], 0.6, knows=True).speedup(20) > 1.1


@pytest.mark.parametrize("name", ["resident", "offloaded"])
def test_it_follows_a_head_whose_accuracy_changes(name):
    simulation = Simulation(MACHINES[name], 0)
    simulation.speedup(10)
    simulation.accuracy = 0.95
    simulation.speedup(6)
    assert simulation.speedup(5) > 1.2
    simulation.accuracy = 0
    simulation.speedup(1)
    assert simulation.speedup(5) > 0.95
