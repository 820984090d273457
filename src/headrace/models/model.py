"""A language model: embeddings, layers, and a head."""

from collections.abc import Callable, Sequence

from torch import Tensor

from headrace.kernels.operands import Matrix
from headrace.layers.decoder import DecoderLayer, Layer
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.mtp import MtpHead
from headrace.layers.ngram_embedding import NgramTable
from headrace.layers.norm import Norm
from headrace.layers.ops import Ops
from headrace.layers.weights import Weight


class Model:
    def __init__(
        self,
        loader: WeightLoader,
        layers: Sequence[Layer],
        *,
        norm: Callable[[Ops, Tensor], Tensor] | None = None,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float = 0.0,
        draft_layer: Callable[[WeightLoader], DecoderLayer] | None = None,
    ) -> None:
        width = loader.count("embedding_length")
        table = loader.tensor("token_embd.weight", None, width)
        head = "output" if loader.has("output.weight") else "token_embd"
        self.loader = loader
        self.layers = layers
        self.hidden_shape: tuple[int, ...] = (width,)  # of one token, between layers
        self.vocabulary_size = table.shape[0]
        self.trained_context = loader.count("context_length")
        self.embeddings = [Weight(table, self.vocabulary_size)]  # of embeddings, which stay on the host
        self.ngrams: NgramTable | None = None
        self._embedding_scale = embedding_scale
        self._norm = norm or Norm.load(loader, "output_norm", width)
        self._head = Linear.load(loader, head, self.vocabulary_size, width)
        self._logit_scale, self._logit_cap = logit_scale, logit_cap
        self.mtp_head = None
        if draft_layer and (file := loader.mtp_file) and (block := loader.mtp_layer(file)):
            self.mtp_head = MtpHead(block, draft_layer(block), self._norm, self._head)
            self.layers = self.mtp_head.following(layers)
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
