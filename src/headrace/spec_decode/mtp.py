"""Drafts a token with a multi-token prediction head: one pass through its one layer."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.operands import Matrix, SequenceSlice, SliceTable
from headrace.kv_cache.manager import Sequence
from headrace.kv_cache.recurrent_state import RecurrentStatePool
from headrace.layers.moe import Routing
from headrace.layers.mtp import MtpHead
from headrace.layers.ops import Batch, Ops
from headrace.layers.streams import AuxStream
from headrace.offload.arena import Workspace
from headrace.offload.sources import WeightSource
from headrace.planner.execution import ExecutionPlan, GraphMode
from headrace.runner.batch import BatchEntry
from headrace.runner.graphs import CudaGraphs
from headrace.runner.model_runner import ModelRunner
from headrace.runner.moe import run_experts
from headrace.spec_decode.draft_state import DraftState


class MtpDrafter:
    """It works between passes, and gets its workspace and its experts as a decode step does."""

    def __init__(self, runner: ModelRunner, head: MtpHead, states: RecurrentStatePool) -> None:
        self._states = states
        self._runner, self._head, self._step = runner, head, [BatchEntry(Sequence(), [0])]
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
            with closing(self.drafts(DraftState(), Sequence(), 0)) as drafts:
                next(drafts)  # to compile its kernels, while no sequence has KV entries
            if (plan := self._plan()).graph is GraphMode.FULL:
                with runner.resources(plan) as resources:
                    launch = partial(self._launch, plan, *resources, runner.graphs.aux)
                    self._graph = runner.graphs.capture_call(launch)

    def drafts(
        self, state: DraftState, sequence: Sequence, token: int
    ) -> Generator[tuple[int, float], None, None]:
        runner, plan = self._runner, self._plan()
        runner.backend.activate()
        runner.streamer.check_files(idle=True)
        latest = sequence.recurrent_states[len(sequence.tokens)]
        with self._states.on_device([latest]), runner.resources(plan) as (workspace, weights):
            for position in count(len(sequence.tokens)):
                self._write_inputs(token, position, sequence, latest.state_index or 0)
                if self._graph and plan.graph is GraphMode.FULL:
                    self._graph.replay()
                else:
                    self._launch(plan, workspace, weights)
                best, probability = self._best.tolist()
                yield (token := int(best)), probability

    def close(self) -> None:
        """All of its memory is the model's."""

    def _write_inputs(self, token: int, position: int, sequence: Sequence, state_index: int) -> None:
        (place, own_slice, embedding), kv_start = self._on_host, sequence.kv_start
        place.view(np.int64)[:3] = token, position + sequence.position_delta, kv_start + position
        fields = SequenceSlice(0, 1, kv_start, position, state_index, state_index)
        own_slice.view(np.int32)[: len(fields)] = fields
        self._runner.streamer.transfers.drives.rows(self._table.tensor, np.array([token]), embedding[None])

    def _plan(self) -> ExecutionPlan:
        """One token of one layer misses too few experts to be worth waking the CPU's threads for."""
        return replace(self._runner.plan(self._step), cpu_experts=False)

    def _logits(self, ops: Ops, plan: ExecutionPlan, weights: WeightSource) -> Tensor:
        model, head, alloc = self._runner.model, self._head, ops.scratch.alloc
        place, own_slice, embedding = self._on_device
        table = SliceTable(own_slice.view(torch.int32)[None, : len(SequenceSlice._fields)], 1)
        ids, positions, indices = place.view(torch.int64)[:3, None]
        batch = Batch(ids, positions, indices, table, table)
        embedded = alloc(torch.float32, 1, *model.hidden_shape)
        layer, index, spec = head.layer, len(model.layers), self._runner.memory_plan.footprint.moe_specs[-1]
        routing, out = Routing.empty(ops, 1, layer.experts), alloc(torch.float32, 1, layer.experts.width)
        weights.prefetch([index])
        model.embed(ops, [Matrix(self._table.layout._replace(rows=1), embedding)], embedded)
        layer.mix(ops, x := head.inputs(ops, embedded, batch), batch)
        layer.route(ops, x, batch, routing)
        run_experts(ops, plan.workspace, weights, index, spec, layer.experts, routing, out)
        layer.finish(ops, x, batch, out)
        return model.scaled(ops, (head.output or model.output)(ops, head.outputs(ops, x, batch)))[0]

    def _launch(
        self, plan: ExecutionPlan, workspace: Workspace, weights: WeightSource, aux: AuxStream | None = None
    ) -> None:
        ops = Ops(self._runner.backend, self._runner.arena.places, workspace.scratch, None)
        ops.aux = aux
        self._received.copy_(self._sent, non_blocking=True)
        with workspace.scratch.scope():
            logits = self._logits(ops, plan, weights)
            peak, draft = logits.max(0)
            self._best[0], self._best[1] = draft, 1 / logits.sub_(peak).exp_().sum()
