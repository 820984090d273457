"""Cohere's MoE models: attention beside the experts, and RoPE only in sliding-window and dense layers."""

from torch import Tensor

from headrace.kernels.operands import Gating
from headrace.layers.attention.gqa import Attention, head_size, sliding_window
from headrace.layers.decoder import DecoderLayer, Mixer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, Routing, load_feed_forward, load_gating
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.models.model import Model


def cohere2moe(loader: WeightLoader) -> Model:
    rope, gating = Rope(loader, head_size(loader), interleaved=True), load_gating(loader, SIGMOID)
    loader.ignore_key("rope.freq_base_swa")  # as llama.cpp does
    has_rms_norms = loader.real("attention.layer_norm_rms_epsilon", 0.0) > 0

    def of_its_kind(norm: Norm) -> Norm:
        return norm if has_rms_norms else norm.centered(loader)

    def layer(view: WeightLoader) -> ParallelLayer:
        window = 0 if view.is_mtp else sliding_window(view, 4, full_first=True)
        rotates = window or view.is_mtp or view.index < view.count("leading_dense_block_count", 0)
        parallel = ParallelLayer(view, Attention(view, rope if rotates else None, window=window), gating)
        parallel.attn_norm = of_its_kind(parallel.attn_norm)
        return parallel

    return Model(
        loader,
        [layer(view) for view in loader.layers()],
        norm=of_its_kind(Norm.load(loader, "output_norm", loader.width)),
        logit_scale=loader.real("logit_scale", 1.0),
        mtp_layer=layer if has_rms_norms else None,
    )


class ParallelLayer(DecoderLayer):
    """x += mixer(norm(x)) + experts(norm(x)). A shared expert is averaged with the routed ones' sum."""

    def __init__(self, view: WeightLoader, mixer: Mixer, gating: Gating) -> None:
        experts, shared = load_feed_forward(view)
        scale = 0.5 if shared else 1
        super().__init__(
            view, mixer, experts, gating=gating, shared=shared, ffn_norm="attn_norm", residual_scale=scale
        )

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Leaves attention to `route`, since the experts' input is the hidden state before it."""

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        self.attn_norm(ops, x, out=out.inputs)
        with ops.scratch.scope():
            ops.kernels.add(x, self.mixer(ops, out.inputs, batch))
        self.start_experts(ops, x, batch, out)
