"""Every kernel in plain PyTorch: the definition of right, and most of what runs on a CPU.

Arithmetic is float32, or float64 when the output is. Results go into `out`, which the caller owns.
"""

from headrace.kernels.reference.attention import AttentionKernels
from headrace.kernels.reference.compression import CompressionKernels
from headrace.kernels.reference.cpu_experts import DelegatingKernels
from headrace.kernels.reference.elementwise import RowKernels
from headrace.kernels.reference.fetching import FetchingKernels
from headrace.kernels.reference.gemm import ProductKernels
from headrace.kernels.reference.hyper_connections import StreamKernels
from headrace.kernels.reference.moe import RoutingKernels
from headrace.kernels.reference.sparse_attention import SparseKernels
from headrace.kernels.reference.ssm import RecurrentKernels

__all__ = [
    "AttentionKernels",
    "CompressionKernels",
    "DelegatingKernels",
    "FetchingKernels",
    "Kernels",
    "ProductKernels",
    "RecurrentKernels",
    "RoutingKernels",
    "RowKernels",
    "SparseKernels",
    "StreamKernels",
]


class Kernels(
    RowKernels, StreamKernels, AttentionKernels, SparseKernels, CompressionKernels, RecurrentKernels,
    ProductKernels, RoutingKernels, FetchingKernels, DelegatingKernels,
):  # fmt: skip
    """All that a block can ask of a device."""
