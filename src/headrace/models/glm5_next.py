"""GLM-5.3-Flash: delta nets that forget by channel, sparse latent attention, and mixed residual streams."""

import numpy as np

from headrace.layers.blueprint import Blueprint
from headrace.layers.channel_delta_net import ChannelDeltaNet
from headrace.layers.decoder import Mixer
from headrace.layers.indexer import list_length
from headrace.layers.mixed_streams import MixedStreams
from headrace.layers.router import SIGMOID, stated_gating
from headrace.layers.sparse_latent_attention import SparseLatentAttention
from headrace.layers.weights import Vector
from headrace.models.deepseek4 import MixingLayer, MixingModel
from headrace.models.model import Model


def glm5_next(source: Blueprint) -> Model:
    pooled, gating = source.count("attention.indexer.kpool"), stated_gating(source, SIGMOID)
    if pooled == 1 or not source.flag("attention.indexer.kpool_select_tail", True):
        source.refuse(
            "only an indexer that pools several tokens and sees the unfinished block is implemented"
        )
    if source.count("rope.dimension_count", 0):
        source.refuse("rotated keys are not implemented for glm5-next")
    streams = MixedStreams(source, notes=list_length(source, pooled))

    def mixer(block: Blueprint) -> Mixer:
        if not block.count("attention.head_count_kv", 0):
            return ChannelDeltaNet(block)
        return SparseLatentAttention(
            block, None, 1.0, pooled, chooses=block.flag("attention.indexer.types", True)
        )

    layers = [MixingLayer(block, streams, mixer(block), gating) for block in source.layers()]
    equal = source.computed(Vector(streams.count, lambda: np.full(streams.count, 1 / streams.count)))
    return MixingModel(source, streams, layers, lambda ops, x: ops[equal].expand(len(x), -1))
