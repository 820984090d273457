"""Ling 3: several layers of Kimi delta attention for each of MLA, which has a gate for each head."""

from headrace.layers.attention.mla import LatentAttention
from headrace.layers.decoder import DecoderLayer, moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, load_capped_swiglus, load_gating
from headrace.layers.rope import Rope
from headrace.layers.ssm.delta_net import KimiDeltaAttention
from headrace.models.model import Model


def bailingmoe3(loader: WeightLoader) -> Model:
    sections = "rope.dimension_sections"  # of M-RoPE, which pairs the halves of a head
    has_vision = loader.has_key(sections) and loader.integers(sections).any()
    rope = Rope(loader, loader.count("rope.dimension_count"), interleaved=not has_vision)
    gating = load_gating(loader, SIGMOID)

    def layer(view: WeightLoader) -> DecoderLayer:
        attends = view.is_mtp or view.count("attention.head_count_kv", 0)
        mixer = LatentAttention(view, rope, 1.0) if attends else KimiDeltaAttention(view)
        return moe_layer(view, mixer, gating, load_capped_swiglus(view))

    return Model(loader, [layer(view) for view in loader.layers()], mtp_layer=layer)
