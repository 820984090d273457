"""A multi-token prediction (MTP) head: one extra layer that drafts the token after the next.

Its inputs are a token's embedding and the model's last hidden state at the previous token. All its state is
in KV entries, so it is rewound, copied and saved with them. While drafting it writes entries past the end of
the sequence, with its own hidden states in place of the model's.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from headrace.layers.attention.gqa import Attention
from headrace.layers.attention.kv_cache import KVStore
from headrace.layers.attention.mla import LatentAttention
from headrace.layers.decoder import DecoderLayer, Layer
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Routing
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops

NormFn = Callable[[Ops, Tensor], Tensor]


class MtpHead:
    """A `Layer` whose input is token embeddings.

    It shares the model's embeddings and output matrix, even where the file holds a copy for it.
    """

    def __init__(self, loader: WeightLoader, layer: DecoderLayer, model_norm: NormFn, output: Linear) -> None:
        assert isinstance(layer.mixer, Attention | LatentAttention)
        width = loader.width
        self._layer, self._attention, self._model_norm, self._output = layer, layer.mixer, model_norm, output
        self._enorm, self._hnorm = (Norm.load(loader, f"nextn.{name}", width) for name in ("enorm", "hnorm"))
        self._eh_proj = Linear.load(loader, "nextn.eh_proj", width, 2 * width)
        self._hidden = KVStore(loader, 1, width, quantized=False)
        has_norm = loader.has("nextn.shared_head_norm.weight")
        self._norm = Norm.load(loader, "nextn.shared_head_norm", width) if has_norm else model_norm
        self.experts = layer.experts

    def attach(self, layers: Sequence[Layer]) -> list[Layer]:
        """Wraps the model's first and last layers, so that every forward pass fills the head's KV cache."""
        last = len(layers) - 1
        return [
            _HookedLayer(layer, self, index == 0, index == last) if index in (0, last) else layer
            for index, layer in enumerate(layers)
        ]

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        with ops.scratch.scope():
            joined = ops.scratch.alloc(ops.dtype, len(x), 2 * x.shape[1])
            self._enorm(ops, x, out=joined[:, : x.shape[1]])
            self._project_inputs(ops, joined, batch, x)
        self._layer.mix(ops, x, batch)

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        self._layer.route(ops, x, batch, out)

    def finish(self, ops: Ops, x: Tensor, batch: Batch, expert_out: Tensor) -> None:
        self._layer.finish(ops, x, batch, expert_out)
        self._store(ops, self._norm, x, batch)

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        return self._output(ops, self._norm(ops, x))

    def before_model(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Keeps each token's embedding in its KV entry, until its hidden state replaces it."""
        self._store(ops, self._enorm, x, batch)

    def after_model(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Writes the head's keys and values for these tokens. Nothing needs its output for them."""
        joined = ops.scratch.alloc(ops.dtype, len(x), 2 * x.shape[1])
        self._gather(ops, batch, 0, joined[:, : x.shape[1]])
        self._store(ops, self._model_norm, x, batch)
        self._project_inputs(ops, joined, batch, inputs := ops.scratch.alloc(x.dtype, *x.shape))
        self._attention.write_kv(ops, self._layer.attn_norm(ops, inputs), batch)

    def _project_inputs(self, ops: Ops, joined: Tensor, batch: Batch, out: Tensor) -> None:
        """Projects `joined`: the embeddings, then room for the previous tokens' hidden states."""
        hidden = joined[:, out.shape[1] :]
        self._gather(ops, batch, 1, hidden)
        self._hnorm(ops, hidden, out=hidden)
        self._eh_proj.into(ops, joined, out)

    def _store(self, ops: Ops, norm: NormFn, x: Tensor, batch: Batch) -> None:
        with ops.scratch.scope():
            self._hidden.write(ops, norm(ops, x)[:, None], batch)

    def _gather(self, ops: Ops, batch: Batch, back: int, out: Tensor) -> None:
        ops.kernels.gather_kv(out, ops[self._hidden.values], batch.kv_indices, batch.positions, back)


class _HookedLayer:
    def __init__(self, layer: Layer, head: MtpHead, first: bool, last: bool) -> None:
        self.layer, self.head, self.first, self.last = layer, head, first, last
        self.experts = layer.experts

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        if self.first:
            self.head.before_model(ops, x, batch)
        self.layer.mix(ops, x, batch)

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        self.layer.route(ops, x, batch, out)

    def finish(self, ops: Ops, x: Tensor, batch: Batch, expert_out: Tensor) -> None:
        self.layer.finish(ops, x, batch, expert_out)
        if self.last:
            self.head.after_model(ops, x, batch)
