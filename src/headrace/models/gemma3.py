"""Gemma 3: five sliding-window layers for each global layer, and norms around each branch."""

from headrace.layers.attention.gqa import Attention, head_size, sliding_window
from headrace.layers.decoder import SandwichLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts
from headrace.layers.rope import Rope
from headrace.models.model import Model

LAYERS_OF_27B = 62  # files do not state that it scales attention otherwise; llama.cpp goes by this too


def gemma3(loader: WeightLoader) -> Model:
    views, size = loader.layers(), head_size(loader)
    global_rope, local_rope = (Rope(loader, size, interleaved=False, local=local) for local in (False, True))
    scaled_by = loader.width // loader.count("attention.head_count") if len(views) == LAYERS_OF_27B else size

    def layer(view: WeightLoader) -> SandwichLayer:
        window = sliding_window(view, 6)
        rope = local_rope if window else global_rope
        attention = Attention(view, rope, qk_norm=True, scale=scaled_by**-0.5, window=window)
        return SandwichLayer(view, attention, Experts.dense(view, "geglu"))

    logit_cap = loader.real("final_logit_softcapping", 0.0)
    return Model(loader, list(map(layer, views)), embedding_scale=loader.width**0.5, logit_cap=logit_cap)
