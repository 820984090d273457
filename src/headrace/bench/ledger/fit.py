"""Splits a run's first-token times into transfer, a cost for each token, and attention."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from headrace.bench.ledger.row import Row, Schedule
from headrace.errors import HeadraceError

Array = NDArray[np.float64]

NOISE = 0.01  # the least relative error that a timing is taken to have
AGREEMENT = 1.25  # a term is decided if all the fits that explain the points agree on it within this ratio
POOR = 0.1  # a worst relative error
MAX_POINTS = 200


@dataclass(frozen=True)
class Fit:
    """A term that the points cannot decide is None."""

    schedule: Schedule
    points: int
    link_bytes_per_s: float | None
    transfer_s: float | None  # of the shortest prompt
    token_s: float | None
    attention_s: float | None  # for each token squared
    worst_error: float  # relative
    notes: list[str]


def fit(rows: Sequence[Row], schedule: Schedule | None = None, chunk: int | None = None) -> Fit:
    """Of one run's warm rows, shortest first. `schedule` and `chunk` override what the rows say.

    chunked:      time = transfer + token_s x tokens + attention_s x tokens²
    layer-major:  time = max(transfer, token_s x tokens + attention_s x tokens²)
    """
    if len(rows) > MAX_POINTS:
        raise HeadraceError(f"a run has {len(rows)} rows, and the most that can be fitted is {MAX_POINTS}")
    schedule = schedule or rows[0].schedule or "chunked"
    moved, in_bytes, note = _moved(rows, schedule, chunk)
    tokens, seconds = np.array([(row.prompt_tokens, row.seconds) for row in rows]).T
    shares = np.stack([moved, tokens, tokens**2], axis=1) / seconds[:, None]  # [points, terms]

    costs = np.array(list(_candidates(shares, overlaps=schedule == "layer-major")))  # [fits, terms]
    transfer, compute = costs[:, :1] * shares[:, 0], costs[:, 1:] @ shares[:, 1:].T  # [fits, points]
    errors = (np.maximum(transfer, compute) if schedule == "layer-major" else transfer + compute) - 1
    squares = np.sum(errors**2, axis=1)
    best = int(np.argmin(squares))
    variance = max(NOISE**2, squares[best] / max(1, len(rows) - 3))
    plausible = costs[squares <= squares[best] + 4 * variance]  # within two standard errors
    link, token, attention = (
        float(cost) if cost > 0 and rivals.max() <= AGREEMENT * rivals.min() else None
        for cost, rivals in zip(costs[best], plausible.T, strict=True)
    )
    # Any slow run of the shortest prompt can be put down to the link, and fits it exactly.
    lone = schedule == "layer-major" and len(set(tokens[transfer[best] > compute[best]])) == 1
    link, worst = None if lone else link, float(np.abs(errors[best]).max())
    caveats = {
        note: bool(note),
        "only one length seems to wait for the link": lone,
        "no lengths to spare, so the error proves nothing": len(set(tokens)) <= len(costs[best]),
        "the schedule does not explain these times": worst > POOR,
    }
    return Fit(
        schedule,
        len(rows),
        link_bytes_per_s=1 / link if link and in_bytes else None,
        transfer_s=link * float(moved[0]) if link else None,
        token_s=token,
        attention_s=attention,
        worst_error=worst,
        notes=[text for text, applies in caveats.items() if applies],
    )


def _moved(rows: Sequence[Row], schedule: Schedule, chunk: int | None) -> tuple[Array, bool, str]:
    """What crossed the link for each row: bytes where they are known, and otherwise passes."""
    if all(row.bytes_moved is not None for row in rows):
        moved = np.array([row.bytes_moved for row in rows])
        return moved, True, "" if moved.any() else "nothing was moved"
    if not any(row.offload for row in rows):
        return np.zeros(len(rows)), True, "nothing was moved"
    chunks = [chunk or row.chunk_tokens for row in rows]
    if schedule == "chunked" and None in chunks:
        return np.ones(len(rows)), False, "no chunk size, so each prompt is taken as one"
    passes = np.array([math.ceil(r.prompt_tokens / c) if c else 1 for r, c in zip(rows, chunks, strict=True)])
    if all(row.expert_bytes for row in rows):
        return passes * np.array([row.expert_bytes for row in rows]), True, ""
    return passes.astype(float), False, "no expert bytes, so no link rate"


def _candidates(shares: Array, overlaps: bool) -> Iterator[Array]:
    """The least-squares costs of every choice of terms, and of which points wait for the link.

    The best of these is the best fit with no negative cost. The others show what else explains the points.
    """
    designs = [shares]
    if overlaps:
        rank = np.argsort(np.argsort(-shares[:, 0] / shares[:, 1], kind="stable"))  # most moved a token first
        waits = (rank[:, None] < count for count in range(len(shares) + 1))
        designs = [shares * np.where(waiting, [1, 0, 0], [0, 1, 1]) for waiting in waits]
    for design, chosen in product(designs, product((False, True), repeat=3)):
        scales = np.linalg.norm(design, axis=0)
        used = np.array(chosen) & (scales > 0)
        solution, _, independent, _ = np.linalg.lstsq(design[:, used] / scales[used], np.ones(len(design)))
        if independent == used.sum() and all(solution >= 0):
            costs = np.zeros(3)
            costs[used] = solution / scales[used]
            yield costs
