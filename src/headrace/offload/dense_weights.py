"""Attention's and other dense matrices, for the layers whose own do not fit on the device."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.operands import Matrix
from headrace.layers.scratch import Scratch
from headrace.layers.weights import Weight
from headrace.offload.disk import Drives
from headrace.offload.pinning import Pinner, anonymous_memory
from headrace.planner.footprint import DenseLayer
from headrace.platforms.cuda import PinError

log = logging.getLogger(__name__)


class OffloadedMatrices:
    """RAM holds each layer's side by side, and they take turns in one buffer on the device.

    The copies run in the computation's own stream. A second one would gain little: a decode step is bound by
    PCIe then, and a prefill shares PCIe with the experts.
    """

    def __init__(self, weights: Sequence[Weight], layers: Sequence[DenseLayer], fixed: Scratch) -> None:
        self._buffer = fixed.alloc(torch.uint8, max((layer.nbytes for layer in layers), default=0))
        self._layers = [[weights[index] for index in layer.matrices] for layer in layers]
        self._sizes, self._on_host = [layer.nbytes for layer in layers], list[Tensor]()
        self.matrices = {
            weight: Matrix(weight.layout, data)
            for own in self._layers
            for weight, data in _side_by_side(own, self._buffer)
        }

    def load(self, drives: Drives, pinner: Pinner) -> None:
        """Call it before the experts are pinned, which take whatever the system grants."""
        refusals = []
        for weights, nbytes in zip(self._layers, self._sizes, strict=True):
            memory = anonymous_memory(nbytes) if nbytes else np.empty(0, np.uint8)
            self._on_host.append(torch.from_numpy(memory))
            for weight, data in _side_by_side(weights, self._on_host[-1]):
                place = weight.tensor.shard.path, weight.tensor.offset + weight.start, len(data)
                drives.read_cached(*place, data.numpy().data)
                drives.evict(*place)
            try:
                if nbytes:
                    pinner.pin(memory)
            except PinError as error:
                refusals.append(error)
        if refusals:
            log.warning("dense weights in RAM are not all pinned, because %s; decode is slower", refusals[0])

    def bring(self, layer: int) -> None:
        """They serve its `mix` and `route`. Another layer's may replace them before its `finish`."""
        if layer < len(self._on_host):
            self._buffer[: self._sizes[layer]].copy_(self._on_host[layer], non_blocking=True)


def _side_by_side(weights: Sequence[Weight], memory: Tensor) -> Iterator[tuple[Weight, Tensor]]:
    scratch = Scratch(memory)
    return ((weight, scratch.alloc(torch.uint8, weight.layout.nbytes)) for weight in weights)
