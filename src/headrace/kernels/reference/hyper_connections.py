"""Kernels for a residual of several streams, [tokens, streams, width], whose rows are evenly spaced."""

import torch
from torch import Tensor

from headrace.kernels.operands import MIN_SIMILARITY
from headrace.kernels.reference.elementwise import precise, sigmoid


class StreamKernels:
    def hc_read(self, x: Tensor, gates: Tensor, out: Tensor) -> None:
        """out = the sum of the streams, each value times the sigmoid of its own gate"""
        out.copy_((precise(x, out) * sigmoid(precise(gates, out))).sum(1))

    def hc_write(self, x: Tensor, y: Tensor, gates: Tensor) -> None:
        """Each stream += 2 sigmoid(its gate) y. `gates` is [tokens, streams]."""
        x.add_(2 * sigmoid(gates)[..., None] * y[:, None])

    def hc_weights(
        self,
        logits: Tensor,
        scales: Tensor,
        biases: Tensor,
        streams: int,
        epsilon: float,
        rounds: int,
        out: Tensor,
    ) -> None:
        """From logits * scales + biases: each stream's share, then if there are more, its gate and its row.

        A share is a sigmoid, and a gate stays as it is. The rows go through a softmax, and then `rounds` of
        Sinkhorn's balancing, so that both they and the columns add up to 1.
        """
        logits = precise(logits, out) * scales + biases
        out[:, :streams] = sigmoid(logits[:, :streams]) + epsilon
        if logits.shape[1] == streams:
            return
        matrix = logits[:, 2 * streams :].unflatten(1, (streams, streams)).softmax(2) + epsilon
        for axis in [1, *[2, 1] * (rounds - 1)]:
            matrix /= matrix.sum(axis, keepdim=True) + epsilon
        out[:, streams:] = torch.cat([logits[:, streams : 2 * streams], matrix.flatten(1)], 1)

    def hc_mix(self, x: Tensor, shares: Tensor, matrix: Tensor | None, out: Tensor) -> None:
        """out = the sum of the streams, each times its share. Then each is dealt out to all by its row.

        `shares` is [tokens, streams], and `matrix` [tokens, streams * streams].
        """
        out.copy_((x * shares[..., None]).sum(1))
        if matrix is not None:
            x.copy_((x[:, :, None] * matrix.view(*x.shape[:2], -1, 1)).sum(1))

    def similarity_gate(self, queries: Tensor, keys: Tensor, value: Tensor, out: Tensor) -> None:
        """Each stream of `out` = sigmoid(the signed root of query . key / sqrt(width)) value"""
        match = (precise(queries, out) * keys).sum(-1, keepdim=True) * value.shape[1] ** -0.5
        out.copy_(sigmoid(match.sign() * match.abs().clamp(min=MIN_SIMILARITY).sqrt()) * value[:, None])
