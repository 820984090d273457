"""Per-token kernels: elementwise operations, norms, RoPE and top-k logits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.kernels.operands import LOGIT_BLOCK, Activation, formula_and_limits

GELU_SLOPE = (8 / math.pi) ** 0.5


class ElementwiseKernels:
    def copy(self, x: Tensor, out: Tensor) -> None:
        """out = x, for any strides and dtypes."""
        out.copy_(x)

    def fill(self, x: Tensor, value: int) -> None:
        """Fills x [rows, width], which may have strided rows."""
        x.fill_(value)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> None:
        """x += scale * y. Both may have strided rows."""
        x.add_(y, alpha=scale)

    def scale(self, x: Tensor, factor: float | Tensor) -> None:
        """x *= factor"""
        x.mul_(factor)

    def multiply(self, x: Tensor, y: Tensor, out: Tensor) -> None:
        """out = x * y, elementwise. `out` may be either."""
        out.copy_(precise(x, out) * y)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        """x *= sigmoid(gate). `gate` may have strided rows, or one value for each row."""
        x.mul_(sigmoid(precise(gate, x)))

    def softplus_gate(self, x: Tensor, gate: Tensor) -> None:
        """x *= softplus(gate), with the shapes of `sigmoid_gate`."""
        x.mul_(softplus(precise(gate, x)))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap)"""
        x.div_(cap).tanh_().mul_(cap)

    def clamp(self, x: Tensor, low: float, high: float) -> None:
        x.clamp_(low, high)

    def gelu(self, x: Tensor, *, exact: bool) -> None:
        """In place, by the error function or else by tanh."""
        torch.ops.aten.gelu_(x, approximate="none" if exact else "tanh")

    def scale_by_position(self, x: Tensor, positions: Tensor, period: int, gain: float, offset: int) -> None:
        """x [tokens, heads, size] *= 1 + gain * ln(1 + (position + offset) // period)"""
        periods = precise((positions + offset) // period, x)
        x.mul_(periods.log1p_().mul_(gain).add_(1)[:, None, None])

    def block_max(self, x: Tensor, out: Tensor) -> None:
        """The maximum of each `LOGIT_BLOCK` values of a row, or NaN if one of them is not finite."""
        marked = F.pad(x + 0 * x, (0, -x.shape[1] % LOGIT_BLOCK), value=-torch.inf)
        out.copy_(marked.view(*out.shape, LOGIT_BLOCK).amax(2))

    def topk(self, x: Tensor, maxima: Tensor, ids: Tensor, out: Tensor) -> None:
        """Writes the ascending `ids` of each row's largest values, and the values. Ties go to the lower id.

        `maxima` comes from `block_max`. If any of a row's is NaN, so are all of its values.
        """
        count = ids.shape[1]
        for row, logits in enumerate(x):
            blocks = maxima[row].sort(descending=True, stable=True).indices[:count].sort().values
            columns = (blocks[:, None] * LOGIT_BLOCK + torch.arange(LOGIT_BLOCK)).flatten()
            columns = columns[columns < len(logits)]
            best = logits[columns].sort(descending=True, stable=True).indices[:count]
            ids[row] = columns[best].sort().values
            out[row] = logits[ids[row]] + (0 * maxima[row]).sum()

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
        """RMS norm of the last axis, optionally gated by SiLU(`before`) before it and SiLU(`after`) after it.

        `weight` covers one row or several, and must be a model weight, which no kernel writes. `x` and `out`
        may have strided rows.
        """
        x = precise(x, out) if before is None else x * silu(precise(before, out))
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
        if weight is not None:
            x = (x.reshape(-1, len(weight)) * weight).view(x.shape)
        out.copy_(x if after is None else x * silu(precise(after, out)))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor) -> None:
        """Layer norm of x [tokens, size]. `out` may have strided rows."""
        centered = precise(x, out) - precise(x, out).mean(-1, keepdim=True)
        out.copy_(centered * torch.rsqrt(centered.square().mean(-1, keepdim=True) + epsilon) * weight + bias)

    def rope(self, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, adjacent: bool) -> None:
        """RoPE in place on x [tokens, heads, size]: pairs are (2i, 2i + 1) or (i, i + pairs)."""
        pairs = len(frequencies)
        # The angle is a float32 product in llama.cpp and transformers too.
        angles = precise(positions[:, None, None] * frequencies, x)
        cos, sin = angles.cos() * gain, angles.sin() * gain
        rotated = x[..., : 2 * pairs]
        a, b = (rotated[..., 0::2], rotated[..., 1::2]) if adjacent else rotated.chunk(2, -1)
        a[:], b[:] = a * cos - b * sin, a * sin + b * cos


def precise(x: Tensor, out: Tensor) -> Tensor:
    """x in the dtype of the arithmetic: float64 if `out` is, or else float32."""
    return x.double() if out.dtype == torch.float64 else x.float()


def apply_activation(activation: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    if gate is None:
        return up.relu().square()
    formula, gate_limit, up_limit = formula_and_limits(activation)
    if formula == "limited_swiglu":
        return silu(gate.clamp(max=gate_limit)) * up.clamp(-up_limit, up_limit)
    if formula == "capped_swiglu":
        return silu(gate).clamp(max=gate_limit) * up.clamp(-up_limit, up_limit)
    if formula == "situ":
        return silu(soft_cap(gate, gate_limit), gate) * soft_cap(up, up_limit)
    if formula == "clamped_swiglu":
        gate = gate.clamp(max=7)
        return silu(gate, 1.702 * gate) * (up.clamp(-7, 7) + 1)
    if formula == "geglu":
        return silu(gate, GELU_SLOPE * (gate + 0.044715 * gate * gate * gate)) * up
    return silu(gate) * up


# PyTorch's versions of these compute a tensor's last few values with a different routine from the rest, so
# they are not batch-invariant.


def sigmoid(x: Tensor) -> Tensor:
    return x.neg().exp_().add_(1).reciprocal_()


def silu(x: Tensor, logit: Tensor | None = None) -> Tensor:
    return sigmoid(x if logit is None else logit).mul_(x)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """cap * tanh(x / cap)"""
    return sigmoid(x * (2 / cap)).mul_(2 * cap).sub_(cap)


def softplus(x: Tensor) -> Tensor:
    return x.abs().neg_().exp_().log1p_().add_(x.relu())
