"""Runs the router's HTTP server, and its children's lives within that server's."""

import logging
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.applications import Starlette
from starlette.types import ASGIApp

from headrace import limits
from headrace.errors import HeadraceError
from headrace.server import errors, page
from headrace.server.app import guarded
from headrace.server.auth import NO_KEY, AccessPolicy
from headrace.server.connections import BoundedServer
from headrace.server.router.child import LOADING_POLL_SECONDS
from headrace.server.router.pool import Pool
from headrace.server.router.routes import Router, RouterConfig

_log = logging.getLogger(__name__)


@contextmanager
def listening(
    config: RouterConfig, host: str, port: int, access: AccessPolicy = NO_KEY, ui: bool = True
) -> Iterator[str]:
    """Serves on a thread, and yields the URL. Leaving stops the children; an interrupt then kills them."""
    with tempfile.TemporaryFile() as responses:
        pool = Pool(config.read_presets(), config.capacity, responses)
        router = Router(pool, config)
        routes = [*(page.routes() if ui else ()), *router.routes()]
        app = guarded(Starlette(routes=routes, exception_handlers=errors.HANDLERS), access)
        try:
            with _Server(app, pool).listening(host, port) as url:
                _log.info("Models: %s", ", ".join(pool.presets))
                _log.info("Listening on %s", url)
                if config.single:
                    _wait_for_load(pool, *pool.presets)
                    router.starting = False
                yield url
        finally:
            for child in list(pool.running.values()):
                child.kill()


def _wait_for_load(pool: Pool, name: str) -> None:
    """A server whose only model cannot load exits, as it would without a router."""
    while not ((child := pool.latest.get(name)) and child.settled.is_set()):
        time.sleep(LOADING_POLL_SECONDS)
    if child.error:
        raise HeadraceError(child.error)


class _Server(BoundedServer):
    def __init__(self, app: ASGIApp, pool: Pool) -> None:
        super().__init__(app, limits.CONNECTIONS)
        self._pool = pool

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        for preset in self._pool.presets.values():
            if preset.load_on_startup:
                self._pool.load(preset.name)
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._pool.close()
        await super().shutdown(sockets)
