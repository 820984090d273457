"""Remembers recent responses in memory, for `previous_response_id` and `item_reference`."""

import hashlib
import re
import threading
from collections import OrderedDict
from contextvars import ContextVar

from starlette.requests import Request

from headrace import limits
from headrace.errors import HeadraceError
from headrace.server.auth import credentials_digest

_ENTRY_BYTES = 256  # about what an id and its place in the table take
_client: ContextVar[str] = ContextVar("client", default="")
_IMAGE = re.compile(rb'(?<="input_image","image_url":")[^"\\]+(?=")')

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
        """Each turn repeats the conversation, so an image is stored apart, once, under its hash."""

        def set_aside(image: re.Match[bytes]) -> bytes:
            self._put(digest := hashlib.sha256(image[0]).hexdigest(), image[0])
            return digest.encode()

        self._put(id, _IMAGE.sub(set_aside, data))

    def get(self, field: str, id: object) -> bytes:
        def find(key: object) -> bytes:
            if not isinstance(key, str) or (own := (_client.get(), key)) not in self._entries:
                raise HeadraceError(
                    f"{field}: {id!r} was not found. Only recent responses are stored, until the server "
                    "stops, and none with store: false; send the whole conversation as input"
                )
            self._entries.move_to_end(own)
            return self._entries[own]

        with self._lock:
            return _IMAGE.sub(lambda digest: find(digest[0].decode()), find(id))

    def _put(self, id: str, data: bytes) -> None:
        with self._lock:
            if (key := (_client.get(), id)) in self._entries:
                self._size -= len(self._entries.pop(key)) + _ENTRY_BYTES
            self._entries[key] = data
            self._size += len(data) + _ENTRY_BYTES
            while self._size > limits.STORE_BYTES:
                self._size -= len(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES

    def entries(self) -> Entries:
        with self._lock:
            return self._entries.copy()

    def inherit(self, entries: Entries) -> None:
        """Takes on another process's entries, as older than its own. The next `add` restores the limit."""
        with self._lock:
            self._entries = entries | self._entries
            self._size = sum(len(data) + _ENTRY_BYTES for data in self._entries.values())
