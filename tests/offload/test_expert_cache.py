import numpy as np
from support.placement import bare_cache

from headrace.planner.footprint import MoESpec


def mask(*experts):
    return np.isin(np.arange(8), experts)


def use(shelf, *experts):
    wanted = mask(*experts)
    shelf.touch(wanted)
    absent = np.flatnonzero(wanted & ~shelf.present)
    slots = shelf.evict_for(wanted)
    shelf.put(absent[: len(slots)], slots)
    return np.flatnonzero(shelf.present).tolist()


def test_the_least_recently_used_expert_goes_first_and_a_wanted_one_never():
    (shelf,) = bare_cache([MoESpec(8, 2, 10, 0, 0)], range(30)).layers
    assert use(shelf, 0, 1) == [0, 1]
    assert use(shelf, 2) == [0, 1, 2]
    assert use(shelf, 0) == [0, 1, 2]
    assert use(shelf, 3) == [0, 2, 3]
    assert use(shelf, 2, 4, 5, 6) == [2, 4, 5]


def test_a_loan_takes_the_slots_that_it_touches():
    cache = bare_cache([MoESpec(8, 2, 10, 0, 0)], range(30))
    (shelf,) = cache.layers
    use(shelf, 0, 1, 2)
    cache.end_at(29)
    assert use(shelf, 0, 1, 2) == [0, 1]
    cache.end_at(30)
    assert use(shelf, 2) == [0, 1, 2]


def test_slots_of_different_sizes_fill_the_pool_without_overlap():
    moe_specs = [MoESpec(4, 1, 30, 0, 0), MoESpec(1, 1, 100, 0, 0), MoESpec(4, 1, 20, 0, 0)]
    shelves = bare_cache(moe_specs, range(1000, 1225)).layers
    assert [len(shelf.addresses) for shelf in shelves] == [2, 1, 3]
    taken = [
        a + i
        for s, b in zip(shelves, moe_specs, strict=True)
        for a in s.addresses
        for i in range(b.expert_bytes)
    ]
    assert sorted(taken) == list(range(1000, 1220))


def test_resident_dense_layers_are_spread_over_the_depth():
    shelves = bare_cache([MoESpec(1, 1, 1, 0, 0)] * 32, range(16)).layers
    pattern = "".join(str(len(shelf.addresses)) for shelf in shelves)
    assert "000" not in pattern
