"""Fetches experts that a decode step's next layer will probably miss, while PCIe would otherwise be idle.

The residual changes little from layer to layer, so the next router is run early, on this layer's input. A
wrong guess costs a transfer, and changes no routing.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.operands import MAX_GEMV_TOKENS, NO_EXPERT, DeviceLayerCache
from headrace.layers.decoder import Layer
from headrace.layers.moe import Routing
from headrace.layers.ops import Batch, Ops
from headrace.layers.streams import AuxStream
from headrace.offload.arena import Arena


class _Guess(NamedTuple):
    ops: Ops
    layer: int
    routing: Routing
    batch: Batch


class SpeculativePrefetcher:
    """In a graph, the guess runs beside a layer's own fetch, and its transfer beside all that follows."""

    def __init__(
        self, arena: Arena, caches: Sequence[DeviceLayerCache], counts: Sequence[int], limit: int | None
    ) -> None:
        """`counts` has the most experts to prefetch for each layer."""
        self.counts, self._arena, self._caches, self._limit = counts, arena, caches, limit
        device, specs = arena.memory.device, arena.plan.footprint.moe_specs
        most, pairs = max(spec.count for spec in specs), MAX_GEMV_TOKENS * max(spec.top_k for spec in specs)
        self._experts = torch.zeros(pairs, dtype=torch.int32, device=device)
        self._weights = torch.zeros(pairs, device=device)
        self._scores = torch.zeros(most, dtype=torch.int32, device=device)
        self._orders = torch.zeros(1 + 2 * most, dtype=torch.int64, device=device)
        self._stream = AuxStream(device) if arena.memory.is_cuda else None
        self._guess: _Guess | None = None

    def guess(self, ops: Ops, index: int, layer: Layer, inputs: Tensor, batch: Batch) -> None:
        """Routes `inputs`, which are those of the layer before, with the router of the one at `index`."""
        gate, (tokens, width), top_k = layer.router.gate, inputs.shape, layer.experts.top_k
        if self.counts[index] and gate and gate.weight.layout.width == width:  # which latent experts' is not
            choices = (own[: tokens * top_k].view(tokens, top_k) for own in (self._experts, self._weights))
            routing = Routing(inputs, *choices)
            with ops.fork() as beside, beside.scratch.scope():
                layer.router(beside, inputs, batch, routing)
            self._guess = _Guess(ops, index, routing, batch)

    def start(self) -> None:
        """Fetches the likeliest of the guessed misses, after what has been launched so far."""
        if not self._guess:
            return
        (ops, index, routing, batch), self._guess = self._guess, None
        cache, orders, store = self._caches[index], self._orders, self._arena.memory
        try:
            with ops.fork():
                ops.kernels.plan_prefetch(
                    routing.experts, routing.weights, batch.kv_indices, self.counts[index], cache,
                    self._scores, orders,
                )  # fmt: skip
                # The layer's end waits for the first of these streams, but not for the second.
                with self._stream.fork() if ops.aux and self._stream else nullcontext():
                    ops.kernels.fetch(orders, cache, store, self._limit, None, background=True)
        except BaseException:  # an interrupt between these would leave experts entered but not fetched
            cache.owners[int(self._arena.cache.permanent[index].sum()) :] = NO_EXPERT
            raise

    def join(self) -> None:
        """What is launched from now on finds the experts there."""
        if self._stream:
            self._stream.join()

    def reset(self) -> None:
        """Forgets the guess of a pass that failed."""
        self._guess = None
