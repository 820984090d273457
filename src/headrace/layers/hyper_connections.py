"""Hyper-connections: a residual of several streams, which each branch (attention or FFN) reads and writes.

In Qwen's gated form a branch reads a gated mean of the streams. In DeepSeek's manifold-constrained form (mHC)
it reads a weighted sum, and also mixes the streams by a doubly stochastic matrix. Hunyuan's independent form
(iHC) is mHC without that matrix.
"""

import numpy as np
import torch
from torch import Tensor

from headrace.layers.linear import Linear, project_into
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Ops, align_words

MAX_STREAMS = 16
MAX_SINKHORN = 100  # iterations
ATTN, FFN = 0, 1  # a layer's branches


class GatedStreams:
    """The layout of a token's hidden state: a row per stream, of its residual, gates and n-gram embedding.

    The streams are thus evenly strided, as kernels need, and the runner sees one tensor.
    """

    def __init__(self, loader: WeightLoader, ngram_width: int = 0) -> None:
        self.count, self.width = _stream_count(loader), loader.width
        if ngram_width % self.count:
            loader.refuse(f"an n-gram embedding of {ngram_width} cannot be split over {self.count} streams")
        self.shape = self.count, self.width + MAX_STREAMS + ngram_width // self.count

    def residual(self, x: Tensor) -> Tensor:
        return x[..., : self.width]

    def gates(self, x: Tensor) -> Tensor:
        """[tokens, streams]: the current branch's output gates, kept here while its experts run."""
        return x[:, 0, self.width : self.width + self.count]

    def ngrams(self, x: Tensor) -> Tensor:
        """[tokens, streams, ngram_width / streams]: written with the embeddings, read by a later layer."""
        return x[..., self.width + MAX_STREAMS :]


class GatedReader:
    """Reduces the streams to one input, in place of a pre-norm."""

    def __init__(
        self, loader: WeightLoader, streams: GatedStreams, name: str, down: Linear | None = None
    ) -> None:
        total, rank = streams.count * streams.width, loader.count("hyper_connection.low_rank")
        # Every reader of the normalized streams divides by their count, so that is folded into the weight.
        weight = loader.raw_vector(f"{name}_norm.weight", total).map(lambda values: values / streams.count)
        self.streams, self.norm = streams, Norm.of(loader, loader.add_vector(weight))
        self.down = down or Linear.load(loader, f"{name}_down", rank, total)
        self.up = Linear.load(loader, f"{name}_up", total, rank)

    def __call__(self, ops: Ops, x: Tensor, out: Tensor | None = None, gates: Linear | None = None) -> Tensor:
        out = ops.scratch.alloc(ops.dtype, len(x), self.streams.width) if out is None else out
        with ops.scratch.scope():
            normed = self.norm(ops, self.streams.residual(x))
            hidden = ops.scratch.alloc(ops.dtype, len(x), self.down.weight.rows)
            outs = {self.down: hidden} | ({gates: self.streams.gates(x)} if gates else {})
            project_into(ops, normed.flatten(1), list(outs), list(outs.values()))
            ops.kernels.sigmoid_gate(hidden, hidden)  # SiLU
            ops.kernels.hc_read(normed, self.up(ops, hidden, ops.dtype).view_as(normed), out)
        return out


class GatedConnection:
    """Connects one branch to gated streams."""

    def __init__(self, loader: WeightLoader, streams: GatedStreams, name: str) -> None:
        total, rank = streams.count * streams.width, loader.count("hyper_connection.low_rank")
        down: Linear | None = None
        if loader.has(f"{name}_down_inject.weight"):
            down, self.gates = Linear.load_fused(loader, f"{name}_down_inject", [rank, streams.count], total)
        else:
            self.gates = Linear.load(loader, f"{name}_inject", streams.count, total)
        self.streams, self.reader = streams, GatedReader(loader, streams, name, down)

    def read(self, ops: Ops, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.reader(ops, x, out, self.gates)

    def write(self, ops: Ops, x: Tensor, branch_out: Tensor) -> None:
        ops.kernels.hc_write(self.streams.residual(x), branch_out, self.streams.gates(x))


class MhcStreams:
    """The layout of a token's hidden state: the streams, both branches' coefficients, then `aux` words."""

    def __init__(self, loader: WeightLoader, aux: int = 0, *, independent: bool = False) -> None:
        self.count, self.width = _stream_count(loader), loader.width
        self.sizes = [self.count, self.count] + [self.count**2] * (not independent)  # of the coefficients
        self.total, self._stride = self.count * self.width, align_words(sum(self.sizes))
        self.shape = (self.total + 2 * self._stride + align_words(aux),)
        self.epsilon = loader.real("hyper_connection.epsilon")
        self.post = (loader.real("hyper_connection.magnitude"), self.epsilon) if independent else (2.0, 0.0)
        self.iterations = 0 if independent else loader.count("hyper_connection.sinkhorn_iterations")
        if self.iterations > MAX_SINKHORN:
            loader.refuse(f"it needs {self.iterations} Sinkhorn iterations, and the limit is {MAX_SINKHORN}")

    def residual(self, x: Tensor) -> Tensor:
        return x[:, : self.total].view(len(x), self.count, self.width)

    def coefficients(self, x: Tensor, branch: int) -> Tensor:
        """A branch's `pre` weights [streams], `post` gates [streams] and any mixing matrix, concatenated."""
        return x[:, self.total + branch * self._stride :][:, : sum(self.sizes)]

    def aux(self, x: Tensor) -> Tensor:
        return x[:, self.total + 2 * self._stride :].view(torch.int32)

    def read(self, ops: Ops, x: Tensor, pre: Tensor, matrix: Tensor | None = None) -> Tensor:
        """Returns the sum of the streams weighted by `pre`, and then mixes them by `matrix`."""
        out = ops.scratch.alloc(torch.float32, len(x), self.width)
        ops.kernels.hc_mix(self.residual(x), pre[:, : self.count], matrix, out)
        return out


class MhcCoefficients:
    """Computes a branch's coefficients from all the streams. The output head needs only `pre`."""

    def __init__(
        self, loader: WeightLoader, streams: MhcStreams, name: str, *, pre_only: bool = False
    ) -> None:
        sizes = streams.sizes[:1] if pre_only else streams.sizes
        scales = loader.raw_vector(f"{name}_scale.weight", len(sizes))
        self.scales = loader.add_vector(scales.map(lambda values: np.repeat(values, sizes), sum(sizes)))
        self.biases = loader.vector(f"{name}_base.weight", sum(sizes))
        self.logits = Linear.load(loader, f"{name}_fn", sum(sizes), streams.total)
        self.streams, self.norm = streams, Norm.of(loader)

    def __call__(self, ops: Ops, x: Tensor, out: Tensor) -> Tensor:
        streams, scales, biases = self.streams, ops[self.scales], ops[self.biases]
        with ops.scratch.scope():
            logits = self.logits(ops, self.norm(ops, x[:, : streams.total]))
            ops.kernels.hc_weights(
                logits, scales, biases, streams.count, streams.epsilon, streams.iterations, out
            )
        return out


class MhcConnection:
    """Connects one branch to mHC streams. If `lagged`, it reads with the previous branch's `pre` weights."""

    def __init__(self, loader: WeightLoader, streams: MhcStreams, branch: int, *, lagged: bool) -> None:
        name = ("attn", "ffn")[branch]
        self.coefficients = MhcCoefficients(loader, streams, f"hc_{name}")
        self.norm = Norm.load(loader, f"{name}_norm", streams.width)
        self.streams, self.branch, self.lagged = streams, branch, lagged

    def read(self, ops: Ops, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Returns the branch's input. Also mixes the streams, which does not depend on its output."""
        streams = self.streams
        out = ops.scratch.alloc(ops.dtype, len(x), streams.width) if out is None else out
        matrix = self.coefficients(ops, x, streams.coefficients(x, self.branch))[:, 2 * streams.count :]
        pre = streams.coefficients(x, self.branch ^ self.lagged)
        with ops.scratch.scope():
            return self.norm(ops, streams.read(ops, x, pre, matrix if streams.iterations else None), out=out)

    def write(self, ops: Ops, x: Tensor, branch_out: Tensor) -> None:
        post = self.streams.coefficients(x, self.branch)[:, self.streams.count : 2 * self.streams.count]
        ops.kernels.hc_write(self.streams.residual(x), branch_out, post, *self.streams.post)


def _stream_count(loader: WeightLoader) -> int:
    if not 1 < (count := loader.count("hyper_connection.count")) <= MAX_STREAMS:
        loader.refuse(f"hyper-connections with {count} streams are not implemented")
    return count
