"""Kimi-K3 and K3.1: Kimi Linear with attention residuals, latent MoE and the SiTU activation.

In place of one residual there is the embedding, and the sum of each block of layers' outputs. A branch reads
their mean, weighted by attention, and adds to the latest. A token's hidden state has a row for each.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.kernels.operands import LimitedActivation, Matrix
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, Experts, Router, Routing, SharedExpert, load_gating
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.models.kimi_linear import kimi_mixer
from headrace.models.model import Model


class KimiK3(Model):
    def __init__(self, loader: WeightLoader) -> None:
        layers = [KimiK3Layer(view) for view in loader.layers()]
        super().__init__(loader, layers, norm=ResidualReader(loader, "output"))
        self.hidden_shape = (layers[-1].row + 1, loader.width)

    def embed(self, ops: Ops, rows: Sequence[Matrix], out: Tensor) -> None:
        super().embed(ops, rows, x := ops.scratch.alloc(torch.float32, len(out), out.shape[2]))
        ops.kernels.copy(x, out[:, 0])


class ResidualReader:
    """Attends to a token's rows with a learned query, and normalizes the result."""

    def __init__(self, loader: WeightLoader, name: str) -> None:
        self.query = loader.vector(f"{name}_res_score.weight", loader.width)
        self.norm = Norm.load(loader, f"{name}_norm", loader.width)

    def __call__(self, ops: Ops, x: Tensor, out: Tensor | None = None) -> Tensor:
        mean = ops.scratch.alloc(torch.float32, len(x), x.shape[2])
        ops.kernels.depth_attention(x, ops[self.query], self.norm.epsilon, mean)
        return self.norm(ops, mean, out=out)


class KimiK3Layer:
    """The routed experts work in a smaller space than the router and the shared expert."""

    def __init__(self, view: WeightLoader) -> None:
        block, place = divmod(view.index, view.count("attn_res.block_size"))
        self.row, self.begins_block = 1 + block, place == 0
        self.attn_reader, self.ffn_reader = ResidualReader(view, "attn"), ResidualReader(view, "ffn")
        self.mixer = kimi_mixer(view)
        situ = LimitedActivation(
            "situ", *(view.real(f"activation.situ_{x}") for x in ("beta", "linear_beta"))
        )
        if not (situ.gate_limit and situ.up_limit):
            view.refuse("a SiTU without both of its bounds is not implemented")
        self.shared = self.latent_down = self.latent_up = self.latent_norm = None
        if not view.has("ffn_gate_inp.weight"):
            self.experts = Experts.dense(view, situ)
        else:
            latent = view.count("expert_latent_length")
            self.experts = Experts.routed(view, activation=situ, width=latent)
            self.shared = SharedExpert(view, view.count("expert_shared_count", 1) * self.experts.hidden, situ)
            self.latent_down = Linear.load(view, "ffn_routed_down", latent, view.width)
            self.latent_up = Linear.load(view, "ffn_routed_up", view.width, latent)
            if view.has("ffn_routed_norm.weight"):
                self.latent_norm = Norm.load(view, "ffn_routed_norm", latent)
        self.router = Router(view, self.experts, load_gating(view, SIGMOID))

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        if self.begins_block:
            ops.kernels.fill(x[:, self.row], 0)
        written = x[:, : self.row + (not self.begins_block)]
        ops.kernels.add(x[:, self.row], self.mixer(ops, self.attn_reader(ops, written), batch))

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        normed = self.ffn_reader(ops, x[:, : self.row + 1], None if self.latent_down else out.inputs)
        self.router(ops, normed, batch, out)
        if self.latent_down and self.shared:
            self.latent_down.into(ops, normed, out.inputs)
            ops.kernels.add(x[:, self.row], self.shared(ops, normed))

    def finish(self, ops: Ops, x: Tensor, batch: Batch, expert_out: Tensor) -> None:
        if self.latent_up:
            norm = self.latent_norm
            latent = norm(ops, expert_out) if norm else ops.cast(expert_out, ops.ffn_dtype)
            expert_out = self.latent_up(ops, latent)
        ops.kernels.add(x[:, self.row], expert_out)
