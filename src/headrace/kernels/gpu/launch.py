"""The reference's methods again, each launching its Triton kernels."""

import torch

from headrace.kernels.gpu.attention import CardAttention
from headrace.kernels.gpu.caches import CardCaches
from headrace.kernels.gpu.channel_delta import CardChannelDeltaRule
from headrace.kernels.gpu.compression import CardCompression
from headrace.kernels.gpu.convolution import CardConvolution
from headrace.kernels.gpu.decoding import Decodings
from headrace.kernels.gpu.delegating import CardDelegating
from headrace.kernels.gpu.delta import CardDeltaRule
from headrace.kernels.gpu.expansion import CardExpansion
from headrace.kernels.gpu.experts import CardExperts
from headrace.kernels.gpu.fetching import CardFetching
from headrace.kernels.gpu.few import CardFewTokens
from headrace.kernels.gpu.indexer import CardIndexer
from headrace.kernels.gpu.leaders import CardLeaders
from headrace.kernels.gpu.linear import CardLinear
from headrace.kernels.gpu.routing import CardRouting
from headrace.kernels.gpu.rows import CardRows
from headrace.kernels.gpu.scan import CardScan
from headrace.kernels.gpu.sorting import CardSorting
from headrace.kernels.gpu.sparse import CardSparse
from headrace.kernels.gpu.streams import CardStreams
from headrace.kernels.gpu.tiles import Card
from headrace.kernels.reference import Kernels


class TritonKernels(
    CardRows, CardLeaders, CardStreams, CardAttention, CardCaches, CardIndexer, CardSparse, CardCompression,
    CardConvolution, CardDeltaRule, CardChannelDeltaRule, CardScan,
    CardExpansion, CardLinear, CardFewTokens, CardExperts, CardRouting,
    CardSorting, CardFetching, CardDelegating, Kernels,
):  # fmt: skip
    """The rarer elementwise work is inherited: PyTorch does it in place at memory speed."""

    def __init__(self, card: Card, device: torch.device) -> None:
        self.card = card
        self.decodings = Decodings(device)
