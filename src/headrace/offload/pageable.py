"""Sending experts that are in RAM but not pinned, which the driver would do at an eighth of the link's rate.

Native threads fill a few large pinned buffers in turn. Threads of Python's, with a buffer each, spend most
of their time waiting for its lock.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from headrace.kernels.cpu.staging import copy_all
from headrace.kernels.cpu.team import Team
from headrace.offload.reads import Upload
from headrace.offload.staging import Fence

BUFFERS = 4


class PageableSender:
    def __init__(self, memory: np.ndarray, threads: int) -> None:
        self._buffers: deque[tuple[np.ndarray, Fence]] = deque((b, None) for b in np.split(memory, BUFFERS))
        self._buffer_bytes, self._team = len(memory) // BUFFERS, Team(threads)
        self._copy_all = copy_all().call

    def send(
        self, uploads: Iterable[Upload], upload: Callable[[Upload], None], fence: Callable[[], Fence]
    ) -> None:
        """Calls `upload` with the same bytes in pinned memory, and `fence` after each buffer's."""
        with self._team.at_work():
            for parts in _packed(uploads, self._buffer_bytes):
                buffer, emptied = self._buffers[0]
                if emptied:
                    emptied()
                copies = np.array(parts, np.int64)
                copies[:, 2] = places = buffer.ctypes.data + copies[:, 1].cumsum() - copies[:, 1]
                self._copy_all(self._team.address, copies.ctypes.data, len(copies))
                for part, place in zip(parts, places.tolist(), strict=True):
                    upload(part._replace(source=place))
                self._buffers[0] = buffer, fence()
                self._buffers.rotate(-1)

    def close(self) -> None:
        self._team.close()


def _packed(uploads: Iterable[Upload], size: int) -> Iterator[list[Upload]]:
    """The same bytes, in lists of `size` bytes but for the last."""
    parts, room = list[Upload](), size
    for source, nbytes, target in uploads:
        while nbytes:
            parts.append(Upload(source, taken := min(nbytes, room), target))
            source, nbytes, target, room = source + taken, nbytes - taken, target + taken, room - taken
            if not room:
                yield parts
                parts, room = [], size
    if parts:
        yield parts
