"""Problems for a residual of several streams."""

import torch

from headrace.bench.kernel_checks.rig import Result, Rig


def read_streams(rig: Rig) -> Result:
    (x, gates), out = rig.normal(rig.dtype, 2, 5, 3, 608), rig.poisoned(rig.dtype, 5, 608)
    rig.kernels.hc_read(x, gates, out)
    return out, rig.dtype


def write_streams(rig: Rig) -> Result:
    """The gates lie beside the streams, and must stay as they are."""
    x = rig.normal(torch.float32, 5, 3, 624)
    rig.kernels.hc_write(x[..., :608], rig.normal(torch.float32, 5, 608), x[:, 0, 608:611])
    return x, torch.float32


def gate_by_match(rig: Rig) -> Result:
    (queries, keys), out = rig.normal(rig.dtype, 2, 5, 3, 608), rig.poisoned(torch.float32, 5, 3, 608)
    rig.kernels.similarity_gate(queries, keys, rig.normal(torch.float32, 5, 608), out)
    return out, torch.float32


def weigh_streams(rig: Rig, streams: int, width: int) -> Result:
    (scales, biases), out = (
        rig.normal(torch.float32, 2, width),
        rig.poisoned(torch.float32, 5, 3 + width)[:, 3:],
    )
    rig.kernels.hc_weights(rig.normal(torch.float32, 5, width), scales, biases, streams, 1e-3, 3, out)
    return out, torch.float32


def mix_streams(rig: Rig, dealt: bool) -> Result:
    """The weights lie beside the streams, and must stay as they are."""
    x, out = rig.normal(torch.float32, 5, 3 * 608 + 16), rig.poisoned(torch.float32, 5, 608)
    rig.kernels.hc_mix(x[:, :-16].unflatten(1, (3, -1)), x[:, -16:-13], x[:, -9:] if dealt else None, out)
    return torch.cat([x, out], 1), torch.float32
