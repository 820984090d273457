"""The tensors and metadata of the real models that stand-ins imitate."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from headrace.formats.types import Type as Q

Keys = Mapping[str, int | float | str | list[int]]
"""Metadata, without the architecture's prefix."""


@dataclass(frozen=True)
class Tensor:
    """A tensor's place in the file, and the statistics of its values."""

    name: str
    shape: tuple[int, ...]  # numpy order: the last axis is the input dimension
    type: Q = Q.F32
    mean: float = 0.0
    std: float = 0.0
    router: bool = False


def matrix(name: str, *shape: int, type: Q, gain: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", shape, type, std=gain / shape[-1] ** 0.5)


def norm(name: str, width: int) -> Tensor:
    return Tensor(f"{name}.weight", (width,), mean=1.0, std=0.1)


def bias(name: str, *shape: int) -> Tensor:
    return Tensor(f"{name}.bias", shape, std=0.02)


def ends(vocab: int, width: int, embedding: Q, head: Q) -> Iterator[Tensor]:
    yield Tensor("token_embd.weight", (vocab, width), embedding, std=1.0)
    yield norm("output_norm", width)
    yield matrix("output", vocab, width, type=head, gain=2.0)


def experts(b: str, count: int, width: int, ff: int, up: Q, down: Q) -> Iterator[Tensor]:
    yield Tensor(f"{b}.ffn_gate_inp.weight", (count, width), std=width**-0.5, router=True)
    yield matrix(f"{b}.ffn_gate_exps", count, ff, width, type=up)
    yield matrix(f"{b}.ffn_up_exps", count, ff, width, type=up)
    yield matrix(f"{b}.ffn_down_exps", count, width, ff, type=down, gain=0.5)


def attention(b: str, width: int, q: int, kv: int, out: int, type: Q) -> Iterator[Tensor]:
    yield matrix(f"{b}.attn_q", q, width, type=type)
    yield matrix(f"{b}.attn_k", kv, width, type=type)
    yield matrix(f"{b}.attn_v", kv, width, type=type)
    yield matrix(f"{b}.attn_output", width, out, type=type, gain=0.2)


def down_type(layer: int) -> Q:
    """Q4_K_M files keep about half of their down projections at six bits."""
    return Q.Q6_K if layer % 2 else Q.Q4_K


def qwen3moe(layers: int, vocab: int) -> Iterator[Tensor]:
    yield from ends(vocab, 2048, Q.Q4_K, Q.Q6_K)
    for i in range(layers):
        b = f"blk.{i}"
        yield from (norm(f"{b}.attn_norm", 2048), norm(f"{b}.ffn_norm", 2048))
        yield from (norm(f"{b}.attn_q_norm", 128), norm(f"{b}.attn_k_norm", 128))
        yield from attention(b, 2048, 4096, 512, 4096, Q.Q4_K)
        yield from experts(b, 128, 2048, 768, Q.Q4_K, down_type(i))


def qwen35moe(layers: int, vocab: int) -> Iterator[Tensor]:
    yield from ends(vocab, 2048, Q.Q8_0, Q.Q6_K)
    for i in range(layers):
        b = f"blk.{i}"
        yield from (norm(f"{b}.attn_norm", 2048), norm(f"{b}.post_attention_norm", 2048))
        if i % 4 == 3:
            yield from (norm(f"{b}.attn_q_norm", 256), norm(f"{b}.attn_k_norm", 256))
            yield from attention(b, 2048, 8192, 512, 4096, Q.Q8_0)
        else:
            yield matrix(f"{b}.attn_qkv", 8192, 2048, type=Q.Q8_0)
            yield matrix(f"{b}.attn_gate", 4096, 2048, type=Q.Q8_0)
            yield Tensor(f"{b}.ssm_conv1d.weight", (8192, 4), std=0.5)
            yield Tensor(f"{b}.ssm_dt.bias", (32,), mean=-2.0, std=1.0)
            yield Tensor(f"{b}.ssm_a", (32,), mean=-0.5, std=0.1)
            yield matrix(f"{b}.ssm_beta", 32, 2048, type=Q.Q8_0)
            yield matrix(f"{b}.ssm_alpha", 32, 2048, type=Q.Q8_0)
            yield norm(f"{b}.ssm_norm", 128)
            yield matrix(f"{b}.ssm_out", 2048, 4096, type=Q.Q8_0, gain=0.2)
        yield from experts(b, 256, 2048, 512, Q.Q4_K, down_type(i))
        yield Tensor(f"{b}.ffn_gate_inp_shexp.weight", (2048,), std=2048**-0.5)
        yield matrix(f"{b}.ffn_gate_shexp", 512, 2048, type=Q.Q8_0)
        yield matrix(f"{b}.ffn_up_shexp", 512, 2048, type=Q.Q8_0)
        yield matrix(f"{b}.ffn_down_shexp", 2048, 512, type=Q.Q8_0, gain=0.5)


def mixtral(layers: int, vocab: int) -> Iterator[Tensor]:
    yield from ends(vocab, 4096, Q.Q4_K, Q.Q6_K)
    for i in range(layers):
        b = f"blk.{i}"
        yield from (norm(f"{b}.attn_norm", 4096), norm(f"{b}.ffn_norm", 4096))
        yield from attention(b, 4096, 4096, 1024, 4096, Q.Q4_K)
        yield from experts(b, 8, 4096, 14336, Q.Q4_K, down_type(i))


def gpt_oss(count: int) -> Callable[[int, int], Iterator[Tensor]]:
    def tensors(layers: int, vocab: int) -> Iterator[Tensor]:
        yield from ends(vocab, 2880, Q.Q8_0, Q.Q8_0)
        for i in range(layers):
            b = f"blk.{i}"
            yield from (norm(f"{b}.attn_norm", 2880), norm(f"{b}.post_attention_norm", 2880))
            yield from attention(b, 2880, 4096, 512, 4096, Q.Q8_0)
            for part, size in (("q", 4096), ("k", 512), ("v", 512), ("output", 2880)):
                yield bias(f"{b}.attn_{part}", size)
            yield Tensor(f"{b}.attn_sinks.weight", (64,), mean=1.0, std=1.0)
            yield from experts(b, count, 2880, 2880, Q.MXFP4, Q.MXFP4)
            yield bias(f"{b}.ffn_gate_inp", count)
            for part in ("gate", "up", "down"):
                yield bias(f"{b}.ffn_{part}_exps", count, 2880)

    return tensors


def keys(width: int, heads: int, kv_heads: int, head: int, count: int, used: int, ff: int) -> Keys:
    return {
        "context_length": 131072,
        "embedding_length": width,
        "feed_forward_length": ff,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "expert_count": count,
        "expert_used_count": used,
        "expert_feed_forward_length": ff,
    }


DELTA_NET: Keys = {
    "expert_shared_feed_forward_length": 512,
    "full_attention_interval": 4,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 4096,
    "ssm.state_size": 128,
    "ssm.time_step_rank": 32,
    "ssm.group_count": 16,
}
YARN_WINDOW: Keys = {
    "attention.sliding_window": 128,
    "rope.freq_base": 150000.0,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 4096,
}


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    vocabulary_size: int
    tensors: Callable[[int, int], Iterator[Tensor]]  # given the layers and the vocabulary's size
    keys: Keys


SHAPES: Mapping[str, Shape] = {
    "qwen3moe-30b": Shape("qwen3moe", 48, 151936, qwen3moe, keys(2048, 32, 4, 128, 128, 8, 768)),
    "qwen35moe-35b": Shape(
        "qwen35moe", 40, 248320, qwen35moe, {**keys(2048, 16, 2, 256, 256, 8, 512), **DELTA_NET}
    ),
    "mixtral-8x7b": Shape("llama", 32, 32000, mixtral, keys(4096, 32, 8, 128, 8, 2, 14336)),
    "gpt-oss-20b": Shape(
        "gpt-oss", 24, 201088, gpt_oss(32), {**keys(2880, 64, 8, 64, 32, 4, 2880), **YARN_WINDOW}
    ),
    "gpt-oss-120b": Shape(
        "gpt-oss", 36, 201088, gpt_oss(128), {**keys(2880, 64, 8, 64, 128, 4, 2880), **YARN_WINDOW}
    ),
}
