"""A residual of several streams. Each branch reads a gated mean of them, and writes to each with a gain."""

from torch import Tensor

from headrace.layers.basic import Linear, Norm, project_into
from headrace.layers.blueprint import Blueprint
from headrace.layers.ops import Ops

MOST_STREAMS = 16


def stream_count(source: Blueprint) -> int:
    if not 1 < (count := source.count("hyper_connection.count")) <= MOST_STREAMS:
        source.refuse(f"a residual of {count} streams is not implemented")
    return count


class Streams:
    """What a token carries between layers. Each stream's row goes on with room for gains, and a `parcel`.

    So the streams are evenly spaced, as kernels need, and the engine sees one array.
    """

    def __init__(self, source: Blueprint, parcel: int = 0) -> None:
        self.count, self.width = stream_count(source), source.count("embedding_length")
        if parcel % self.count:
            source.refuse(f"{self.count} streams cannot share {parcel} values of n-grams")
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

    def __init__(self, source: Blueprint, streams: Streams, name: str, down: Linear | None = None) -> None:
        count, width, rank = streams.count, streams.width, source.count("hyper_connection.low_rank")
        self.streams = streams
        # All that reads the normalised streams divides by their count, so the norm does it for them.
        weight = source.stored_vector(f"{name}_norm.weight", count * width)
        self.norm = Norm(Norm.bare(source).epsilon, source.computed(weight.mapped(lambda w: w / count)))
        self.down = down or Linear.load(source, f"{name}_down", rank, count * width)
        self.up = Linear.load(source, f"{name}_up", count * width, rank)

    def __call__(self, ops: Ops, x: Tensor, out: Tensor | None = None, gains: Linear | None = None) -> Tensor:
        out = ops.scratch.take(ops.dtype, len(x), self.streams.width) if out is None else out
        with ops.scratch.scope():
            normed = self.norm(ops, self.streams.residual(x))
            hidden = ops.scratch.take(ops.dtype, len(x), self.down.weight.rows)
            outs = {self.down: hidden} | ({gains: self.streams.gains(x)} if gains else {})
            project_into(ops, normed.flatten(1), list(outs), list(outs.values()))
            ops.kernels.sigmoid_gate(hidden, hidden)  # SiLU
            ops.kernels.hc_read(normed, self.up(ops, hidden, ops.dtype).view_as(normed), out)
        return out


class Branch:
    """The way out of the streams to a mixer or the experts, and the way back."""

    def __init__(self, source: Blueprint, streams: Streams, name: str) -> None:
        rank, count, wide = (
            source.count("hyper_connection.low_rank"),
            streams.count,
            streams.count * streams.width,
        )
        down: Linear | None = None
        if source.has(f"{name}_down_inject.weight"):
            down, self.gains = Linear.load_fused(
                source, f"{name}_down_inject", [rank, count], rank + count, wide
            )
        else:
            self.gains = Linear.load(source, f"{name}_inject", count, wide)
        self.streams, self.reader = streams, StreamReader(source, streams, name, down)

    def read(self, ops: Ops, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.reader(ops, x, out, self.gains)

    def write(self, ops: Ops, x: Tensor, answer: Tensor) -> None:
        ops.kernels.hc_write(self.streams.residual(x), answer, self.streams.gains(x))
