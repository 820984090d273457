"""llama.cpp's `infill` sampler, which ends a code completion as soon as the model is unsure."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from headrace.engine.sampler import Distribution, top_k_indices

if TYPE_CHECKING:
    from headrace.text.tokenizer import Tokenizer

MAX_CANDIDATES = 128  # each is compared with every other
_MIN_PROBABILITY = 0.2  # of a text token


def narrow_for_infill(
    candidates: Distribution, tokenizer: "Tokenizer", stops: Collection[int]
) -> Distribution:
    """`stops` are the stop tokens that may be sampled now."""
    order = top_k_indices(candidates.weights, MAX_CANDIDATES)
    order = order[candidates.weights[order] > 0]
    ids, weights = candidates.ids[order], candidates.weights[order]
    shares, is_stop = weights / weights.sum(), np.isin(ids, list(stops))
    if 3 * len(ids) * shares[is_stop].sum() > shares[~is_stop].sum():
        return Distribution(ids[is_stop], weights[is_stop])

    # A token and one that continues it are the same guess, so the likelier takes the share of both.
    pieces = [tokenizer.piece(id, special=False) for id in ids.tolist()]
    for short, prefix in enumerate(pieces):
        for long, piece in enumerate(pieces):
            if short != long and prefix and piece.startswith(prefix) and shares[short] and shares[long]:
                winner, loser = (long, short) if shares[long] > shares[short] else (short, long)
                shares[winner], shares[loser] = shares[winner] + shares[loser], 0

    confident = ~is_stop & (shares >= _MIN_PROBABILITY)
    if not confident.any():
        return Distribution.only(min(stops, key=lambda stop: stop != tokenizer.eos, default=int(ids[0])))
    kept = is_stop | (confident & (shares >= shares[confident | is_stop].sum() / (confident.sum() + 1)))
    return Distribution(ids[kept], weights[kept])
