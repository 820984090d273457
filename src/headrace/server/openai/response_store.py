"""Remembers recent responses in memory, for `previous_response_id` and `item_reference`."""

import threading
from collections import OrderedDict
from contextvars import ContextVar

from starlette.requests import Request

from headrace import limits
from headrace.errors import HeadraceError
from headrace.server.auth import credentials_digest

_ENTRY_BYTES = 256  # about what an id and its place in the table take
_client: ContextVar[str] = ContextVar("client", default="")

Entries = OrderedDict[tuple[str, str], bytes]  # by client and id


def identify_client(http: Request) -> None:
    """For the rest of this request, a store holds only what was stored with the same API key."""
    _client.set(credentials_digest(http))


class ResponseStore:
    """JSON by id. Over `STORE_BYTES`, the least recently used is forgotten. Thread-safe."""

    def __init__(self) -> None:
        self._entries: Entries = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def add(self, id: str, data: bytes) -> None:
        with self._lock:
            self._entries[_client.get(), id] = data
            self._size += len(data) + _ENTRY_BYTES
            while self._size > limits.STORE_BYTES:
                self._size -= len(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES

    def get(self, field: str, id: object) -> bytes:
        with self._lock:
            if not isinstance(id, str) or (key := (_client.get(), id)) not in self._entries:
                raise HeadraceError(
                    f"{field}: {id!r} was not found. Only recent responses are stored, until the server "
                    "stops, and none with store: false; send the whole conversation as input"
                )
            self._entries.move_to_end(key)
            return self._entries[key]

    def entries(self) -> Entries:
        with self._lock:
            return self._entries.copy()

    def inherit(self, entries: Entries) -> None:
        """Takes on another process's entries, as older than its own. The next `add` restores the limit."""
        with self._lock:
            self._entries = entries | self._entries
            self._size = sum(len(data) + _ENTRY_BYTES for data in self._entries.values())
