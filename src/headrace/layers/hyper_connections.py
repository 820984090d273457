"""A residual of several streams. Each branch reads a gated mean of them, and writes to each with a gain."""

import numpy as np
import torch
from torch import Tensor

from headrace.layers.linear import Linear, project_into
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Ops, whole_lines

MOST_STREAMS = 16


def stream_count(loader: WeightLoader) -> int:
    if not 1 < (count := loader.count("hyper_connection.count")) <= MOST_STREAMS:
        loader.refuse(f"a residual of {count} streams is not implemented")
    return count


class Streams:
    """What a token carries between layers. Each stream's row goes on with room for gains, and a `parcel`.

    So the streams are evenly spaced, as kernels need, and the engine sees one array.
    """

    def __init__(self, loader: WeightLoader, parcel: int = 0) -> None:
        self.count, self.width = stream_count(loader), loader.count("embedding_length")
        if parcel % self.count:
            loader.refuse(f"{self.count} streams cannot share {parcel} values of n-grams")
        self.shape = self.count, self.width + MOST_STREAMS + parcel // self.count

    def residual(self, x: Tensor) -> Tensor:
        return x[..., : self.width]

    def gains(self, x: Tensor) -> Tensor:
        """[tokens, streams]: those of the branch under way, which may wait for its experts."""
        return x[:, 0, self.width : self.width + self.count]

    def parcel(self, x: Tensor) -> Tensor:
        """[tokens, streams, its share]: what the embeddings send to a later layer."""
        return x[..., self.width + MOST_STREAMS :]


class StreamReader:
    """Takes the place of a norm."""

    def __init__(self, loader: WeightLoader, streams: Streams, name: str, down: Linear | None = None) -> None:
        count, width, rank = streams.count, streams.width, loader.count("hyper_connection.low_rank")
        self.streams = streams
        # All that reads the normalised streams divides by their count, so the norm does it for them.
        weight = loader.stored_vector(f"{name}_norm.weight", count * width)
        self.norm = Norm(Norm.bare(loader).epsilon, loader.computed(weight.mapped(lambda w: w / count)))
        self.down = down or Linear.load(loader, f"{name}_down", rank, count * width)
        self.up = Linear.load(loader, f"{name}_up", count * width, rank)

    def __call__(self, ops: Ops, x: Tensor, out: Tensor | None = None, gains: Linear | None = None) -> Tensor:
        out = ops.scratch.alloc(ops.dtype, len(x), self.streams.width) if out is None else out
        with ops.scratch.scope():
            normed = self.norm(ops, self.streams.residual(x))
            hidden = ops.scratch.alloc(ops.dtype, len(x), self.down.weight.rows)
            outs = {self.down: hidden} | ({gains: self.streams.gains(x)} if gains else {})
            project_into(ops, normed.flatten(1), list(outs), list(outs.values()))
            ops.kernels.sigmoid_gate(hidden, hidden)  # SiLU
            ops.kernels.hc_read(normed, self.up(ops, hidden, ops.dtype).view_as(normed), out)
        return out


class Branch:
    """The way out of the streams to a mixer or the experts, and the way back."""

    def __init__(self, loader: WeightLoader, streams: Streams, name: str) -> None:
        rank, count, wide = (
            loader.count("hyper_connection.low_rank"),
            streams.count,
            streams.count * streams.width,
        )
        down: Linear | None = None
        if loader.has(f"{name}_down_inject.weight"):
            down, self.gains = Linear.load_fused(
                loader, f"{name}_down_inject", [rank, count], rank + count, wide
            )
        else:
            self.gains = Linear.load(loader, f"{name}_inject", count, wide)
        self.streams, self.reader = streams, StreamReader(loader, streams, name, down)

    def read(self, ops: Ops, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.reader(ops, x, out, self.gains)

    def write(self, ops: Ops, x: Tensor, answer: Tensor) -> None:
        ops.kernels.hc_write(self.streams.residual(x), answer, self.streams.gains(x))


# MERGED: A residual of several streams, which each branch also mixes, by a matrix that keeps their sum.
MOST_ROUNDS = 100


class MixedStreams:
    """What a token carries between layers: the streams, the weights of both branches, and `notes`."""

    def __init__(self, loader: WeightLoader, notes: int = 0) -> None:
        self.count, self.width = stream_count(loader), loader.count("embedding_length")
        self.wide, self._weights = self.count * self.width, whole_lines((2 + self.count) * self.count)
        self.shape = (self.wide + 2 * self._weights + whole_lines(notes),)
        self.epsilon = loader.real("hyper_connection.epsilon")
        self.rounds = loader.count("hyper_connection.sinkhorn_iterations")
        if self.rounds > MOST_ROUNDS:
            loader.refuse(f"its streams are balanced {self.rounds} times, and {MOST_ROUNDS} is the most")

    def residual(self, x: Tensor) -> Tensor:
        return x[:, : self.wide].view(len(x), self.count, self.width)

    def weights(self, x: Tensor, side: int) -> Tensor:
        """Those of the mixer's branch (0) or the experts' (1): the streams' shares, gates and rows."""
        return x[:, self.wide + side * self._weights :][:, : (2 + self.count) * self.count]

    def notes(self, x: Tensor) -> Tensor:
        return x[:, self.wide + 2 * self._weights :].view(torch.int32)

    def read(self, ops: Ops, x: Tensor, shares: Tensor, matrix: Tensor | None = None) -> Tensor:
        total = ops.scratch.alloc(torch.float32, len(x), self.width)
        ops.kernels.hc_mix(self.residual(x), shares[:, : self.count], matrix, total)
        return total


class Weigher:
    """Looks at all the streams to weigh them. The head's gives only their shares."""

    def __init__(
        self, loader: WeightLoader, streams: MixedStreams, name: str, *, shares_only: bool = False
    ) -> None:
        sizes = [streams.count, streams.count, streams.count**2][: 1 if shares_only else 3]
        scales = loader.stored_vector(f"{name}_scale.weight", len(sizes))
        self.scales = loader.computed(scales.mapped(lambda values: np.repeat(values, sizes), sum(sizes)))
        self.biases = loader.vector(f"{name}_base.weight", sum(sizes))
        self.logits = Linear.load(loader, f"{name}_fn", sum(sizes), streams.wide)
        self.streams, self.norm = streams, Norm.bare(loader)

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

    def __init__(self, loader: WeightLoader, streams: MixedStreams, side: int, *, lagging: bool) -> None:
        name = ("attn", "ffn")[side]
        self.weigh, self.norm = (
            Weigher(loader, streams, f"hc_{name}"),
            Norm.load(loader, f"{name}_norm", streams.width),
        )
        self.streams, self.side, self.lagging = streams, side, lagging

    def read(self, ops: Ops, x: Tensor, out: Tensor | None = None) -> Tensor:
        """The streams are mixed here, since that does not depend on the branch's answer."""
        streams = self.streams
        out = ops.scratch.alloc(ops.dtype, len(x), streams.width) if out is None else out
        matrix = self.weigh(ops, x, streams.weights(x, self.side))[:, 2 * streams.count :]
        with ops.scratch.scope():
            return self.norm(
                ops, streams.read(ops, x, streams.weights(x, self.side ^ self.lagging), matrix), out=out
            )

    def write(self, ops: Ops, x: Tensor, answer: Tensor) -> None:
        count = self.streams.count
        gates = self.streams.weights(x, self.side)[:, count : 2 * count]
        ops.kernels.hc_write(self.streams.residual(x), answer, gates)
