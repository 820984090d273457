"""DeepSeek-V3.2: DeepSeek-V3 with sparse attention (DSA), and an indexer in every layer."""

import copy

from headrace.layers.attention.mla import LatentAttention
from headrace.layers.attention.sparse import IndexedLatentAttention, IndexerOptions
from headrace.layers.decoder import DecoderLayer, moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, load_gating
from headrace.models.deepseek2 import load_mla_rope
from headrace.models.model import Model


def deepseek32(loader: WeightLoader) -> Model:
    (rope, softmax_gain), gating = load_mla_rope(loader), load_gating(loader, SIGMOID)
    indexer_rope = copy.copy(rope)
    indexer_rope.interleaved = False

    def layer(view: WeightLoader) -> DecoderLayer:
        attention = IndexedLatentAttention(view, rope, softmax_gain, IndexerOptions(indexer_rope))
        return moe_layer(view, attention, gating)

    def mtp_layer(view: WeightLoader) -> DecoderLayer:
        """As in llama.cpp, it attends to every token, and its indexer goes unused."""
        return moe_layer(view, LatentAttention(view, rope, softmax_gain), gating)

    return Model(loader, [layer(view) for view in loader.layers()], mtp_layer=mtp_layer)
