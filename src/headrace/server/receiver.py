"""`headrace receive`: puts, gets and deletes a llama-server's slot files for another machine. No torch."""

import asyncio
import hashlib
import logging
import secrets
import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from headrace.errors import HeadraceError
from headrace.handoff.client import authorization
from headrace.handoff.files import check_name, is_foreign_file, map_slot, open_slot_dir, write_slot
from headrace.handoff.slot_dir import CHECKSUM, FIRST_BYTES, IDLE_SECONDS, ROUTE
from headrace.hosts import AllowedHosts
from headrace.server import connections
from headrace.sizes import MIB, format_size

_log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
TOKEN_SECONDS = 10.0  # for a new connection to present the token
_RECEIVED = "headrace.received"  # in a request's scope once it is authorized: the bytes of its body so far


def receiving(
    directory: Path, host: str, port: int, token: str, max_size: int, allowed_hosts: Iterable[str] = ()
) -> AbstractContextManager[str]:
    """Serves the directory on a thread, and yields the URL."""
    app = _Receiver(AllowedHosts(host, allowed_hosts), open_slot_dir(directory), token, max_size)
    return _Server(app, MAX_CONNECTIONS).listening(host, port)


class _Server(connections.BoundedServer):
    """An authorized transfer may take any time unless it goes idle. Other connections cannot keep it out."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MAX_CONNECTIONS))
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()  # or an upload's thread would keep the process alive
        await super().shutdown(sockets)

    def progress(self, connection: H11Protocol) -> object:
        received, waiting = _received(connection), super().progress(connection)
        if received is None:
            return "unauthorized"
        waits_for_disk = connection.flow.read_paused and not connection.flow.write_paused
        return (waiting, received) if waiting and not waits_for_disk else None

    def timeout(self, connection: H11Protocol, crowded: bool) -> float:
        if _received(connection) is not None:
            return IDLE_SECONDS
        return connections.CROWDED_SECONDS if crowded else TOKEN_SECONDS


def _received(connection: H11Protocol) -> object:
    return (connection.scope or {}).get(_RECEIVED)


class _Receiver:
    """The ASGI app. A connection carries one request, whose file is read or written on a thread."""

    def __init__(self, hosts: AllowedHosts, directory: Path, token: str, max_size: int) -> None:
        self._hosts, self._directory, self._max_size = hosts, directory, max_size
        self._authorization = authorization(token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, status = Request(scope, receive), 200
        try:
            self._authorize(http)
            body = await asyncio.to_thread(self._handle, http, asyncio.get_running_loop())
        except (HTTPException, HeadraceError, OSError) as error:
            status, reason = (
                (error.status_code, error.detail) if isinstance(error, HTTPException) else (400, error)
            )
            _log.warning("refused %s from %s: %s", http.method, http.client and http.client.host, reason)
            body = str(reason).encode(errors="replace")
        digest = await asyncio.to_thread(hashlib.sha256, body)
        headers = {CHECKSUM: digest.hexdigest(), "Content-Length": str(len(body)), "Connection": "close"}
        chunks = (bytes(body[start : start + MIB]) for start in range(0, len(body), MIB))
        await StreamingResponse(chunks, status, headers, "application/octet-stream")(scope, receive, send)

    def _authorize(self, http: Request) -> None:
        if reason := self._hosts.rejection(http.headers.get("Host")):
            raise HTTPException(403, reason)
        given = http.headers.get("Authorization", "").encode("latin-1")
        if not secrets.compare_digest(given, self._authorization):
            raise HTTPException(401, "the token is missing or wrong")
        http.scope[_RECEIVED] = 0

    def _handle(self, http: Request, loop: asyncio.AbstractEventLoop) -> bytes | memoryview:
        path = self._resolve(http.scope["path"])
        match http.method:
            case "GET":
                if not path.exists():
                    raise HTTPException(404, f"there is no {path.name} in {path.parent}")
                return map_slot(path)[: _byte_count(http, FIRST_BYTES)].data
            case "PUT":
                size = _byte_count(http, "Content-Length")
                if size is None or CHECKSUM not in http.headers or "Transfer-Encoding" in http.headers:
                    raise HeadraceError(f"a file needs the headers Content-Length and {CHECKSUM}")
                if size > self._max_size:
                    limit = format_size(self._max_size)
                    raise HTTPException(413, f"the file has {format_size(size)}, and --max-size is {limit}")
                write_slot(path, _verified_body(http, loop))
            case "DELETE":
                path.unlink(missing_ok=True)
            case _:
                raise HTTPException(501, "the method must be PUT, GET or DELETE")
        return b""

    def _resolve(self, route: str) -> Path:
        if not route.startswith(ROUTE):
            raise HTTPException(404, f"files are under {ROUTE}")
        path = self._directory / check_name(route.removeprefix(ROUTE))
        if path.is_symlink():
            raise HeadraceError(f"{path.name} is a link")
        if is_foreign_file(path):
            raise HeadraceError(f"{path.name} is not a slot file")
        return path


def _verified_body(http: Request, loop: asyncio.AbstractEventLoop) -> Iterator[bytes]:
    """Yields the body to a thread other than `loop`'s, and raises at its end if the checksum is wrong."""
    digest, stream = hashlib.sha256(), http.stream()
    try:
        while chunk := asyncio.run_coroutine_threadsafe(anext(stream), loop).result():  # the last is empty
            digest.update(chunk)
            http.scope[_RECEIVED] += len(chunk)
            yield chunk
    except ClientDisconnect:
        raise HeadraceError("the file ended early") from None
    if digest.hexdigest() != http.headers[CHECKSUM].lower():
        raise HeadraceError("the file does not match its checksum")


def _byte_count(http: Request, header: str) -> int | None:
    text = http.headers.get(header)
    if text is not None and not (text.isdecimal() and len(text) < 20):
        raise HeadraceError(f"{header} must be a count of bytes")
    return None if text is None else int(text)
