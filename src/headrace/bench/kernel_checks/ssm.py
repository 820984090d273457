"""Cases for the kernels with recurrent state."""

import numpy as np
import torch
from torch import Tensor

from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.kernels.operands import SSM_CHUNK, ChannelDecay, Decay, SliceTable


def causal_conv_decode(rig: Rig) -> Result:
    x, out = rig.normal(rig.dtype, 2, 3, 128), rig.poisoned(rig.dtype, 2, 3, 128)
    weights, history = rig.normal(torch.float32, 4, 3, 128) / 8, _states(rig, 3, 3, 128)[:3]
    slices = rig.slices((0, 1, 0, 9, 1, 2), (1, 1, 10, 0, 0, 0))
    rig.kernels.causal_conv(x, weights, None, 2, history, slices, out)
    return torch.cat([out.flatten(), history.flatten() / 4]), rig.dtype


def causal_conv(rig: Rig, tokens: int, silu: bool = True) -> Result:
    x, out = rig.normal(rig.dtype, tokens + 5, 3, 128), rig.poisoned(rig.dtype, tokens + 5, 3, 128)
    weights, bias = rig.normal(torch.float32, 4, 3, 128) / 8, rig.normal(torch.float32, 3 * 128) / 8
    history = _states(rig, 3, 3, 128)
    rig.kernels.causal_conv(x, weights, bias, 2 * silu, history, _slices(rig, tokens), out, silu)
    return torch.cat([out.flatten(), history.flatten() / 4]), rig.dtype


def delta_rule(rig: Rig, tokens: int, grouped: bool) -> Result:
    """The keys are correlated, so each write disturbs the others."""
    count, heads, size = tokens + 5, 4, 128
    qkv = rig.random.standard_normal((count, 4 + heads, size))
    qkv[:, :4] += rig.random.standard_normal(size)
    qkv[:, :4] /= np.linalg.norm(qkv[:, :4], axis=-1, keepdims=True)
    beta, decay = 2 * rig.normal(torch.float32, count, heads), _decay(rig, count)
    workspace = rig.poisoned(rig.dtype, count, heads, 2, SSM_CHUNK), rig.poisoned(torch.float32, count, heads)
    states, out = _states(rig, heads, size, size) / 4, rig.poisoned(rig.dtype, count, heads, size)
    rig.kernels.delta_rule(
        rig.tensor(qkv, rig.dtype), beta, decay, grouped, states, _slices(rig, tokens), workspace, out
    )
    return torch.cat([out.flatten() * size**0.5 / 2, states.flatten()]), rig.dtype


def channel_delta_rule(rig: Rig, tokens: int, floor: float | None = -5.0) -> Result:
    """Correlated keys, with channel decays from nearly 1 to under 0.01 per token."""
    count, heads, size = tokens + 5, 2, 128
    qkv = rig.random.standard_normal((count, 3 * heads, size))
    qkv[:, : 2 * heads] += rig.random.standard_normal(size)
    qkv[:, : 2 * heads] /= np.linalg.norm(qkv[:, : 2 * heads], axis=-1, keepdims=True)
    bias, rate = 5 * rig.normal(torch.float32, heads * size) - 4, rig.tensor([-2, -0.5], torch.float32)
    decay = ChannelDecay(rig.normal(torch.float32, count, heads, size), bias, rate, floor)
    workspace = (
        rig.poisoned(rig.dtype, count, heads, 2, SSM_CHUNK),
        rig.poisoned(rig.dtype, count, heads, size),
    )
    states, out = _states(rig, heads, size, size) / 4, rig.poisoned(rig.dtype, count, heads, size)
    beta = 2 * rig.normal(torch.float32, count, heads)
    rig.kernels.channel_delta_rule(
        rig.tensor(qkv, rig.dtype), beta, decay, states, _slices(rig, tokens), workspace, out
    )
    return torch.cat([out.flatten() * size**0.5 / 2, states.flatten()]), rig.dtype


def scan(rig: Rig, tokens: int, size: int) -> Result:
    count, heads, groups, state_size = tokens + 5, 4, 2, 128
    xbc = rig.normal(rig.dtype, count, heads * size + 2 * groups * state_size)
    decay, skip = _decay(rig, count), rig.normal(torch.float32, heads)
    states, out = _states(rig, heads, size, state_size), rig.poisoned(torch.float32, count, heads, size)
    rig.kernels.scan(xbc, decay, skip, states, _slices(rig, tokens), out)
    return torch.cat([out.flatten() / state_size**0.5, states.flatten()]), rig.dtype


def _decay(rig: Rig, tokens: int) -> Decay:
    """Four heads, whose decays go from nearly 1 to about 1e-12."""
    bias, rate = (rig.tensor(row, torch.float32) for row in ([-6, -2, 0, 2], [-1, -0.5, -2, -13]))
    return Decay(2 * rig.normal(torch.float32, tokens, 4), bias, rate)


def _slices(rig: Rig, tokens: int) -> SliceTable:
    """A sequence split at a state checkpoint, one that updates its state in place, a new one, and padding."""
    cut = (0, tokens, 0, 9, 1, 2), (tokens, 2, 0, 9 + tokens, 2, 3)
    others = (tokens + 2, 1, 200, 7, 0, 0), (tokens + 3, 2, 300, 0, 4, 4)
    return rig.slices(*cut, *others, (0, 0, 300, 2, 4, 4))


def _states(rig: Rig, *shape: int) -> Tensor:
    states = rig.normal(torch.float32, 5, *shape)
    states[2:] = torch.nan
    return states
