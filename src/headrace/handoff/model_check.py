"""Whether two servers run the same model. A slot file does not say, so their states for one text must."""

from collections.abc import Iterable

import numpy as np

from headrace.handoff.rows import gather, values_of
from headrace.handoff.sections import saved
from headrace.kv_cache.host_state import HostState
from headrace.layers.weights import SlotRecord

TEXT = (
    "A mill needs a steady head of water. The weir holds the river back, the sluice lets 40 litres a second "
    "into the race, and the wheel turns the stones until evening. When the river rises in March, the miller "
    "opens the spillway, greases the bearings and writes the day's count in a book: 12 sacks of wheat, 7 of "
    "rye, none of barley.\n\ndef power(flow, head, efficiency=0.8):\n    return 9.81 * flow * head * "
    "efficiency  # kilowatts\n\nWhy does a turbine beat a wheel? It runs under water, so it can use the "
    "whole fall, and it spins fast enough to drive a generator with no gears at all, which saves much work"
)
MOST_TOKENS = 200
PROBED_TOKENS = 64  # at the start of a slot file, that are computed again to check it
FEWEST_COMPARED = 8  # rows; the median of fewer may be a token that rounding sent to another expert

# Relative errors. llama.cpp rounds activations to 8 bits, and each layer adds to what those before it did.
# Unrelated states are 1.41 apart.
ERROR_OF_A_LAYER = 0.03
MOST_ERROR = 0.5
PROBE_MARGIN = 3  # a file may begin with any text, and some tokens are rounded far worse than those of TEXT


def difference(records: Iterable[SlotRecord], ours: HostState, theirs: HostState) -> str | None:
    """The first that rounding does not explain, in words. Both states are of the same tokens."""
    tokens = len(ours.tokens)
    for record in records:
        positions = saved(record, tokens, tokens)
        if record.chunked and record.window:
            positions = positions[-(tokens % record.window or 1) :]
        if positions and (found := _difference(record, ours, theirs, positions)):
            return found
    return None


def difference_at_start(records: Iterable[SlotRecord], ours: HostState, theirs: HostState) -> str | None:
    """As `difference`, where `ours` has only the first tokens. Windows and recurrent state lack those."""
    for record in records:
        if record.state.per != "token" or record.window:
            continue
        positions = saved(record, len(ours.tokens))
        if len(positions) >= FEWEST_COMPARED and (
            found := _difference(record, ours, theirs, positions, PROBE_MARGIN)
        ):
            return found
    return None


def _difference(
    record: SlotRecord, ours: HostState, theirs: HostState, positions: range, margin: int = 1
) -> str | None:
    mine, other = (_values(record, state, positions) for state in (ours, theirs))
    # The median passes over a token that rounding sent to another expert.
    errors = np.linalg.norm(mine - other, axis=1) / (np.linalg.norm(mine, axis=1) + 1e-20)
    error, limit = np.median(errors), min(MOST_ERROR, margin * ERROR_OF_A_LAYER * (1 + (record.layer or 0)))
    if error <= limit:
        return None
    return (
        f"the {record.role} of layer {record.layer} differ by {error:.0%}, and rounding explains {limit:.0%}"
    )


def _values(record: SlotRecord, state: HostState, positions: range) -> np.ndarray:
    return values_of(gather(record, state.arrays, positions)).numpy()
