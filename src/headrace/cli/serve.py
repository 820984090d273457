"""`headrace serve`."""

import gc
import math
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from headrace.cli.handoff import HandoffOptions
from headrace.cli.options import AllowedNames, Context, Loader, entries, loads_a_model, naming, spread
from headrace.config import MAX_SLOTS
from headrace.errors import HeadraceError
from headrace.hosts import AllowedHosts
from headrace.sizes import MIB, parse_size

if TYPE_CHECKING:
    from headrace.engine.engine import Engine


@loads_a_model
@spread(HandoffOptions)
def serve(
    load: Loader,
    split: HandoffOptions,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8080,
    api_key: Annotated[
        str | None, Option(metavar="KEY,...", help="Ask every request but /health for one of these keys.")
    ] = None,
    cors_origins: Annotated[
        str | None, Option(metavar="ORIGIN,...", help="Let these web pages call the server; * is any.")
    ] = None,
    allowed_hosts: AllowedNames = None,
    slots: Annotated[
        int,
        Option("-np", "--parallel", min=1, max=MAX_SLOTS, metavar="N", help="Requests to run at once."),
    ] = 1,
    cache_ram: Annotated[
        str | None,
        Option("-cram", "--cache-ram", metavar="SIZE", help="RAM for conversations; a bare number is MiB."),
    ] = None,
    cache_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Keep conversations here too, and across restarts.")
    ] = None,
    cache_disk: Annotated[str, Option(metavar="SIZE", help="Most that --cache-dir may hold.")] = "32GiB",
    context: Context = None,
) -> None:
    """Answer OpenAI's, Anthropic's and llama-server's requests over HTTP."""

    from headrace.engine.async_engine import AsyncEngine, CacheLimits
    from headrace.server.app import serve
    from headrace.server.auth import AccessPolicy

    hosts = AllowedHosts(host, entries("--allowed-hosts", allowed_hosts))
    guard = AccessPolicy(entries("--api-key", api_key), entries("--cors-origins", cors_origins), hosts)
    ram = None if cache_ram is None else _cache_size("--cache-ram", cache_ram)
    disk = _cache_size("--cache-disk", cache_disk)
    async_engine = AsyncEngine(CacheLimits(ram, cache_dir and _writable(cache_dir), disk))
    extras = split.build_routes(async_engine, load.device)

    def load_engine() -> "Engine":
        engine = extras.load(lambda: load(context, slots))
        gc.freeze()  # or else a collection walks all of PyTorch now and then, in the middle of a request
        for number in (signal.SIGTERM, signal.SIGINT):
            _on_first(number, async_engine.stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # for the second one, which a closing terminal sends
            _on_first(signal.SIGHUP, async_engine.stop)
        return engine

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    serve(async_engine, load_engine, host, port, guard, extras.routes)


def _on_first(number: int, stop: Callable[[], None]) -> None:
    """The first signal lets the engine reach a point where its state can be saved. A second does not wait."""

    def handle(*_: object) -> None:
        signal.signal(number, abrupt)
        threading.Thread(target=stop).start()  # this thread may be inside the lock that `stop` takes

    abrupt = signal.signal(number, handle)


def _cache_size(flag: str, size: str) -> float:
    """As llama-server reads --cache-ram: a bare number is MiB, and -1 is no limit."""
    with naming(flag):
        return math.inf if size.strip() == "-1" else parse_size(size) * (MIB if size.strip().isdigit() else 1)


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise HeadraceError(f"--cache-dir: cannot write in {folder}: {error.strerror}") from error
    return folder
