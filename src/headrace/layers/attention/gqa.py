"""Grouped-query attention."""

from torch import Tensor

from headrace.kernels.operands import AttentionParams
from headrace.layers.attention.kv_cache import FullCache, make_cache
from headrace.layers.linear import Linear, load_projections, project
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope

HEAD_SIZES = (*range(1, 257), 512)


def head_size(loader: WeightLoader, suffix: str = "") -> int:
    key, value = f"attention.key_length{suffix}", f"attention.value_length{suffix}"
    size = loader.count(key, 0) or loader.width // loader.count("attention.head_count")
    if size not in HEAD_SIZES or loader.count(value, size) != size:
        loader.refuse(f"keys and values must have one head size, of 512 or up to 256; the keys have {size}")
    return size


def head_counts(loader: WeightLoader) -> tuple[int, int]:
    """Returns the numbers of query heads and KV heads."""
    heads = loader.count("attention.head_count")
    kv_heads = loader.count("attention.head_count_kv", heads)
    if heads % kv_heads:
        loader.refuse(f"{heads} query heads cannot share {kv_heads} KV heads")
    return heads, kv_heads


class Attention:
    def __init__(
        self,
        loader: WeightLoader,
        rope: Rope | None,
        *,
        qk_norm: bool = False,
        gated: bool = False,  # the query projection gives each head an output gate too
        sinks: bool = False,
        scale: float = 0,  # 0 is 1 / sqrt(head size)
        window: int = 0,
        chunked: bool = False,
    ) -> None:
        (heads, kv_heads), size = head_counts(loader), head_size(loader)
        q_rows, kv_rows = heads * size * (1 + gated), kv_heads * size
        self.qkv = load_projections(loader, "attn_qkv", attn_q=q_rows, attn_k=kv_rows, attn_v=kv_rows)
        self.norms = [Norm.load(loader, name, size) for name in ("attn_q_norm", "attn_k_norm") if qk_norm]
        self.rope, self.size, self.gated = rope, size, gated
        self.sinks = loader.vector("attn_sinks.weight", heads) if sinks else None
        self.params = AttentionParams(scale or size**-0.5, window, chunked)
        self.cache = make_cache(loader, kv_heads, size, self.params)
        self.output = Linear.load(loader, "attn_output", loader.width, heads * size)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = (y.view(len(x), -1, self.size) for y in project(ops, x, self.qkv, ops.dtype))
        q, gate = (q[:, 0::2], q[:, 1::2]) if self.gated else (q, None)
        q, k = self.prepare_qk(ops, q, k, batch)
        out = self.attend(ops, x, q, k, v, batch)
        if gate is not None:
            ops.kernels.sigmoid_gate(out, gate)
        return self.output(ops, out.flatten(1))

    def write_kv(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Fills the KV cache without attending."""
        assert isinstance(self.cache, FullCache)
        k, v = (y.view(len(x), -1, self.size) for y in project(ops, x, self.qkv[1:], ops.dtype))
        if self.norms:
            self.norms[1](ops, k, out=k)
        if self.rope:
            self.rope(ops, k, batch)
        self.cache.write(ops, k, v, batch)

    def prepare_qk(self, ops: Ops, q: Tensor, k: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Applies QK-norm and RoPE."""
        if self.norms:
            q, k = self.norms[0](ops, q, out=None if self.gated else q), self.norms[1](ops, k, out=k)
        if self.rope:
            self.rope(ops, q, batch)
            self.rope(ops, k, batch)
        return q, k

    def attend(self, ops: Ops, x: Tensor, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        params = self.params._replace(sinks=ops[self.sinks]) if self.sinks else self.params
        return self.cache.attend(ops, q, k, v, batch, params)
