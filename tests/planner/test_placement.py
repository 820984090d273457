import numpy as np
import pytest
from support.placement import bare_cache

from headrace.planner.footprint import Footprint, LinearSize, MoESpec
from headrace.planner.memory import Budget, plan_memory
from headrace.planner.placement import place_experts
from headrace.sizes import GIB, MIB

DENSE, SMALL, LARGE = (MoESpec(n, 1, size * MIB, 0, 1024) for n, size in ((1, 96), (64, 2), (64, 3)))
MIXTURE = (DENSE, *(SMALL, LARGE) * 12)


def planned(moe_specs, vram):
    footprint = Footprint(0, LinearSize(0, 0), LinearSize(0, 20_000), *[LinearSize(0, 1024)] * 2, moe_specs)
    return plan_memory(footprint, 16384, [Budget("", vram)])


@pytest.mark.parametrize("moe_specs", [MIXTURE, (DENSE,) * 40])
@pytest.mark.parametrize("tokens", [1, 512, 16384])
@pytest.mark.parametrize("room", [0, GIB, 3 * GIB, 9 * GIB])
def test_the_placement_matches_what_the_expert_cache_and_ram_hold(moe_specs, tokens, room):
    plan = planned(moe_specs, 2 * GIB)
    placement, cache = place_experts(plan, room, tokens), bare_cache(moe_specs, range(plan.pool_bytes))
    cache.end_at(plan.pool_bytes - (plan.workspace_for(tokens).nbytes if tokens > 1 else 0))
    gpu = ram = disk = 0
    for spec, layer, first in zip(moe_specs, cache.layers, placement.first_in_ram, strict=True):
        kept = len(layer.evict_for(np.ones(spec.count, bool)))
        gpu += kept * spec.expert_bytes
        ram += (spec.count - first) * spec.expert_bytes
        disk += max(0, first - kept) * spec.expert_bytes
    assert placement.ram_bytes == ram
    assert (placement.gpu_bytes, placement.disk_bytes) == pytest.approx((gpu, disk), abs=2 * MIB)
    assert min(room, plan.footprint.expert_bytes) - DENSE.expert_bytes < ram <= room
    assert not disk or gpu + ram + disk == plan.footprint.expert_bytes  # none is held twice


def test_every_layer_has_a_similar_share_in_ram():
    _, *firsts = place_experts(planned(MIXTURE, 2 * GIB), GIB).first_in_ram
    assert set(firsts) == {46, 47}  # a gibibyte is 17.07 rounds of 60 MiB


def test_a_model_that_fits_the_gpu_takes_no_ram():
    placement = place_experts(planned(MIXTURE, 8 * GIB), 9 * GIB)
    assert (placement.gpu_bytes, placement.ram_bytes, placement.disk_bytes) == (3936 * MIB, 0, 0)
