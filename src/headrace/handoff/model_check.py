"""Checks that two servers run the same model by comparing their states, since a slot file does not say."""

from collections.abc import Sequence

import numpy as np

from headrace.formats.types import Type
from headrace.handoff.layout import SlotLayout
from headrace.handoff.rows import dequantize, gather, native_type
from headrace.handoff.sections import saved_positions
from headrace.kv_cache.host_state import HostState
from headrace.layers.weights import SlotRecord

SAMPLE_TEXT = (
    "A mill needs a steady head of water. The weir holds the river back, the sluice lets 40 litres a second "
    "into the race, and the wheel turns the stones until evening. When the river rises in March, the miller "
    "opens the spillway, greases the bearings and writes the day's count in a book: 12 sacks of wheat, 7 of "
    "rye, none of barley.\n\ndef power(flow, head, efficiency=0.8):\n    return 9.81 * flow * head * "
    "efficiency  # kilowatts\n\nWhy does a turbine beat a wheel? It runs under water, so it can use the "
    "whole fall, and it spins fast enough to drive a generator with no gears at all, which saves much work"
)
MAX_SAMPLE_TOKENS = 200
PROBED_TOKENS = 64  # at the start of a slot file, that are recomputed to check it
MIN_COMPARED_ROWS = 8  # the median of fewer may be a token that rounding sent to another expert

# Relative errors. llama.cpp rounds activations to 8 bits, and each layer adds to what those before it did.
# Unrelated states are 1.41 apart.
ERROR_PER_LAYER = 0.03
Q4_0_ERROR = 0.15  # more, if a cache has that type: each side's rounding to it is a tenth
MAX_ERROR = 0.5
PROBE_MARGIN = 3  # a file may begin with any text, and some tokens round far worse than the sample's


def find_mismatch(
    records: Sequence[SlotRecord], ours: HostState, theirs: HostState, layout: SlotLayout
) -> str | None:
    """Describes the first difference that rounding does not explain.

    Both states are of the same tokens, and `theirs` came in this `layout`.
    """
    tokens, rounding = len(ours.tokens), _rounding(records, layout)
    for record in records:
        positions = saved_positions(record, tokens, tokens)
        if record.chunked and record.window:
            positions = positions[-(tokens % record.window or 1) :]
        if positions and (found := _compare(record, ours, theirs, positions, 1, rounding)):
            return found
    return None


def find_prefix_mismatch(
    records: Sequence[SlotRecord], ours: HostState, theirs: HostState, layout: SlotLayout
) -> str | None:
    """The same, where `ours` has only the first tokens. Sliding windows and recurrent state lack those."""
    rounding = _rounding(records, layout)
    for record in records:
        positions = saved_positions(record, len(ours.tokens))
        comparable = record.state.per == "token" and not record.window and len(positions) >= MIN_COMPARED_ROWS
        if comparable and (found := _compare(record, ours, theirs, positions, PROBE_MARGIN, rounding)):
            return found
    return None


def _rounding(records: Sequence[SlotRecord], layout: SlotLayout) -> float:
    return Q4_0_ERROR * (Type.Q4_0 in (layout.keys, layout.values, *map(native_type, records)))


def _compare(
    record: SlotRecord, ours: HostState, theirs: HostState, rows: range, margin: int, rounding: float
) -> str | None:
    mine, other = (dequantize(gather(record, state.arrays, rows)).numpy() for state in (ours, theirs))
    # The median ignores a token that rounding sent to another expert.
    errors = np.linalg.norm(mine - other, axis=1) / (np.linalg.norm(mine, axis=1) + 1e-20)
    limit = min(MAX_ERROR, margin * ERROR_PER_LAYER * (1 + (record.layer or 0)) + rounding)
    if (error := np.median(errors)) <= limit:
        return None
    what = f"the {record.role} of layer {record.layer}"
    return f"{what} differ by {error:.0%}, and rounding explains {limit:.0%}"
