"""Kernels that treat each token alone."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.kernels.operands import LOGIT_BLOCK, SWIGLU_LIMIT, Activation

GELU_SLOPE = (8 / math.pi) ** 0.5


class RowKernels:
    def copy(self, x: Tensor, out: Tensor) -> None:
        """out = x, whatever their strides and formats"""
        out.copy_(x)

    def fill(self, x: Tensor, value: int) -> None:
        """[rows, width], evenly spaced."""
        x.fill_(value)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> None:
        """x += scale * y. The rows of each are evenly spaced."""
        x.add_(y, alpha=scale)

    def scale(self, x: Tensor, factor: float | Tensor) -> None:
        """x *= factor"""
        x.mul_(factor)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        """x *= sigmoid(gate), whose rows are evenly spaced, and may be one value each"""
        x.mul_(sigmoid(precise(gate, x)))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap)"""
        x.div_(cap).tanh_().mul_(cap)

    def scale_by_position(self, x: Tensor, positions: Tensor, period: int, gain: float) -> None:
        """x [tokens, heads, size] *= 1 + gain * ln(1 + whole periods so far)"""
        periods = precise((positions + 1) // period, x)
        x.mul_(periods.log1p_().mul_(gain).add_(1)[:, None, None])

    def block_max(self, x: Tensor, out: Tensor) -> None:
        """The highest in each `LOGIT_BLOCK` of a row, or NaN where one of them is not finite."""
        marked = F.pad(x + 0 * x, (0, -x.shape[1] % LOGIT_BLOCK), value=-torch.inf)
        out.copy_(marked.view(*out.shape, LOGIT_BLOCK).amax(2))

    def topk(self, x: Tensor, peaks: Tensor, ids: Tensor, out: Tensor) -> None:
        """The ascending `ids` of each row's highest, and their values, which are NaN if any peak is.

        Ties go to the earlier.
        """
        count = ids.shape[1]
        for row, own in enumerate(x):
            stretches = peaks[row].sort(descending=True, stable=True).indices[:count].sort().values
            columns = (stretches[:, None] * LOGIT_BLOCK + torch.arange(LOGIT_BLOCK)).flatten()
            columns = columns[columns < len(own)]
            ids[row] = columns[own[columns].sort(descending=True, stable=True).indices[:count]].sort().values
            out[row] = own[ids[row]] + (0 * peaks[row]).sum()

    def activate(self, activation: Activation, gate: Tensor | None, up: Tensor, out: Tensor) -> None:
        out.copy_(apply_activation(activation, gate, up))

    def rms_norm(
        self,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        out: Tensor,
        before: Tensor | None = None,
        after: Tensor | None = None,
    ) -> None:
        """Normalise the last axis, times SiLU(`before`) before that and SiLU(`after`) after.

        `weight` is a model's own, and covers one row or several.
        The rows of `x` and of `out` may each be evenly spaced.
        """
        x = precise(x, out) if before is None else x * silu(precise(before, out))
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
        if weight is not None:
            x = (x.reshape(-1, len(weight)) * weight).view(x.shape)
        out.copy_(x if after is None else x * silu(precise(after, out)))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor) -> None:
        """Of x [tokens, size]. The rows of `out` are evenly spaced."""
        centred = precise(x, out) - precise(x, out).mean(-1, keepdim=True)
        out.copy_(centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + epsilon) * weight + bias)

    def rope(self, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, adjacent: bool) -> None:
        """RoPE in place on x [tokens, heads, size]: pairs are (2i, 2i + 1) or (i, i + pairs)."""
        pairs = len(frequencies)
        # The angle is a float32 product in llama.cpp and transformers too.
        angles = precise(positions[:, None, None] * frequencies, x)
        cos, sin = angles.cos() * gain, angles.sin() * gain
        turned = x[..., : 2 * pairs]
        a, b = (turned[..., 0::2], turned[..., 1::2]) if adjacent else turned.chunk(2, -1)
        a[:], b[:] = a * cos - b * sin, a * sin + b * cos


def precise(x: Tensor, out: Tensor) -> Tensor:
    return x.double() if out.dtype == torch.float64 else x.float()


def apply_activation(activation: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    if gate is None:
        return up.relu().square()
    if activation == "limited_swiglu":
        gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    if activation == "clamped_swiglu":
        gate = gate.clamp(max=7)
        return silu(gate, 1.702 * gate) * (up.clamp(-7, 7) + 1)
    if activation == "geglu":
        return silu(gate, GELU_SLOPE * (gate + 0.044715 * gate * gate * gate)) * up
    return silu(gate) * up


# PyTorch's own versions of these take a tensor's last few values through another routine than the rest, so
# a token's bits would depend on how many tokens are beside it.


def sigmoid(x: Tensor) -> Tensor:
    return x.neg().exp_().add_(1).reciprocal_()


def silu(x: Tensor, logit: Tensor | None = None) -> Tensor:
    return sigmoid(x if logit is None else logit).mul_(x)


def softplus(x: Tensor) -> Tensor:
    return x.abs().neg_().exp_().log1p_().add_(x.relu())
