import numpy as np
import pytest

from headrace.bench.serving.intervals import T_95, compare


def test_the_table_matches_students_t():
    x = np.linspace(0, 2000, 400_001)
    for rounds, t in T_95.items():
        freedom = 2 * rounds - 2
        density = (1 + x**2 / freedom) ** (-(freedom + 1) / 2)
        assert np.trapezoid(density[x <= t], x[x <= t]) / np.trapezoid(density, x) == pytest.approx(
            0.95, abs=1e-3
        )


@pytest.mark.parametrize("rounds", [2, 5])
def test_an_interval_holds_the_true_ratio_nineteen_times_in_twenty(rounds):
    """Each start of a server has a bias of its own, which no number of runs averages out."""
    rng, order = np.random.default_rng(0), np.arange(2 * rounds + 1)
    held = []
    for _ in range(1000):
        levels = 0.05 * order + 0.1 * (order % 2) + rng.normal(0, 0.02, len(order))
        ratio = compare([[seconds] for seconds in np.exp(levels)])
        held.append(ratio.low < np.exp(-0.1) < ratio.high)
    assert np.mean(held) == pytest.approx(0.95, abs=0.02)


def test_visits_that_agree_by_chance_prove_nothing():
    a, b = [0.8, 1.0, 1.2], [0.85, 1.05, 1.25]
    assert compare([a, b, a, b, a]).verdict == "within noise"
