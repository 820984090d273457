"""Multi-head latent attention (MLA): one cached latent per token stands for every head's key and value.

The up-projections are absorbed into the queries and the output, so the cache is never decompressed.
"""

from torch import Tensor

from headrace.kernels.operands import KV_QUANT_BLOCK, AttentionParams
from headrace.layers.attention.kv_cache import KVStore
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope, Temperature
from headrace.layers.weights import SlotRecord

RANKS = (*range(KV_QUANT_BLOCK, 257, KV_QUANT_BLOCK), 512)
MAX_ROPE_SIZE = 64


class LatentAttention:
    """Queries and keys have a part without RoPE ("nope"), then one with it. All heads share the RoPE key.

    Without `rope`, that part goes unrotated. A file may add sinks, and a sigmoid gate on each head's output
    or on each of its values.
    """

    def __init__(self, loader: WeightLoader, rope: Rope | None, softmax_gain: float) -> None:
        if loader.has("attn_kv_b.weight") and not loader.has("attn_k_b.weight"):
            loader.refuse("an unsplit attn_kv_b is an old layout that is not implemented; get a newer file")
        loader.ignore("attn_kv_b.weight")
        width, heads = loader.width, loader.count("attention.head_count")
        rank, q_rank = loader.count("attention.kv_lora_rank"), loader.count("attention.q_lora_rank", 0)
        # ik_llama.cpp's converter puts a head's sizes under the usual keys, and the heads' rows on one axis.
        flat = not loader.has_key("attention.key_length_mla")
        size, v_size = (
            loader.count(f"attention.{of}_length{'' if flat else '_mla'}") for of in ("key", "value")
        )
        rope_size = rope.size if rope else loader.count("rope.dimension_count", 0)
        if rank not in RANKS or not rope_size <= min(size - 1, MAX_ROPE_SIZE):
            loader.refuse(f"a latent of {rank} with {rope_size} of {size} rotated is not implemented")
        self.rope, self.heads, self.rank = rope, heads, rank
        self.nope_size, self.v_size, self.temperature = size - rope_size, v_size, Temperature.load(loader)

        self.q_lora = None
        if q_rank and loader.has("attn_q_a.weight"):
            q_down = Linear.load(loader, "attn_q_a", q_rank, width)
            self.q_lora = q_down, Norm.load(loader, "attn_q_a_norm", q_rank)
            self.query = Linear.load(loader, "attn_q_b", heads * size, q_rank)
        else:
            self.query = Linear.load(loader, "attn_q", heads * size, width)
        self.kv_down = Linear.load(loader, "attn_kv_a_mqa", rank + rope_size, width)
        self.kv_norm = Norm.load(loader, "attn_kv_a_norm", rank)
        k_rows, v_rows = ([heads * rows] if flat else [heads, rows] for rows in (rank, v_size))
        self.k_up = Linear.load(loader, "attn_k_b", *k_rows, self.nope_size)
        self.v_up = Linear.load(loader, "attn_v_b", *v_rows, rank)
        if v_size % self.v_up.weight.tensor.type.interleaved_rows:
            loader.refuse(f"attn_v_b interleaves the rows of different heads, which have {v_size} each")
        self.gate = None
        if loader.has("attn_gate.weight"):
            by_head = loader.tensor("attn_gate.weight", None, width).shape[0] == heads
            self.gate = Linear.load(loader, "attn_gate", heads if by_head else heads * v_size, width)
        self.sinks = loader.optional_vector("attn_sinks.weight", heads)
        self.output = Linear.load(loader, "attn_output", width, heads * v_size)
        self.cache = cache = KVStore(loader, 1, rank + rope_size, loader.options.cache_type_k)
        record = SlotRecord("latents", loader.index, cache.values, cache.scales, rotated="never")
        loader.records.append(record)
        self.scale = softmax_gain / size**0.5

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        self.write_kv(ops, x, batch)
        values = ops.scratch.alloc(ops.dtype, len(x), self.heads, self.v_size)
        with ops.scratch.scope():
            q = self._absorbed_queries(ops, x, batch)
            latents = ops.scratch.alloc(ops.dtype, len(x), self.heads, self.rank)
            self.attend(ops, q, batch, AttentionParams(self.scale, sinks=ops.optional(self.sinks)), latents)
            self.v_up.into(ops, latents, values)
        if self.gate:
            ops.kernels.sigmoid_gate(values, self.gate(ops, x, ops.dtype).view(len(x), self.heads, -1))
        return self.output(ops, values.flatten(1))

    def attend(self, ops: Ops, q: Tensor, batch: Batch, params: AttentionParams, out: Tensor) -> None:
        kv = self.cache.tensor(ops)
        ops.kernels.attend(q, kv, kv.head_prefix(self.rank), batch.slices, params, out)

    def query_latent(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """Returns the input of the query projection: `x`, or its low-rank compression."""
        if self.q_lora is None:
            return x
        down, norm = self.q_lora
        return norm(ops, down(ops, x))

    def write_kv(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        latent = self.kv_down(ops, x, ops.dtype)[:, None]
        self.kv_norm(ops, latent[:, 0, : self.rank], out=latent[:, 0, : self.rank])
        if self.rope:
            self.rope(ops, latent[..., self.rank :], batch)
        self.cache.write(ops, latent, batch)

    def _absorbed_queries(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """Returns [tokens, heads, rank + RoPE size]."""
        out = ops.scratch.alloc(ops.dtype, len(x), self.heads, self.kv_down.weight.rows)
        with ops.scratch.scope():
            q = self.query(ops, self.query_latent(ops, x, batch), ops.dtype).view(len(x), self.heads, -1)
            if self.temperature:
                self.temperature(ops, q, batch)
            self.k_up.into(ops, q[..., : self.nope_size], out[..., : self.rank])
            if q.shape[2] > self.nope_size:
                ops.kernels.copy(q[..., self.nope_size :], out[..., self.rank :])
            if self.rope:
                self.rope(ops, out[..., self.rank :], batch)
        return out
