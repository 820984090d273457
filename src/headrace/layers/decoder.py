"""What the engine needs of a layer, and the pre-norm layer that most families use."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from headrace.kernels.operands import Gating
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import RENORMALISED_SOFTMAX, Experts, Router, Routing, SharedExpert
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops

Mixer = Callable[[Ops, Tensor, Batch], Tensor]


class Layer(Protocol):
    """Three steps on `x`, the float32 values carried between layers. The engine runs the experts."""

    experts: Experts

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Let tokens see each other."""

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        """Say what each token asks of which experts, and do what needs no answer from them."""

    def finish(self, ops: Ops, x: Tensor, batch: Batch, answer: Tensor) -> None:
        """Take in the weighted sum of the experts' answers."""


class DecoderLayer:
    """x += mixer(norm(x)), then x += experts(norm(x))."""

    def __init__(
        self,
        loader: WeightLoader,
        mixer: Mixer,
        experts: Experts,
        *,
        gating: Gating = RENORMALISED_SOFTMAX,
        shared: SharedExpert | None = None,
        second_norm: str = "ffn_norm",
        residual_scale: float = 1.0,
    ) -> None:
        self.mixer_norm = Norm.load(loader, "attn_norm", experts.width)
        self.mixer = mixer
        self.expert_norm = Norm.load(loader, second_norm, experts.width)
        self.router = Router(loader, experts, gating)
        self.experts = experts
        self.shared = shared
        self.residual_scale = residual_scale

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        ops.kernels.add(x, self.mixer(ops, self.mixer_norm(ops, x), batch), self.residual_scale)

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        self.router(ops, self.expert_norm(ops, x, out=out.inputs), out)
        if self.shared:
            ops.kernels.add(x, self.shared(ops, out.inputs), self.residual_scale)

    def finish(self, ops: Ops, x: Tensor, batch: Batch, answer: Tensor) -> None:
        ops.kernels.add(x, answer, self.residual_scale)
