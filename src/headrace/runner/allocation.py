"""The KV entries and recurrent states that one forward pass writes."""

from collections.abc import Sequence
from contextlib import ExitStack

from headrace.kv_cache.manager import KVCacheManager
from headrace.runner.batch import BatchEntry


class Allocation:
    """A pass writes beside what its sequences hold, so until `commit` they are as they were."""

    def __init__(self, manager: KVCacheManager, entries: Sequence[BatchEntry]) -> None:
        self._manager, self._entries = manager, entries
        manager.reserve({entry.sequence: entry.positions.stop for entry in entries})
        with ExitStack() as held:
            held.callback(self._unreserve)
            # A new sequence reads no recurrent state.
            states = [
                own.sequence.recurrent_states[own.positions.start] for own in entries if own.sequence.tokens
            ]
            for entry in entries:
                lengths = {*entry.own_checkpoints, entry.positions.stop}
                entry.recurrent_states.update(
                    manager.output_states(entry.sequence, lengths, entry.num_drafts)
                )
                states += entry.recurrent_states.values()
            held.enter_context(manager.state_pool.on_device(states))
            self.release = held.pop_all().close

    def commit(self) -> None:
        """Makes what the pass wrote its sequences' state, and releases the rest."""
        for entry in self._entries:
            self._manager.commit(
                entry.sequence, entry.tokens, entry.recurrent_states, entry.own_checkpoints, entry.num_drafts
            )
        self.release()

    def _unreserve(self) -> None:
        for entry in self._entries:
            entry.sequence.reserved = len(entry.sequence.tokens)
