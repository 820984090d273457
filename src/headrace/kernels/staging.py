"""How a device has the CPU copy unpinned experts into pinned memory, with no help from Python."""

from typing import NamedTuple

from torch import Tensor

# Words of the header. The threads that count down `TASKS_LEFT` have its cache line to themselves.
TASKS_LEFT, LAYER, EXPERTS, TIMED_OUT, HEADER_WORDS = 0, 8, 9, 10, 16
STAGED, GAVE_UP = 0, 1
SLICES = 8  # tasks for each tensor of an expert, so that all threads work on the first to be fetched


class StagingQueue(NamedTuple):
    """A request is all written before `TASKS_LEFT` is, and an expert all copied before it is `ready`.

    The device makes no request until it has fetched the last. After a time-out it makes none at all.
    """

    # On the host, and pinned if the device is a GPU.
    header: Tensor  # int64 [HEADER_WORDS]
    experts: Tensor  # int64 [experts]: those of the request, in the order in which they are fetched
    ready: Tensor  # int64 [experts]
    # On the device.
    progress: Tensor  # int64 [2]: the experts of the request that are `STAGED`, and whether it `GAVE_UP`
    buffer: int  # the address at which kernels find the experts, each laid out as in the cache
    timeout: float  # seconds that a kernel waits for one
