"""Kernels that carry state from token to token. Spans go in order: one may read what the last wrote."""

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
from headrace.kernels.reference.attention import rows_of, spans_of
from headrace.kernels.reference.elementwise import precise, sigmoid, softplus


class RecurrentKernels:
    def causal_conv(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        unit_heads: int,
        history: Tensor,
        spans: SliceTable,
        out: Tensor,
    ) -> None:
        """SiLU of x [tokens, heads, size] convolved with weights [taps, heads, size], oldest tap first.

        The first `unit_heads` are then scaled to length 1. `history` is [slots, taps - 1, heads, size].
        """
        for span in spans_of(spans):
            inputs = torch.cat([_recalled(history, span), precise(x[rows_of(span)], out)])
            history[span.target] = inputs[span.tokens :]
            total = torch.zeros_like(inputs[: span.tokens])
            for tap, weight in enumerate(weights):
                total.addcmul_(inputs[tap : tap + span.tokens], weight)
            total = F.silu(total if bias is None else total + bias.view_as(weights[0]))
            units = total[:, :unit_heads]
            units *= torch.rsqrt(units.square().sum(-1, keepdim=True) + L2_NORM_EPSILON)
            out[rows_of(span)] = total

    def delta_rule(
        self,
        qkv: Tensor,
        beta: Tensor,
        decay: Decay,
        grouped: bool,
        states: Tensor,
        spans: SliceTable,
        notes: tuple[Tensor, Tensor],
        out: Tensor,
    ) -> None:
        """For each token and head: S decays; S += sigmoid(beta) (v - S k) k^T; out = S q / sqrt(size).

        `qkv` is [tokens, 2 * key heads + heads, size] and `states` [slots, heads, size of v, size of k].
        Head h uses key head h // ratio if `grouped`, or else h % key heads. `notes` is room for a kernel's
        own use: [tokens, heads, 2, CHUNK] like `qkv`, and float32 [tokens, heads].
        """
        _, heads, size = out.shape
        key_heads, head = (qkv.shape[1] - heads) // 2, torch.arange(heads)
        key_head = head // (heads // key_heads) if grouped else head % key_heads
        strengths, steps = sigmoid(precise(beta, out)).T[..., None], _steps(decay, out)
        for rows, state in _chunks(states, spans):
            q, k, v = precise(qkv[rows], out).transpose(0, 1).split([key_heads, key_heads, heads])
            q, k = q[key_head], k[key_head]
            since_start, between = _decays(steps[:, rows], decay.rate)
            # A write changes what later keys recall, so the chunk's writes solve one triangular system.
            misses = strengths[:, rows] * (v - since_start * (k @ state.mT))
            triangle = strengths[:, rows] * between * (k @ k.mT)
            writes = torch.linalg.solve_triangular(triangle, misses, upper=False, unitriangular=True)
            out[rows] = _write_and_read(state, writes, k, q, since_start, between) * size**-0.5

    def channel_delta_rule(
        self,
        qkv: Tensor,
        beta: Tensor,
        decay: ChannelDecay,
        states: Tensor,
        spans: SliceTable,
        notes: tuple[Tensor, Tensor],
        out: Tensor,
    ) -> None:
        """The delta rule with a decay for each column of S, and keys of its own for each head.

        A kernel may overwrite `qkv` and the decay's logits. `notes` is more room for its own use, like `qkv`:
        [tokens, heads, 2, CHUNK] and [tokens, heads, size].
        """
        _, heads, size = out.shape
        for rows, state in _chunks(states, spans):
            logits = (precise(decay.logits[rows], out) + decay.bias.view(heads, size)) * -decay.rate[:, None]
            kept, strengths = (decay.floor * sigmoid(logits)).exp(), sigmoid(precise(beta[rows], out))
            for token, row in enumerate(range(rows.start, rows.stop)):
                q, k, v = precise(qkv[row], out)[..., None].chunk(3)
                state *= kept[token, :, None]
                state.baddbmm_(strengths[token, :, None, None] * (v - state @ k), k.mT)
                out[row] = (state @ q)[..., 0] * size**-0.5

    def scan(
        self, xbc: Tensor, decay: Decay, skip: Tensor, states: Tensor, spans: SliceTable, out: Tensor
    ) -> None:
        """Mamba-2. For each token and head: S decays; S += step x B^T; out = S C + skip x.

        A row of `xbc` is every head's x, then B and C for each group of neighbouring heads. `states` is
        [slots, heads, size of x, size of B].
        """
        _, heads, size, state_size = states.shape
        steps = _steps(decay, out)
        for rows, state in _chunks(states, spans):
            inputs = precise(xbc[rows], out)
            x = inputs[:, : heads * size].unflatten(1, (heads, size)).transpose(0, 1)
            both = inputs[:, heads * size :].unflatten(1, (2, -1, state_size)).permute(1, 2, 0, 3)
            b, c = both.repeat_interleave(heads // both.shape[1], 1)
            answers = _write_and_read(state, steps[:, rows] * x, b, c, *_decays(steps[:, rows], decay.rate))
            out[rows] = answers + skip[:, None] * x.transpose(0, 1)


def _recalled(slots: Tensor, span: SequenceSlice) -> Tensor:
    return slots[span.source].clone() if span.past else torch.zeros_like(slots[span.source])


def _chunks(states: Tensor, spans: SliceTable) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's rows, and the state to update in place."""
    for span in spans_of(spans):
        states[span.target] = _recalled(states, span)
        for start in range(span.row, span.row + span.tokens, SSM_CHUNK):
            yield slice(start, min(start + SSM_CHUNK, span.row + span.tokens)), states[span.target]


def _steps(decay: Decay, out: Tensor) -> Tensor:
    """[heads, tokens, 1]"""
    return softplus(precise(decay.logits, out) + decay.bias).T[..., None]


def _decays(steps: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """What is left at each token of the chunk's first state, and of each token's write."""
    so_far = (steps.double() * rate[:, None, None]).cumsum(1)  # differences of long sums need the digits
    between = (so_far - so_far.mT).tril().exp().tril()  # masked first, so that nothing overflows
    return so_far.exp().to(steps.dtype), between.to(steps.dtype)


def _write_and_read(
    state: Tensor, writes: Tensor, k: Tensor, q: Tensor, since_start: Tensor, between: Tensor
) -> Tensor:
    """Answers [tokens, heads, size], from operands [heads, tokens, size]."""
    answers = since_start * (q @ state.mT) + (between * (q @ k.mT)) @ writes
    state.mul_(since_start[:, -1:]).baddbmm_(writes.mT * between[:, -1:], k)
    return answers.transpose(0, 1)
