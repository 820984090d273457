"""Kernels with recurrent state. Slices run in order, since one may read the state that the last wrote."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.kernels.operands import (
    L2_NORM_EPSILON,
    SSM_CHUNK,
    ChannelDecay,
    Decay,
    SequenceSlice,
    SliceTable,
)
from headrace.kernels.reference.attention import rows_of, slices_of
from headrace.kernels.reference.elementwise import precise, sigmoid, softplus


class SsmKernels:
    def causal_conv(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        l2_heads: int,
        history: Tensor,
        slices: SliceTable,
        out: Tensor,
        silu: bool = True,
    ) -> None:
        """Convolves x [tokens, heads, size] with weights [taps, heads, size], oldest tap first. Then SiLU.

        The first `l2_heads` are then L2-normalized. `history` is [states, taps - 1, heads, size].
        """
        for seq in slices_of(slices):
            inputs = torch.cat([_initial_state(history, seq), precise(x[rows_of(seq)], out)])
            history[seq.target] = inputs[seq.tokens :]
            total = torch.zeros_like(inputs[: seq.tokens])
            for tap, weight in enumerate(weights):
                total.addcmul_(inputs[tap : tap + seq.tokens], weight)
            total = total if bias is None else total + bias.view_as(weights[0])
            total = F.silu(total) if silu else total
            normed = total[:, :l2_heads]
            normed *= torch.rsqrt(normed.square().sum(-1, keepdim=True) + L2_NORM_EPSILON)
            out[rows_of(seq)] = total

    def delta_rule(
        self,
        qkv: Tensor,
        beta: Tensor,
        decay: Decay,
        grouped: bool,
        states: Tensor,
        slices: SliceTable,
        workspace: tuple[Tensor, Tensor],
        out: Tensor,
    ) -> None:
        """The gated delta rule: S decays; S += sigmoid(beta) (v - S k) k^T; out = S q / sqrt(size).

        `qkv` is [tokens, 2 * key heads + heads, size] and `states` [states, heads, size of v, size of k].
        Head h uses key head h // ratio if `grouped`, or else h % key heads. `workspace` is [tokens, heads, 2,
        SSM_CHUNK] in the dtype of `qkv`, and float32 [tokens, heads].
        """
        _, heads, size = out.shape
        key_heads, head = (qkv.shape[1] - heads) // 2, torch.arange(heads)
        key_head = head // (heads // key_heads) if grouped else head % key_heads
        betas, dt = sigmoid(precise(beta, out)).T[..., None], _dt(decay, out)
        for rows, state in _chunks(states, slices):
            q, k, v = precise(qkv[rows], out).transpose(0, 1).split([key_heads, key_heads, heads])
            q, k = q[key_head], k[key_head]
            since_start, between = _decays(dt[:, rows], decay.rate)
            # Each write changes what later keys read, so a chunk's writes solve a triangular system.
            errors = betas[:, rows] * (v - since_start * (k @ state.mT))
            triangle = betas[:, rows] * between * (k @ k.mT)
            writes = torch.linalg.solve_triangular(triangle, errors, upper=False, unitriangular=True)
            out[rows] = _write_and_read(state, writes, k, q, since_start, between) * size**-0.5

    def channel_delta_rule(
        self,
        qkv: Tensor,
        beta: Tensor,
        decay: ChannelDecay,
        states: Tensor,
        slices: SliceTable,
        workspace: tuple[Tensor, Tensor],
        out: Tensor,
    ) -> None:
        """The delta rule with a decay for each column of S, and one key head for each head.

        A kernel may overwrite `qkv` and the decay's logits. `workspace` is [tokens, heads, 2, SSM_CHUNK] and
        [tokens, heads, size], both in the dtype of `qkv`.
        """
        (_, heads, size), rate = out.shape, decay.rate[:, None]
        for rows, state in _chunks(states, slices):
            logits = precise(decay.logits[rows], out) + decay.bias.view(heads, size)
            steps = rate * softplus(logits) if decay.floor is None else decay.floor * sigmoid(logits * -rate)
            decays, betas = steps.exp(), sigmoid(precise(beta[rows], out))
            for token, row in enumerate(range(rows.start, rows.stop)):
                q, k, v = precise(qkv[row], out)[..., None].chunk(3)
                state *= decays[token, :, None]
                state.baddbmm_(betas[token, :, None, None] * (v - state @ k), k.mT)
                out[row] = (state @ q)[..., 0] * size**-0.5

    def scan(
        self, xbc: Tensor, decay: Decay, skip: Tensor, states: Tensor, slices: SliceTable, out: Tensor
    ) -> None:
        """Mamba-2's selective scan: S decays; S += dt x B^T; out = S C + skip x.

        A row of `xbc` is every head's x, then B and C for each group of consecutive heads. `states` is
        [states, heads, size of x, size of B].
        """
        _, heads, size, state_size = states.shape
        dt = _dt(decay, out)
        for rows, state in _chunks(states, slices):
            inputs = precise(xbc[rows], out)
            x = inputs[:, : heads * size].unflatten(1, (heads, size)).transpose(0, 1)
            both = inputs[:, heads * size :].unflatten(1, (2, -1, state_size)).permute(1, 2, 0, 3)
            b, c = both.repeat_interleave(heads // both.shape[1], 1)
            outputs = _write_and_read(state, dt[:, rows] * x, b, c, *_decays(dt[:, rows], decay.rate))
            out[rows] = outputs + skip[:, None] * x.transpose(0, 1)


def _initial_state(states: Tensor, seq: SequenceSlice) -> Tensor:
    return states[seq.source].clone() if seq.past else torch.zeros_like(states[seq.source])


def _chunks(states: Tensor, slices: SliceTable) -> Iterator[tuple[slice, Tensor]]:
    """Yields each chunk's rows, and the state to update in place."""
    for seq in slices_of(slices):
        states[seq.target] = _initial_state(states, seq)
        for start in range(seq.row, seq.row + seq.tokens, SSM_CHUNK):
            yield slice(start, min(start + SSM_CHUNK, seq.row + seq.tokens)), states[seq.target]


def _dt(decay: Decay, out: Tensor) -> Tensor:
    """The time steps, [heads, tokens, 1]."""
    return softplus(precise(decay.logits, out) + decay.bias).T[..., None]


def _decays(dt: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """The decay to each token from the chunk's start, and from each earlier token."""
    cumulative = (dt.double() * rate[:, None, None]).cumsum(1)  # float64, since these are subtracted
    between = (cumulative - cumulative.mT).tril().exp().tril()  # masked first, so that nothing overflows
    return cumulative.exp().to(dt.dtype), between.to(dt.dtype)


def _write_and_read(
    state: Tensor, writes: Tensor, k: Tensor, q: Tensor, since_start: Tensor, between: Tensor
) -> Tensor:
    """Updates the state with a chunk [heads, tokens, size], and returns outputs [tokens, heads, size]."""
    outputs = since_start * (q @ state.mT) + (between * (q @ k.mT)) @ writes
    state.mul_(since_start[:, -1:]).baddbmm_(writes.mT * between[:, -1:], k)
    return outputs.transpose(0, 1)
