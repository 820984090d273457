import sys
from itertools import count

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.errors import ContextError
from headrace.kv_cache.manager import KVCacheManager
from headrace.kv_cache.recurrent_state import RecurrentState
from headrace.kv_cache.storage import KVStorage
from headrace.kv_cache.store import DeviceStore
from headrace.layers.weights import State
from headrace.offload.copier import Copier

CONTEXT = 3000
changes = st.lists(st.tuples(st.integers(0, 3), st.integers(-1500, 1500)), max_size=25)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(changes)
def test_sequences_keep_their_kv_entries_and_can_fill_the_whole_context(changes):
    kv = torch.full((CONTEXT,), -1)
    arrays = {State("token", (), torch.int64): kv}
    manager = KVCacheManager(DeviceStore(KVStorage(CONTEXT, arrays), arrays, Copier()))
    sequences, serial = [manager.open() for _ in range(4)], 0
    for index, change in [*changes, (0, None)]:
        sequence, free = sequences[index], CONTEXT - sum(len(s.tokens) for s in sequences)
        length, change = len(sequence.tokens), free if change is None else change
        if change <= 0:
            manager.rewind(sequence, max(0, length + change))
        elif change > free:
            with pytest.raises(ContextError):
                manager.reserve({sequence: length + change})
        else:
            manager.reserve({sequence: length + change})
            tokens, serial = list(range(serial, serial + change)), serial + change
            kv[sequence.kv_start + length :][:change] = torch.tensor(tokens)
            manager.commit(sequence, tokens, {length + change: RecurrentState()}, set())
        for each in sequences:
            assert kv[each.kv_start :][: len(each.tokens)].tolist() == each.tokens


@pytest.mark.parametrize("moment", range(1, 40))
def test_a_state_may_be_freed_at_any_moment_while_another_gets_a_row(moment):
    """As by another thread, or by the garbage collector."""
    arrays = {State("sequence", (1,), torch.float32): torch.zeros(2, 1)}
    pool = KVCacheManager(DeviceStore(KVStorage(CONTEXT, {}), arrays, Copier())).state_pool
    with pool.on_device(held := [RecurrentState(), RecurrentState()]):
        new, events = RecurrentState(), count(1)
    sys.setprofile(lambda *_: next(events) == moment and held.clear())
    try:
        with pool.on_device([new]):
            assert new.state_index in (0, 1) and not held
    finally:
        sys.setprofile(None)
