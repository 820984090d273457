"""GLM-5 to 5.2: DeepSeek-V3 with an indexer, whose choice the next few layers may reuse."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from headrace.kernels.operands import Matrix
from headrace.layers.attention.sparse import SparseLatentAttention, list_length
from headrace.layers.decoder import Layer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, Routing, stated_gating
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops, whole_lines
from headrace.models.deepseek2 import deepseek_layer, rope_and_gain
from headrace.models.model import Model

GLM_52_CONTEXT = 1 << 20


class NotingLayer:
    """A token's residual is followed by its list of chosen cells."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.experts, self.width = layer, layer.experts, layer.experts.width

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        self.layer.mix(ops, x[:, : self.width], replace(batch, notes=x[:, self.width :].view(torch.int32)))

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        self.layer.route(ops, x[:, : self.width], batch, out)

    def finish(self, ops: Ops, x: Tensor, batch: Batch, answer: Tensor) -> None:
        self.layer.finish(ops, x[:, : self.width], batch, answer)


class GlmDsa(Model):
    def __init__(self, loader: WeightLoader) -> None:
        (rope, gain), gating = rope_and_gain(loader), stated_gating(loader, SIGMOID)
        self._width = width = loader.count("embedding_length")

        def layer(block: WeightLoader) -> Layer:
            assert block.index is not None
            # Early GLM-5.2 files do not say which layers choose. This is how llama.cpp tells.
            usual = block.count("context_length") < GLM_52_CONTEXT or block.index < 2 or block.index % 4 == 2
            attention = SparseLatentAttention(
                block, rope, gain, 1, chooses=block.flag("attention.indexer.types", usual)
            )
            return NotingLayer(deepseek_layer(block, attention, gating))

        norm = Norm.load(loader, "output_norm", width)
        super().__init__(
            loader, list(map(layer, loader.layers())), norm=lambda ops, x: norm(ops, x[:, :width])
        )
        self.hidden_shape = (width + whole_lines(list_length(loader)),)

    def embed(self, ops: Ops, rows: Sequence[Matrix], out: Tensor) -> None:
        super().embed(ops, rows, x := ops.scratch.alloc(torch.float32, len(out), self._width))
        ops.kernels.copy(x, out[:, : self._width])
