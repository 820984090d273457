"""Who may use the server."""

import os
import secrets
from dataclasses import dataclass

from fastapi import HTTPException, Request

OPEN_PATHS = ("/health", "/v1/health")  # supervisors poll these with no key


@dataclass(frozen=True)
class Guard:
    keys: tuple[str, ...] = ()  # with none, none is asked for
    origins: tuple[str, ...] = ()  # of the web pages that may call; "*" is any

    async def admit(self, http: Request) -> None:
        # A browser sends a page's plain POST without asking first, so withholding CORS headers is not enough.
        origin = http.headers.get("origin")
        if origin is not None and not {origin, "*"} & set(self.origins):
            raise HTTPException(403, f"requests from the web page {origin!r} need --cors-origins")
        if self.keys and http.scope["path"] not in OPEN_PATHS and not self._has_key(http):
            raise HTTPException(401, "the API key is missing or wrong")

    def _has_key(self, http: Request) -> bool:
        given = (
            http.headers.get("authorization", "").removeprefix("Bearer "),
            http.headers.get("x-api-key", ""),
        )
        return any(
            secrets.compare_digest(one.encode("latin-1"), os.fsencode(key))
            for one in given
            for key in self.keys
        )


UNLOCKED = Guard()  # to programs; web pages are still refused
