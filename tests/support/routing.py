"""Moves routers and indexers away from ties, at which rounding could rightly make another choice.

Searching for a clear prompt instead takes a pass for every few tokens when layers remember as well as
recurrent ones do. This takes one pass.
"""

import inspect
from contextlib import contextmanager
from unittest.mock import patch

import torch

from support.tiny import ROUTING_MARGIN

STEP = 0.05
MOST_STEPS = 2000


@contextmanager
def clearing_ties(model, positions):
    """A pass in this context changes each router until it is sure of the last `positions` tokens."""
    config = model.config
    used = getattr(config, "top_k_experts", None) or getattr(config, "num_experts_per_tok", None)

    def clear(router, inputs):
        hidden = inputs[0].flatten(0, -2)[-positions:].detach()
        weight = router.weight.detach().clone().requires_grad_()
        for _ in range(MOST_STEPS):
            with torch.enable_grad():
                rounded = weight + (weight.bfloat16() - weight).detach()
                logits = torch.nn.functional.linear(hidden, rounded, getattr(router, "bias", None))
                doubt = _doubt(router, logits.double(), used)
            if doubt == 0:
                router.weight.data = rounded.detach()
                return
            (slope,) = torch.autograd.grad(doubt, weight)
            weight.data -= STEP * slope / slope.norm()
        raise AssertionError(f"a router of {config.model_type} stays near a tie")

    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    hooks = [getattr(router, "proj", router).register_forward_pre_hook(clear) for router in routers]
    indexers = [module for module in model.modules() if type(module).__name__.endswith("Indexer")]
    hooks += [indexer.register_forward_pre_hook(_clear_indexer, with_kwargs=True) for indexer in indexers]
    yield
    for hook in hooks:
        hook.remove()


def _clear_indexer(indexer, arguments, keywords):
    """By moving its queries. All families' indexers end in one function, which is shown their scores."""
    code, weight = inspect.getmodule(indexer), indexer.index_qk_proj.weight
    unrounded, random = weight.detach().clone(), torch.Generator().manual_seed(0)
    for _ in range(MOST_STEPS):
        with (
            torch.enable_grad(),
            patch.object(code, "select_topk_indices", wraps=code.select_topk_indices) as spy,
        ):
            indexer.forward(*arguments, **keywords)
            scores, places = spy.call_args.args
            scores = scores[scores.isfinite().sum(-1) > places]
            _, doubt = _contest(
                torch.stack([scores - ROUTING_MARGIN / 2, scores + ROUTING_MARGIN / 2]), places
            )
        if doubt == 0:
            return
        (slope,) = torch.autograd.grad(doubt, weight)
        if not slope.any():  # scores that tie at zero have none
            slope = torch.randn(slope.shape, generator=random)
        unrounded -= STEP * slope / slope.norm()
        weight.data = unrounded.bfloat16().float()
    raise AssertionError(f"a {type(indexer).__name__} stays near a tie")


def _doubt(router, logits, used):
    """Zero if the choice stands while each logit moves by half the margin, in any direction."""
    bounds = torch.stack([logits - ROUTING_MARGIN / 2, logits + ROUTING_MARGIN / 2])
    if not hasattr(router, "e_score_correction_bias"):
        return _contest(bounds, used)[1]
    groups = (bounds.sigmoid() + router.e_score_correction_bias).unflatten(-1, (router.num_group, -1))
    kept, about_groups = _contest(groups.topk(2).values.sum(-1), router.topk_group)
    _, about_experts = _contest(groups.masked_fill(~kept[..., None], -torch.inf).flatten(-2), used)
    return about_groups + about_experts


def _contest(bounds, places):
    """The winners, and by how much the losers' best scores pass the winners' worst."""
    worst, best = bounds
    wins = torch.zeros_like(worst, dtype=torch.bool).scatter(-1, (worst + best).topk(places).indices, True)
    overlap = best.masked_fill(wins, -torch.inf).amax(-1) - worst.masked_fill(~wins, torch.inf).amin(-1)
    return wins, overlap.relu().sum()
