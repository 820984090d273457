"""A residual of several streams, which each branch also mixes, by a matrix that keeps their sum."""

import numpy as np
import torch
from torch import Tensor

from headrace.layers.basic import Linear, Norm
from headrace.layers.blueprint import Blueprint
from headrace.layers.ops import Ops, whole_lines
from headrace.layers.streams import stream_count

MOST_ROUNDS = 100


class MixedStreams:
    """What a token carries between layers: the streams, the weights of both branches, and `notes`."""

    def __init__(self, source: Blueprint, notes: int = 0) -> None:
        self.count, self.width = stream_count(source), source.count("embedding_length")
        self.wide, self._weights = self.count * self.width, whole_lines((2 + self.count) * self.count)
        self.shape = (self.wide + 2 * self._weights + whole_lines(notes),)
        self.epsilon = source.real("hyper_connection.epsilon")
        self.rounds = source.count("hyper_connection.sinkhorn_iterations")
        if self.rounds > MOST_ROUNDS:
            source.refuse(f"its streams are balanced {self.rounds} times, and {MOST_ROUNDS} is the most")

    def residual(self, x: Tensor) -> Tensor:
        return x[:, : self.wide].view(len(x), self.count, self.width)

    def weights(self, x: Tensor, side: int) -> Tensor:
        """Those of the mixer's branch (0) or the experts' (1): the streams' shares, gates and rows."""
        return x[:, self.wide + side * self._weights :][:, : (2 + self.count) * self.count]

    def notes(self, x: Tensor) -> Tensor:
        return x[:, self.wide + 2 * self._weights :].view(torch.int32)

    def read(self, ops: Ops, x: Tensor, shares: Tensor, matrix: Tensor | None = None) -> Tensor:
        total = ops.scratch.take(torch.float32, len(x), self.width)
        ops.kernels.hc_mix(self.residual(x), shares[:, : self.count], matrix, total)
        return total


class Weigher:
    """Looks at all the streams to weigh them. The head's gives only their shares."""

    def __init__(
        self, source: Blueprint, streams: MixedStreams, name: str, *, shares_only: bool = False
    ) -> None:
        sizes = [streams.count, streams.count, streams.count**2][: 1 if shares_only else 3]
        scales = source.stored_vector(f"{name}_scale.weight", len(sizes))
        self.scales = source.computed(scales.mapped(lambda values: np.repeat(values, sizes), sum(sizes)))
        self.biases = source.vector(f"{name}_base.weight", sum(sizes))
        self.logits = Linear.load(source, f"{name}_fn", sum(sizes), streams.wide)
        self.streams, self.norm = streams, Norm.bare(source)

    def __call__(self, ops: Ops, x: Tensor, out: Tensor) -> Tensor:
        streams = self.streams
        with ops.scratch.scope():
            logits = self.logits(ops, self.norm(ops, x[:, : streams.wide]))
            ops.kernels.hc_weights(
                logits,
                ops[self.scales],
                ops[self.biases],
                streams.count,
                streams.epsilon,
                streams.rounds,
                out,
            )
        return out


class MixingBranch:
    """The way out of the streams, and back. A `lagging` one reads by the shares of the branch before."""

    def __init__(self, source: Blueprint, streams: MixedStreams, side: int, *, lagging: bool) -> None:
        name = ("attn", "ffn")[side]
        self.weigh, self.norm = (
            Weigher(source, streams, f"hc_{name}"),
            Norm.load(source, f"{name}_norm", streams.width),
        )
        self.streams, self.side, self.lagging = streams, side, lagging

    def read(self, ops: Ops, x: Tensor, out: Tensor | None = None) -> Tensor:
        """The streams are mixed here, since that does not depend on the branch's answer."""
        streams = self.streams
        out = ops.scratch.take(ops.dtype, len(x), streams.width) if out is None else out
        matrix = self.weigh(ops, x, streams.weights(x, self.side))[:, 2 * streams.count :]
        with ops.scratch.scope():
            return self.norm(
                ops, streams.read(ops, x, streams.weights(x, self.side ^ self.lagging), matrix), out=out
            )

    def write(self, ops: Ops, x: Tensor, answer: Tensor) -> None:
        count = self.streams.count
        gates = self.streams.weights(x, self.side)[:, count : 2 * count]
        ops.kernels.hc_write(self.streams.residual(x), answer, gates)
