"""Problems for a residual of several streams."""

import torch

from headrace.measure.checks.rig import Result, Rig


def read_streams(rig: Rig) -> Result:
    (x, gates), out = rig.normal(rig.narrow, 2, 5, 3, 608), rig.poisoned(rig.narrow, 5, 608)
    rig.kernels.read_streams(x, gates, out)
    return out, rig.narrow


def write_streams(rig: Rig) -> Result:
    """The gates lie beside the streams, and must stay as they are."""
    x = rig.normal(torch.float32, 5, 3, 624)
    rig.kernels.write_streams(x[..., :608], rig.normal(torch.float32, 5, 608), x[:, 0, 608:611])
    return x, torch.float32


def gate_by_match(rig: Rig) -> Result:
    (queries, keys), out = rig.normal(rig.narrow, 2, 5, 3, 608), rig.poisoned(torch.float32, 5, 3, 608)
    rig.kernels.gate_by_match(queries, keys, rig.normal(torch.float32, 5, 608), out)
    return out, torch.float32
