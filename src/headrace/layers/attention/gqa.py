"""Grouped-query attention."""

from typing import Literal

from torch import Tensor

from headrace.kernels.operands import AttentionParams
from headrace.layers.attention.kv_cache import FullCache, make_cache
from headrace.layers.linear import Linear, load_projections, project
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope, Temperature

HEAD_SIZES = (*range(1, 257), 512)


def head_size(loader: WeightLoader, suffix: str = "", *, values_may_differ: bool = False) -> int:
    key, value = f"attention.key_length{suffix}", f"attention.value_length{suffix}"
    size = loader.count(key, 0) or loader.width // loader.count("attention.head_count")
    value_size = loader.count(value, size)
    if size not in HEAD_SIZES or value_size not in (range(1, size + 1) if values_may_differ else (size,)):
        loader.refuse(f"keys and values must have one head size, of 512 or up to 256; the keys have {size}")
    return size


def head_counts(loader: WeightLoader) -> tuple[int, int]:
    """Returns the numbers of query heads and KV heads."""
    heads = loader.count("attention.head_count")
    kv_heads = loader.count("attention.head_count_kv", heads)
    if heads % kv_heads:
        loader.refuse(f"{heads} query heads cannot share {kv_heads} KV heads")
    return heads, kv_heads


def sliding_window(view: WeightLoader, period: int, *, full_first: bool = False) -> int:
    """Returns a layer's window, or 0. Unless the file lists them, one layer in `period` has none."""
    is_local = view.in_pattern("attention.sliding_window_pattern", period, skip_first=full_first)
    return view.count("attention.sliding_window", 0) if is_local else 0


class Attention:
    def __init__(
        self,
        loader: WeightLoader,
        rope: Rope | None,
        *,
        qk_norm: bool | Literal["across_heads", "after_rope"] = False,  # True is each head's, before RoPE
        gated: bool = False,  # the query projection gives each head an output gate too
        gate: Literal["sigmoid", "softplus"] | None = None,  # an output gate with a projection of its own
        sinks: bool = False,
        scale: float = 0,  # 0 is 1 / sqrt(head size)
        value_scale: float = 1,
        temperature: Temperature | None = None,
        window: int = 0,
        chunked: bool = False,
    ) -> None:
        (heads, kv_heads), size = head_counts(loader), head_size(loader, values_may_differ=True)
        value_size = loader.count("attention.value_length", size)
        rows = {
            "attn_q": heads * size * (1 + gated),
            "attn_k": kv_heads * size,
            "attn_v": kv_heads * value_size,
        }
        self.qkv = load_projections(loader, "attn_qkv", **rows)
        self.norms = [
            Norm.load(loader, f"{name}_norm", rows[name] if qk_norm == "across_heads" else size)
            for name in ("attn_q", "attn_k")
            if qk_norm
        ]
        self.rope, self.temperature, self.qk_norm = rope, temperature, qk_norm
        self.size, self.value_size, self.gated, self.gate = size, value_size, gated, gate
        self.gate_projections = [_load_gate(loader, heads, value_size)] if gate else []
        self.sinks = loader.vector("attn_sinks.weight", heads) if sinks else None
        self.params = AttentionParams(scale or size**-0.5, window, chunked)
        # An MTP head writes its keys in one pass and reads them in another, which a window cannot serve.
        new_cache = FullCache if loader.is_mtp else make_cache
        self.cache = new_cache(loader, kv_heads, size, self.params, value_size)
        output = Linear.load(loader, "attn_output", loader.width, heads * value_size)
        self.output = output.times(loader, value_scale)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q, k, v, *gates = project(ops, x, self.qkv + self.gate_projections, ops.dtype)
        q, k = q.view(len(x), -1, self.size), k.view(len(x), -1, self.size)
        if self.gated:
            q, gates = q[:, 0::2], [q[:, 1::2]]
        q, k = self._prepare(ops, q, 0, batch), self._prepare(ops, k, 1, batch)
        if self.temperature:
            self.temperature(ops, q, batch)
        out = self.attend(ops, x, q, k, v.view(len(x), -1, self.value_size), batch)
        for gate in gates:
            apply = ops.kernels.softplus_gate if self.gate == "softplus" else ops.kernels.sigmoid_gate
            apply(out, gate.view(*out.shape[:2], -1))
        return self.output(ops, out.flatten(1))

    def write_kv(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Fills the KV cache without attending."""
        assert isinstance(self.cache, FullCache)
        k, v = project(ops, x, self.qkv[1:], ops.dtype)
        k = self._prepare(ops, k.view(len(x), -1, self.size), 1, batch)
        self.cache.write(ops, k, v.view(len(x), -1, self.value_size), batch)

    def attend(self, ops: Ops, x: Tensor, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        params = self.params._replace(sinks=ops[self.sinks]) if self.sinks else self.params
        return self.cache.attend(ops, q, k, v, batch, params)

    def _prepare(self, ops: Ops, x: Tensor, norm: int, batch: Batch) -> Tensor:
        """Applies QK-norm and RoPE to queries (`norm` 0) or keys (1), in place if they are contiguous."""
        if self.rope and self.qk_norm == "after_rope":
            self.rope(ops, x, batch)
        if self.norms:
            rows = x.flatten(1) if self.qk_norm == "across_heads" else x
            x = self.norms[norm](ops, rows, out=rows if rows.is_contiguous() else None).view_as(x)
        if self.rope and self.qk_norm != "after_rope":
            self.rope(ops, x, batch)
        return x


def _load_gate(loader: WeightLoader, heads: int, size: int) -> Linear:
    """The tensor's shape says whether it gates each head as a whole, or each of its values."""
    by_head = loader.tensor("attn_gate.weight", None, loader.width).shape[0] == heads
    return Linear.load(loader, "attn_gate", heads if by_head else heads * size, loader.width)
