"""A head for multi-token prediction: one more layer, which guesses what follows a token before the model has
read it, from the token's embedding and the model's last hidden state at the token before.

All that it knows is in cells, so it is rewound, copied and saved with them. While it guesses it writes the
cells past the sequence's end, with its own hidden states in place of the model's.
"""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from headrace.layers.attention.gqa import Attention
from headrace.layers.attention.kv_cache import CellStore
from headrace.layers.attention.mla import LatentAttention
from headrace.layers.decoder import DecoderLayer, Layer
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Routing
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.weights import Weight

Normalise = Callable[[Ops, Tensor], Tensor]


class MtpHead:
    """A `Layer` that takes embeddings. Its experts stay on the card.

    It shares the model's embeddings and output matrix, of which some files hold a copy for it.
    """

    def __init__(
        self, block: WeightLoader, layer: DecoderLayer, model_norm: Normalise, output: Linear
    ) -> None:
        assert isinstance(layer.mixer, Attention | LatentAttention)
        width = block.count("embedding_length")
        self._layer, self._attention, self._model_norm, self._output = layer, layer.mixer, model_norm, output
        self._token_norm, self._state_norm = (Norm.load(block, f"nextn.{n}norm", width) for n in "eh")
        self._join = Linear.load(block, "nextn.eh_proj", width, 2 * width)
        self._states = CellStore(block, 1, width, quantised=False)
        own_norm = block.has("nextn.shared_head_norm.weight")
        self._norm = Norm.load(block, "nextn.shared_head_norm", width) if own_norm else model_norm
        self.experts = layer.experts
        tensors = {weight.tensor.name: weight.tensor for weight in layer.experts.matrices}
        self.expert_weights = {
            name: block.kept(Weight(t, math.prod(t.shape[:-1]))) for name, t in tensors.items()
        }

    def following(self, layers: Sequence[Layer]) -> list[Layer]:
        """The model's layers, such that each of its passes also writes the head's keys and values."""
        last = len(layers) - 1
        return [
            _Followed(layer, self, index == 0, index == last) if index in (0, last) else layer
            for index, layer in enumerate(layers)
        ]

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        with ops.scratch.scope():
            joined = ops.scratch.alloc(ops.dtype, len(x), 2 * x.shape[1])
            self._token_norm(ops, x, out=joined[:, : x.shape[1]])
            self._join_states(ops, joined, batch, x)
        self._layer.mix(ops, x, batch)

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        self._layer.route(ops, x, batch, out)

    def finish(self, ops: Ops, x: Tensor, batch: Batch, answer: Tensor) -> None:
        self._layer.finish(ops, x, batch, answer)
        self._keep(ops, self._norm, x, batch)

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        return self._output(ops, self._norm(ops, x))

    def before_model(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Until its state is known, a token's cell holds its embedding."""
        self._keep(ops, self._token_norm, x, batch)

    def after_model(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Nothing needs the head's answers to these tokens, so it stops at their keys and values."""
        joined = ops.scratch.alloc(ops.dtype, len(x), 2 * x.shape[1])
        self._recall(ops, batch, 0, joined[:, : x.shape[1]])
        self._keep(ops, self._model_norm, x, batch)
        self._join_states(ops, joined, batch, own := ops.scratch.alloc(x.dtype, *x.shape))
        self._attention.remember(ops, self._layer.mixer_norm(ops, own), batch)

    def _join_states(self, ops: Ops, joined: Tensor, batch: Batch, out: Tensor) -> None:
        """`joined` has each token's embedding, and room for the state before it."""
        states = joined[:, out.shape[1] :]
        self._recall(ops, batch, 1, states)
        self._state_norm(ops, states, out=states)
        self._join.into(ops, joined, out)

    def _keep(self, ops: Ops, norm: Normalise, x: Tensor, batch: Batch) -> None:
        with ops.scratch.scope():
            self._states.write(ops, norm(ops, x)[:, None], batch)

    def _recall(self, ops: Ops, batch: Batch, back: int, out: Tensor) -> None:
        ops.kernels.gather_kv(out, ops[self._states.values], batch.kv_indices, batch.positions, back)


class _Followed:
    def __init__(self, layer: Layer, head: MtpHead, first: bool, last: bool) -> None:
        self.layer, self.head, self.first, self.last = layer, head, first, last
        self.experts = layer.experts

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        if self.first:
            self.head.before_model(ops, x, batch)
        self.layer.mix(ops, x, batch)

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        self.layer.route(ops, x, batch, out)

    def finish(self, ops: Ops, x: Tensor, batch: Batch, answer: Tensor) -> None:
        self.layer.finish(ops, x, batch, answer)
        if self.last:
            self.head.after_model(ops, x, batch)
