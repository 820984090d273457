"""A layer that is only some routed experts, for a device that computes them on another's behalf."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from headrace.layers.linear import Linear
from headrace.layers.moe import Experts, Routing
from headrace.layers.ops import Batch, Ops, align_words
from headrace.layers.weights import Vector


class ExpertsOnlyLayer:
    """A token's hidden state is its input, its experts and their weights. The output replaces the input."""

    def __init__(self, experts: Experts, own: range) -> None:
        projections = [_sliced(projection, experts.count, own) for projection in experts.projections]
        self.experts = replace(experts, count=len(own), projections=projections)
        self.words = align_words(experts.width + 2 * experts.top_k)  # of a hidden state

    def routing_in(self, x: Tensor) -> Routing:
        """Views of the hidden states."""
        width, top_k = self.experts.width, self.experts.top_k
        inputs, experts, weights = x[:, : width + 2 * top_k].split([width, top_k, top_k], 1)
        return Routing(inputs, experts.view(torch.int32), weights)

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """The device that routes has done it."""

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        for source, target in zip(self.routing_in(x).parts, out.parts, strict=True):
            ops.kernels.copy(source, target)

    def finish(self, ops: Ops, x: Tensor, batch: Batch, expert_out: Tensor) -> None:
        ops.kernels.copy(expert_out, self.routing_in(x).inputs)


def _sliced(projection: Linear, count: int, own: range) -> Linear:
    def of_own(vector: Vector | None) -> Vector | None:
        return vector and vector.map(
            lambda values: values.reshape(count, -1)[own].ravel(), vector.size // count * len(own)
        )

    tensor = projection.weight.tensor
    stride, rows = tensor.nbytes // count, math.prod(tensor.shape[:-1]) // count
    part = replace(
        tensor, shape=(len(own), rows, tensor.shape[-1]), offset=tensor.offset + own.start * stride,
        nbytes=len(own) * stride,
    )  # fmt: skip
    return Linear(replace(projection.weight, tensor=part), of_own(projection.scale), of_own(projection.bias))
