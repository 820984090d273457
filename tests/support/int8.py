"""The CPU's rounding of activations."""

import torch

from headrace.kernels.cpu.int8 import LANE_VALUES


def rounded(x):
    """What 8 bits keep of x, in float64."""
    parts = x.float().unflatten(-1, (-1, LANE_VALUES))
    amax = parts.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return ((parts * (torch.tensor(127.0) / amax)).round().double() * amax / 127).flatten(-2)
