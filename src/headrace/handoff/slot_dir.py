"""Two ways to reach the folder that a decoder saves slots in and restores them from."""

import hashlib
from pathlib import Path

import httpx
import numpy as np

from headrace.errors import HeadraceError
from headrace.handoff.client import client_options
from headrace.handoff.files import Pieces, map_slot, open_slot_dir, write_slot
from headrace.sizes import MIB


class SharedSlotDir:
    def __init__(self, path: Path) -> None:
        self._path = open_slot_dir(path)

    def put(self, name: str, pieces: Pieces) -> None:
        write_slot(self._path / name, pieces)

    def get(self, name: str, first_bytes: int | None = None) -> np.ndarray:
        return map_slot(self._path / name)[:first_bytes]

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)


class RemoteSlotDir:
    """Behind `headrace receive`."""

    def __init__(self, url: str, token: str) -> None:
        self._url, self._client = url, httpx.Client(**client_options(url, token, SILENT_SECONDS))
        self.delete("headrace-greeting")  # shows a wrong address or token before the model loads

    def put(self, name: str, pieces: Pieces) -> None:
        parts, digest = list(pieces), hashlib.sha256()
        for part in parts:
            digest.update(part)
        headers = {CHECKSUM: digest.hexdigest(), "Content-Length": str(sum(map(len, parts)))}
        body = (bytes(part[start : start + MIB]) for part in parts for start in range(0, len(part), MIB))
        self._answer(self._client.build_request("PUT", ROUTE + name, headers=headers, content=body))

    def get(self, name: str, first_bytes: int | None = None) -> np.ndarray:
        headers = {} if first_bytes is None else {FIRST_BYTES: str(first_bytes)}
        return np.frombuffer(
            self._answer(self._client.build_request("GET", ROUTE + name, headers=headers)), np.uint8
        )

    def delete(self, name: str) -> None:
        self._answer(self._client.build_request("DELETE", ROUTE + name))

    def _answer(self, request: httpx.Request) -> bytes:
        try:
            reply = self._client.send(request)
        except httpx.HTTPError as error:
            raise HeadraceError(f"cannot reach the receiver at {self._url}: {error}") from error
        if CHECKSUM not in reply.headers:
            raise HeadraceError(f"what answers at {self._url} is not `headrace receive`")
        if reply.headers[CHECKSUM] != hashlib.sha256(reply.content).hexdigest():
            raise HeadraceError(f"what came from the receiver at {self._url} does not match its checksum")
        if not reply.is_success:
            raise HeadraceError(f"the receiver at {self._url} refused: {reply.text}")
        return reply.content


SlotDir = SharedSlotDir | RemoteSlotDir


ROUTE = "/v1/slots/"

CHECKSUM = "X-Checksum-SHA256"  # of the body, in hexadecimal

FIRST_BYTES = "X-First-Bytes"  # asks for no more of a file than these

SILENT_SECONDS = 60
