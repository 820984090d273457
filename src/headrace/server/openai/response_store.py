"""Remembers recent responses in memory, for `previous_response_id` and `item_reference`."""

import threading
from collections import OrderedDict

from headrace import limits
from headrace.errors import HeadraceError

_ENTRY_BYTES = 256  # about what an id and its place in the table take


class ResponseStore:
    """JSON by id. Over `STORE_BYTES`, the least recently used is forgotten. Thread-safe."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def add(self, id: str, data: bytes) -> None:
        with self._lock:
            self._entries[id] = data
            self._size += len(data) + _ENTRY_BYTES
            while self._size > limits.STORE_BYTES:
                self._size -= len(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES

    def get(self, field: str, id: object) -> bytes:
        with self._lock:
            if not isinstance(id, str) or id not in self._entries:
                raise HeadraceError(
                    f"{field}: {id!r} was not found. Only recent responses are stored, until the server "
                    "stops, and none with store: false; send the whole conversation as input"
                )
            self._entries.move_to_end(id)
            return self._entries[id]
