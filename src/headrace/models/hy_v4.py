"""Hy4: sparse MLA with sinks and an output gate, on independent hyper-connections (iHC)."""

from headrace.layers.attention.mla import LatentAttention
from headrace.layers.attention.sparse import IndexerOptions, SparseLatentAttention, max_selected
from headrace.layers.decoder import Mixer
from headrace.layers.hyper_connections import MhcStreams
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, load_gating
from headrace.layers.norm import Norm
from headrace.layers.rope import Rope
from headrace.models.deepseek4 import MhcLayer, MhcModel, output_weights
from headrace.models.model import Model


def hy_v4(loader: WeightLoader) -> Model:
    is_sparse, gating = loader.count("attention.indexer.top_k", 0), load_gating(loader, SIGMOID)
    streams = MhcStreams(loader, aux=max_selected(loader) if is_sparse else 0, independent=True)
    rope = Rope(loader, loader.count("rope.dimension_count"), interleaved=True, at_end=True)
    indexer = IndexerOptions(rope, epsilon=Norm.of(loader).epsilon, rotated="never")

    def attention(view: WeightLoader) -> Mixer:
        if not is_sparse:
            return LatentAttention(view, rope, 1.0)
        has_indexer = view.flag("attention.indexer.types", True)
        return SparseLatentAttention(view, rope, 1.0, indexer, has_indexer=has_indexer)

    layers = [
        MhcLayer(view, streams, attention(view), gating, limits_dense=False) for view in loader.layers()
    ]
    return MhcModel(loader, streams, layers, output_weights(loader, streams))
