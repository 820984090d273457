"""Random weights in which every tensor of a golden model matters. All are exact in bfloat16."""

import math

import torch

_EXPERTS_STORED_TRANSPOSED = ("gpt_oss", "llama4_text")


def randomize(model, gains):
    """`gains` multiplies the tensors whose names end with its keys."""
    generator = torch.Generator().manual_seed(0)
    transposed = model.config.model_type in _EXPERTS_STORED_TRANSPOSED
    for name, tensor in sorted(model.state_dict().items()):
        if name.endswith("tid2eid"):  # which lists an expert twice for some tokens
            tensor.random_(model.config.n_routed_experts, generator=generator)
        if not tensor.is_floating_point():  # the constants of a hash
            continue
        gain = math.prod(gain for ending, gain in gains.items() if name.endswith(ending))
        tensor.copy_((gain * _values(name, tensor, transposed, generator)).bfloat16())


def _values(name, initial, transposed, generator):
    noise = torch.randn(initial.shape, generator=generator)
    if name.endswith("forget_gate.A_log"):
        return 0.3 * noise
    if name.endswith("forget_gate.dt_bias"):  # channels that remember from hundreds of tokens down to one
        return 3 * noise - 4
    if name.endswith("A_log"):  # heads that remember from hundreds of tokens down to one, in no order
        return torch.linspace(-5.5, 0.5, len(noise))[noise.argsort()]
    if name.endswith(("e_score_correction_bias", "expert_bias")):
        return 0.15 * noise
    if name.endswith("sinks"):  # large enough to compete with a whole window
        return 3 + noise
    if name.endswith("bias"):
        return 0.5 * noise
    if name.endswith(("base", "_ape")):
        return noise
    if name.endswith(("hc.scale", "hc_scale")):
        return 0.7 + 0.4 * noise.tanh()
    if name.endswith("layer_scalar"):
        return 0.7 + 0.1 * noise.tanh()
    if initial.ndim == 1:  # norms and scales start at what changes nothing, which in some families is 0
        return initial + 0.6 * noise.tanh()
    inputs = initial.shape[-2 if transposed and initial.ndim == 3 else -1]
    return 1.3 * (3 * noise).round() / 3 / inputs**0.5  # few distinct values, so that the files compress
