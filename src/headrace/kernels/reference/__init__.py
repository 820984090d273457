"""The `Kernels` interface, with every kernel defined in plain PyTorch.

These definitions are the oracle for the GPU's and the CPU's kernels, and most of what runs on a CPU.
Arithmetic is float32, or float64 if the output is. Results go into `out`, which the caller allocates.
"""

from headrace.kernels.reference.attention import AttentionKernels
from headrace.kernels.reference.cpu_experts import CpuExpertKernels
from headrace.kernels.reference.elementwise import ElementwiseKernels
from headrace.kernels.reference.fetching import FetchingKernels
from headrace.kernels.reference.gemm import GemmKernels
from headrace.kernels.reference.hyper_connections import HyperConnectionKernels
from headrace.kernels.reference.moe import MoEKernels
from headrace.kernels.reference.sparse_attention import SparseAttentionKernels
from headrace.kernels.reference.ssm import SsmKernels


class Kernels(
    ElementwiseKernels, HyperConnectionKernels, AttentionKernels, SparseAttentionKernels, SsmKernels,
    GemmKernels, MoEKernels, FetchingKernels, CpuExpertKernels,
):  # fmt: skip
    """Every operation that a layer or the runner can ask of a device."""
