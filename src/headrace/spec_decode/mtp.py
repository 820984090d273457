"""Drafts a token with a multi-token prediction head: one pass through its one layer."""

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.operands import ExpertMatrices, Matrix, SequenceSlice, SliceTable
from headrace.layers.moe import Routing
from headrace.layers.mtp import MtpHead
from headrace.layers.ops import Batch, Ops
from headrace.offload.sources import ResidentWeights
from headrace.planner.footprint import moe_spec_of
from headrace.runner.graphs import CudaGraphs
from headrace.runner.model_runner import ModelRunner
from headrace.runner.moe import run_experts


class MtpProposer:
    """It works in the short passes' workspace, between passes."""

    def __init__(self, runner: ModelRunner, head: MtpHead) -> None:
        self._runner, self._head, self._plan = runner, head, runner.memory_plan.workspace_for(1)
        self._spec, matrices = moe_spec_of(head.experts, runner.backend), _resident_matrices(runner, head)
        self._weights = ResidentWeights([self._spec], self._plan, lambda layer, experts: matrices)
        self._table, device = runner.model.embeddings[0], runner.backend.device
        # The token's id, position and KV index, its slice, and its embedding: all that changes between calls.
        sizes = [32, 32, self._table.layout.row_bytes]
        self._sent = torch.zeros(sum(sizes), dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._received = torch.zeros_like(self._sent, device=device)
        self._on_host = [part.numpy() for part in self._sent.split(sizes)]
        self._on_device = self._received.split(sizes)
        self._best = torch.zeros(2, device=device)
        self._graph: torch.cuda.CUDAGraph | None = None
        if isinstance(runner.graphs, CudaGraphs):
            self(0, 0, 0)  # to compile its kernels, while no sequence has KV entries
            self._graph = runner.graphs.capture_call(self._launch)

    def __call__(self, token: int, position: int, kv_start: int) -> tuple[int, float]:
        """What is likeliest to follow the token, and its probability. The KV entry before must be written."""
        place, own_slice, embedding = self._on_host
        place.view(np.int64)[:3] = token, position, kv_start + position
        own_slice.view(np.int32)[: len(SequenceSlice._fields)] = SequenceSlice(0, 1, kv_start, position, 0, 0)
        self._runner.streamer.transfers.drives.rows(self._table.tensor, np.array([token]), embedding[None])
        self._runner.backend.activate()
        self._received.copy_(self._sent, non_blocking=True)
        if self._graph:
            self._graph.replay()
        else:
            self._launch()
        draft, probability = self._best.tolist()
        return int(draft), probability

    def _logits(self, ops: Ops) -> Tensor:
        model, head, alloc = self._runner.model, self._head, ops.scratch.alloc
        place, own_slice, embedding = self._on_device
        table = SliceTable(own_slice.view(torch.int32)[None, : len(SequenceSlice._fields)], 1)
        ids, positions, indices = place.view(torch.int64)[:3, None]
        batch, x = Batch(ids, positions, indices, table, table), alloc(torch.float32, 1, *model.hidden_shape)
        routing, out = Routing.empty(ops, 1, head.experts), alloc(torch.float32, 1, head.experts.width)
        model.embed(ops, [Matrix(self._table.layout._replace(rows=1), embedding)], x)
        head.mix(ops, x, batch)
        head.route(ops, x, batch, routing)
        run_experts(ops, self._plan, self._weights, 0, self._spec, head.experts, routing, out)
        head.finish(ops, x, batch, out)
        return head.logits(ops, x)[0]

    def _launch(self) -> None:
        arena = self._runner.arena
        with arena.workspace(self._plan) as workspace:
            logits = self._logits(Ops(self._runner.backend, arena.places, workspace.scratch, None))
            peak, draft = logits.max(0)
            self._best[0], self._best[1] = draft, 1 / logits.sub_(peak).exp_().sum()


def _resident_matrices(runner: ModelRunner, head: MtpHead) -> list[ExpertMatrices]:
    arena, count, matrices = runner.arena, head.experts.count, []
    for weight in head.experts.matrices:
        data = arena.places.matrices[head.expert_weights[weight.tensor.name]].data
        first = arena.address(data) + weight.first_row * weight.layout.row_bytes
        addresses = first + len(data) // count * torch.arange(count, device=data.device)
        matrices.append(ExpertMatrices(weight.layout, arena.memory, addresses))
    return matrices
