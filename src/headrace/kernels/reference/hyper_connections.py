"""Hyper-connections: a residual of several streams, [tokens, streams, width], which may have strided rows."""

import torch
from torch import Tensor

from headrace.kernels.operands import MIN_SIMILARITY
from headrace.kernels.reference.elementwise import precise, sigmoid


class HyperConnectionKernels:
    def hc_read(self, x: Tensor, gates: Tensor, out: Tensor) -> None:
        """out = the sum over the streams of x * sigmoid(gates), elementwise."""
        out.copy_((precise(x, out) * sigmoid(precise(gates, out))).sum(1))

    def hc_write(self, x: Tensor, y: Tensor, gates: Tensor, gain: float = 2.0, floor: float = 0.0) -> None:
        """Each stream += (gain * sigmoid(its gate) + floor) y. `gates` is [tokens, streams]."""
        x.add_((gain * sigmoid(gates) + floor)[..., None] * y[:, None])

    def hc_weights(
        self,
        logits: Tensor,
        scales: Tensor,
        biases: Tensor,
        streams: int,
        epsilon: float,
        iterations: int,
        out: Tensor,
    ) -> None:
        """Turns logits * scales + biases into the streams' input weights, gates and mixing matrix.

        The input weights are sigmoids, and the gates pass unchanged. The matrix goes through a softmax and
        Sinkhorn `iterations`, so that its rows and columns each sum to 1. The logits may end before the
        matrix, or before the gates.
        """
        logits = precise(logits, out) * scales + biases
        out[:, :streams] = sigmoid(logits[:, :streams]) + epsilon
        out[:, streams : 2 * streams] = logits[:, streams : 2 * streams]
        if logits.shape[1] <= 2 * streams:
            return
        matrix = logits[:, 2 * streams :].unflatten(1, (streams, streams)).softmax(2) + epsilon
        for axis in [1, *[2, 1] * (iterations - 1)]:
            matrix /= matrix.sum(axis, keepdim=True) + epsilon
        out[:, 2 * streams :] = matrix.flatten(1)

    def hc_mix(self, x: Tensor, pre: Tensor, matrix: Tensor | None, out: Tensor) -> None:
        """out = the sum of the streams, weighted by `pre`. Then mixes the streams in place by `matrix`.

        `pre` is [tokens, streams], and `matrix` [tokens, streams * streams] has a row for each source stream.
        """
        out.copy_((x * pre[..., None]).sum(1))
        if matrix is not None:
            x.copy_((x[:, :, None] * matrix.view(*x.shape[:2], -1, 1)).sum(1))

    def depth_attention(self, x: Tensor, query: Tensor, epsilon: float, out: Tensor) -> None:
        """out = the mean of the streams, weighted by a softmax of `query` . the RMS-normalized stream."""
        scores = (x * query).sum(2, keepdim=True) * torch.rsqrt(x.square().mean(2, keepdim=True) + epsilon)
        out.copy_((x * scores.softmax(1)).sum(1))

    def similarity_gate(self, queries: Tensor, keys: Tensor, value: Tensor, out: Tensor) -> None:
        """Each stream of `out` = sigmoid(signed square root of query . key / sqrt(width)) * value."""
        similarity = (precise(queries, out) * keys).sum(-1, keepdim=True) * value.shape[1] ** -0.5
        signed_root = similarity.sign() * similarity.abs().clamp(min=MIN_SIMILARITY).sqrt()
        out.copy_(sigmoid(signed_root) * value[:, None])
