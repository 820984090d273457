import numpy as np
import pytest

from headrace.planner.footprint import MoESpec
from headrace.planner.kernel_costs import busy_tiles, routed_share
from headrace.planner.workspace import tile_rows


@pytest.mark.parametrize("tokens", [1, 16, 512, 8192])
def test_expected_experts_and_tiles_are_those_of_uneven_routing(tokens):
    spec, random = MoESpec(128, 4, 0, 0, 0), np.random.default_rng(0)
    counts = random.binomial(tokens, random.beta(1, 128 / 4 - 1, 400_000))
    assert routed_share(spec, tokens) == pytest.approx(np.mean(counts > 0), rel=0.02)
    assert busy_tiles(spec, tokens) == pytest.approx(
        128 * np.mean(-(-counts // tile_rows(spec, tokens))), rel=0.02
    )
