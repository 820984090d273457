"""A multi-token prediction (MTP) head: one extra layer that drafts the token after the next.

Its inputs are a token's embedding and the model's last hidden state at the previous token. Its state is
rewound, copied and saved with the model's. While drafting it writes past the end of the sequence, with its
own hidden states in place of the model's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from headrace.layers.attention.kv_cache import KVStore, add_window_state, updating_windows
from headrace.layers.decoder import DecoderLayer, Layer
from headrace.layers.hyper_connections import GatedStreams, MhcStreams
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Routing
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops

NormFn = Callable[[Ops, Tensor], Tensor]


class CachingAttention(Protocol):
    def write_kv(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Fills the KV cache without attending."""


class MtpHead(ABC):
    """It shares the model's embeddings, and its output matrix unless it sets `output`. Copies are not loaded.

    `attn_norm` gives the input of the layer's `attention`, and `norm` that of the output matrix.
    """

    def __init__(
        self, view: WeightLoader, layer: Layer, attention: CachingAttention, attn_norm: NormFn, norm: NormFn
    ) -> None:
        self.layer, self._attention, self._attn_norm, self._norm = layer, attention, attn_norm, norm
        self._width = width = view.width
        self.output: Linear | None = None
        self._enorm = Norm.load(view, "nextn.enorm", width)
        self._eh_proj = Linear.load(view, "nextn.eh_proj", width, 2 * width)
        self._rows = KVStore(view, 1, width)  # a token's embedding, until its pass ends

    def attach(self, layers: Sequence[Layer]) -> list[Layer]:
        """Wraps the model's first and last layers, so that every forward pass fills the head's KV cache."""
        last = len(layers) - 1
        return [
            _HookedLayer(layer, self, index == 0, index == last) if index in (0, last) else layer
            for index, layer in enumerate(layers)
        ]

    def before_model(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        with ops.scratch.scope():
            self._rows.write(ops, self._enorm(ops, self._embeddings(x))[:, None], batch)

    def after_model(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Writes the head's keys and values for these tokens. Nothing needs its output for them."""
        joined = ops.scratch.alloc(ops.dtype, len(x), 2 * self._width)
        self._gather(ops, batch, 0, joined[:, : self._width])
        self._attention.write_kv(ops, self._attn_norm(ops, self._project(ops, joined, batch, x)), batch)

    def inputs(self, ops: Ops, embedded: Tensor, batch: Batch) -> Tensor:
        """The layer's input for a draft token, from what `Model.embed` wrote."""
        joined = ops.scratch.alloc(ops.dtype, 1, 2 * self._width)
        self._enorm(ops, self._embeddings(embedded), out=joined[:, : self._width])
        return self._project(ops, joined, batch, None)

    @abstractmethod
    def outputs(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """Keeps the layer's output for the next draft token, and returns the output matrix's input."""

    @abstractmethod
    def _project(self, ops: Ops, joined: Tensor, batch: Batch, hidden: Tensor | None) -> Tensor:
        """Projects `joined`: the embeddings, then room for the previous tokens' hidden states.

        It keeps the model's `hidden` states of these tokens, if there are any, for the tokens after them.
        """

    def _embeddings(self, x: Tensor) -> Tensor:
        """Every family's hidden state begins with a residual stream."""
        return x.flatten(1)[:, : self._width]

    def _gather(self, ops: Ops, batch: Batch, back: int, out: Tensor) -> None:
        ops.kernels.gather_kv(out, self._rows.tensor(ops), batch.kv_indices, batch.positions, back)


class PlainMtpHead(MtpHead):
    """Reads the hidden state after `model_norm`. That replaces the token's embedding in its KV entry."""

    def __init__(
        self, view: WeightLoader, layer: Layer, attention: CachingAttention, attn_norm: NormFn, norm: NormFn,
        model_norm: NormFn,
    ) -> None:  # fmt: skip
        super().__init__(view, layer, attention, attn_norm, norm)
        self._hnorm, self._model_norm = Norm.load(view, "nextn.hnorm", view.width), model_norm

    @staticmethod
    def of(view: WeightLoader, layer: DecoderLayer, model_norm: NormFn) -> MtpHead:
        attention, norm = cast(CachingAttention, layer.mixer), shared_head_norm(view, model_norm)
        return PlainMtpHead(view, layer, attention, layer.attn_norm, norm, model_norm)

    def outputs(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        self._rows.write(ops, (normed := self._norm(ops, x))[:, None], batch)
        return normed

    def _project(self, ops: Ops, joined: Tensor, batch: Batch, hidden: Tensor | None) -> Tensor:
        if hidden is not None:
            with ops.scratch.scope():
                self._rows.write(ops, self._model_norm(ops, hidden)[:, None], batch)
        self._gather(ops, batch, 1, previous := joined[:, self._width :])
        self._hnorm(ops, previous, out=previous)
        return self._eh_proj(ops, joined)


class PreNormMtpHead(PlainMtpHead):
    """Reads the hidden state before the model's last norm.

    To fit in float16 it is stored with an RMS of 1, which makes no difference after the head's own norm.
    """

    def __init__(self, view: WeightLoader, layer: DecoderLayer, output_norm: NormFn) -> None:
        attention, norm = cast(CachingAttention, layer.mixer), shared_head_norm(view, output_norm)
        super().__init__(view, layer, attention, layer.attn_norm, norm, Norm.of(view))

    def outputs(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        self._rows.write(ops, self._model_norm(ops, x)[:, None], batch)
        return self._norm(ops, x)


class StreamsMtpHead(MtpHead):
    """Projects each residual stream by itself. They are too large to keep for more than the last tokens."""

    def __init__(
        self, view: WeightLoader, layer: Layer, attention: CachingAttention, attn_norm: NormFn, norm: NormFn,
        streams: GatedStreams | MhcStreams, hnorm: Norm,
    ) -> None:  # fmt: skip
        super().__init__(view, layer, attention, attn_norm, norm)
        self._streams, self._hnorm = streams, hnorm
        self._window = add_window_state(view, 1, streams.count, streams.width)

    def outputs(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        ops.kernels.store_sliding_window(self._normed(ops, x), ops[self._window], batch.segments)
        return self._norm(ops, x)

    def _project(self, ops: Ops, joined: Tensor, batch: Batch, hidden: Tensor | None) -> Tensor:
        streams, window, tokens = self._streams, ops[self._window], len(joined)
        previous = ops.scratch.alloc(ops.dtype, tokens, streams.count, streams.width)
        if hidden is None:  # a draft token is alone in its slice, so only the window is read
            ops.kernels.previous_rows(previous, window, batch.slices, previous)
        else:
            with ops.scratch.scope():
                normed = self._normed(ops, hidden)
                with updating_windows(ops, [normed], [window], batch):
                    ops.kernels.previous_rows(normed, window, batch.slices, previous)
        out = ops.scratch.alloc(torch.float32, tokens, *streams.shape)
        for stream in range(streams.count):
            ops.kernels.copy(previous[:, stream], joined[:, self._width :])
            self._eh_proj.into(ops, joined, streams.residual(out)[:, stream])
        return out

    def _normed(self, ops: Ops, x: Tensor) -> Tensor:
        residual = ops.cast(self._streams.residual(x), torch.float32)  # copied, for even strides
        return self._hnorm(ops, residual)


def shared_head_norm(view: WeightLoader, output_norm: NormFn) -> NormFn:
    """The head's last RMSNorm, which is the model's if it has none."""
    for name in ("nextn.shared_head_norm", "layer_output_norm"):
        if view.has(f"{name}.weight"):
            return Norm.load(view, name, view.width)
    return output_norm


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
