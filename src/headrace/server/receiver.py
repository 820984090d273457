"""Lets another machine put, get and delete files in a llama-server's slot folder. It needs no torch."""

import hashlib
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import unquote

from headrace.errors import HeadraceError
from headrace.handoff.client import authorization
from headrace.handoff.files import is_foreign_file, map_slot, open_slot_dir, check_name, write_slot
from headrace.handoff.slot_dir import CHECKSUM, FIRST_BYTES, ROUTE, IDLE_SECONDS
from headrace.hosts import AllowedHosts
from headrace.sizes import MIB, format_size

_log = logging.getLogger(__name__)

MOST_CONNECTIONS = 64
TOKEN_SECONDS = 10.0  # for a new connection to show the token
CROWDED_SECONDS = 0.5  # the same, while another is waiting for room
POLL_SECONDS = 0.05


class Receiver(ThreadingTCPServer):
    """A thread for each connection. Those that have not shown the token cannot keep others out."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 4 * MOST_CONNECTIONS

    def __init__(
        self, folder: Path, host: str, port: int, token: str, limit: int, names: Iterable[str] = ()
    ) -> None:
        self.hosts = AllowedHosts(host, names)
        self.folder, self.authorization, self.limit = open_slot_dir(folder), authorization(token), limit
        self._vacancies = threading.Semaphore(MOST_CONNECTIONS)
        self.unverified: dict[socket.socket, float] = {}  # connections without the token yet, and their times
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, TypeError) as error:
            raise HeadraceError(f"cannot listen on {host} port {port}: {error}") from error
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}"

    def get_request(self) -> tuple[socket.socket, Any]:
        while not self._vacancies.acquire(timeout=POLL_SECONDS):
            self._close_unverified(CROWDED_SECONDS)
        try:
            connection, address = super().get_request()
        except OSError:  # as with no descriptor left. The caller tries again at once
            self._vacancies.release()
            self._close_unverified(CROWDED_SECONDS)
            time.sleep(POLL_SECONDS)
            raise
        self.unverified[connection] = time.monotonic()
        return connection, address

    def close_request(self, request: Any) -> None:
        self.unverified.pop(request, None)
        super().close_request(request)
        self._vacancies.release()

    def service_actions(self) -> None:
        self._close_unverified(TOKEN_SECONDS)

    def _close_unverified(self, seconds: float) -> None:
        for connection, since in list(self.unverified.items()):
            if time.monotonic() - since >= seconds:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)  # which wakes its thread


@contextmanager
def receiving(
    folder: Path, host: str, port: int, token: str, limit: int, names: Iterable[str] = ()
) -> Iterator[str]:
    with Receiver(folder, host, port, token, limit, names) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        try:
            yield receiver.url
        finally:
            receiver.shutdown()


class _Refusal(Exception):
    """Its arguments are a status and a reason."""


class _Handler(BaseHTTPRequestHandler):
    server: Receiver
    timeout = IDLE_SECONDS

    def handle(self) -> None:
        with suppress(ConnectionError):  # the other side has left, which needs no traceback
            super().handle()

    def do_PUT(self) -> None:
        self._answer(self._put)

    def do_GET(self) -> None:
        self._answer(self._get)

    def do_DELETE(self) -> None:
        self._answer(lambda path: path.unlink(missing_ok=True))

    def log_message(self, format: str, *args: Any) -> None:
        """Only refusals are logged."""

    def _answer(self, action: Callable[[Path], memoryview | None]) -> None:
        try:
            self._send(HTTPStatus.OK, action(self._file()) or b"")
        except (_Refusal, HeadraceError, OSError) as error:
            status, reason = error.args if isinstance(error, _Refusal) else (HTTPStatus.BAD_REQUEST, error)
            _log.warning("refused %s from %s: %s", self.command, self.client_address[0], reason)
            self._send(status, str(reason).encode(errors="replace"))

    def _file(self) -> Path:
        if refusal := self.server.hosts.rejection(self.headers.get("Host")):
            raise _Refusal(HTTPStatus.FORBIDDEN, refusal)
        given = self.headers.get("Authorization", "").encode("latin-1")
        if not secrets.compare_digest(given, self.server.authorization):
            raise _Refusal(HTTPStatus.UNAUTHORIZED, "the token is missing or wrong")
        self.server.unverified.pop(self.connection, None)
        if not self.path.startswith(ROUTE):
            raise _Refusal(HTTPStatus.NOT_FOUND, f"files are under {ROUTE}")
        path = self.server.folder / check_name(unquote(self.path.removeprefix(ROUTE)))
        if path.is_symlink():
            raise HeadraceError(f"{path.name} is a link")
        if is_foreign_file(path):
            raise HeadraceError(f"{path.name} is not a slot file")
        return path

    def _put(self, path: Path) -> None:
        size, limit = self._count("Content-Length"), self.server.limit
        if size is None or CHECKSUM not in self.headers:
            raise HeadraceError(f"a file needs the headers Content-Length and {CHECKSUM}")
        if size > limit:
            reason = f"the file has {format_size(size)}, and --max-size is {format_size(limit)}"
            raise _Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
        write_slot(path, self._checked_body(size))

    def _checked_body(self, left: int) -> Iterator[bytes]:
        digest = hashlib.sha256()
        while left and (piece := self.rfile.read(min(left, MIB))):
            digest.update(piece)
            left -= len(piece)
            yield piece
        if left or digest.hexdigest() != self.headers[CHECKSUM].lower():
            raise HeadraceError("the file ended early" if left else "the file does not match its checksum")

    def _get(self, path: Path) -> memoryview:
        if not path.exists():
            raise _Refusal(HTTPStatus.NOT_FOUND, f"there is no {path.name} in {path.parent}")
        return map_slot(path)[: self._count(FIRST_BYTES)].data

    def _count(self, header: str) -> int | None:
        text = self.headers.get(header)
        if text is not None and not (text.isdecimal() and len(text) < 20):
            raise HeadraceError(f"{header} must be a count of bytes")
        return None if text is None else int(text)

    def _send(self, status: HTTPStatus, body: bytes | memoryview) -> None:
        with suppress(OSError):  # the other side has left
            self.send_response(status)
            self.send_header("Content-Type", "application/octet-stream")
            self.send_header("Content-Length", str(len(body)))
            self.send_header(CHECKSUM, hashlib.sha256(body).hexdigest())
            self.end_headers()
            for start in range(0, len(body), MIB):  # the time limit is for each write
                self.wfile.write(body[start : start + MIB])
