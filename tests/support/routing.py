"""Moves routers and indexers away from ties, at which rounding could rightly make another choice.

Searching for a prompt without ties would take a forward pass for every few tokens, when layers remember as
well as recurrent ones do. This takes one.
"""

import inspect
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F

from support.tiny import ROUTING_MARGIN

STEP = 0.05
MAX_STEPS = 2000


@contextmanager
def avoiding_ties(model, positions):
    """A forward pass in this context adjusts each router until it has no ties in the last `positions`."""
    config = model.config.get_text_config()
    top_k = getattr(config, "top_k_experts", None) or getattr(config, "num_experts_per_tok", None)

    def untie(router, projection, bias, hidden):
        hidden, offset = hidden.flatten(0, -2)[-positions:].detach(), getattr(projection, "bias", None)
        projection.weight.data = untied(
            projection.weight,
            lambda weight: _tie_loss(router, F.linear(hidden, weight, offset).double(), bias, top_k),
        )

    def hook(router):
        if hasattr(router, "proj"):  # Gemma's, which first normalizes its input
            return router.proj.register_forward_pre_hook(lambda own, x: untie(router, own, None, x[0]))
        projection = getattr(router, "gate", None) or getattr(router, "wg", router)
        return router.register_forward_pre_hook(
            lambda _, inputs: untie(router, projection, _selection_bias(router, inputs), inputs[0])
        )

    routers = [module for module in model.modules() if type(module).__name__.endswith(("Router", "V1Gate"))]
    hooks = [hook(router) for router in routers if not hasattr(router, "tid2eid")]
    indexers = [module for module in model.modules() if type(module).__name__.endswith("Indexer")]
    hooks += [indexer.register_forward_pre_hook(_untie_indexer, with_kwargs=True) for indexer in indexers]
    yield
    for hook in hooks:
        hook.remove()


def untied(weight, loss_of):
    """Returns the weight after gradient descent has brought the loss to zero. It is exact in bfloat16."""
    weight, random = weight.detach().clone().requires_grad_(), torch.Generator().manual_seed(0)
    for _ in range(MAX_STEPS):
        with torch.enable_grad():
            rounded = weight + (weight.bfloat16() - weight).detach()
            loss = loss_of(rounded)
        if loss == 0:
            return rounded.detach()
        (slope,) = torch.autograd.grad(loss, weight)
        if not slope.any():  # an indexer's scores that tie at zero have none
            slope = torch.randn(slope.shape, generator=random)
        weight.data -= STEP * slope / slope.norm()
    raise AssertionError(f"a choice stays near a tie, with a loss of {loss}")


def index_tie_loss(scores, k):
    """Zero if each row's best stand clear of the rest. Many may be close, so all of those are pushed."""
    scores = scores[(scores > -torch.inf).sum(-1) > k]
    last, next = scores.detach().topk(k + 1).values[:, -2:].T
    if (last - next).min() >= ROUTING_MARGIN:
        return 0
    distance = scores.nan_to_num(neginf=-1e9) - ((last + next) / 2)[:, None]
    return (ROUTING_MARGIN - distance.abs())[last - next < ROUTING_MARGIN].relu().sum()


def biased_tie_loss(logits, scoring, bias, top_k):
    return _top_k_overlap(scoring(_bounds(logits)) + bias, top_k)[1]


def _untie_indexer(indexer, arguments, keywords):
    """Adjusts its query projection. All families' indexers end in one function, which gets their scores."""
    code, forward = inspect.getmodule(indexer), inspect.unwrap(type(indexer).forward)  # with gradients
    name = next(name for name in ("index_qk_proj", "q_b_proj", "wq_b") if hasattr(indexer, name))
    projection = getattr(indexer, name)

    def loss(weight):
        with (
            patch.object(projection, "forward", lambda x: F.linear(x, weight)),
            patch.object(code, "select_topk_indices", wraps=code.select_topk_indices) as spy,
        ):
            forward(indexer, *arguments, **keywords)
        return index_tie_loss(*spy.call_args.args)

    projection.weight.data = untied(projection.weight, loss)


def _bounds(logits):
    return torch.stack([logits - ROUTING_MARGIN / 2, logits + ROUTING_MARGIN / 2])


def _selection_bias(router, inputs):
    """A router holds it, or is given it by its block."""
    bias = getattr(getattr(router, "moe_statics", router), "e_score_correction_bias", None)
    return next(iter(inputs[1:]), None) if bias is None else bias


def _tie_loss(router, logits, bias, top_k):
    """Zero if the choice stands while each logit moves by half the margin, in any direction."""
    bounds = _bounds(logits)
    if bias is None:
        return _top_k_overlap(bounds, top_k)[1]
    if hasattr(router, "moe_statics"):  # ERNIE adds it to a softmax
        return _top_k_overlap((bounds - logits.logsumexp(-1, keepdim=True)).exp() + bias, top_k)[1]
    if hasattr(router, "score_fn") or not hasattr(router, "num_group"):
        return biased_tie_loss(logits, getattr(router, "score_fn", torch.sigmoid), bias, top_k)
    groups = (bounds.sigmoid() + bias).unflatten(-1, (router.num_group, -1))
    kept, about_groups = _top_k_overlap(groups.topk(2).values.sum(-1), router.topk_group)
    _, about_experts = _top_k_overlap(groups.masked_fill(~kept[..., None], -torch.inf).flatten(-2), top_k)
    return about_groups + about_experts


def _top_k_overlap(bounds, k):
    """Returns the top k, and by how much the others' upper bounds pass their lower bounds."""
    worst, best = bounds
    wins = torch.zeros_like(worst, dtype=torch.bool).scatter(-1, (worst + best).topk(k).indices, True)
    overlap = best.masked_fill(wins, -torch.inf).amax(-1) - worst.masked_fill(~wins, torch.inf).amin(-1)
    return wins, overlap.relu().sum()
