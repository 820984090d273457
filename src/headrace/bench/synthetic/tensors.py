"""The tensors of a stand-in's building blocks, with spreads that keep activations near 1.

Each branch adds little to the residual. Otherwise what all tokens have in common would grow with
depth, and the last routers would send every token to the same experts.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from headrace.formats.types import Type as Q

# llama-quantize's, for rows that are no multiple of 256.
SUBSTITUTES = {Q.Q4_K: Q.Q5_0, Q.Q6_K: Q.Q8_0, Q.Q2_K: Q.Q4_0}


@dataclass(frozen=True)
class Tensor:
    """A tensor's place in the file, and the statistics of its values."""

    name: str
    shape: tuple[int, ...]  # numpy order: the last axis is the input dimension
    type: Q = Q.F32
    mean: float | np.ndarray = 0.0  # of all values, or of each
    std: float = 0.0
    router: bool = False
    below: int = 0  # of whole numbers


Tensors = Iterator[Tensor]


def matrix(name: str, *shape: int, type: Q, gain: float = 1.0) -> Tensor:
    stored = SUBSTITUTES[type] if shape[-1] % type.block_values else type
    return Tensor(f"{name}.weight", shape, stored, std=gain / shape[-1] ** 0.5)


def norm(name: str, *shape: int, gain: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", shape, mean=gain, std=0.1 * gain)


def norms(width: int, *names: str, gain: float = 1.0) -> Tensors:
    return (norm(name, width, gain=gain) for name in names)


def bias(name: str, *shape: int, std: float = 0.02) -> Tensor:
    return Tensor(f"{name}.bias", shape, std=std)


def biased(weights: Tensors, *names: str) -> Tensors:
    for weight in weights:
        yield weight
        if (name := weight.name.removesuffix(".weight")) in names:
            yield bias(name, *weight.shape[:-1])


def down_type(layer: int) -> Q:
    """Q4_K_M files keep about half of their down projections at six bits."""
    return Q.Q6_K if layer % 2 else Q.Q4_K


def attention(width: int, q: int, kv: int, type: Q, gated: bool = False, values: bool = True) -> Tensors:
    yield matrix("attn_q", 2 * q if gated else q, width, type=type)
    yield matrix("attn_k", kv, width, type=type)
    if values:
        yield matrix("attn_v", kv, width, type=type)
    yield matrix("attn_output", width, q, type=type, gain=0.2)


def router(experts: int, width: int) -> Tensor:
    return Tensor("ffn_gate_inp.weight", (experts, width), std=width**-0.5, router=True)


def selection_bias(experts: int) -> Tensor:
    """Small, because the sigmoids of the best experts lie close together."""
    return bias("exp_probs_b", experts, std=0.005)


def gated_ffn(suffix: str, width: int, ff: int, up: Q, down: Q, stack: tuple[int, ...] = ()) -> Tensors:
    yield matrix(f"ffn_gate{suffix}", *stack, ff, width, type=up)
    yield matrix(f"ffn_up{suffix}", *stack, ff, width, type=up)
    yield matrix(f"ffn_down{suffix}", *stack, width, ff, type=down, gain=0.5)


def squared_ffn(suffix: str, width: int, ff: int, down: Q, stack: tuple[int, ...] = ()) -> Tensors:
    """A squared ReLU is never negative, so much of its output is common to all tokens."""
    yield matrix(f"ffn_up{suffix}", *stack, ff, width, type=Q.Q4_K)
    yield matrix(f"ffn_down{suffix}", *stack, width, ff, type=down, gain=0.1)


def recurrence(channels: int, *heads: int) -> Tensors:
    """What the delta net and Mamba-2 share. A state would grow without bound unless `ssm_a` < 0."""
    yield Tensor("ssm_conv1d.weight", (channels, 4), std=0.5)
    yield Tensor("ssm_dt.bias", heads[:1], mean=-2.0, std=1.0)
    yield Tensor("ssm_a", heads, mean=np.linspace(-0.7, -0.3, heads[0]).reshape(heads))


def rope_divisors(divisors: np.ndarray) -> Tensor:
    return Tensor("rope_freqs.weight", divisors.shape, mean=divisors)
