"""Choosing each token's experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.kernels.operands import Gating, Scoring
from headrace.layers.basic import Linear
from headrace.layers.blueprint import Blueprint
from headrace.layers.experts import Experts
from headrace.layers.ops import Ops

SOFTMAX, SIGMOID, ROOT_SOFTPLUS = 1, 2, 4  # values of expert_gating_func
SCORINGS: dict[int, Scoring] = {SOFTMAX: "softmax", SIGMOID: "sigmoid", ROOT_SOFTPLUS: "root_softplus"}
RENORMALISED_SOFTMAX = Gating()


@dataclass(frozen=True)
class Routing:
    """What a layer asks of its experts."""

    inputs: Tensor  # [tokens, width]
    experts: Tensor  # int32 [tokens, chosen], ascending
    weights: Tensor  # float32 [tokens, chosen]

    @staticmethod
    def empty(ops: Ops, tokens: int, experts: Experts) -> "Routing":
        return Routing(
            ops.scratch.take(ops.dtype, tokens, experts.width),
            ops.scratch.take(torch.int32, tokens, experts.chosen),
            ops.scratch.take(torch.float32, tokens, experts.chosen),
        )

    def __getitem__(self, rows: slice) -> "Routing":
        return Routing(self.inputs[rows], self.experts[rows], self.weights[rows])


class Router:
    """A dense network has nothing to choose. `logits` replaces the usual projection."""

    def __init__(
        self,
        source: Blueprint,
        experts: Experts,
        gating: Gating = RENORMALISED_SOFTMAX,
        logits: Linear | None = None,
    ) -> None:
        self.gating, self.logits, self.bias = gating, logits, None
        if not source.has("ffn_gate_inp.weight") and experts.count == 1:
            return
        size, uneven = divmod(experts.count, gating.groups)
        if gating.groups > 1 and (uneven or size < 2 or size * gating.kept_groups < experts.chosen):
            kept = f"{gating.kept_groups} of {gating.groups} groups"
            source.refuse(f"{experts.chosen} of {experts.count} experts cannot be chosen from {kept}")
        self.logits = logits or Linear.load(
            source, "ffn_gate_inp", experts.count, source.count("embedding_length")
        )
        if source.has("exp_probs_b.bias"):
            self.bias = source.vector("exp_probs_b.bias", experts.count)

    def __call__(self, ops: Ops, x: Tensor, out: Routing) -> None:
        if self.logits:
            ops.kernels.route(
                self.logits(ops, x), self.gating, ops.optional(self.bias), out.experts, out.weights
            )
        else:
            ops.kernels.fill(out.experts, 0)
            ops.kernels.fill(out.weights, 1)


def stated_gating(source: Blueprint, usual: int) -> Gating:
    """For the families whose files say how they route."""
    function, groups = source.count("expert_gating_func", usual), source.count("expert_group_count", 1)
    if function not in SCORINGS:
        source.refuse(f"expert_gating_func = {function} is not implemented for {source.architecture}")
    kept = source.count("expert_group_used_count", groups)
    return Gating(
        SCORINGS[function],
        normalized=source.flag("expert_weights_norm", False),
        scale=source.real("expert_weights_scale", 1.0),
        groups=groups if kept < groups else 1,
        kept_groups=kept if kept < groups else 1,
    )
