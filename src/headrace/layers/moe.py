"""Feed-forward networks: the experts that a router chooses between, and those that every token uses."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels.operands import GATELESS, SWIGLU_LIMIT, Activation, Gating, Scoring
from headrace.layers.linear import Linear, project
from headrace.layers.loader import WeightLoader
from headrace.layers.ops import Batch, Ops
from headrace.layers.weights import Vector, Weight


@dataclass(frozen=True, eq=False)
class Experts:
    """A layer's weights that may be absent from the card."""

    count: int
    top_k: int
    activation: Activation
    projections: list[Linear]  # gate unless the activation has none, up, down

    @staticmethod
    def routed(
        loader: WeightLoader,
        hidden: int = 0,
        activation: Activation = "swiglu",
        *,
        width: int = 0,
        count: int = 0,
    ) -> "Experts":
        """A size of 0 is the one that files usually state."""
        hidden, width = (
            hidden or loader.count("expert_feed_forward_length"),
            width or loader.count("embedding_length"),
        )
        count, top_k = count or loader.count("expert_count"), loader.count("expert_used_count")
        if top_k > count:
            loader.refuse(f"a token cannot use {top_k} of {count} experts")
        if (fewer := loader.options.experts_used or top_k) > top_k:
            loader.refuse(f"it routes each token to {top_k} experts, and --experts-used cannot raise that")
        return Experts(count, fewer, activation, _stacks(loader, "_exps", count, activation, width, hidden))

    @staticmethod
    def dense(loader: WeightLoader, activation: Activation = "swiglu") -> "Experts":
        """One expert that every token chooses, so that it streams like any other."""
        width, hidden = loader.count("embedding_length"), loader.count("feed_forward_length")
        return Experts(1, 1, activation, _stacks(loader, "", 1, activation, width, hidden))

    @property
    def matrices(self) -> list[Weight]:
        return [projection.weight for projection in self.projections]

    @property
    def width(self) -> int:
        return self.projections[-1].weight.rows

    @property
    def hidden(self) -> int:
        return self.projections[0].weight.rows


class SharedExpert:
    """A network beside the routed ones, which stays on the card. It may have a gate for its whole answer."""

    def __init__(
        self, loader: WeightLoader, hidden: int, activation: Activation = "swiglu", suffix: str = "_shexp"
    ) -> None:
        width, gated = loader.count("embedding_length"), loader.has("ffn_gate_inp_shexp.weight")
        self.activation = activation
        *gates, self.up, self.down = _stacks(loader, suffix, 1, activation, width, hidden)
        self.gate = gates[0] if gates else None
        self.say = Linear.load(loader, "ffn_gate_inp_shexp", 1, width) if gated else None
        for projection in (*gates, self.up, self.down):
            loader.kept(projection.weight)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        hidden = ops.scratch.alloc(ops.ffn_dtype, x.shape[0], self.up.weight.rows)
        answer = ops.scratch.alloc(torch.float32, len(x), self.down.weight.rows)
        with ops.scratch.scope():
            inward = list(filter(None, (self.up, self.gate, self.say)))
            up, *rest = project(ops, x, inward, torch.float32)
            ops.kernels.activate(self.activation, rest[0] if self.gate else None, up, hidden)
            self.down.into(ops, hidden, answer)
            if self.say:
                ops.kernels.sigmoid_gate(answer, rest[-1])
        return answer


def stated_swiglu(loader: WeightLoader, *, routed: bool) -> Activation:
    """For the families whose files may limit its inputs."""
    limit = loader.real("swiglu_clamp_exp", 0.0)
    if not routed and loader.has_key("swiglu_clamp_shexp"):
        limit = loader.real("swiglu_clamp_shexp", 0.0)
    if limit not in (0, SWIGLU_LIMIT):
        loader.refuse(f"a SwiGLU limited to {limit:g} is not implemented, only to {SWIGLU_LIMIT:g}")
    return "limited_swiglu" if limit else "swiglu"


def _stacks(
    loader: WeightLoader, suffix: str, count: int, activation: Activation, width: int, hidden: int
) -> list[Linear]:
    def stack(name: str, rows: list[int], width: int) -> list[Linear]:
        return Linear.of_experts(loader, f"ffn_{name}{suffix}", count, rows, width)

    if activation == GATELESS:
        inward = stack("up", [hidden], width)
    elif loader.has(f"ffn_gate_up{suffix}.weight"):
        inward = stack("gate_up", [hidden, hidden], width)
    else:
        inward = stack("gate", [hidden], width) + stack("up", [hidden], width)
    return inward + stack("down", [width], hidden)


# MERGED: Choosing each token's experts.
SOFTMAX, SIGMOID, ROOT_SOFTPLUS = 1, 2, 4  # values of expert_gating_func
SCORINGS: dict[int, Scoring] = {SOFTMAX: "softmax", SIGMOID: "sigmoid", ROOT_SOFTPLUS: "root_softplus"}
RENORMALISED_SOFTMAX = Gating()


@dataclass(frozen=True)
class Routing:
    """What a layer asks of its experts."""

    inputs: Tensor  # [tokens, width]
    experts: Tensor  # int32 [tokens, top_k], ascending
    weights: Tensor  # float32 [tokens, top_k]

    @staticmethod
    def empty(ops: Ops, tokens: int, experts: Experts) -> "Routing":
        return Routing(
            ops.scratch.alloc(ops.dtype, tokens, experts.width),
            ops.scratch.alloc(torch.int32, tokens, experts.top_k),
            ops.scratch.alloc(torch.float32, tokens, experts.top_k),
        )

    def __getitem__(self, rows: slice) -> "Routing":
        return Routing(self.inputs[rows], self.experts[rows], self.weights[rows])


class Router:
    """A dense network has nothing to choose. `logits` replaces the usual projection."""

    def __init__(
        self,
        loader: WeightLoader,
        experts: Experts,
        gating: Gating = RENORMALISED_SOFTMAX,
        logits: Linear | None = None,
    ) -> None:
        self.gating, self.logits, self.bias = gating, logits, None
        if not loader.has("ffn_gate_inp.weight") and experts.count == 1:
            return
        size, uneven = divmod(experts.count, gating.groups)
        if gating.groups > 1 and (uneven or size < 2 or size * gating.kept_groups < experts.top_k):
            kept = f"{gating.kept_groups} of {gating.groups} groups"
            loader.refuse(f"{experts.top_k} of {experts.count} experts cannot be chosen from {kept}")
        self.logits = logits or Linear.load(
            loader, "ffn_gate_inp", experts.count, loader.count("embedding_length")
        )
        if loader.has("exp_probs_b.bias"):
            self.bias = loader.vector("exp_probs_b.bias", experts.count)

    def __call__(self, ops: Ops, x: Tensor, out: Routing) -> None:
        if self.logits:
            ops.kernels.route(
                self.logits(ops, x), self.gating, ops.optional(self.bias), out.experts, out.weights
            )
        else:
            ops.kernels.fill(out.experts, 0)
            ops.kernels.fill(out.weights, 1)


def stated_gating(loader: WeightLoader, usual: int) -> Gating:
    """For the families whose files say how they route."""
    function, groups = loader.count("expert_gating_func", usual), loader.count("expert_group_count", 1)
    if function not in SCORINGS:
        loader.refuse(f"expert_gating_func = {function} is not implemented for {loader.architecture}")
    kept = loader.count("expert_group_used_count", groups)
    return Gating(
        SCORINGS[function],
        normalized=loader.flag("expert_weights_norm", False),
        scale=loader.real("expert_weights_scale", 1.0),
        groups=groups if kept < groups else 1,
        kept_groups=kept if kept < groups else 1,
    )


# MERGED: Routing by a table of each token's experts. Only their weights depend on the text.
class HashRouter:
    def __init__(self, loader: WeightLoader, experts: Experts, gating: Gating, words: int) -> None:
        top_k = experts.top_k
        stored = loader.tensor("ffn_gate_tid2eid.weight", words, top_k, types=(Type.I32,))

        def table() -> np.ndarray:
            listed = np.sort(stored.bytes.view(np.int32).reshape(words, top_k))
            if listed.min() < 0 or listed.max() >= experts.count:
                loader.refuse(f"tensor {stored.name} names an expert that is not among the {experts.count}")
            rows = np.stack([listed, np.ones_like(listed)], 1)
            for word in np.flatnonzero((listed[:, 1:] == listed[:, :-1]).any(1)):
                rows[word] = _without_repeats(listed[word])
            return rows.ravel().astype(np.float32)

        self.gating, self.table = gating, loader.computed(Vector(2 * words * top_k, table))
        self.logits = Linear.load(loader, "ffn_gate_inp", experts.count, experts.width)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        table = ops[self.table].view(-1, 2, out.experts.shape[1])
        ops.kernels.route_by_id(self.logits(ops, x), self.gating, table, batch.ids, out.experts, out.weights)


def _without_repeats(listed: np.ndarray) -> np.ndarray:
    """Distinct experts, as the engine needs, and how often each counts. A pruned model may list one twice."""
    counts = np.bincount(listed, minlength=len(listed))
    experts = np.sort(np.argsort(counts == 0, kind="stable")[: len(listed)])
    return np.stack([experts, counts[experts]])
