"""Gemma 4: window and global layers with heads of different sizes, and a norm on both ends of every branch.

The small models' last layers reuse earlier keys and values, and each token brings an embedding for every
layer. Those ride along behind the residual stream.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from headrace.kernels.operands import AttentionParams, Matrix
from headrace.layers.attention.gqa import head_counts, head_size
from headrace.layers.attention.kv_cache import FullCache, RingCache, smallest_cache
from headrace.layers.linear import Linear, project, projections
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts, Router, Routing, SharedExpert
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.layers.weights import Weight
from headrace.models.model import Model


def gemma4(loader: WeightLoader) -> Model:
    blocks = loader.layers()
    local = [block.follows("attention.sliding_window_pattern", 6) for block in blocks]
    ropes = {
        False: Rope(loader, head_size(loader), adjacent=False),
        True: Rope(loader, head_size(loader, "_swa"), adjacent=False, local=True),
    }
    owners = max(0, len(blocks) - loader.count("attention.shared_kv_layers", 0))
    lenders = {kind: index for index, kind in enumerate(local[:owners]) if kind in local[owners:]}
    if set(lenders) != set(local[owners:]):
        loader.refuse("some layers share keys and values that no earlier layer of their kind makes")
    attentions: list[GemmaAttention] = []
    for index, (block, kind) in enumerate(zip(blocks, local, strict=True)):
        lender = attentions[lenders[kind]] if index >= owners else None
        attentions.append(GemmaAttention(block, ropes[kind], kind, lender, lends=index in lenders.values()))
    return Gemma(loader, list(map(GemmaLayer, blocks, attentions)))


class GemmaAttention:
    """Values are normalised too. A layer with no projection for them takes its raw keys."""

    def __init__(
        self, block: WeightLoader, rope: Rope, local: bool, lender: "GemmaAttention | None", *, lends: bool
    ) -> None:
        (heads, kv_heads), size = head_counts(block), head_size(block, "_swa" if local else "")
        rows = {"attn_q": heads * size, "attn_k": kv_heads * size, "attn_v": kv_heads * size}
        if not block.has("attn_qkv.weight"):
            if lender or not block.has("attn_v.weight"):
                del rows["attn_v"]
            if lender:
                del rows["attn_k"]
        self.qkv = projections(block, "attn_qkv", **rows)
        self.q_norm, self.v_norm = Norm.load(block, "attn_q_norm", size), Norm.bare(block)
        self.k_norm = None if lender else Norm.load(block, "attn_k_norm", size)
        self.rope, self.size = rope, size
        self.sight = AttentionParams(1.0, block.count("attention.sliding_window") if local else 0)
        # A borrower comes to the prompt after the lender has seen all of it, so a ring would not do.
        self.cache: FullCache | RingCache = (
            lender.cache
            if lender
            else smallest_cache(block, kv_heads, size, 0 if lends else self.sight.window)
        )
        block.records += [] if lender else self.cache.records(block.index, self.sight)
        self.output = Linear.load(block, "attn_output", block.count("embedding_length"), heads * size)
        for name in ("attn_k", "attn_v", "attn_k_norm") if lender else ():
            block.ignore(f"{name}.weight")

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q, *kv = (y.view(len(x), -1, self.size) for y in project(ops, x, self.qkv, ops.dtype))
        self.rope(ops, self.q_norm(ops, q, out=q), batch)
        if self.k_norm:
            k, v = self.k_norm(ops, kv[0]), self.v_norm(ops, kv[-1])
            self.rope(ops, k, batch)
            mixed = self.cache.attend(ops, q, k, v, batch, self.sight)
        else:
            assert isinstance(self.cache, FullCache)
            mixed = self.cache.recall(ops, q, batch, self.sight)
        return self.output(ops, mixed.flatten(1))


class GemmaLayer:
    def __init__(self, block: WeightLoader, attention: GemmaAttention) -> None:
        width = self.width = block.count("embedding_length")
        self.attention = attention
        self.norm_in, self.norm_out, self.expert_norm_out = (
            Norm.load(block, name, width) for name in ("attn_norm", "post_attention_norm", "post_ffw_norm")
        )
        self.mixture = Mixture(block) if block.has("ffn_gate_inp.weight") else None
        self.experts = (
            Experts.routed(block, activation="geglu") if self.mixture else Experts.dense(block, "geglu")
        )
        self.expert_norm = Norm.load(block, "pre_ffw_norm_2" if self.mixture else "ffn_norm", width)
        self.router = Router(block, self.experts, logits=self.mixture.logits if self.mixture else None)
        self.embedding = LayerEmbedding(block) if block.count("embedding_length_per_layer_input", 0) else None
        self.scale = (
            block.vector("layer_output_scale.weight", 1) if block.has("layer_output_scale.weight") else None
        )

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        x = x[:, : self.width]
        mixed = self.attention(ops, self.norm_in(ops, x), batch)
        ops.kernels.add(x, self.norm_out(ops, mixed, out=mixed))

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        x = x[:, : self.width]
        self.expert_norm(ops, x, out=out.inputs)
        self.router(ops, self.mixture.router_norm(ops, x) if self.mixture else out.inputs, out)

    def finish(self, ops: Ops, x: Tensor, batch: Batch, answer: Tensor) -> None:
        x, embeddings = x[:, : self.width], x[:, self.width :]
        if self.mixture:
            self.mixture.add_dense(ops, x, answer)
        ops.kernels.add(x, self.expert_norm_out(ops, answer, out=answer))
        if self.embedding:
            ops.kernels.add(x, self.embedding(ops, x, embeddings))
        if self.scale:
            ops.kernels.scale(x, ops[self.scale])


class Mixture:
    """What a layer with experts has besides: a router that reads the stream itself, and a dense network."""

    def __init__(self, block: WeightLoader) -> None:
        width, count = block.count("embedding_length"), block.count("expert_count")
        # This "scale" weighs the router's input, unlike that of any other matrix.
        weight = block.stored_vector("ffn_gate_inp.scale", width).mapped(lambda values: values / width**0.5)
        self.router_norm = replace(Norm.bare(block), weight=block.computed(weight))
        self.logits = Linear(block.kept(Weight(block.tensor("ffn_gate_inp.weight", count, width), count)))
        self.dense = SharedExpert(block, block.count("feed_forward_length"), "geglu", suffix="")
        self.norm_in, self.norm_out, self.routed_norm = (
            Norm.load(block, name, width) for name in ("ffn_norm", "post_ffw_norm_1", "post_ffw_norm_2")
        )

    def add_dense(self, ops: Ops, x: Tensor, answer: Tensor) -> None:
        dense = self.dense(ops, self.norm_in(ops, x))
        ops.kernels.add(self.routed_norm(ops, answer, out=answer), self.norm_out(ops, dense, out=dense))


class LayerEmbedding:
    """The token's embedding for this layer, gated by the stream."""

    def __init__(self, block: WeightLoader) -> None:
        width, size = block.count("embedding_length"), block.count("embedding_length_per_layer_input")
        assert block.index is not None
        self.columns = slice(block.index * size, (block.index + 1) * size)
        self.gate, self.output = (
            Linear.load(block, "inp_gate", size, width),
            Linear.load(block, "proj", width, size),
        )
        self.norm = Norm.load(block, "post_norm", width)

    def __call__(self, ops: Ops, x: Tensor, embeddings: Tensor) -> Tensor:
        gate = self.gate(ops, ops.converted(x, ops.ffn_dtype))
        hidden = ops.scratch.alloc(ops.ffn_dtype, *gate.shape)
        ops.kernels.activate("geglu", gate, ops.converted(embeddings[:, self.columns], torch.float32), hidden)
        out = self.output(ops, hidden)
        return self.norm(ops, out, out=out)


class Gemma(Model):
    def __init__(self, loader: WeightLoader, layers: list[GemmaLayer]) -> None:
        width, size = loader.count("embedding_length"), loader.count("embedding_length_per_layer_input", 0)
        super().__init__(
            loader, layers, embedding_scale=width**0.5, logit_cap=loader.real("final_logit_softcapping", 0.0)
        )
        self._width, self._size = width, size
        if size:
            extra, words = size * len(layers), self.vocabulary_size
            self.hidden_shape = (width + extra,)
            self.embeddings.append(Weight(loader.tensor("per_layer_token_embd.weight", words, extra), words))
            self._projection = Linear.load(loader, "per_layer_model_proj", extra, width)
            norm = Norm.load(loader, "per_layer_proj_norm", size)
            self._projection_norm = replace(
                norm, epsilon=norm.epsilon * width
            )  # as if divided by its root first

    def embed(self, ops: Ops, rows: Sequence[Matrix], out: Tensor) -> None:
        if not self._size:
            super().embed(ops, rows, out)
            return
        x, own = (ops.scratch.alloc(torch.float32, table.layout.rows, table.layout.width) for table in rows)
        super().embed(ops, rows, x)
        ops.kernels.dequantize(rows[1], own)
        projected = self._projection(ops, ops.converted(x, ops.dtype))
        self._projection_norm(ops, projected.view(-1, self._size), out=projected.view(-1, self._size))
        ops.kernels.add(projected, own, self._size**0.5)
        ops.kernels.scale(projected, 0.5**0.5)
        ops.kernels.copy(x, out[:, : self._width])
        ops.kernels.copy(projected, out[:, self._width :])

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        return super().logits(ops, x[:, : self._width])
