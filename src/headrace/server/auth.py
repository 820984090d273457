"""Access control: the `Host` and `Origin` headers, and API keys."""

import os
import re
import secrets
from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.hosts import AllowedHosts
from headrace.server.errors import error_response

HEALTH_PATHS = ("/health", "/v1/health")  # supervisors poll these with no key
_LOCALHOST_OR_IP = re.compile(r"(localhost|[0-9.]+|\[[0-9a-f:]+\])(:[0-9]+)?")


@dataclass(frozen=True)
class AccessPolicy:
    keys: tuple[str, ...] = ()  # if empty, no key is needed
    origins: tuple[str, ...] = ()  # of the web pages that may call; "*" is any
    hosts: AllowedHosts = field(default_factory=AllowedHosts)

    def protect(self, app: ASGIApp) -> ASGIApp:
        async def protected(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                self._check(Request(scope))
            except HTTPException as error:
                await error_response(scope["path"], error)(scope, receive, send)
            else:
                await app(scope, receive, send)

        return protected

    def _check(self, http: Request) -> None:
        if reason := self.hosts.rejection(http.headers.get("host")):
            raise HTTPException(403, reason)
        # A browser sends a simple POST with no preflight, so withholding CORS headers is not enough.
        origin, path = http.headers.get("origin"), http.scope["path"]
        if origin is not None and not {origin, "*"} & set(self.origins) and not self._is_own(origin, http):
            raise HTTPException(403, f"requests from the web page {origin!r} need --cors-origins")
        if self.keys and path not in HEALTH_PATHS and not self._has_key(http):
            # A browser then asks for a password, and sends it with all of the page's requests.
            challenge = {"WWW-Authenticate": 'Basic realm="Headrace"'} if path == "/" else None
            raise HTTPException(401, "the API key is missing or wrong", challenge)

    def _has_key(self, http: Request) -> bool:
        authorization = http.headers.get("authorization", "").encode("latin-1")
        given = [authorization.removeprefix(b"Bearer "), http.headers.get("x-api-key", "").encode("latin-1")]
        if authorization.startswith(b"Basic "):
            with suppress(ValueError):
                given.append(b64decode(authorization.removeprefix(b"Basic ")).partition(b":")[2])
        return any(secrets.compare_digest(one, os.fsencode(key)) for one in given for key in self.keys)

    def _is_own(self, origin: str, http: Request) -> bool:
        """Whether `origin` is the server's own page. An unlisted name is not: anyone can point one here."""
        host = http.headers.get("host", "")
        if self.hosts.is_listed(host):
            return origin in (f"http://{host}", f"https://{host}")  # a reverse proxy may add TLS
        return origin == f"http://{host}" and bool(_LOCALHOST_OR_IP.fullmatch(host))


NO_KEY = AccessPolicy()  # open to programs on this machine; web pages are still refused


def credentials_digest(http: Request) -> str:
    """Tells clients apart by their API keys, without holding a key."""
    credentials = http.headers.get("authorization"), http.headers.get("x-api-key")
    return sha256(repr(credentials).encode()).hexdigest()
