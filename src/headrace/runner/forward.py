"""The work of one forward pass: embeddings, the loop over the layers, and logits or hidden states."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.backend import Backend
from headrace.kernels.operands import MAX_GEMV_TOKENS, Layout, Matrix
from headrace.kv_cache.storage import KVStorage
from headrace.layers.decoder import Layer
from headrace.layers.moe import Routing
from headrace.layers.ops import DequantBuffer, Ops
from headrace.layers.scratch import Scratch
from headrace.models.model import Model
from headrace.offload.activations import HostActivations, OffloadedResidual
from headrace.offload.arena import Arena
from headrace.offload.cpu_experts import ExpertExecutor
from headrace.offload.sources import WeightSource
from headrace.planner.execution import ExecutionPlan
from headrace.planner.workspace import ACTIVATION_BUFFERS, CHUNK_TOKENS, HEAD_ROWS
from headrace.runner.batch import BatchEntry, Chunk, ForwardBatch, InputReader
from headrace.runner.batch_images import BatchImages
from headrace.runner.logits import HiddenStates, Logits
from headrace.runner.moe import run_experts


class Buffers(NamedTuple):
    ops: Ops
    x: Tensor  # the hidden states
    expert_outputs: Tensor
    batch_data: Tensor


class Block(NamedTuple):
    """Layers that a device runs before another takes over."""

    layers: Sequence[int]
    first: bool = True  # of its pass on this device, so it begins by reading the inputs


class Dispatcher:
    """Has other devices compute some experts, by the host's doing. This class leaves all to this device."""

    def dispatch(self, layer: int, routing: Routing) -> None:
        """Takes their share out of the routing, and starts them."""

    def combine(self, out: Tensor) -> None:
        """Adds their weighted outputs to `out` [tokens, width]."""


HostStep = Callable[["ForwardPass"], None]


class ForwardPass:
    """Layers see the tokens in chunks, which bounds their scratch memory. Experts see them all at once."""

    def __init__(
        self,
        model: Model,
        backend: Backend,
        arena: Arena,
        entries: Sequence[BatchEntry],
        plan: ExecutionPlan,
        scratch: Scratch,
        weights: WeightSource,
        executor: ExpertExecutor | None,
        inputs: InputReader,
        activations: HostActivations,
        staged_kv: KVStorage | None,
        images: BatchImages | None,
    ) -> None:
        self.plan, self.weights, self.inputs = plan, weights, inputs
        self._model, self._backend, self._arena, self._scratch = model, backend, arena, scratch
        self._executor, self._activations, self._sizes = executor, activations, plan.workspace
        self._staged_kv, self.images = staged_kv, images
        self.dispatched: Collection[int] = ()  # the layers that call the `dispatcher`
        self.dispatcher = Dispatcher()
        self.on_host: Callable[[ForwardPass, HostStep], None] = _at_once  # a capture ends its graph instead
        self._padded = arena.plan.footprint.pads and 2 < self._sizes.tokens <= CHUNK_TOKENS
        unbroken = images.unbroken if images else ()
        self.batch = ForwardBatch(entries, self._sizes.tokens, padded=self._padded, unbroken=unbroken)

    @cached_property
    def buffers(self) -> Buffers:
        """They are allocated at first use, which for a graph is after its launch."""
        sizes, alloc = self._sizes, self._scratch.alloc
        dequantized = None
        if sizes.dequant_bytes:
            memory = alloc(torch.uint8, sizes.dequant_bytes)
            dequantized = DequantBuffer(self._backend.kernels, memory, reuse=sizes.tokens > CHUNK_TOKENS)
        rows = (ACTIVATION_BUFFERS, CHUNK_TOKENS) if sizes.activation_offload else (sizes.tokens,)
        return Buffers(
            Ops(self._backend, self._arena.places, self._scratch, dequantized),
            alloc(torch.float32, *rows, *self._model.hidden_shape),
            alloc(torch.float32, sizes.tokens * self._model.expert_width),
            alloc(torch.uint8, len(self.batch.data)),
        )

    def start(self, block: Block) -> Iterator[int]:
        """Embeds the tokens now, if that is due. The layers run as the result is consumed."""
        if block.first:
            self.buffers.batch_data.copy_(self.inputs.data(self.batch), non_blocking=True)
        if block.first and self._model.embeddings:
            for (chunk, x), tables in zip(self._residuals(), self.inputs.embeddings(self.batch), strict=True):
                self.buffers.ops.image_rows = self.images.embeddings(chunk.rows, 0) if self.images else ()
                with self._scratch.scope():
                    self._model.embed(self.buffers.ops, [self._upload(*table) for table in tables], x)
        return self._run_layers(block.layers)

    def residual(self, *, incoming: bool = False) -> Iterator[Tensor]:
        """The tokens' hidden states between two blocks, a chunk at a time, to read or to write."""
        for chunk, x in self._residuals():
            real = self.batch.tokens - chunk.rows.start
            if incoming and real < len(x):  # the padding must be finite
                x[real:].zero_()
            yield x[:real]

    def logits(self, top_k_only: bool = False) -> Logits:
        """Those of each entry's last `outputs` tokens, on the host. This waits for the device."""
        ops, rows = self.buffers.ops, self._output_rows()
        few = top_k_only or len(rows) <= max(MAX_GEMV_TOKENS, self._model.loader.options.slots)
        pinned, vocabulary = self.buffers.x.is_cuda and few, self._model.vocabulary_size
        out = Logits.empty(len(rows), vocabulary, top_k_only=top_k_only, pinned=pinned)
        self._gather(rows, lambda part, x: out[part].copy_from(ops.kernels, self._model.logits(ops, x)))
        return out

    def hidden_states(self) -> HiddenStates:
        """As `logits`, but without the output head."""
        ops, rows = self.buffers.ops, self._output_rows()
        out = torch.empty(len(rows), self._model.loader.width, dtype=ops.dtype)
        self._gather(rows, lambda part, x: out[part].copy_(self._model.hidden_states(ops, x)))
        return HiddenStates(out.numpy())

    def close(self) -> None:
        """No copy may be under way once its memory goes back."""
        if self._sizes.activation_offload:
            self._activations.synchronize()

    def _output_rows(self) -> np.ndarray:
        entries = self.batch.entries
        ends = zip(entries, accumulate(len(entry.tokens) for entry in entries), strict=True)
        return np.concatenate([np.arange(end - entry.outputs, end) for entry, end in ends])

    def _gather(self, rows: np.ndarray, take: Callable[[slice, Tensor], object]) -> None:
        """Hands over the residual of these rows on the device, a slice of them at a time."""
        for first in range(0, len(rows), HEAD_ROWS):
            some = torch.from_numpy(rows[first : first + HEAD_ROWS])
            with self._scratch.scope():
                x = self._scratch.alloc(torch.float32, len(some), *self._model.hidden_shape)
                if self._sizes.activation_offload:
                    self._offloaded.select(some, x)
                else:
                    torch.index_select(self.buffers.x, 0, some.to(x.device, non_blocking=True), out=x)
                take(slice(first, first + HEAD_ROWS), x)

    def _run_layers(self, layers: Iterable[int]) -> Iterator[int]:
        """A layer is finished as the next begins, so an offloaded chunk comes to the device once for both."""
        previous, kv = None, self._staged_kv
        for done, index in enumerate(layers, 1):
            with self._scratch.scope(), kv.staged(index, self.batch.spans) if kv else nullcontext():
                self._layer(index, previous)
            previous = index
            yield done
        for chunk, x in self._residuals():
            self._finish(previous, chunk, x)

    def _layer(self, index: int, previous: int | None) -> None:
        ops, scratch, layer = self.buffers.ops, self._scratch, self._model.layers[index]
        routing = Routing.empty(ops, self._sizes.tokens, layer.experts)
        self._arena.offloaded.bring(index)
        if ops.dequant:
            ops.dequant.clear()
        for chunk, x in self._residuals():
            self._finish(previous, chunk, x)
            with scratch.scope():
                layer.mix(ops, x, chunk.batch)
            with scratch.scope():
                layer.route(ops, x, chunk.batch, routing[chunk.rows])
        if self._padded:
            ops.kernels.mask_padding(
                routing.experts[self._chunks[-1].rows], self._chunks[-1].batch.kv_indices
            )
        executor = self._executor if self._executor and index in self._executor.layers else None
        out, spec = self._expert_output(layer), self._arena.plan.footprint.moe_specs[index]
        if index in self.dispatched:
            self.on_host(self, lambda own: own.dispatcher.dispatch(index, routing[: own.batch.tokens]))
        with scratch.scope():
            run_experts(ops, self._sizes, self.weights, index, spec, layer.experts, routing, out, executor)
        if index in self.dispatched:
            self.on_host(self, lambda own: own.dispatcher.combine(out[: own.batch.tokens]))

    def _finish(self, index: int | None, chunk: Chunk, x: Tensor) -> None:
        if index is None:
            return
        ops, layer = self.buffers.ops, self._model.layers[index]
        with self._scratch.scope():
            layer.finish(ops, x, chunk.batch, self._expert_output(layer)[chunk.rows])
        if self.images and index < self.images.deepstack:
            for rows, added in self.images.embeddings(chunk.rows, 1 + index):
                with self._scratch.scope():
                    ops.kernels.add(x[rows], ops.cast(added, torch.float32))

    def _expert_output(self, layer: Layer) -> Tensor:
        return self.buffers.expert_outputs[: self._sizes.tokens * layer.experts.width].view(
            self._sizes.tokens, -1
        )

    def _residuals(self) -> Iterator[tuple[Chunk, Tensor]]:
        """Each chunk with its residual on the device."""
        residuals = (
            self._offloaded.chunks()
            if self._sizes.activation_offload
            else (self.buffers.x[c.rows] for c in self._chunks)
        )
        return zip(self._chunks, residuals, strict=True)

    def _upload(self, layout: Layout, rows: Tensor) -> Matrix:
        data = self._scratch.alloc(torch.uint8, rows.numel()).copy_(rows.flatten(), non_blocking=True)
        return Matrix(layout._replace(rows=len(rows)), data)

    @cached_property
    def _chunks(self) -> list[Chunk]:
        chunks = self.batch.chunks(self.buffers.batch_data)
        return self.images.added_to(chunks) if self.images else chunks

    @cached_property
    def _offloaded(self) -> OffloadedResidual:
        return OffloadedResidual(self._activations, self.buffers.x, [chunk.rows for chunk in self._chunks])


def _at_once(forward: ForwardPass, step: HostStep) -> None:
    step(forward)
