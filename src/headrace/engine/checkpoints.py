"""Where a conversation gets snapshots, and which it keeps.

A carry cannot be rewound beyond its `slack`, so a prompt that changes is read again from a snapshot.
"""

import math
from collections.abc import Collection

from headrace.engine.request import Request

TAIL_TOKENS = (
    16  # tokens; what a template adds to invite a reply is shorter, and may be gone by the next turn
)
EARLIEST = 64  # up to here, reading again is about as quick as copying a carry
SHORTEST_INTERVAL = 4096
PARTS = 8  # a conversation keeps about one snapshot for each


def stable_length(request: Request) -> int:
    """How much of this prompt the conversation's next one will have."""
    total = len(request.prompt)
    return min([total - min(TAIL_TOKENS, total // 4), *request.boundaries[-1:]])


def to_create(request: Request, start: int, branch: int, slack: float) -> list[int]:
    """For a prompt read from `start`, the most useful first. At `branch` it left another conversation."""
    if not request.cache_prompt or slack == math.inf:
        return []
    total = len(request.prompt)
    # A pass ends with a carry in any case, and is quickest with no snapshot inside it.
    near_end = total if slack >= TAIL_TOKENS else max([start, total - TAIL_TOKENS, *request.boundaries[-1:]])
    interval = max(SHORTEST_INTERVAL, total // PARTS)
    steps = range(1, round((total - start) / interval))
    regular = [start + step * interval for step in sorted(steps, key=lambda step: -(step & -step))]
    places: list[int] = []
    for place in (near_end, *reversed(request.boundaries), branch, *regular):  # the coarsest steps lead
        if place >= start and place > EARLIEST and not any(0 <= other - place <= slack for other in places):
            places.append(place)
    return places


def to_keep(request: Request, held: Collection[int], slack: float) -> set[int]:
    """Of the snapshots that earlier turns left, those still worth their memory."""
    ordered, kept = sorted(held), [0]
    for place in ordered:
        if place - kept[-1] > len(request.prompt) // PARTS:
            kept.append(place)
    for boundary in request.boundaries:  # its own, and the one that an edit of the message before it needs
        kept += [place for place in ordered if place <= boundary + slack][-2:]
    return set(kept)
