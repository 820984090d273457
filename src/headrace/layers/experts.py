"""Feed-forward networks: the experts that a router chooses between, and those that every token uses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.kernels.operands import GATELESS, SWIGLU_LIMIT, Activation
from headrace.layers.basic import Linear, project
from headrace.layers.blueprint import Blueprint
from headrace.layers.ops import Ops
from headrace.layers.weights import Weight


@dataclass(frozen=True, eq=False)
class Experts:
    """A layer's weights that may be absent from the card."""

    count: int
    chosen: int
    activation: Activation
    projections: list[Linear]  # gate unless the activation has none, up, down

    @staticmethod
    def routed(
        source: Blueprint,
        hidden: int = 0,
        activation: Activation = "swiglu",
        *,
        width: int = 0,
        count: int = 0,
    ) -> "Experts":
        """A size of 0 is the one that files usually state."""
        hidden, width = (
            hidden or source.count("expert_feed_forward_length"),
            width or source.count("embedding_length"),
        )
        count, chosen = count or source.count("expert_count"), source.count("expert_used_count")
        if chosen > count:
            source.refuse(f"a token cannot use {chosen} of {count} experts")
        if (fewer := source.options.experts_used or chosen) > chosen:
            source.refuse(f"it routes each token to {chosen} experts, and --experts-used cannot raise that")
        return Experts(count, fewer, activation, _stacks(source, "_exps", count, activation, width, hidden))

    @staticmethod
    def dense(source: Blueprint, activation: Activation = "swiglu") -> "Experts":
        """One expert that every token chooses, so that it streams like any other."""
        width, hidden = source.count("embedding_length"), source.count("feed_forward_length")
        return Experts(1, 1, activation, _stacks(source, "", 1, activation, width, hidden))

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
        self, source: Blueprint, hidden: int, activation: Activation = "swiglu", suffix: str = "_shexp"
    ) -> None:
        width, gated = source.count("embedding_length"), source.has("ffn_gate_inp_shexp.weight")
        self.activation = activation
        *gates, self.up, self.down = _stacks(source, suffix, 1, activation, width, hidden)
        self.gate = gates[0] if gates else None
        self.say = Linear.load(source, "ffn_gate_inp_shexp", 1, width) if gated else None
        for projection in (*gates, self.up, self.down):
            source.kept(projection.weight)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        hidden = ops.scratch.take(ops.ffn_dtype, x.shape[0], self.up.weight.rows)
        answer = ops.scratch.take(torch.float32, len(x), self.down.weight.rows)
        with ops.scratch.scope():
            inward = list(filter(None, (self.up, self.gate, self.say)))
            up, *rest = project(ops, x, inward, torch.float32)
            ops.kernels.activate(self.activation, rest[0] if self.gate else None, up, hidden)
            self.down.into(ops, hidden, answer)
            if self.say:
                ops.kernels.sigmoid_gate(answer, rest[-1])
        return answer


def stated_swiglu(source: Blueprint, *, routed: bool) -> Activation:
    """For the families whose files may limit its inputs."""
    limit = source.real("swiglu_clamp_exp", 0.0)
    if not routed and source.says("swiglu_clamp_shexp"):
        limit = source.real("swiglu_clamp_shexp", 0.0)
    if limit not in (0, SWIGLU_LIMIT):
        source.refuse(f"a SwiGLU limited to {limit:g} is not implemented, only to {SWIGLU_LIMIT:g}")
    return "limited_swiglu" if limit else "swiglu"


def _stacks(
    source: Blueprint, suffix: str, count: int, activation: Activation, width: int, hidden: int
) -> list[Linear]:
    def stack(name: str, rows: list[int], width: int) -> list[Linear]:
        return Linear.of_experts(source, f"ffn_{name}{suffix}", count, rows, width)

    if activation == GATELESS:
        inward = stack("up", [hidden], width)
    elif source.has(f"ffn_gate_up{suffix}.weight"):
        inward = stack("gate_up", [hidden, hidden], width)
    else:
        inward = stack("gate", [hidden], width) + stack("up", [hidden], width)
    return inward + stack("down", [width], hidden)
