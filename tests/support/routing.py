"""Moves routers and indexers away from ties, at which rounding could rightly make another choice.

Searching for a clear prompt instead takes a pass for every few tokens when layers remember as well as
recurrent ones do. This takes one pass.
"""

import inspect
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F

from support.tiny import ROUTING_MARGIN

STEP = 0.05
MOST_STEPS = 2000


@contextmanager
def clearing_ties(model, positions):
    """A pass in this context changes each router until it is sure of the last `positions` tokens."""
    config = model.config.get_text_config()
    used = getattr(config, "top_k_experts", None) or getattr(config, "num_experts_per_tok", None)

    def clear(router, inputs):
        hidden, bias = inputs[0].flatten(0, -2)[-positions:].detach(), getattr(router, "bias", None)
        router.weight.data = cleared(
            router.weight, lambda weight: _doubt(router, F.linear(hidden, weight, bias).double(), used)
        )

    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    routers = [router for router in routers if not hasattr(router, "tid2eid")]
    hooks = [getattr(router, "proj", router).register_forward_pre_hook(clear) for router in routers]
    indexers = [module for module in model.modules() if type(module).__name__.endswith("Indexer")]
    hooks += [indexer.register_forward_pre_hook(_clear_indexer, with_kwargs=True) for indexer in indexers]
    yield
    for hook in hooks:
        hook.remove()


def cleared(weight, doubt_of):
    """The weight, moved down the slope of the doubt until there is none. It is exact in bfloat16."""
    weight, random = weight.detach().clone().requires_grad_(), torch.Generator().manual_seed(0)
    for _ in range(MOST_STEPS):
        with torch.enable_grad():
            rounded = weight + (weight.bfloat16() - weight).detach()
            doubt = doubt_of(rounded)
        if doubt == 0:
            return rounded.detach()
        (slope,) = torch.autograd.grad(doubt, weight)
        if not slope.any():  # an indexer's scores that tie at zero have none
            slope = torch.randn(slope.shape, generator=random)
        weight.data -= STEP * slope / slope.norm()
    raise AssertionError(f"a choice stays near a tie, with a doubt of {doubt}")


def index_doubt(scores, places):
    """Zero if each row's best stand clear of the rest. Many may be close, so all of those are pushed."""
    scores = scores[scores.isfinite().sum(-1) > places]
    last, next = scores.detach().topk(places + 1).values[:, -2:].T
    if (last - next).min() >= ROUTING_MARGIN:
        return 0
    distance = scores.nan_to_num(neginf=-1e9) - ((last + next) / 2)[:, None]
    return (ROUTING_MARGIN - distance.abs())[last - next < ROUTING_MARGIN].relu().sum()


def biased_doubt(logits, scoring, bias, used):
    return _contest(scoring(_bounds(logits)) + bias, used)[1]


def _clear_indexer(indexer, arguments, keywords):
    """By moving its queries. All families' indexers end in one function, which is shown their scores."""
    code, forward = inspect.getmodule(indexer), inspect.unwrap(type(indexer).forward)  # with gradients
    name = next(name for name in ("index_qk_proj", "q_b_proj", "wq_b") if hasattr(indexer, name))
    projection = getattr(indexer, name)

    def doubt(weight):
        with (
            patch.object(projection, "forward", lambda x: F.linear(x, weight)),
            patch.object(code, "select_topk_indices", wraps=code.select_topk_indices) as spy,
        ):
            forward(indexer, *arguments, **keywords)
        return index_doubt(*spy.call_args.args)

    projection.weight.data = cleared(projection.weight, doubt)


def _bounds(logits):
    return torch.stack([logits - ROUTING_MARGIN / 2, logits + ROUTING_MARGIN / 2])


def _doubt(router, logits, used):
    """Zero if the choice stands while each logit moves by half the margin, in any direction."""
    bounds = _bounds(logits)
    if not hasattr(router, "e_score_correction_bias"):
        return _contest(bounds, used)[1]
    if hasattr(router, "score_fn"):
        return biased_doubt(logits, router.score_fn, router.e_score_correction_bias, used)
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
