"""How a device asks the CPU lane for some of a layer's experts, with no help from Python."""

from typing import NamedTuple

from torch import Tensor

# Words of the header. The device writes one cache line, and the lane the other.
POSTED, LAYER, TOKENS, REPLIED, ANSWERED, HEADER_WORDS = 0, 1, 2, 8, 9, 16
# Words of the device's own notes.
SENT, TAKEN, ARRIVED, LATE, WAITED, FIRST_PRICE, NEXT_PRICE, STAGING_PRICE, SAVING, CREDIT = range(10)
NOTE_WORDS = 10

CROSSING = 1024  # the price of bringing one expert over the link
STRIDE = 97  # experts by which each turn of a layer moves the start of the order that breaks ties
# At least once in so many turns an absent expert is left to the link, or the cache would go stale.
RENEWAL, STAGED_RENEWAL = 8, 2  # rather than stage an expert, the lane might otherwise take every one
MOST_CREDIT = 24_000_000  # nanoseconds: a few of the system's time slices


class Mailbox(NamedTuple):
    """A letter is all written before its number is `POSTED`, and its answers before that is `REPLIED`.

    The notes are: the letters `SENT`; the experts `TAKEN` in this layer; the programs that have `ARRIVED` at
    the end of their part of the letter; whether a reply was `LATE`, after which nothing more is sent; the
    nanoseconds `WAITED` for replies; the prices of an expert's first and further tokens, and of staging it;
    the nanoseconds of `SAVING` for each expert that does not cross the link; and the lane's `CREDIT`:
    what it has lately saved less what it was waited for. With none left, it is given nothing.
    """

    # On the host, and pinned if the device is a card.
    header: Tensor  # int64 [HEADER_WORDS]
    experts: Tensor  # int64 [pairs]: of each (token, choice), or NOBODY if the device keeps it
    inputs: Tensor  # float32 [tokens * width]
    answers: Tensor  # float32 [pairs * width]
    # On the device.
    notes: Tensor  # int64 [NOTE_WORDS]
    taken: Tensor  # int32 [experts]: whether it is the lane's
    away: Tensor  # int32 [pairs]: the same
