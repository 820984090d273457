"""Pipeline parallelism: each device has some of the layers, with their state.

One device computes at a time, and the hidden states follow. All open the pass at its start, so each fetches
its next experts over its own link while the others work.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from headrace.distributed.stage import LayersPass, LocalPass, Stage, copy_across
from headrace.kv_cache.storage import Move
from headrace.kv_cache.store import Arrays, StateStore, StoreSizes
from headrace.layers.weights import State
from headrace.models.model import Model
from headrace.planner.split import runs
from headrace.runner.forward import Block, ForwardPass
from headrace.runner.model_runner import ModelRunner


class PipelineRunner(ModelRunner):
    """The first device's runner. It has the first and the last layer, and the `stages` have started."""

    def __init__(self, model: Model, *parts: Any, stages: Sequence[Stage]) -> None:
        blocks = [Block(own, first=not own.start) for own in runs(model.layer_indices)]
        super().__init__(model, *parts, blocks=blocks)
        self._stages = stages
        starts = {
            own.layer_indices[layers.start]: (device, block)
            for device, own in enumerate([model, *(stage.model for stage in stages)])
            for block, layers in enumerate(runs(own.layer_indices))
        }
        self._schedule = sorted(starts.items())  # each block's first layer, its device, and its place there

    @property
    def local_runners(self) -> list[ModelRunner]:
        return [self, *(own.runner for own in self._stages if own.runner)]

    def whole_store(self) -> StateStore:
        parts = [(self.model, self.store), *((stage.model, stage.store) for stage in self._stages)]
        return SplitStore(self.model.whole.loader.states, parts)

    def close(self) -> None:
        for stage in self._stages:
            stage.close()
        super().close()

    def _launch(self, forward: ForwardPass) -> Iterator[int]:
        forward.weights.prefetch(self.layers)
        with ExitStack() as stack:
            passes: list[LayersPass] = [LocalPass(self, forward)]
            passes += [stack.enter_context(stage.open_layers(forward)) for stage in self._stages]
            holder = passes[0]
            for first, (device, block) in self._schedule:
                if passes[device] is not holder:
                    chunks = zip(holder.residual(), passes[device].residual(incoming=True), strict=True)
                    for source, target in chunks:
                        copy_across(source, target)
                holder = passes[device]
                for done in holder.run(block):
                    yield first + done


class SplitStore(StateStore):
    """All parts give a sequence the same rows. Each is built apart, so states are matched by order."""

    def __init__(self, states: Sequence[State], parts: Sequence[tuple[Model, StateStore]]) -> None:
        self.states, self._parts = states, list[tuple[StateStore, dict[State, State]]]()
        for model, store in parts:
            ours = dict(zip(model.whole.loader.states, states, strict=False))  # an MTP head's come last
            self._parts.append((store, {theirs: ours[theirs] for theirs in store.states}))
        self._lost: Exception | None = None
        sizes = [store.sizes for _, store in parts]
        self.sizes = StoreSizes(
            min(own.context for own in sizes),
            min(own.idle_limit for own in sizes),
            any(own.elastic for own in sizes),
            min((own.state_count for own in sizes if own.state_count), default=0),
        )

    @property
    def reachable(self) -> bool:
        return all(store.reachable for store, _ in self._parts)

    def recover(self) -> Exception | None:
        for store, _ in self._parts:  # one's loss is remembered if the next raises
            self._lost = store.recover() or self._lost
        lost, self._lost = self._lost, None
        return lost

    def rearrange(self, rows: int, moves: Sequence[Move]) -> None:
        for store, _ in self._parts:
            store.rearrange(rows, moves)

    def read_kv(self, rows: slice) -> Arrays:
        return self._joined([store.read_kv(rows) for store, _ in self._parts])

    def write_kv(self, rows: slice, arrays: Mapping[State, Tensor]) -> None:
        for store, ours in self._parts:
            store.write_kv(rows, _part(arrays, ours))

    def copy_kv(self, move: Move) -> None:
        for store, _ in self._parts:
            store.copy_kv(move)

    def read_state(self, index: int) -> Arrays:
        return self._joined([store.read_state(index) for store, _ in self._parts])

    def read_state_later(self, index: int) -> Future[Arrays] | None:
        futures, joined = [store.read_state_later(index) for store, _ in self._parts], Future[Arrays]()
        if len(started := list(filter(None, futures))) < len(futures):
            return None

        def join_after(count: int) -> None:
            if count < len(started):
                started[count].add_done_callback(lambda _: join_after(count + 1))
            elif any(own.cancelled() or own.exception() for own in started):
                joined.set_exception(RuntimeError("a device did not back up its state"))
            else:
                joined.set_result(self._joined([own.result() for own in started]))

        join_after(0)
        return joined

    def write_state(self, index: int, arrays: Mapping[State, Tensor]) -> None:
        for store, ours in self._parts:
            store.write_state(index, _part(arrays, ours))

    def _joined(self, parts: Sequence[Arrays]) -> Arrays:
        pairs = zip(self._parts, parts, strict=True)
        found = {ours[state]: array for (_, ours), arrays in pairs for state, array in arrays.items()}
        return {state: found[state] for state in self.states if state in found}


def _part(arrays: Mapping[State, Tensor], ours: Mapping[State, State]) -> Arrays:
    return {theirs: arrays[own] for theirs, own in ours.items() if own in arrays}
