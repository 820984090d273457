"""The queue through which a device has the CPU copy pageable experts to pinned memory, without Python."""

from typing import NamedTuple

from torch import Tensor

# Indices into the header. `TASKS_LEFT`, which the threads count down, has a cache line to itself.
TASKS_LEFT, LAYER, EXPERTS, TIMED_OUT, HEADER_WORDS = 0, 8, 9, 10, 16
STAGED, GAVE_UP = 0, 1  # indices into `progress`
SLICES = 8  # tasks for each tensor of an expert, so that all threads work on the first to be fetched


class StagingQueue(NamedTuple):
    """Holds one request to stage experts.

    The device writes the whole request before `TASKS_LEFT`, and the CPU copies a whole expert before marking
    it `ready`. The device fetches one request's experts before making the next, and makes none after a
    timeout.
    """

    # In host memory, pinned if the device is a GPU.
    header: Tensor  # int64 [HEADER_WORDS]
    experts: Tensor  # int64 [experts]: those of the request, in the order in which they are fetched
    ready: Tensor  # int64 [experts]
    # On the device.
    progress: Tensor  # int64 [2]: how many of the experts are `STAGED`, and whether the device `GAVE_UP`
    buffer: int  # the device address of the staging buffer; each expert is laid out as in the cache
    timeout: float  # seconds that a kernel waits for an expert
