"""Kimi Linear: three layers of Kimi delta attention for each of MLA without RoPE."""

from headrace.layers.attention.mla import LatentAttention
from headrace.layers.attention.sparse import IndexedLatentAttention, IndexerOptions
from headrace.layers.decoder import Mixer, moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, load_gating
from headrace.layers.ssm.delta_net import KimiDeltaAttention
from headrace.models.model import Model


def kimi_linear(loader: WeightLoader) -> Model:
    gating = load_gating(loader, SIGMOID, normalized=True)
    return Model(loader, [moe_layer(view, kimi_mixer(view), gating) for view in loader.layers()])


def kimi_mixer(view: WeightLoader) -> Mixer:
    if not view.count("attention.head_count_kv", 0):
        return KimiDeltaAttention(view)
    if view.count("attention.indexer.top_k", 0):  # from Kimi-K3.1 on
        return IndexedLatentAttention(view, None, 1.0, IndexerOptions(None, epsilon=1e-5, rotated="never"))
    return LatentAttention(view, None, 1.0)
