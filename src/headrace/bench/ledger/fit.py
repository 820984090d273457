"""Fits a run's first-token times to three terms: transfer, per-token compute and attention."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from headrace.bench.ledger.row import Row, Schedule
from headrace.bench.ledger.runs import grouped, named_runs, warm
from headrace.errors import HeadraceError

Array = NDArray[np.float64]

NOISE = 0.01  # the minimum relative error assumed of a timing
AGREEMENT = 1.25  # a term is decided if all the fits that explain the points agree on it within this ratio
POOR_FIT = 0.1  # the largest relative error at which the schedule explains the times
MAX_POINTS = 200


@dataclass(frozen=True)
class Fit:
    """A term that the points cannot decide is None. The field names are the keys of `ledger fit --json`."""

    schedule: Schedule
    points: int
    link_bytes_per_s: float | None
    transfer_s: float | None  # of the shortest prompt
    token_s: float | None
    attention_s: float | None  # per token squared
    worst_error: float  # relative
    notes: list[str]


def fit_runs(rows: Sequence[Row], schedule: Schedule | None, chunk: int | None) -> dict[str, Fit]:
    """Fits each run's warm rows, by the run's name."""
    datasets = grouped(warm(rows), lambda row: row.dataset)
    return {
        f"{dataset}: " * (len(datasets) > 1) + name: fit(run, schedule, chunk)
        for dataset, members in datasets.items()
        for name, run in named_runs(members).items()
    }


def fit(rows: Sequence[Row], schedule: Schedule | None = None, chunk: int | None = None) -> Fit:
    """Fits one run's warm rows, given shortest first. `schedule` and `chunk` override the rows' own.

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
    byte_cost, token, attention = (
        float(cost) if cost > 0 and alternatives.max() <= AGREEMENT * alternatives.min() else None
        for cost, alternatives in zip(costs[best], plausible.T, strict=True)
    )
    # Any slow run of the shortest prompt can be attributed to transfer, which then fits it exactly.
    single_point = schedule == "layer-major" and len(set(tokens[transfer[best] > compute[best]])) == 1
    byte_cost, worst = None if single_point else byte_cost, float(np.abs(errors[best]).max())
    caveats = {
        note: bool(note),
        "only one length seems to be transfer-bound": single_point,
        "no lengths to spare, so the error proves nothing": len(set(tokens)) <= len(costs[best]),
        "the schedule does not explain these times": worst > POOR_FIT,
    }
    return Fit(
        schedule,
        len(rows),
        link_bytes_per_s=1 / byte_cost if byte_cost and in_bytes else None,
        transfer_s=byte_cost * float(moved[0]) if byte_cost else None,
        token_s=token,
        attention_s=attention,
        worst_error=worst,
        notes=[text for text, applies in caveats.items() if applies],
    )


def _moved(rows: Sequence[Row], schedule: Schedule, chunk: int | None) -> tuple[Array, bool, str]:
    """Returns each row's transfer, whether that is in bytes (or else in forward passes), and a caveat."""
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
    return passes.astype(float), False, "no expert bytes, so no PCIe rate"


def _candidates(shares: Array, overlaps: bool) -> Iterator[Array]:
    """Yields the least-squares costs for every choice of terms, and of which points are transfer-bound.

    The best of these is the best fit with no negative cost. The others show what else explains the points.
    """
    designs = [shares]
    if overlaps:
        rank = np.argsort(np.argsort(-shares[:, 0] / shares[:, 1], kind="stable"))  # by transfer per token
        waits = (rank[:, None] < count for count in range(len(shares) + 1))
        designs = [shares * np.where(waiting, [1, 0, 0], [0, 1, 1]) for waiting in waits]
    for design, selected in product(designs, product((False, True), repeat=3)):
        scales = np.linalg.norm(design, axis=0)
        used = np.array(selected) & (scales > 0)
        solution, _, independent, _ = np.linalg.lstsq(design[:, used] / scales[used], np.ones(len(design)))
        if independent == used.sum() and all(solution >= 0):
            costs = np.zeros(3)
            costs[used] = solution / scales[used]
            yield costs
