"""Cases for the per-token kernels, including hyper-connections."""

import numpy as np
import torch

from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.kernels.operands import GATELESS, LOGIT_BLOCK, TOP_LOGITS, Activation


def rms_norm(rig: Rig, rows: int, width: int) -> Result:
    out = rig.poisoned(rig.dtype, rows, width)
    rig.kernels.rms_norm(rig.normal(torch.float32, rows, width), rig.normal(torch.float32, width), 0.1, out)
    return out, rig.dtype


def gated_norm(rig: Rig, gate: str) -> Result:
    """Strided rows, a weight that covers three of them, and a gate before or after."""
    x, gates = rig.normal(rig.dtype, 8, 3, 160)[..., :96], {gate: rig.normal(rig.dtype, 8, 3, 96)}
    out = rig.poisoned(rig.dtype, 8, 3, 112)[..., 16:]
    rig.kernels.rms_norm(x, rig.normal(torch.float32, 3 * 96), 0.1, out, **gates)
    return out, rig.dtype


def fill(rig: Rig) -> Result:
    x = rig.normal(torch.float32, 100, 16)
    rig.kernels.fill(x[:, 3:-2], 1)
    return x, None


def layer_norm(rig: Rig) -> Result:
    (weight, bias), out = rig.normal(torch.float32, 2, 96), rig.poisoned(rig.dtype, 5, 112)[:, 16:]
    rig.kernels.layer_norm(rig.normal(torch.float32, 5, 96) + 2, weight, bias, 0.1, out)
    return out, rig.dtype


def add_gated(rig: Rig, whole_rows: bool) -> Result:
    x, y = rig.normal(torch.float32, 9, 160)[:, :130], rig.normal(rig.dtype, 9, 130)
    rig.kernels.sigmoid_gate(y, rig.normal(rig.dtype, 9, 200)[:, : 1 if whole_rows else 130])
    rig.kernels.add(x, y, 0.75)
    return x, rig.dtype


def multiply(rig: Rig) -> Result:
    (x, y), out = rig.normal(torch.float32, 2, 9, 132), rig.poisoned(rig.ffn_dtype, 9, 132)
    rig.kernels.multiply(x, y, out)
    return out, rig.ffn_dtype


def softplus_gate(rig: Rig) -> Result:
    x = rig.normal(rig.dtype, 9, 130)
    rig.kernels.softplus_gate(x, 4 * rig.normal(rig.dtype, 9, 1))
    return x, rig.dtype


def activate(rig: Rig, activation: Activation) -> Result:
    (gate, up), out = 6 * rig.normal(torch.float32, 2, 9, 130), rig.poisoned(rig.ffn_dtype, 9, 130)
    rig.kernels.activate(activation, None if activation == GATELESS else gate, up, out)
    return out, rig.ffn_dtype


def block_max(rig: Rig) -> Result:
    x, out = rig.normal(torch.float32, 3, 10 * LOGIT_BLOCK + 5) - 9, rig.poisoned(torch.float32, 3, 11)
    x[0, 0], x[1, 3 * LOGIT_BLOCK + 1], x[2, -1] = torch.nan, torch.inf, -torch.inf
    rig.kernels.block_max(x, out)
    return out.nan_to_num(9, -99, -99), torch.float32


def topk(rig: Rig, width: int) -> Result:
    """Rows that are spread out, full of ties, largest in one cluster, and not finite."""
    values = rig.random.standard_normal((4, width)) - 3
    values[1], values[3, -1] = values[1].round(), np.inf
    values[2, 5 : 2 * TOP_LOGITS] = 4 + values[0, : 2 * TOP_LOGITS - 5]
    x, maxima = rig.tensor(values, torch.float32), rig.poisoned(torch.float32, 4, -(-width // LOGIT_BLOCK))
    ids = rig.tensor(np.full((4, TOP_LOGITS), -1), torch.int32)
    out = rig.poisoned(torch.float32, 4, TOP_LOGITS)
    rig.kernels.block_max(x, maxima)
    rig.kernels.topk(x, maxima, ids, out)
    return torch.cat([ids[:3], out[:3], out[3:].isnan()]), None


def rope(rig: Rig, size: int, pairs: int, adjacent: bool) -> Result:
    x = rig.normal(rig.dtype, 5, 3, 32 + size)
    positions = rig.tensor([0, 1, 77, 4096, 131071], torch.int64)
    frequencies = rig.tensor(1e6 ** -np.linspace(0, 1, pairs), torch.float32).float()
    rig.kernels.rope(x[..., 32:], positions, frequencies, 1.25, adjacent)
    return x, rig.dtype


def scale_by_position(rig: Rig) -> Result:
    x = rig.normal(rig.dtype, 5, 9, 160)
    positions = rig.tensor([0, 8190, 8191, 8192, 131071], torch.int64)
    rig.kernels.scale_by_position(x[..., 32:], positions, 8192, 0.3, 1)
    return x, rig.dtype


def hc_read(rig: Rig) -> Result:
    (x, gates), out = rig.normal(rig.dtype, 2, 5, 3, 608), rig.poisoned(rig.dtype, 5, 608)
    rig.kernels.hc_read(x, gates, out)
    return out, rig.dtype


def hc_write(rig: Rig) -> Result:
    """The gates are stored beside the streams, and must not change."""
    x = rig.normal(torch.float32, 5, 3, 624)
    rig.kernels.hc_write(x[..., :608], rig.normal(torch.float32, 5, 608), x[:, 0, 608:611], 1.5, 0.25)
    return x, torch.float32


def depth_attention(rig: Rig, count: int) -> Result:
    """The later streams are not yet written."""
    x, out = rig.normal(torch.float32, 5, 6, 608), rig.poisoned(torch.float32, 5, 608)
    x[:, count:] = torch.nan
    rig.kernels.depth_attention(x[:, :count], rig.normal(torch.float32, 608) / 32, 0.1, out)
    return out, torch.float32


def similarity_gate(rig: Rig) -> Result:
    (queries, keys), out = rig.normal(rig.dtype, 2, 5, 3, 608), rig.poisoned(torch.float32, 5, 3, 608)
    rig.kernels.similarity_gate(queries, keys, rig.normal(torch.float32, 5, 608), out)
    return out, torch.float32


def hc_weights(rig: Rig, streams: int, width: int) -> Result:
    scales, biases = rig.normal(torch.float32, 2, width)
    out = rig.poisoned(torch.float32, 5, 3 + width)[:, 3:]
    rig.kernels.hc_weights(rig.normal(torch.float32, 5, width), scales, biases, streams, 1e-3, 3, out)
    return out, torch.float32


def hc_mix(rig: Rig, mixed: bool) -> Result:
    """The weights are stored beside the streams, and must not change."""
    x, out = rig.normal(torch.float32, 5, 3 * 608 + 16), rig.poisoned(torch.float32, 5, 608)
    rig.kernels.hc_mix(x[:, :-16].unflatten(1, (3, -1)), x[:, -16:-13], x[:, -9:] if mixed else None, out)
    return torch.cat([x, out], 1), torch.float32
