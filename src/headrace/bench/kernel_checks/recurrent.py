"""Problems for the kernels that carry state from token to token."""

import numpy as np
import torch
from torch import Tensor

from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.kernels.operands import (
    CHUNK,
    ChannelDecay,
    Decay,
    Span,
    Spans,
)


def convolve_steps(rig: Rig) -> Result:
    x, out = rig.normal(rig.narrow, 2, 3, 128), rig.poisoned(rig.narrow, 2, 3, 128)
    weights, history = rig.normal(torch.float32, 4, 3, 128) / 8, _carries(rig, 3, 3, 128)[:3]
    spans = rig.spans(Span(0, 1, 0, 9, 1, 2), Span(1, 1, 10, 0, 0, 0))
    rig.kernels.convolve(x, weights, None, 2, history, spans, out)
    return torch.cat([out.flatten(), history.flatten() / 4]), rig.narrow


def convolve(rig: Rig, tokens: int) -> Result:
    x, out = rig.normal(rig.narrow, tokens + 5, 3, 128), rig.poisoned(rig.narrow, tokens + 5, 3, 128)
    weights, bias = rig.normal(torch.float32, 4, 3, 128) / 8, rig.normal(torch.float32, 3 * 128) / 8
    history = _carries(rig, 3, 3, 128)
    rig.kernels.convolve(x, weights, bias, 2, history, _spans(rig, tokens), out)
    return torch.cat([out.flatten(), history.flatten() / 4]), rig.narrow


def delta_rule(rig: Rig, tokens: int, grouped: bool) -> Result:
    """The keys have much in common, so each write disturbs the others."""
    count, heads, size = tokens + 5, 4, 128
    qkv = rig.random.standard_normal((count, 4 + heads, size))
    qkv[:, :4] += rig.random.standard_normal(size)
    qkv[:, :4] /= np.linalg.norm(qkv[:, :4], axis=-1, keepdims=True)
    beta, decay = 2 * rig.normal(torch.float32, count, heads), _decay(rig, count)
    notes = rig.poisoned(rig.narrow, count, heads, 2, CHUNK), rig.poisoned(torch.float32, count, heads)
    states, out = _carries(rig, heads, size, size) / 4, rig.poisoned(rig.narrow, count, heads, size)
    rig.kernels.delta_rule(
        rig.given(qkv, rig.narrow), beta, decay, grouped, states, _spans(rig, tokens), notes, out
    )
    return torch.cat([out.flatten() * size**0.5 / 2, states.flatten()]), rig.narrow


def channel_delta_rule(rig: Rig, tokens: int) -> Result:
    """Keys with much in common, whose channels keep from nearly all to under a hundredth at each token."""
    count, heads, size = tokens + 5, 2, 128
    qkv = rig.random.standard_normal((count, 3 * heads, size))
    qkv[:, : 2 * heads] += rig.random.standard_normal(size)
    qkv[:, : 2 * heads] /= np.linalg.norm(qkv[:, : 2 * heads], axis=-1, keepdims=True)
    bias, rate = (
        5 * rig.normal(torch.float32, heads * size) - 4,
        rig.given(np.array([-2, -0.5]), torch.float32),
    )
    decay = ChannelDecay(rig.normal(torch.float32, count, heads, size), bias, rate, -5.0)
    notes = rig.poisoned(rig.narrow, count, heads, 2, CHUNK), rig.poisoned(rig.narrow, count, heads, size)
    states, out = _carries(rig, heads, size, size) / 4, rig.poisoned(rig.narrow, count, heads, size)
    beta = 2 * rig.normal(torch.float32, count, heads)
    rig.kernels.channel_delta_rule(
        rig.given(qkv, rig.narrow), beta, decay, states, _spans(rig, tokens), notes, out
    )
    return torch.cat([out.flatten() * size**0.5 / 2, states.flatten()]), rig.narrow


def scan(rig: Rig, tokens: int, size: int) -> Result:
    count, heads, groups, state_size = tokens + 5, 4, 2, 128
    xbc = rig.normal(rig.narrow, count, heads * size + 2 * groups * state_size)
    decay, skip = _decay(rig, count), rig.normal(torch.float32, heads)
    states, out = _carries(rig, heads, size, state_size), rig.poisoned(torch.float32, count, heads, size)
    rig.kernels.scan(xbc, decay, skip, states, _spans(rig, tokens), out)
    return torch.cat([out.flatten() / state_size**0.5, states.flatten()]), rig.narrow


def _decay(rig: Rig, tokens: int) -> Decay:
    """Four heads, whose decays go from nearly 1 to about 1e-12."""
    bias, rate = (rig.given(np.array(row), torch.float32) for row in ([-6, -2, 0, 2], [-1, -0.5, -2, -13]))
    return Decay(2 * rig.normal(torch.float32, tokens, 4), bias, rate)


def _spans(rig: Rig, tokens: int) -> Spans:
    """A sequence cut by a snapshot, one that writes the slot it reads, a new one, and padding."""
    cut = Span(0, tokens, 0, 9, 1, 2), Span(tokens, 2, 0, 9 + tokens, 2, 3)
    others = Span(tokens + 2, 1, 200, 7, 0, 0), Span(tokens + 3, 2, 300, 0, 4, 4)
    return rig.spans(*cut, *others, Span(0, 0, 300, 2, 4, 4))


def _carries(rig: Rig, *shape: int) -> Tensor:
    carries = rig.normal(torch.float32, 5, *shape)
    carries[2:] = torch.nan
    return carries
