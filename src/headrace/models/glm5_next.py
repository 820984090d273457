"""GLM-5.3-Flash: Kimi delta attention, sparse MLA, and mHC hyper-connections."""

import numpy as np

from headrace.layers.attention.sparse import (
    IndexedLatentAttention,
    IndexerOptions,
    SparseLatentAttention,
    max_selected,
)
from headrace.layers.decoder import DecoderLayer, Mixer
from headrace.layers.hyper_connections import MhcStreams
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, Experts, SharedExpert, load_gating, load_swiglu
from headrace.layers.mtp import MtpHead, PlainMtpHead, shared_head_norm
from headrace.layers.ssm.delta_net import KimiDeltaAttention
from headrace.layers.weights import Vector
from headrace.models.deepseek4 import MhcLayer, MhcModel
from headrace.models.model import Model


def glm5_next(loader: WeightLoader) -> Model:
    block, gating = loader.count("attention.indexer.kpool"), load_gating(loader, SIGMOID)
    if block == 1 or not loader.flag("attention.indexer.kpool_select_tail", True):
        loader.refuse("its indexer must pool several tokens, and select the unfinished block")
    if loader.count("rope.dimension_count", 0):
        loader.refuse(f"rotated keys are not implemented for {loader.architecture}")
    indexer = IndexerOptions(None, block, rotated="never")
    streams = MhcStreams(loader, aux=max_selected(loader, block))

    def mixer(view: WeightLoader) -> Mixer:
        if not view.count("attention.head_count_kv", 0):
            return KimiDeltaAttention(view)
        has_indexer = view.flag("attention.indexer.types", True)
        return SparseLatentAttention(view, None, 1.0, indexer, has_indexer=has_indexer)

    def mtp_head(view: WeightLoader) -> MtpHead:
        """Its layer has a plain residual."""
        attention = IndexedLatentAttention(view, None, 1.0, indexer)
        experts = Experts.routed(view, activation=load_swiglu(view, routed=True))
        hidden = view.count("expert_shared_count") * experts.hidden
        shared = SharedExpert(view, hidden, load_swiglu(view, routed=False))
        layer = DecoderLayer(view, attention, experts, gating=gating, shared=shared)
        norm = shared_head_norm(view, model.output_norm)
        return PlainMtpHead(view, layer, attention, layer.attn_norm, norm, model.norm)

    layers = [MhcLayer(view, streams, mixer(view), gating) for view in loader.layers()]
    mean = loader.add_vector(Vector(streams.count, lambda: np.full(streams.count, 1 / streams.count)))
    model = MhcModel(loader, streams, layers, lambda ops, x: ops[mean].expand(len(x), -1))
    model.add_mtp_head(mtp_head)
    return model
