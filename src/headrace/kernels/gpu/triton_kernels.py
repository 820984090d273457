"""The reference's methods again, each launching its Triton kernels."""

import torch

from headrace.kernels.gpu.attention.flash import CardAttention
from headrace.kernels.gpu.attention.indexer import CardIndexer
from headrace.kernels.gpu.attention.kv_store import CardCaches
from headrace.kernels.gpu.attention.sparse import CardSparse
from headrace.kernels.gpu.compression import CardCompression
from headrace.kernels.gpu.dequantize import Decodings
from headrace.kernels.gpu.elementwise import CardRows
from headrace.kernels.gpu.expansion import CardExpansion
from headrace.kernels.gpu.few import CardFewTokens
from headrace.kernels.gpu.gemm import CardLinear
from headrace.kernels.gpu.hyper_connections import CardStreams
from headrace.kernels.gpu.moe.cpu_experts import CardDelegating
from headrace.kernels.gpu.moe.fetching import CardFetching
from headrace.kernels.gpu.moe.grouped_gemm import CardExperts
from headrace.kernels.gpu.moe.routing import CardRouting
from headrace.kernels.gpu.moe.sorting import CardSorting
from headrace.kernels.gpu.ssm.channel_delta_rule import CardChannelDeltaRule
from headrace.kernels.gpu.ssm.conv import CardConvolution
from headrace.kernels.gpu.ssm.delta_rule import CardDeltaRule
from headrace.kernels.gpu.ssm.mamba2 import CardScan
from headrace.kernels.gpu.tiles import GpuSpec
from headrace.kernels.gpu.topk import CardLeaders
from headrace.kernels.reference import Kernels


class TritonKernels(
    CardRows, CardLeaders, CardStreams, CardAttention, CardCaches, CardIndexer, CardSparse, CardCompression,
    CardConvolution, CardDeltaRule, CardChannelDeltaRule, CardScan,
    CardExpansion, CardLinear, CardFewTokens, CardExperts, CardRouting,
    CardSorting, CardFetching, CardDelegating, Kernels,
):  # fmt: skip
    """The rarer elementwise work is inherited: PyTorch does it in place at memory speed."""

    def __init__(self, gpu: GpuSpec, device: torch.device) -> None:
        self.gpu = gpu
        self.decodings = Decodings(device)
