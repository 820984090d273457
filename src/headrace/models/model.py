"""A language model: embeddings, layers, and an output head."""

from collections.abc import Callable, Sequence

from torch import Tensor

from headrace.kernels.operands import Matrix
from headrace.layers.decoder import DecoderLayer, Layer
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.mtp import MtpHead, NormFn
from headrace.layers.ngram_embedding import NgramTable
from headrace.layers.norm import Norm
from headrace.layers.ops import Ops
from headrace.layers.weights import Weight


class Model:
    """Holds the parts of a model. The runner calls `embed`, then each layer, then `logits`."""

    def __init__(
        self,
        loader: WeightLoader,
        layers: Sequence[Layer],
        *,
        norm: NormFn | None = None,  # replaces the final RMSNorm
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float = 0.0,
        mtp_layer: Callable[[WeightLoader], DecoderLayer] | None = None,  # builds the MTP head's layer
    ) -> None:
        width = loader.width
        table = loader.tensor("token_embd.weight", None, width)
        head = "output" if loader.has("output.weight") else "token_embd"
        self.loader, self.layers = loader, layers
        self.hidden_shape: tuple[int, ...] = (width,)  # of one token's hidden state, between layers
        self.vocabulary_size = table.shape[0]
        self.trained_context = loader.count("context_length")
        self.embeddings = [Weight(table, self.vocabulary_size)]  # they stay on the host
        self.ngrams: NgramTable | None = None
        self._norm = norm or Norm.load(loader, "output_norm", width)
        self._head = Linear.load(loader, head, self.vocabulary_size, width)
        self._embedding_scale, self._logit_scale, self._logit_cap = embedding_scale, logit_scale, logit_cap
        self.mtp_head = None
        if mtp_layer and (file := loader.mtp_file) and (view := loader.mtp_layer(file)):
            self.mtp_head = MtpHead(view, mtp_layer(view), self._norm, self._head)
            self.layers = self.mtp_head.attach(layers)
        # Of each layer, and then of the head, which is cached like one more.
        self.experts = [layer.experts for layer in (*layers, self.mtp_head) if layer]
        self.expert_width = max(experts.width for experts in self.experts)  # of the widest expert output

    def embed(self, ops: Ops, rows: Sequence[Matrix], out: Tensor) -> None:
        """Writes the first hidden states. `rows` has the tokens' rows of `embeddings`, then of `ngrams`."""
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
