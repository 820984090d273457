"""Compares logits, within what rounding can explain.

Independent roundings add in quadrature, and a tiny model's layers enlarge them by less than `GAIN`.
"""

from itertools import accumulate

import torch

import headrace

GAIN = 3
LAYERS = 3  # in the deepest tiny model
FLOAT16, BFLOAT16 = 2.0**-11, 2.0**-8  # the most that one rounding changes a value, relatively

# A layer's roundings. A CPU rounds only keys and values. A GPU rounds both operands of every GEMM too,
# the feed-forward network's hidden values, last matrix and output to bfloat16, and the rest to float16.
ROUNDINGS = {"cpu": [FLOAT16] * 2, "cuda": [FLOAT16] * 16 + [BFLOAT16] * 3}


def tolerance(device):
    return GAIN * (LAYERS * sum(step**2 for step in ROUNDINGS[device])) ** 0.5


def error(ours, right):
    """Returns the relative error at the worst position."""
    ours, right = torch.as_tensor(ours), torch.as_tensor(right)
    assert ours.shape == right.shape
    return ((ours - right).norm(dim=-1) / right.norm(dim=-1)).max().item()


def logits_of(model, device, ids, products="fp16", **options):
    with headrace.load(model, device=device, context=256, products=products, **options) as engine:
        return engine.logits(ids)


def error_in_chunks(engine, ids, sizes, right):
    """Prefills in chunks of `sizes`, and returns the error of the logits after each chunk."""
    ends = list(accumulate(sizes))
    with engine.session() as session:
        last = [session.prefill(ids[end - size : end]) for size, end in zip(sizes, ends, strict=True)]
    return error(torch.stack(last), right[[end - 1 for end in ends]])
