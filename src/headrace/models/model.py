"""A language model: embeddings, layers, and an output head."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from headrace.kernels.operands import Matrix
from headrace.layers.decoder import DecoderLayer, Layer
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.mtp import MtpHead, NormFn, PlainMtpHead
from headrace.layers.ngram_embedding import NgramTable
from headrace.layers.norm import Norm
from headrace.layers.ops import Ops
from headrace.layers.weights import Vector, Weight


class Part(NamedTuple):
    """How a model relates to the one that `planner.parts` took it from."""

    whole: "Model"
    layer_indices: Sequence[int]
    select: Callable[["Model"], "Model"]  # takes the same part of another build


class Model:
    """Holds the parts of a model. The runner calls `embed`, each layer, and `logits` or `hidden_states`."""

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
        table = loader.table("token_embd.weight", None, width)
        head = "output" if loader.has("output.weight") else "token_embd"
        self.loader, self.layers = loader, layers
        self.hidden_shape: tuple[int, ...] = (width,)  # of one token's hidden state, between layers
        self.blank_word = 0  # an int32 that makes a harmless hidden state, for a pass that only warms up
        self.vocabulary_size = table.shape[0]
        self.trained_context = loader.count("context_length")
        self.embeddings = [Weight(table, self.vocabulary_size)]  # they stay on the host
        self.ngrams: NgramTable | None = None
        self.lookback = 0  # how far before a token lie others whose positions its layers need
        self.norm = norm or Norm.load(loader, "output_norm", width)
        self.output = Linear.load(loader, head, self.vocabulary_size, width)
        self.classifier: Vector | None = None  # a reranker's head, [classes, width]. It stays on the host
        self._embedding_scale, self._logit_scale, self._logit_cap = embedding_scale, logit_scale, logit_cap
        self.experts = [layer.experts for layer in layers]  # and then the MTP head's, cached like a layer's
        self.expert_width = max(experts.width for experts in self.experts)  # of the widest expert output
        self.mtp_head: MtpHead | None = None
        self.part: Part | None = None  # if this is only one device's share
        if mtp_layer:
            self.add_mtp_head(lambda view: PlainMtpHead.of(view, mtp_layer(view), self.norm))

    @property
    def whole(self) -> "Model":
        return self.part.whole if self.part else self

    @property
    def layer_indices(self) -> Sequence[int]:
        """Of its layers, among those of the whole model."""
        return self.part.layer_indices if self.part else range(len(self.layers))

    def add_mtp_head(self, build: Callable[[WeightLoader], MtpHead]) -> None:
        """Builds the head from a view of its layer, if one is wanted. Its states follow the model's."""
        if (file := self.loader.mtp_file) and (view := self.loader.mtp_layer(file)):
            if view.width != self.loader.width:
                view.refuse(f"its draft head is for a hidden size of {view.width}, not {self.loader.width}")
            self.mtp_head = head = build(view)
            self.layers, self.experts = head.attach(self.layers), [*self.experts, head.layer.experts]
            self.expert_width = max(self.expert_width, head.layer.experts.width)

    def embed(self, ops: Ops, rows: Sequence[Matrix], out: Tensor) -> None:
        """Writes the first hidden states. `rows` has the tokens' rows of `embeddings`, then of `ngrams`."""
        ops.kernels.dequantize(rows[0], out)
        if self._embedding_scale != 1:
            ops.kernels.scale(out, self._embedding_scale)
        for own, embeddings in ops.image_rows:
            ops.kernels.copy(embeddings, out[own])

    def hidden_states(self, ops: Ops, x: Tensor) -> Tensor:
        """[tokens, width] after the final norm: what the output head reads, and what embeddings pool."""
        # A plain norm reads the residual alone, beside which Gemma 4 carries each layer's input.
        return self.norm(ops, x[:, : self.loader.width] if isinstance(self.norm, Norm) else x)

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        return self.scaled(ops, self.output(ops, self.norm(ops, x)))

    def scaled(self, ops: Ops, logits: Tensor) -> Tensor:
        """Scales and caps an output matrix's product, in place."""
        if self._logit_scale != 1:
            ops.kernels.scale(logits, self._logit_scale)
        if self._logit_cap:
            ops.kernels.soft_cap(logits, self._logit_cap)
        return logits
