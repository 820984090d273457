"""The interface between a layer and the runner, and the decoder layers that most families use."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from headrace.kernels.operands import Activation, Gating
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import NORMALIZED_SOFTMAX, Experts, Router, Routing, SharedExpert, load_feed_forward
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops

Mixer = Callable[[Ops, Tensor, Batch], Tensor]  # attention or an SSM


class Layer(Protocol):
    """Updates the float32 hidden states `x` in place. The runner runs the experts before `finish`."""

    experts: Experts

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Runs attention or the SSM."""

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        """Writes the experts' inputs and routing to `out`, and does the work that need not wait for them.

        It may fork that work, which is joined before `finish`.
        """

    def finish(self, ops: Ops, x: Tensor, batch: Batch, expert_out: Tensor) -> None:
        """Adds in the weighted sum of the routed experts' outputs."""


class DecoderLayer:
    """x += mixer(norm(x)), then x += experts(norm(x))."""

    def __init__(
        self,
        loader: WeightLoader,
        mixer: Mixer,
        experts: Experts,
        *,
        gating: Gating = NORMALIZED_SOFTMAX,
        shared: SharedExpert | None = None,
        ffn_norm: str = "ffn_norm",
        residual_scale: float = 1.0,
    ) -> None:
        self.attn_norm = Norm.load(loader, "attn_norm", experts.width)
        self.ffn_norm = Norm.load(loader, ffn_norm, experts.width)
        self.router = Router(loader, experts, gating)
        self.mixer, self.experts, self.shared, self.residual_scale = mixer, experts, shared, residual_scale

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        ops.kernels.add(x, self.mixer(ops, self.attn_norm(ops, x), batch), self.residual_scale)

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        self.ffn_norm(ops, x, out=out.inputs)
        self.start_experts(ops, x, batch, out)

    def start_experts(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        """Given `out.inputs`, forks the shared expert and routes."""
        if self.shared:
            with ops.fork() as beside:
                ops.kernels.add(x, self.shared(beside, out.inputs), self.residual_scale)
        self.router(ops, out.inputs, batch, out)

    def finish(self, ops: Ops, x: Tensor, batch: Batch, expert_out: Tensor) -> None:
        ops.kernels.add(x, expert_out, self.residual_scale)


class SandwichLayer(DecoderLayer):
    """Also normalizes each branch's output: x += norm(mixer(norm(x))), then x += norm(experts(norm(x)))."""

    def __init__(
        self, view: WeightLoader, mixer: Mixer, experts: Experts, *,
        gating: Gating = NORMALIZED_SOFTMAX, shared: SharedExpert | None = None,
    ) -> None:  # fmt: skip
        super().__init__(view, mixer, experts, gating=gating, shared=shared)
        self.post_attn_norm = Norm.load(view, "post_attention_norm", view.width)
        self.post_ffn_norm = Norm.load(view, "post_ffw_norm", view.width)

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        out = self.mixer(ops, self.attn_norm(ops, x), batch)
        ops.kernels.add(x, self.post_attn_norm(ops, out, out=out))

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        self.router(ops, self.ffn_norm(ops, x, out=out.inputs), batch, out)

    def finish(self, ops: Ops, x: Tensor, batch: Batch, expert_out: Tensor) -> None:
        if self.shared:
            ops.kernels.add(expert_out, self.shared(ops, self.ffn_norm(ops, x)))
        ops.kernels.add(x, self.post_ffn_norm(ops, expert_out, out=expert_out))


def moe_layer(
    view: WeightLoader,
    mixer: Mixer,
    gating: Gating = NORMALIZED_SOFTMAX,
    activations: tuple[Activation, Activation] = ("swiglu", "swiglu"),  # of routed experts, and of other FFNs
    ffn_norm: str = "ffn_norm",
) -> DecoderLayer:
    """Returns a layer with what the file has: a dense FFN, or routed experts and perhaps a shared one."""
    experts, shared = load_feed_forward(view, *activations)
    return DecoderLayer(view, mixer, experts, gating=gating, shared=shared, ffn_norm=ffn_norm)
