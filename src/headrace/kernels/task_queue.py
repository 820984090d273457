"""The shared-memory queue through which a device hands experts to the CPU, without involving Python."""

from typing import NamedTuple

from torch import Tensor

# Indices into `TaskQueue.header`. The device writes one cache line, and the CPU the other.
REQUEST_ID, LAYER, TOKENS, REPLY_ID, EXPERTS_COMPUTED, HEADER_WORDS = 0, 1, 2, 8, 9, 16
# Indices into `TaskQueue.counters`.
SENT = 0  # requests so far
ASSIGNED = 1  # experts that the CPU computes in this layer
ARRIVED = 2  # programs that have written their part of the request
TIMED_OUT = 3  # whether a reply was late, after which no more requests are sent
WAIT_NS = 4  # total time spent waiting for replies
FIRST_TOKEN_COST, EXTRA_TOKEN_COST, STAGING_COST = 5, 6, 7  # of one expert, for the CPU
COMPUTE_COST = 8  # of one expert, for the device
SAVED_NS = 9  # time saved by each expert that is not transferred
CREDIT = 10  # time recently saved minus time waited; when it runs out, the CPU gets no experts
TRANSFER_NS = 11  # the time that `TRANSFER_COST` stands for, or 0 if the costs are not times
EXPECTED_WAIT_NS = 12  # for this layer's reply, by the costs
COUNTER_WORDS = 13

TRANSFER_COST = 1024  # of copying one expert over PCIe; the other costs are in the same units
TIE_BREAK_STRIDE = 97  # each call for a layer rotates the tie-breaking order by this many experts
# At least one missed expert is transferred every so many calls, or the expert cache would go stale.
REFRESH_PERIOD, STAGED_REFRESH_PERIOD = 8, 2  # staging is costly, so the CPU would often take every miss
MAX_CREDIT = 24_000_000  # nanoseconds: a few scheduler time slices

# Beside transfers, the CPU is slower than when it was timed. So its costs are multiplied by a slowdown, in
# fixed point, which rises by a share of itself if a reply comes later than expected, and falls if sooner.
NO_SLOWDOWN, MIN_SLOWDOWN, MAX_SLOWDOWN, SLOWDOWN_STEPS = 1024, 512, 4096, 64


class TaskQueue(NamedTuple):
    """Holds one request and its reply.

    The device writes the whole request before `REQUEST_ID`, and the CPU all the outputs before `REPLY_ID`.
    """

    # In host memory, pinned if the device is a GPU.
    header: Tensor  # int64 [HEADER_WORDS]
    experts: Tensor  # int64 [tokens * top_k]: NO_EXPERT where the device computes the pair
    inputs: Tensor  # float32 [tokens * width]
    outputs: Tensor  # float32 [tokens * top_k * width]
    # On the device.
    counters: Tensor  # int64 [COUNTER_WORDS]
    expert_on_cpu: Tensor  # int32 [experts]: a flag
    pair_on_cpu: Tensor  # int32 [tokens * top_k]: a flag
