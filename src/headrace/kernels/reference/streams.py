"""Kernels for a residual of several streams, [tokens, streams, width], whose rows are evenly spaced."""

from torch import Tensor

from headrace.kernels.operands import LEAST_MATCH
from headrace.kernels.reference.rows import precise


class StreamKernels:
    def read_streams(self, x: Tensor, gates: Tensor, out: Tensor) -> None:
        """out = the sum of the streams, each value times the sigmoid of its own gate"""
        out.copy_((precise(x, out) * precise(gates, out).sigmoid()).sum(1))

    def write_streams(self, x: Tensor, y: Tensor, gates: Tensor) -> None:
        """Each stream += 2 sigmoid(its gate) y. `gates` is [tokens, streams]."""
        x.addcmul_(gates.sigmoid()[..., None], y[:, None], value=2)

    def gate_by_match(self, queries: Tensor, keys: Tensor, value: Tensor, out: Tensor) -> None:
        """Each stream of `out` = sigmoid(the signed root of query . key / sqrt(width)) value"""
        match = (precise(queries, out) * keys).sum(-1, keepdim=True) * value.shape[1] ** -0.5
        out.copy_((match.sign() * match.abs().clamp(min=LEAST_MATCH).sqrt()).sigmoid() * value[:, None])
