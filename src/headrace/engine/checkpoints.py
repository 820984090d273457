"""Chooses the positions at which a conversation has state checkpoints.

A recurrent state can be rewound by at most `slack` tokens, so a changed prompt is prefilled from one.
"""

import math
from collections.abc import Collection

from headrace.engine.request import Request

TAIL_TOKENS = 16  # more than a template's generation prompt, which the next turn may rewrite
MIN_POSITION = 64  # up to here, prefilling again is about as quick as copying a state
MIN_INTERVAL = 4096
NUM_INTERVALS = 8  # a conversation keeps about one checkpoint in each


def stable_length(request: Request) -> int:
    """How many tokens of this prompt the conversation's next prompt is expected to share."""
    total = len(request.prompt)
    return min([total - min(TAIL_TOKENS, total // 4), *request.boundaries[-1:]])


def to_create(request: Request, start: int, branch: int, slack: float) -> list[int]:
    """Checkpoints for a prefill from `start`, most useful first. At `branch` it diverged from the cache."""
    if not request.cache_prompt or slack == math.inf:
        return []
    total = len(request.prompt)
    # A pass writes a state at its end in any case, and is quickest with no checkpoint inside it.
    near_end = total if slack >= TAIL_TOKENS else max([start, total - TAIL_TOKENS, *request.boundaries[-1:]])
    interval = max(MIN_INTERVAL, total // NUM_INTERVALS)
    steps = sorted(range(1, round((total - start) / interval)), key=lambda step: -(step & -step))
    regular = [start + step * interval for step in steps]  # coarse to fine
    chosen: list[int] = []
    for at in (near_end, *reversed(request.boundaries), branch, *regular):
        if at >= start and at > MIN_POSITION and not any(0 <= other - at <= slack for other in chosen):
            chosen.append(at)
    return chosen


def to_keep(request: Request, existing: Collection[int], slack: float) -> set[int]:
    """The checkpoints of earlier turns that are still worth their memory."""
    ordered, kept = sorted(existing), [0]
    for position in ordered:
        if position - kept[-1] > len(request.prompt) // NUM_INTERVALS:
            kept.append(position)
    for boundary in request.boundaries:  # its own, and the one that an edit of the message before it needs
        kept += [position for position in ordered if position <= boundary + slack][-2:]
    return set(kept)
