"""How a device asks the CPU lane for some of a layer's experts, with no help from Python."""

from typing import NamedTuple

from torch import Tensor

# Words of the header. The device writes one cache line, and the lane the other.
REQUEST_ID, LAYER, TOKENS, REPLY_ID, EXPERTS_COMPUTED, HEADER_WORDS = 0, 1, 2, 8, 9, 16
# Words of the device's own notes.
(
    SENT,
    ASSIGNED,
    ARRIVED,
    TIMED_OUT,
    WAIT_NS,
    FIRST_TOKEN_COST,
    EXTRA_TOKEN_COST,
    STAGING_COST,
    SAVED_NS,
    CREDIT,
) = range(10)
COUNTER_WORDS = 10

TRANSFER_COST = 1024  # the price of bringing one expert over the link
STRIDE = 97  # experts by which each turn of a layer moves the start of the order that breaks ties
# At least once in so many turns an absent expert is left to the link, or the cache would go stale.
REFRESH_PERIOD, STAGED_REFRESH_PERIOD = (
    8,
    2,
)  # rather than stage an expert, the lane might otherwise take every one
MAX_CREDIT = 24_000_000  # nanoseconds: a few of the system's time slices


class TaskQueue(NamedTuple):
    """A letter is all written before its number is `REQUEST_ID`, and its answers before that is `REPLY_ID`.

    The notes are: the letters `SENT`; the experts `ASSIGNED` in this layer; the programs that have `ARRIVED` at
    the end of their part of the letter; whether a reply was `TIMED_OUT`, after which nothing more is sent; the
    nanoseconds `WAIT_NS` for replies; the prices of an expert's first and further tokens, and of staging it;
    the nanoseconds of `SAVED_NS` for each expert that does not cross the link; and the lane's `CREDIT`:
    what it has lately saved less what it was waited for. With none left, it is given nothing.
    """

    # On the host, and pinned if the device is a card.
    header: Tensor  # int64 [HEADER_WORDS]
    experts: Tensor  # int64 [pairs]: of each (token, choice), or NOBODY if the device keeps it
    inputs: Tensor  # float32 [tokens * width]
    outputs: Tensor  # float32 [pairs * width]
    # On the device.
    counters: Tensor  # int64 [NOTE_WORDS]
    expert_on_cpu: Tensor  # int32 [experts]: whether it is the lane's
    pair_on_cpu: Tensor  # int32 [pairs]: the same
