import numpy as np
from support.placement import bare_cache

from headrace.kernels.eviction import HALF_LIFE
from headrace.planner.footprint import MoESpec


def mask(*experts):
    return np.isin(np.arange(8), experts)


def use(layer, *experts):
    wanted = mask(*experts)
    layer.count_uses(wanted, 1)
    missed = np.flatnonzero(wanted & ~layer.present)
    indices = layer.evict_for(wanted)
    layer.put(missed[: len(indices)], indices)
    return np.flatnonzero(layer.present).tolist()


def test_the_least_used_expert_goes_first_and_a_wanted_one_never():
    (layer,) = bare_cache([MoESpec(8, 2, 10, 0, 0)], range(30)).layers
    assert use(layer, 0, 1) == [0, 1]
    assert use(layer, 2) == [0, 1, 2]
    assert use(layer, 0) == [0, 1, 2]
    assert use(layer, 3) == [0, 2, 3]
    assert use(layer, 2, 4, 5, 6) == [2, 4, 5]


def test_many_uses_outweigh_a_recent_one_until_they_have_decayed():
    (layer,) = bare_cache([MoESpec(8, 2, 10, 0, 0)], range(20)).layers
    for _ in range(4):
        use(layer, 0)
    assert [use(layer, expert) for expert in (1, 2, 3)] == [[0, 1], [0, 2], [0, 3]]
    for _ in range(2 * HALF_LIFE):
        use(layer)
    assert use(layer, 3) == [0, 3] and use(layer, 4) == [3, 4]


def test_a_workspace_evicts_the_experts_that_it_overlaps():
    cache = bare_cache([MoESpec(8, 2, 10, 0, 0)], range(30))
    (layer,) = cache.layers
    use(layer, 0, 1, 2)
    cache.end_at(29)
    assert use(layer, 0, 1, 2) == [0, 1]
    cache.end_at(30)
    assert use(layer, 2) == [0, 1, 2]


def test_experts_of_different_sizes_fill_the_cache_without_overlap():
    moe_specs = [MoESpec(4, 1, 30, 0, 0), MoESpec(1, 1, 100, 0, 0), MoESpec(4, 1, 20, 0, 0)]
    layers = bare_cache(moe_specs, range(1000, 1225)).layers
    assert [len(layer.addresses) for layer in layers] == [2, 1, 3]
    taken = [
        address + byte
        for layer, spec in zip(layers, moe_specs, strict=True)
        for address in layer.addresses
        for byte in range(spec.expert_bytes)
    ]
    assert sorted(taken) == list(range(1000, 1220))


def test_resident_dense_layers_are_spread_over_the_depth():
    layers = bare_cache([MoESpec(1, 1, 1, 0, 0)] * 32, range(16)).layers
    pattern = "".join(str(len(layer.addresses)) for layer in layers)
    assert "000" not in pattern
