"""Runs one layer's experts: sorts the tokens by expert, and multiplies each weight group as it arrives."""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.kernels.operands import ExpertTiling, TileWindow
from headrace.layers.moe import Experts, Routing
from headrace.layers.ops import Ops
from headrace.layers.scratch import Scratch
from headrace.offload.cpu_experts import ExpertExecutor
from headrace.offload.sources import WeightSource
from headrace.planner.footprint import MoESpec
from headrace.planner.workspace import WorkspacePlan, dequantizes, max_tiles, tile_rows


def run_experts(
    ops: Ops,
    plan: WorkspacePlan,
    weights: WeightSource,
    layer: int,
    spec: MoESpec,
    experts: Experts,
    routing: Routing,
    out: Tensor,
    executor: ExpertExecutor | None = None,
) -> None:
    """Writes each token's weighted sum of its experts' outputs to `out` [tokens, width]."""
    kernels, tiling = ops.kernels, empty_tiling(ops.scratch, spec, plan.tokens)
    kernels.sort(routing.experts, tiling)
    counts = tiling.counts
    if executor:
        executor.submit(kernels, layer, routing, counts)
        tiling = replace(tiling, counts=ops.scratch.alloc(torch.int32, spec.count))
        kernels.sort(routing.experts, tiling)  # what it has left
    weights.request(layer, tiling, counts)

    tiles, dequantize_once = plan.window_tiles(spec), dequantizes(spec, plan.tokens)
    hidden = ops.scratch.alloc(ops.ffn_dtype, tiles * tiling.tile_rows, experts.hidden)
    outputs = ops.scratch.alloc(ops.ffn_dtype, tiles * tiling.tile_rows, experts.width)
    inputs, quantized, dtypes = (
        routing.inputs,
        None,
        [ops.dtype] * (len(experts.matrices) - 1) + [ops.ffn_dtype],
    )
    if dequantize_once and spec.quantized_input_bytes:  # the GEMMs are in int8
        kernels.quantize_activations(routing.inputs, inputs := ops.alloc_int8(routing.inputs))
        quantized, dtypes = ops.alloc_int8(hidden), [torch.int8] * len(dtypes)
    for group, matrices in weights.groups(layer):
        if dequantize_once:
            assert ops.dequant is not None
            matrices = ops.dequant.experts(matrices, dtypes, tiling.counts[group.start : group.stop])
        parts = zip(matrices, experts.projections, strict=True)
        *gate, up, down = (matrix._replace(affine=projection.affine(ops)) for matrix, projection in parts)
        for skip in range(0, max_tiles(spec, plan.tokens, len(group)), tiles):
            window = TileWindow(tiling, group, skip, tiles)
            kernels.expert_up(inputs, experts.activation, gate[0] if gate else None, up, window, hidden)
            if quantized is not None:
                kernels.quantize_activations(hidden, quantized, window)
            kernels.expert_down(hidden if quantized is None else quantized, down, window, outputs)
            kernels.combine(outputs, routing.weights, window, out)
    if executor:
        executor.collect(kernels, routing, out)
    ops.join()


def empty_tiling(scratch: Scratch, spec: MoESpec, tokens: int) -> ExpertTiling:
    rows, tiles = tile_rows(spec, tokens), max_tiles(spec, tokens, spec.count)
    return ExpertTiling(
        rows,
        first_tile=scratch.alloc(torch.int32, spec.count + 1),
        counts=scratch.alloc(torch.int32, spec.count),
        expert_of_tile=scratch.alloc(torch.int32, tiles),
        token_of_row=scratch.alloc(torch.int32, tiles * rows),
        row_of_pair=scratch.alloc(torch.int32, tokens, spec.top_k),
    )
