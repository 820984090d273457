"""A language model: embeddings, layers, and a head."""

from collections.abc import Callable, Sequence

from torch import Tensor

from headrace.kernels.operands import Matrix
from headrace.layers.basic import Linear, Norm
from headrace.layers.blueprint import Blueprint
from headrace.layers.decoder import DecoderLayer, Layer
from headrace.layers.draft_head import DraftHead
from headrace.layers.ngrams import NgramTable
from headrace.layers.ops import Ops
from headrace.layers.weights import Weight


class Model:
    def __init__(
        self,
        source: Blueprint,
        layers: Sequence[Layer],
        *,
        norm: Callable[[Ops, Tensor], Tensor] | None = None,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float = 0.0,
        draft_layer: Callable[[Blueprint], DecoderLayer] | None = None,
    ) -> None:
        width = source.count("embedding_length")
        table = source.tensor("token_embd.weight", None, width)
        head = "output" if source.has("output.weight") else "token_embd"
        self.source = source
        self.layers = layers
        self.carried_shape: tuple[int, ...] = (width,)  # of one token, between layers
        self.vocabulary_size = table.shape[0]
        self.trained_context = source.count("context_length")
        self.tables = [Weight(table, self.vocabulary_size)]  # of embeddings, which stay on the host
        self.ngrams: NgramTable | None = None
        self._embedding_scale = embedding_scale
        self._norm = norm or Norm.load(source, "output_norm", width)
        self._head = Linear.load(source, head, self.vocabulary_size, width)
        self._logit_scale, self._logit_cap = logit_scale, logit_cap
        self.draft_head = None
        if draft_layer and (file := source.head_file) and (block := source.draft_block(file)):
            self.draft_head = DraftHead(block, draft_layer(block), self._norm, self._head)
            self.layers = self.draft_head.following(layers)
        self.expert_width = max(layer.experts.width for layer in self.layers)  # of the widest answer

    def embed(self, ops: Ops, rows: Sequence[Matrix], out: Tensor) -> None:
        """`rows` are the tokens' rows of each table, and then those of their n-grams."""
        ops.kernels.dequantize(rows[0], out)
        if self._embedding_scale != 1:
            ops.kernels.scale(out, self._embedding_scale)

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        logits = self._head(ops, self._norm(ops, x))
        if self._logit_scale != 1:
            ops.kernels.scale(logits, self._logit_scale)
        if self._logit_cap:
            ops.kernels.soft_cap(logits, self._logit_cap)
        return logits
