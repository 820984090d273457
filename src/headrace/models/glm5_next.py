"""GLM-5.3-Flash: delta nets that forget by channel, sparse latent attention, and mixed residual streams."""

import numpy as np

from headrace.layers.attention.sparse import SparseLatentAttention, list_length
from headrace.layers.decoder import Mixer
from headrace.layers.hyper_connections import MixedStreams
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, stated_gating
from headrace.layers.ssm.delta_net import ChannelDeltaNet
from headrace.layers.weights import Vector
from headrace.models.deepseek4 import MixingLayer, MixingModel
from headrace.models.model import Model


def glm5_next(loader: WeightLoader) -> Model:
    pooled, gating = loader.count("attention.indexer.kpool"), stated_gating(loader, SIGMOID)
    if pooled == 1 or not loader.flag("attention.indexer.kpool_select_tail", True):
        loader.refuse(
            "only an indexer that pools several tokens and sees the unfinished block is implemented"
        )
    if loader.count("rope.dimension_count", 0):
        loader.refuse("rotated keys are not implemented for glm5-next")
    streams = MixedStreams(loader, notes=list_length(loader, pooled))

    def mixer(block: WeightLoader) -> Mixer:
        if not block.count("attention.head_count_kv", 0):
            return ChannelDeltaNet(block)
        return SparseLatentAttention(
            block, None, 1.0, pooled, chooses=block.flag("attention.indexer.types", True)
        )

    layers = [MixingLayer(block, streams, mixer(block), gating) for block in loader.layers()]
    equal = loader.computed(Vector(streams.count, lambda: np.full(streams.count, 1 / streams.count)))
    return MixingModel(loader, streams, layers, lambda ops, x: ops[equal].expand(len(x), -1))
