"""GLM-5 to 5.2: DeepSeek-V3 with sparse attention (DSA), whose selection the next few layers may reuse."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from headrace.kernels.operands import Matrix
from headrace.layers.attention.mla import LatentAttention
from headrace.layers.attention.sparse import IndexerOptions, SparseLatentAttention, max_selected
from headrace.layers.decoder import DecoderLayer, Layer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, Routing, load_gating
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops, align_words
from headrace.models.deepseek2 import deepseek_layer, load_mla_rope
from headrace.models.model import Model

GLM_52_CONTEXT = 1 << 20


class GlmDsa(Model):
    def __init__(self, loader: WeightLoader) -> None:
        (rope, softmax_gain), gating = load_mla_rope(loader), load_gating(loader, SIGMOID)
        self._width = width = loader.width

        def layer(view: WeightLoader) -> Layer:
            # Early GLM-5.2 files do not say which layers have an indexer. llama.cpp infers it this way.
            usual = view.count("context_length") < GLM_52_CONTEXT or view.index < 2 or view.index % 4 == 2
            has_indexer = view.flag("attention.indexer.types", usual)
            attention = SparseLatentAttention(
                view, rope, softmax_gain, IndexerOptions(rope), has_indexer=has_indexer
            )
            return GlmDsaLayer(deepseek_layer(view, attention, gating))

        def mtp_layer(view: WeightLoader) -> DecoderLayer:
            """As in llama.cpp, it attends to every token, and its indexer goes unused."""
            return deepseek_layer(view, LatentAttention(view, rope, softmax_gain), gating)

        norm = Norm.load(loader, "output_norm", width)
        layers = [layer(view) for view in loader.layers()]
        super().__init__(loader, layers, norm=lambda ops, x: norm(ops, x[:, :width]), mtp_layer=mtp_layer)
        self.hidden_shape = (width + align_words(max_selected(loader)),)

    def embed(self, ops: Ops, rows: Sequence[Matrix], out: Tensor) -> None:
        super().embed(ops, rows, x := ops.scratch.alloc(torch.float32, len(out), self._width))
        ops.kernels.copy(x, out[:, : self._width])


class GlmDsaLayer:
    """Splits a token's hidden state into its residual and its list of selected KV entries."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.experts, self.width = layer, layer.experts, layer.experts.width

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        self.layer.mix(ops, x[:, : self.width], replace(batch, aux=x[:, self.width :].view(torch.int32)))

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        self.layer.route(ops, x[:, : self.width], batch, out)

    def finish(self, ops: Ops, x: Tensor, batch: Batch, expert_out: Tensor) -> None:
        self.layer.finish(ops, x[:, : self.width], batch, expert_out)
