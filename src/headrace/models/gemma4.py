"""Gemma 4: sliding-window and global layers with different head sizes, and norms around each branch.

In the small models, the last layers share earlier layers' KV caches, and each token has an embedding per
layer. Those embeddings follow the residual in the hidden state.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from headrace.kernels.operands import AttentionParams, Matrix
from headrace.layers.attention.gqa import head_counts, head_size
from headrace.layers.attention.kv_cache import FullCache, SlidingWindowCache, make_cache
from headrace.layers.linear import Linear, load_projections, project
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts, Router, Routing, SharedExpert
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.layers.weights import Weight
from headrace.models.model import Model


class Gemma4(Model):
    def __init__(self, loader: WeightLoader) -> None:
        views = loader.layers()
        layers = list(map(GemmaLayer, views, _load_attentions(loader, views)))
        self._width = width = loader.width
        self._size = size = loader.count("embedding_length_per_layer_input", 0)
        logit_cap = loader.real("final_logit_softcapping", 0.0)
        super().__init__(loader, layers, embedding_scale=width**0.5, logit_cap=logit_cap)
        if size:
            extra, rows = size * len(layers), self.vocabulary_size
            self.hidden_shape = (width + extra,)
            self.embeddings.append(Weight(loader.table("per_layer_token_embd.weight", rows, extra), rows))
            self._projection = Linear.load(loader, "per_layer_model_proj", extra, width)
            norm = Norm.load(loader, "per_layer_proj_norm", size)
            # The larger epsilon stands for dividing the input by sqrt(width).
            self._projection_norm = replace(norm, epsilon=norm.epsilon * width)

    def embed(self, ops: Ops, rows: Sequence[Matrix], out: Tensor) -> None:
        if not self._size:
            super().embed(ops, rows, out)
            return
        x, per_layer = (ops.scratch.alloc(torch.float32, len(out), table.layout.width) for table in rows)
        super().embed(ops, rows, x)
        ops.kernels.dequantize(rows[1], per_layer)
        projected = self._projection(ops, ops.cast(x, ops.dtype))
        self._projection_norm(ops, projected.view(-1, self._size), out=projected.view(-1, self._size))
        ops.kernels.add(projected, per_layer, self._size**0.5)
        ops.kernels.scale(projected, 0.5**0.5)
        ops.kernels.copy(x, out[:, : self._width])
        ops.kernels.copy(projected, out[:, self._width :])

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        return super().logits(ops, x[:, : self._width])


class GemmaAttention:
    """Normalizes values too. A layer with no value projection uses its raw keys.

    Given a `source`, it reads that layer's KV cache and writes none.
    """

    def __init__(
        self, view: WeightLoader, rope: Rope, local: bool, source: "GemmaAttention | None", *, is_source: bool
    ) -> None:
        (heads, kv_heads), size = head_counts(view), head_size(view, "_swa" if local else "")
        rows = {"attn_q": heads * size, "attn_k": kv_heads * size, "attn_v": kv_heads * size}
        if not view.has("attn_qkv.weight"):
            if source or not view.has("attn_v.weight"):
                del rows["attn_v"]
            if source:
                del rows["attn_k"]
        self.qkv = load_projections(view, "attn_qkv", **rows)
        self.q_norm, self.v_norm = Norm.load(view, "attn_q_norm", size), Norm.of(view)
        self.k_norm = None if source else Norm.load(view, "attn_k_norm", size)
        self.rope, self.size = rope, size
        self.params = AttentionParams(1.0, view.count("attention.sliding_window") if local else 0)
        self.cache: FullCache | SlidingWindowCache
        if source:
            self.cache = source.cache
            for name in ("attn_k", "attn_v", "attn_k_norm"):
                view.ignore(f"{name}.weight")
        else:  # later layers start on a prompt after their source has seen all of it, so a window will not do
            self.cache = (FullCache if is_source else make_cache)(view, kv_heads, size, self.params)
        self.output = Linear.load(view, "attn_output", view.width, heads * size)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q, *kv = (y.view(len(x), -1, self.size) for y in project(ops, x, self.qkv, ops.dtype))
        self.rope(ops, self.q_norm(ops, q, out=q), batch)
        params = self.params._replace(last_visible=batch.last_visible) if self.params.window else self.params
        if self.k_norm:
            k, v = self.k_norm(ops, kv[0]), self.v_norm(ops, kv[-1])
            self.rope(ops, k, batch)
            out = self.cache.attend(ops, q, k, v, batch, params)
        else:
            assert isinstance(self.cache, FullCache)
            out = self.cache.attend_cached(ops, q, batch, params)
        return self.output(ops, out.flatten(1))


class GemmaLayer:
    def __init__(self, view: WeightLoader, attention: GemmaAttention) -> None:
        self.attention, self.width = attention, view.width
        self.attn_norm = Norm.load(view, "attn_norm", self.width)
        self.post_attn_norm = Norm.load(view, "post_attention_norm", self.width)
        self.post_ffn_norm = Norm.load(view, "post_ffw_norm", self.width)
        self.moe = moe = GemmaMoe(view) if view.has("ffn_gate_inp.weight") else None
        self.experts = Experts.routed(view, activation="geglu") if moe else Experts.dense(view, "geglu")
        self.ffn_norm = Norm.load(view, "pre_ffw_norm_2" if moe else "ffn_norm", self.width)
        self.router = Router(view, self.experts, gate=moe.gate if moe else None)
        size = view.count("embedding_length_per_layer_input", 0)
        self.embedding = PerLayerEmbedding(view, size) if size else None
        self.scale = view.optional_vector("layer_output_scale.weight", 1)

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        x = x[:, : self.width]
        out = self.attention(ops, self.attn_norm(ops, x), batch)
        ops.kernels.add(x, self.post_attn_norm(ops, out, out=out))

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        x = x[:, : self.width]
        self.ffn_norm(ops, x, out=out.inputs)
        self.router(ops, self.moe.router_norm(ops, x) if self.moe else out.inputs, batch, out)

    def finish(self, ops: Ops, x: Tensor, batch: Batch, expert_out: Tensor) -> None:
        x, embeddings = x[:, : self.width], x[:, self.width :]
        if self.moe:
            self.moe.add_dense(ops, x, expert_out)
        ops.kernels.add(x, self.post_ffn_norm(ops, expert_out, out=expert_out))
        if self.embedding:
            ops.kernels.add(x, self.embedding(ops, x, embeddings))
        if self.scale:
            ops.kernels.scale(x, ops[self.scale])


class GemmaMoe:
    """The extra parts of an MoE layer: a router with its own norm, and a dense FFN beside the experts."""

    def __init__(self, view: WeightLoader) -> None:
        width, count = view.width, view.count("expert_count")
        # Unlike any other matrix's "scale", this one multiplies the input.
        weight = view.raw_vector("ffn_gate_inp.scale", width).map(lambda values: values / width**0.5)
        self.router_norm = Norm.of(view, view.add_vector(weight))
        self.gate = Linear(view.add_matrix(Weight(view.tensor("ffn_gate_inp.weight", count, width), count)))
        self.dense = SharedExpert(view, view.count("feed_forward_length"), "geglu", suffix="")
        self.dense_norm = Norm.load(view, "ffn_norm", width)
        self.post_dense_norm = Norm.load(view, "post_ffw_norm_1", width)
        self.post_expert_norm = Norm.load(view, "post_ffw_norm_2", width)

    def add_dense(self, ops: Ops, x: Tensor, expert_out: Tensor) -> None:
        dense = self.dense(ops, self.dense_norm(ops, x))
        self.post_expert_norm(ops, expert_out, out=expert_out)
        ops.kernels.add(expert_out, self.post_dense_norm(ops, dense, out=dense))


class PerLayerEmbedding:
    """Gates the token's embedding for this layer by the residual, and projects it back."""

    def __init__(self, view: WeightLoader, size: int) -> None:
        self.columns = slice(view.index * size, (view.index + 1) * size)
        self.gate = Linear.load(view, "inp_gate", size, view.width)
        self.output = Linear.load(view, "proj", view.width, size)
        self.norm = Norm.load(view, "post_norm", view.width)

    def __call__(self, ops: Ops, x: Tensor, embeddings: Tensor) -> Tensor:
        gate = self.gate(ops, ops.cast(x, ops.ffn_dtype))
        hidden = ops.scratch.alloc(ops.ffn_dtype, *gate.shape)
        ops.kernels.activate("geglu", gate, ops.cast(embeddings[:, self.columns], torch.float32), hidden)
        out = self.output(ops, hidden)
        return self.norm(ops, out, out=out)


def _load_attentions(loader: WeightLoader, views: list[WeightLoader]) -> list[GemmaAttention]:
    """A layer that shares a KV cache reads that of the last unshared layer of its kind, local or global."""
    is_local = [view.in_pattern("attention.sliding_window_pattern", 6) for view in views]
    global_rope = Rope(loader, head_size(loader), interleaved=False)
    local_rope = Rope(loader, head_size(loader, "_swa"), interleaved=False, local=True)
    unshared = max(0, len(views) - loader.count("attention.shared_kv_layers", 0))
    sources = {
        local: index for index, local in enumerate(is_local[:unshared]) if local in is_local[unshared:]
    }
    if set(sources) != set(is_local[unshared:]):
        loader.refuse("some layers share keys and values that no earlier layer of their kind makes")
    attentions: list[GemmaAttention] = []
    for index, (view, local) in enumerate(zip(views, is_local, strict=True)):
        source = attentions[sources[local]] if index >= unshared else None
        rope = local_rope if local else global_rope
        attentions.append(GemmaAttention(view, rope, local, source, is_source=index in sources.values()))
    return attentions
