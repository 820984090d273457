"""Mixture of experts: routed experts, shared experts and routers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels.operands import GATELESS, Activation, Gating, LimitedActivation, Scoring
from headrace.layers.linear import Linear, project
from headrace.layers.loader import WeightLoader
from headrace.layers.ops import Batch, Ops
from headrace.layers.weights import Vector, Weight

SOFTMAX, SIGMOID, ROOT_SOFTPLUS = 1, 2, 4  # values of expert_gating_func
SCORINGS: dict[int, Scoring] = {SOFTMAX: "softmax", SIGMOID: "sigmoid", ROOT_SOFTPLUS: "root_softplus"}
NORMALIZED_SOFTMAX = Gating()


@dataclass(frozen=True, eq=False)
class Experts:
    """A layer's routed experts, which are the weights that may be offloaded."""

    count: int
    top_k: int
    activation: Activation
    projections: list[Linear]  # gate (unless the activation has none), up, down

    @staticmethod
    def routed(
        loader: WeightLoader,
        hidden: int = 0,
        activation: Activation = "swiglu",
        width: int = 0,
        count: int = 0,
    ) -> "Experts":
        """Loads the experts. A size of 0 is read from its usual key."""
        hidden, width = hidden or loader.count("expert_feed_forward_length"), width or loader.width
        count, trained = count or loader.count("expert_count"), loader.count("expert_used_count")
        if trained > count:
            loader.refuse(f"a token cannot use {trained} of {count} experts")
        if (top_k := loader.options.experts_used or trained) > trained:
            loader.refuse(f"it routes each token to {trained} experts, and --experts-used cannot raise that")
        return Experts(count, top_k, activation, _load_ffn(loader, "_exps", count, activation, width, hidden))

    @staticmethod
    def dense(loader: WeightLoader, activation: Activation = "swiglu") -> "Experts":
        """Loads a dense FFN as one expert that every token uses, so that it is offloaded like any other."""
        width, hidden = loader.width, loader.count("feed_forward_length")
        return Experts(1, 1, activation, _load_ffn(loader, "", 1, activation, width, hidden))

    @property
    def matrices(self) -> list[Weight]:
        return [projection.weight for projection in self.projections]

    @property
    def width(self) -> int:
        """The size of an expert's input and output."""
        return self.projections[-1].weight.rows

    @property
    def hidden(self) -> int:
        """An expert's intermediate size."""
        return self.projections[0].weight.rows


class SharedExpert:
    """An FFN that every token uses and that stays on the GPU. Its output may have a sigmoid gate."""

    def __init__(
        self, loader: WeightLoader, hidden: int, activation: Activation = "swiglu", suffix: str = "_shexp"
    ) -> None:
        width, gated = loader.width, loader.has("ffn_gate_inp_shexp.weight")
        self.activation = activation
        *gates, self.up, self.down = _load_ffn(loader, suffix, 1, activation, width, hidden)
        self.gate = gates[0] if gates else None
        self.output_gate = Linear.load(loader, "ffn_gate_inp_shexp", 1, width) if gated else None
        loader.matrices += [projection.weight for projection in (*gates, self.up, self.down)]

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        hidden = ops.scratch.alloc(ops.ffn_dtype, len(x), self.up.weight.rows)
        out = ops.scratch.alloc(torch.float32, len(x), self.down.weight.rows)
        with ops.scratch.scope():
            parts = [part for part in (self.up, self.gate, self.output_gate) if part]
            up, *rest = project(ops, x, parts, torch.float32)
            ops.kernels.activate(self.activation, rest[0] if self.gate else None, up, hidden)
            if self.output_gate and not self.down.bias:  # the hidden values are far fewer bytes
                ops.kernels.sigmoid_gate(hidden, rest[-1])
            self.down.into(ops, hidden, out)
            if self.output_gate and self.down.bias:
                ops.kernels.sigmoid_gate(out, rest[-1])
        return out


@dataclass(frozen=True)
class Routing:
    """The experts' inputs, and each token's experts and their weights."""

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

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.inputs, self.experts, self.weights

    def __getitem__(self, rows: slice) -> "Routing":
        return Routing(self.inputs[rows], self.experts[rows], self.weights[rows])


class Router:
    """Selects each token's top-k experts, or a dense layer's only one. `gate` replaces `ffn_gate_inp`."""

    def __init__(
        self,
        loader: WeightLoader,
        experts: Experts,
        gating: Gating = NORMALIZED_SOFTMAX,
        gate: Linear | None = None,
    ) -> None:
        self.gating, self.gate, self.bias = gating, gate, None
        if not loader.has("ffn_gate_inp.weight") and experts.count == 1:
            return
        size, uneven = divmod(experts.count, gating.groups)
        if gating.groups > 1 and (uneven or size < 2 or size * gating.kept_groups < experts.top_k):
            kept = f"{gating.kept_groups} of {gating.groups} groups"
            loader.refuse(f"{experts.top_k} of {experts.count} experts cannot be selected from {kept}")
        self.gate = gate or Linear.load(loader, "ffn_gate_inp", experts.count, loader.width)
        bias = "exp_probs_b" if loader.has("exp_probs_b") else "exp_probs_b.bias"  # Hy3 has the first
        self.bias = loader.optional_vector(bias, experts.count)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        if self.gate:
            logits = self.gate(ops, x)
            ops.kernels.route(logits, self.gating, ops.optional(self.bias), out.experts, out.weights)
        else:
            ops.kernels.fill(out.experts, 0)
            ops.kernels.fill(out.weights, 1)


class HashRouter:
    """Looks up a token's experts by its id. Only their weights depend on the hidden state."""

    def __init__(self, loader: WeightLoader, experts: Experts, gating: Gating, vocabulary_size: int) -> None:
        shape = vocabulary_size, experts.top_k
        stored = loader.tensor("ffn_gate_tid2eid.weight", *shape, types=(Type.I32,))

        def table() -> np.ndarray:
            listed = np.sort(stored.bytes.view(np.int32).reshape(shape))
            if listed.min() < 0 or listed.max() >= experts.count:
                loader.refuse(f"tensor {stored.name} names an expert that is not among the {experts.count}")
            rows = np.stack([listed, np.ones_like(listed)], 1)
            for token in np.flatnonzero((listed[:, 1:] == listed[:, :-1]).any(1)):
                rows[token] = _deduplicate(listed[token])
            return rows.ravel().astype(np.float32)

        self.gating = gating
        self.table = loader.add_vector(Vector(2 * vocabulary_size * experts.top_k, table))
        self.gate = Linear.load(loader, "ffn_gate_inp", experts.count, experts.width)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        table = ops[self.table].view(-1, 2, out.experts.shape[1])
        ops.kernels.route_by_id(self.gate(ops, x), self.gating, table, batch.ids, out.experts, out.weights)


def load_feed_forward(
    view: WeightLoader, routed: Activation = "swiglu", dense: Activation = "swiglu"
) -> tuple[Experts, SharedExpert | None]:
    """Loads a dense FFN, or routed experts and any shared one, which has the `dense` activation.

    Families state the kind of a layer and its sizes in many ways, so this goes by the tensors.
    """
    if not view.has("ffn_gate_inp.weight"):
        return Experts.dense(view, dense), None
    stack = view.tensor("ffn_down_exps.weight", view.count("expert_count"), view.width, None)
    experts = Experts.routed(view, stack.shape[-1], routed)
    if not (view.has("ffn_down_shexp.weight") or view.count("expert_shared_count", 0)):
        return experts, None
    shared_hidden = view.tensor("ffn_down_shexp.weight", view.width, None).shape[-1]
    return experts, SharedExpert(view, shared_hidden, dense)


def load_gating(loader: WeightLoader, default_function: int, *, normalized: bool = False) -> Gating:
    """Reads the routing keys, for the families whose files have them."""
    function = loader.count("expert_gating_func", default_function)
    if function not in SCORINGS:
        loader.refuse(f"expert_gating_func = {function} is not implemented for {loader.architecture}")
    groups = loader.count("expert_group_count", 1)
    kept = loader.count("expert_group_used_count", groups)
    normalized = loader.flag("expert_weights_norm", normalized)
    gating = Gating(SCORINGS[function], normalized, loader.real("expert_weights_scale", 1.0))
    return gating._replace(groups=groups, kept_groups=kept) if kept < groups else gating


def load_swiglu(loader: WeightLoader, *, routed: bool) -> Activation:
    """Reads whether SwiGLU clamps its inputs, for the families whose files may say so."""
    limit = loader.real("swiglu_clamp_exp", 0.0)
    if not routed and loader.has_key("swiglu_clamp_shexp"):
        limit = loader.real("swiglu_clamp_shexp", 0.0)
    return LimitedActivation("limited_swiglu", limit, limit) if limit else "swiglu"


def load_capped_swiglus(view: WeightLoader) -> tuple[Activation, Activation]:
    """Reads the activations of routed experts and of other FFNs, for families that clamp after the SiLU."""

    def load(key: str) -> Activation:
        limit = view.real(key, 0.0)
        return LimitedActivation("capped_swiglu", limit, limit) if limit else "swiglu"

    return load("swiglu_clamp_exp"), load("swiglu_clamp_shexp")


def _load_ffn(
    loader: WeightLoader, suffix: str, count: int, activation: Activation, width: int, hidden: int
) -> list[Linear]:
    def load(name: str, rows: list[int], columns: int) -> list[Linear]:
        return Linear.load_experts(loader, f"ffn_{name}{suffix}", count, rows, columns)

    if activation == GATELESS:
        gate_up = load("up", [hidden], width)
    elif loader.has(f"ffn_gate_up{suffix}.weight"):
        gate_up = load("gate_up", [hidden, hidden], width)
    elif suffix == "_shexp" and not loader.has("ffn_gate_shexp.weight"):  # as Granite SWA names the two fused
        gate_up = load("up", [hidden, hidden], width)
    else:
        gate_up = load("gate", [hidden], width) + load("up", [hidden], width)
    return gate_up + load("down", [width], hidden)


def _deduplicate(listed: np.ndarray) -> np.ndarray:
    """Returns distinct experts, as the runner needs, and their counts. A pruned model may list one twice."""
    counts = np.bincount(listed, minlength=len(listed))
    experts = np.sort(np.argsort(counts == 0, kind="stable")[: len(listed)])
    return np.stack([experts, counts[experts]])
