"""Expert parallelism: further devices compute some of each layer's routed experts, and keep no state.

The first device still has the whole model. So a pass can do without a device that is lost, or too slow.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.distributed.stage import ExpertsPass, Stage
from headrace.errors import WorkerError
from headrace.kernels.operands import NO_EXPERT
from headrace.layers.moe import Routing
from headrace.runner.forward import Dispatcher, ForwardPass
from headrace.runner.model_runner import ModelRunner


class ExpertStage(NamedTuple):
    stage: Stage
    experts: Mapping[int, range]  # by layer
    longest_pass: int


class ExpertParallelRunner(ModelRunner):
    """The first device's runner. `pays` says whether the `stages` speed up a pass of so many tokens."""

    def __init__(self, *parts: Any, stages: Sequence[ExpertStage], pays: Callable[[int], bool]) -> None:
        super().__init__(*parts, dispatched={layer for own in stages for layer in own.experts})
        self._stages, self._pays, self._failed_at = stages, pays, -math.inf

    @property
    def local_runners(self) -> list[ModelRunner]:
        return [self, *(own.stage.runner for own in self._stages if own.stage.runner)]

    def close(self) -> None:
        for own in self._stages:
            own.stage.close()
        super().close()

    def _launch(self, forward: ForwardPass) -> Iterator[int]:
        """Workers may be lost together, so after one is, the others must answer again to be used."""
        try:
            yield from self._launch_with(
                forward, [own for own in self._stages if own.stage.has_answered_since(self._failed_at)]
            )
        except WorkerError:
            self._failed_at = time.monotonic()
            raise

    def _launch_with(self, forward: ForwardPass, stages: Sequence[ExpertStage]) -> Iterator[int]:
        tokens, elsewhere = forward.batch.tokens, dict[int, Iterable[int]]()
        able = [own for own in stages if tokens <= own.longest_pass]
        with ExitStack() as stack:
            passes = []
            for own in able if self._pays(tokens) else ():
                passes.append((own.experts, stack.enter_context(own.stage.open_experts(tokens))))
                for layer, experts in own.experts.items():  # lazily, since no decode step reads them
                    elsewhere[layer] = chain(elsewhere.get(layer, ()), experts)
            forward.dispatcher = _Dispatcher(passes)
            forward.weights.prefetch(self.layers, elsewhere)
            yield from self.graphs.run(forward, self.blocks[0])


class _Dispatcher(Dispatcher):
    def __init__(self, passes: Sequence[tuple[Mapping[int, range], ExpertsPass]]) -> None:
        self._passes, self._submitted = passes, list[ExpertsPass]()

    def dispatch(self, layer: int, routing: Routing) -> None:
        for experts, device in self._passes:
            if own := experts.get(layer):
                there = (routing.experts >= own.start) & (routing.experts < own.stop)
                chosen = torch.where(there, routing.experts - own.start, NO_EXPERT)
                routing.experts.masked_fill_(there, NO_EXPERT)
                device.submit(list(experts).index(layer), Routing(routing.inputs, chosen, routing.weights))
                self._submitted.append(device)

    def combine(self, out: Tensor) -> None:
        while self._submitted:
            self._submitted.pop(0).collect(out)
