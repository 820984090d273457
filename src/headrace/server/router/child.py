"""One model's `headrace serve` process, from its start to its exit."""

import asyncio
import logging
import os
import secrets
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO

import httpx

from headrace.server.json_io import Json
from headrace.server.router import RESPONSES_VARIABLE
from headrace.server.router.presets import Preset

_log = logging.getLogger(__name__)

COMMAND = (sys.executable, "-P", "-m", "headrace", "serve")  # -P: import nothing from the current folder
LOADING_POLL_SECONDS, POLL_SECONDS = 0.1, 1.0
_KEY = secrets.token_hex(16)  # the same for all, since a stored response is found only with its key
_LINE_BYTES = 2**16


class Child:
    """It listens on a Unix socket in a private folder, and has a random key that only the router knows."""

    client: httpx.AsyncClient  # set before it is ready

    def __init__(self, preset: Preset, responses: IO[bytes], on_change: Callable[[], None]) -> None:
        self.preset, self._responses, self._on_change = preset, responses, on_change
        self.requests = 0  # that it must finish before it is stopped
        self.last_started = self.last_finished = time.monotonic()  # of those requests
        self.ready = False
        self.retiring = False  # it takes no more requests
        self.sleeping = False  # it was retired for being idle
        self.stopping = False
        self.exit_code: int | None = None
        self.props: Json = {}
        self.listing: Json = {}  # its entry in its own /v1/models
        self.settled = asyncio.Event()  # it is ready, or has exited
        self.exited = asyncio.Event()
        self._deadline = float("inf")
        self._process: asyncio.subprocess.Process | None = None
        self._last_line = self._error_line = ""
        self._task = asyncio.create_task(self._run())

    @property
    def error(self) -> str | None:
        """Why it exited, if it did so without being told to."""
        if self.exit_code is None or self.stopping:
            return None
        if self.exit_code == -signal.SIGKILL:
            return "its process was killed, as happens when the system runs out of RAM"
        if self.exit_code < 0:
            return f"its process was ended by a signal: {signal.strsignal(-self.exit_code)}"
        return self._error_line or self._last_line or f"its process exited with status {self.exit_code}"

    def stop(self, seconds: float) -> None:
        """Tells it to save its prefix cache and exit, and kills it if that takes more than `seconds`."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        if not self.stopping:
            self.retiring = self.stopping = True
            if self._process:
                with suppress(ProcessLookupError):
                    self._process.terminate()

    def kill(self) -> None:
        """Any thread may call this."""
        if self._process and self.exit_code is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _run(self) -> None:
        exit_code = 1
        try:
            with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
                exit_code = await self._run_process(f"{folder}/server.sock")
        except (OSError, ValueError) as error:
            self._error_line = f"its process could not be started: {error}"
        finally:
            self.kill()
            self.exit_code = exit_code
            self.settled.set()
            self.exited.set()
            self._on_change()

    async def _run_process(self, socket: str) -> int:
        descriptor = self._responses.fileno()
        self.client = httpx.AsyncClient(
            # With no TLS there is no need to load certificates. Closing a connection cancels its request.
            transport=httpx.AsyncHTTPTransport(
                uds=socket, verify=False, limits=httpx.Limits(max_keepalive_connections=0)
            ),
            base_url="http://localhost",
            headers={"Authorization": f"Bearer {_KEY}"},
            timeout=None,
            trust_env=False,
        )
        private = {"LLAMA_API_KEY": _KEY, RESPONSES_VARIABLE: str(descriptor)}
        self._process = await asyncio.create_subprocess_exec(
            *(*COMMAND, *self.preset.arguments, "--host", socket, "--allowed-hosts", "localhost"),
            stdin=asyncio.subprocess.PIPE,  # it dies when this closes
            stderr=asyncio.subprocess.PIPE,
            env={**os.environ, **self.preset.environment, **private},
            pass_fds=[descriptor],
            start_new_session=True,  # Ctrl-C is for the router
        )
        if self.stopping:
            self.kill()
        watcher = asyncio.create_task(self._watch())
        try:
            assert self._process.stderr
            await self._relay_log(self._process.stderr)
            return await self._process.wait()
        finally:
            watcher.cancel()

    async def _relay_log(self, stream: asyncio.StreamReader) -> None:
        pending = b""
        while chunk := await stream.read(_LINE_BYTES):
            *lines, pending = (pending + chunk).split(b"\n")
            for line in (line.decode(errors="replace").rstrip() for line in lines):
                if line and not line.startswith("Listening on"):
                    _log.info("[%s] %s", self.preset.name, line)
                    self._last_line = line
                    if line.startswith("Error: ") and not self.ready:
                        self._error_line = line.removeprefix("Error: ")

    async def _watch(self) -> None:
        while time.monotonic() < self._deadline:
            if not self.retiring:
                with suppress(httpx.HTTPError, TimeoutError):  # it does not listen yet, is busy, or has died
                    async with asyncio.timeout(5 * POLL_SECONDS):
                        await (self._check() if self.ready else self._check_loaded())
            await asyncio.sleep(POLL_SECONDS if self.ready and not self.stopping else LOADING_POLL_SECONDS)
        self.kill()

    async def _check_loaded(self) -> None:
        self.props = (await self.client.get("/props")).raise_for_status().json()
        self.listing = (await self.client.get("/v1/models")).raise_for_status().json()["data"][0]
        self.ready, self.last_finished = True, time.monotonic()
        self.settled.set()
        self._on_change()

    async def _check(self) -> None:
        """Retires it once it is idle, or has a fault that a new process would not have."""
        if not self.requests and time.monotonic() - self.last_finished >= self.preset.idle_seconds:
            self.retiring = self.sleeping = True
            self._on_change()
        elif (health := await self.client.get("/health")).is_error and not self.retiring:
            _log.warning("%s cannot serve: %s", self.preset.name, health.json()["error"]["message"])
            self.retiring = True
            self._on_change()
