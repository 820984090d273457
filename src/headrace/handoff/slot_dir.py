"""The decode server's `--slot-save-path`, reached as a shared directory or through `headrace receive`."""

import hashlib
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from headrace.errors import HeadraceError
from headrace.handoff.client import client_options
from headrace.handoff.files import Chunks, map_slot, open_slot_dir, write_slot
from headrace.sizes import MIB

# The receiver's protocol
ROUTE = "/v1/slots/"
CHECKSUM = "X-Checksum-SHA256"  # of the body, in hexadecimal
FIRST_BYTES = "X-First-Bytes"  # asks for only this much of a file
IDLE_SECONDS = 60  # after which either side gives up


class SharedSlotDir:
    def __init__(self, path: Path) -> None:
        self._path = open_slot_dir(path)

    def put(self, name: str, chunks: Chunks) -> None:
        write_slot(self._path / name, chunks)

    def get(self, name: str, first_bytes: int | None = None) -> np.ndarray:
        return map_slot(self._path / name)[:first_bytes]

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)


class RemoteSlotDir:
    def __init__(self, url: str, token: str) -> None:
        self._url, self._client = url, httpx.Client(**client_options(url, token, IDLE_SECONDS))
        self.delete("headrace-greeting")  # fails on a wrong address or token before the model loads

    def put(self, name: str, chunks: Chunks) -> None:
        parts, digest = list(chunks), hashlib.sha256()
        for part in parts:
            digest.update(part)
        headers = {CHECKSUM: digest.hexdigest(), "Content-Length": str(sum(map(len, parts)))}
        body = (bytes(part[start : start + MIB]) for part in parts for start in range(0, len(part), MIB))
        self._request("PUT", name, headers=headers, content=body)

    def get(self, name: str, first_bytes: int | None = None) -> np.ndarray:
        headers = {} if first_bytes is None else {FIRST_BYTES: str(first_bytes)}
        return np.frombuffer(self._request("GET", name, headers=headers), np.uint8)

    def delete(self, name: str) -> None:
        self._request("DELETE", name)

    def _request(self, method: str, name: str, **options: Any) -> bytes:
        try:
            response = self._client.request(method, ROUTE + name, **options)
        except httpx.HTTPError as error:
            raise HeadraceError(f"cannot reach the receiver at {self._url}: {error}") from error
        if CHECKSUM not in response.headers:
            raise HeadraceError(f"the server at {self._url} is not `headrace receive`")
        if response.headers[CHECKSUM] != hashlib.sha256(response.content).hexdigest():
            raise HeadraceError(f"the response of the receiver at {self._url} does not match its checksum")
        if not response.is_success:
            raise HeadraceError(f"the receiver at {self._url} refused: {response.text}")
        return response.content


SlotDir = SharedSlotDir | RemoteSlotDir
