"""Routers and the feed-forward networks that they choose between."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from headrace.blocks.basic import Linear
from headrace.blocks.blueprint import Blueprint
from headrace.blocks.ops import Ops
from headrace.blocks.weights import Weight


@dataclass(frozen=True)
class Routing:
    """What a layer asks of its experts."""

    inputs: Tensor  # [tokens, width]
    experts: Tensor  # int32 [tokens, chosen], ascending
    weights: Tensor  # float32 [tokens, chosen]

    def __getitem__(self, rows: slice) -> "Routing":
        return Routing(self.inputs[rows], self.experts[rows], self.weights[rows])


@dataclass(frozen=True, eq=False)
class Experts:
    """A layer's SwiGLU networks: the weights that may be absent from the card."""

    count: int
    chosen: int
    gate: Weight
    up: Weight
    down: Weight

    @classmethod
    def routed(cls, source: Blueprint, hidden: int) -> Self:
        width = source.count("embedding_length")
        count, chosen = source.count("expert_count"), source.count("expert_used_count")
        if chosen > count:
            source.refuse(f"a token cannot use {chosen} of {count} experts")

        def stack(name: str, rows: int, width: int) -> Weight:
            return Weight(source.tensor(f"ffn_{name}_exps.weight", count, rows, width), rows)

        if source.has("ffn_gate_up_exps.weight"):
            gate, up = stack("gate_up", 2 * hidden, width).split(hidden, hidden)
        else:
            gate, up = stack("gate", hidden, width), stack("up", hidden, width)
        return cls(count, chosen, gate, up, stack("down", width, hidden))

    @classmethod
    def dense(cls, source: Blueprint) -> Self:
        """One expert that every token chooses, so that it streams like any other."""
        width, hidden = source.count("embedding_length"), source.count("feed_forward_length")
        shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        return cls(1, 1, *(Weight(source.tensor(f"ffn_{n}.weight", *s), s[0]) for n, s in shapes.items()))

    @property
    def matrices(self) -> tuple[Weight, Weight, Weight]:
        return self.gate, self.up, self.down

    @property
    def width(self) -> int:
        return self.down.rows

    @property
    def hidden(self) -> int:
        return self.up.rows


class Router:
    """Top-k of a softmax, renormalised."""

    def __init__(self, source: Blueprint, experts: Experts) -> None:
        self.logits = (
            Linear.load(source, "ffn_gate_inp", experts.count, experts.width) if experts.count > 1 else None
        )

    def __call__(self, ops: Ops, out: Routing) -> None:
        if self.logits:
            ops.kernels.route(self.logits(ops, out.inputs), out.experts, out.weights)
        else:
            out.experts.zero_()
            out.weights.fill_(1)


class SharedExpert:
    """A SwiGLU network beside the routed ones. Every token uses it, so it stays on the card."""

    def __init__(self, source: Blueprint, hidden: int) -> None:
        width = source.count("embedding_length")
        self.gate = Linear.load(source, "ffn_gate_shexp", hidden, width)
        self.up = Linear.load(source, "ffn_up_shexp", hidden, width)
        self.down = Linear.load(source, "ffn_down_shexp", width, hidden)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        gate, up = self.gate(ops, x, torch.float32), self.up(ops, x, torch.float32)
        hidden = ops.scratch.take(ops.wide, *up.shape)
        ops.kernels.swiglu(gate, up, hidden)
        return self.down(ops, hidden)
