"""Grouped-query attention."""

from torch import Tensor

from headrace.kernels.operands import AttentionParams
from headrace.layers.attention.kv_cache import FullCache, smallest_cache
from headrace.layers.linear import Linear, project, projections
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope

HEAD_SIZES = (*range(1, 257), 512)


def head_size(loader: WeightLoader, suffix: str = "") -> int:
    key, value = f"attention.key_length{suffix}", f"attention.value_length{suffix}"
    size = loader.count(key, 0) or loader.count("embedding_length") // loader.count("attention.head_count")
    if size not in HEAD_SIZES or loader.count(value, size) != size:
        loader.refuse(f"keys and values must have one head size, of 512 or up to 256; the keys have {size}")
    return size


def head_counts(loader: WeightLoader) -> tuple[int, int]:
    heads = loader.count("attention.head_count")
    kv_heads = loader.count("attention.head_count_kv", heads)
    if heads % kv_heads:
        loader.refuse(f"{heads} query heads cannot share {kv_heads} KV heads")
    return heads, kv_heads


class Attention:
    """With `gated`, each query head is followed by a gate for its output."""

    def __init__(
        self,
        loader: WeightLoader,
        rope: Rope | None,
        *,
        head_norms: bool = False,
        gated: bool = False,
        sinks: bool = False,
        scale: float = 0,
        window: int = 0,
        chunked: bool = False,
    ) -> None:
        (heads, kv_heads), size = head_counts(loader), head_size(loader)
        q_rows, kv_rows = heads * size * (1 + gated), kv_heads * size
        self.qkv = projections(loader, "attn_qkv", attn_q=q_rows, attn_k=kv_rows, attn_v=kv_rows)
        self.norms = [Norm.load(loader, name, size) for name in ("attn_q_norm", "attn_k_norm") if head_norms]
        self.rope, self.size, self.gated = rope, size, gated
        self.sinks = loader.vector("attn_sinks.weight", heads) if sinks else None
        self.sight = AttentionParams(scale or size**-0.5, window, chunked)
        self.cache = smallest_cache(loader, kv_heads, size, window)
        loader.records += self.cache.records(loader.index, self.sight)
        self.output = Linear.load(loader, "attn_output", loader.count("embedding_length"), heads * size)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = (y.view(len(x), -1, self.size) for y in project(ops, x, self.qkv, ops.dtype))
        q, gate = (q[:, 0::2], q[:, 1::2]) if self.gated else (q, None)
        q, k = self.position(ops, q, k, batch)
        mixed = self.attend(ops, x, q, k, v, batch)
        if gate is not None:
            ops.kernels.sigmoid_gate(mixed, gate)
        return self.output(ops, mixed.flatten(1))

    def remember(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Only write the keys and values."""
        assert isinstance(self.cache, FullCache)
        k, v = (y.view(len(x), -1, self.size) for y in project(ops, x, self.qkv[1:], ops.dtype))
        if self.norms:
            self.norms[1](ops, k, out=k)
        if self.rope:
            self.rope(ops, k, batch)
        self.cache.write(ops, k, v, batch)

    def position(self, ops: Ops, q: Tensor, k: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Queries and keys as they are compared."""
        if self.norms:
            q, k = self.norms[0](ops, q, out=None if self.gated else q), self.norms[1](ops, k, out=k)
        if self.rope:
            self.rope(ops, q, batch)
            self.rope(ops, k, batch)
        return q, k

    def attend(self, ops: Ops, x: Tensor, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        sight = self.sight._replace(sinks=ops[self.sinks]) if self.sinks else self.sight
        return self.cache.attend(ops, q, k, v, batch, sight)
