"""MiniMax-M3: attention over the blocks of tokens that each KV head selects (MSA), and gpt-oss's SwiGLU."""

from headrace.kernels.operands import Activation
from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.attention.sparse import SparseAttention
from headrace.layers.decoder import moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, load_gating
from headrace.layers.rope import Rope
from headrace.models.model import Model

SWIGLU: Activation = "clamped_swiglu"


def minimax_m3(loader: WeightLoader) -> Model:
    rope, gating = Rope(loader, head_size(loader), interleaved=False), load_gating(loader, SIGMOID)

    def attention(view: WeightLoader) -> Attention:
        if view.flag("attention.indexer.types", view.index >= view.count("leading_dense_block_count", 0)):
            return SparseAttention(view, rope, by_head=True, qk_norm=True)
        return Attention(view, rope, qk_norm=True)

    layers = [moe_layer(view, attention(view), gating, (SWIGLU, SWIGLU)) for view in loader.layers()]
    return Model(loader, layers)
