"""A server to measure: the URL of a running one, or a command that starts one."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import psutil

from headrace.bench.serving.client import Client, StatusError
from headrace.errors import HeadraceError

LOOPBACK = ("127.0.0.1", "localhost", "::1")
SECONDS_TO_STOP = 20
POLL_SECONDS = 0.05

# As in --api-key K, --slot-token=T, -hft T and HF_TOKEN=T.
_BEFORE_A_SECRET = r"(?:--[\w-]*(?:key|token)|-hft)[\s=]+|\w*(?:KEY|TOKEN)="
_SECRET = re.compile(rf"""(?<!\S)({_BEFORE_A_SECRET})('[^']*'|"[^"]*"|\S+)""")


class Target:
    def __init__(self, text: str, api_key: str | None = None, timeout: float = 600) -> None:
        self._api_key, self._timeout = api_key, timeout
        self.description = _SECRET.sub(r"\1...", text)  # for reports and ledgers
        self.pid: int | None = None  # while a command runs
        is_url = text.startswith(("http://", "https://"))
        self._client = Client(text, api_key, timeout) if is_url else None
        self._argv = [] if is_url else _command(text)
        self.is_command = not is_url
        self.is_local = self._client is None or self._client.host in LOOPBACK

    @contextmanager
    def running(self) -> Iterator[Client]:
        """Yields a client. A command runs only inside the block, so that the next has the GPU to itself."""
        if self._client:
            self._wait(self._client, None)
            yield self._client
            return
        with socket.create_server((LOOPBACK[0], 0)) as listener:
            port = str(listener.getsockname()[1])
        argv = [word.replace("{port}", port) for word in self._argv]
        argv += ["--host", LOOPBACK[0], "--port", port] if argv == self._argv else []
        client = Client(f"http://{LOOPBACK[0]}:{port}", self._api_key, self._timeout)
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
            try:
                self.pid = process.pid
                self._wait(client, process)
                yield client
            except HeadraceError as error:
                raise HeadraceError(f"{error}\nThe log of {self.description} ends:\n{_tail(log)}") from error
            finally:
                self.pid = None
                _stop(process)

    def _wait(self, client: Client, process: "subprocess.Popen[bytes] | None") -> None:
        """Waits until the model has loaded. A server with no /health is ready once it answers at all."""
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            try:
                client.fetch("/health")
                return
            except StatusError as error:
                if error.status != 503:
                    return
            except HeadraceError:
                if process is None:
                    raise
            if process and process.poll() is not None:
                raise HeadraceError(f"the server ended with status {process.returncode} before it was ready")
            time.sleep(POLL_SECONDS)
        raise HeadraceError(f"{self.description} was not ready after {self._timeout:g} s; see --timeout")


def process_tree(pid: int) -> list[psutil.Process]:
    """Returns a process and its descendants, or nothing once it has ended."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return [process, *process.children(recursive=True)]
    return []


def private_bytes(pid: int) -> int | None:
    """The resident memory of a process tree, less mapped files."""
    total = 0
    for each in process_tree(pid):
        with suppress(psutil.Error):
            memory = each.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total or None


def _command(text: str) -> list[str]:
    try:
        argv = [os.path.expanduser(word) for word in shlex.split(text)]  # noqa: PTH111
    except ValueError as error:
        raise HeadraceError(f"cannot read the command {text!r}: {error}") from None
    if not (argv and shutil.which(argv[0])):
        raise HeadraceError(f"{' '.join(argv[:1])!r} is neither a program nor a URL that starts with http://")
    return argv


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Stops the whole process group, since a script exits at once while its server still holds the GPU."""
    for signum in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signum)
        deadline = time.monotonic() + SECONDS_TO_STOP
        while _has_members(process.pid) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
    with suppress(subprocess.TimeoutExpired):
        process.wait(SECONDS_TO_STOP)


def _has_members(group: int) -> bool:
    for each in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getpgid(each.pid) == group and each.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _tail(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 1000))
    return log.read().decode(errors="replace").strip()
