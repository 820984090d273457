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
from headrace.cli.options import (
    AllowedHostsOption,
    Context,
    Host,
    Loader,
    Port,
    errors_prefixed,
    loads_a_model,
    option_group,
    split_commas,
)
from headrace.cli.replies import ReplyOptions
from headrace.cli.sampling import SamplingOptions
from headrace.config import MAX_SLOTS
from headrace.errors import HeadraceError
from headrace.hosts import AllowedHosts
from headrace.sizes import MIB, parse_size

if TYPE_CHECKING:
    from headrace.engine.engine import Engine


@loads_a_model
@option_group(HandoffOptions)
@option_group(SamplingOptions)
@option_group(ReplyOptions)
def serve(
    load: Loader,
    handoff: HandoffOptions,
    sampling: SamplingOptions,
    replies: ReplyOptions,
    host: Host = "127.0.0.1",
    port: Port = 8080,
    api_key: Annotated[
        str | None, Option(metavar="KEY,...", help="Require one of these keys, except for /health.")
    ] = None,
    cors_origins: Annotated[
        str | None, Option(metavar="ORIGIN,...", help="Let these web pages call the server; * is any.")
    ] = None,
    allowed_hosts: AllowedHostsOption = None,
    slots: Annotated[
        int, Option("-np", "--parallel", min=1, max=MAX_SLOTS, metavar="N", help="Requests to run at once.")
    ] = 1,
    cache_ram: Annotated[
        str | None,
        Option("-cram", "--cache-ram", metavar="SIZE", help="Prefix cache RAM; a bare number is MiB."),
    ] = None,
    cache_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the prefix cache here too, across restarts.")
    ] = None,
    cache_disk: Annotated[str, Option(metavar="SIZE", help="Most that --cache-dir may hold.")] = "32GiB",
    context: Context = None,
) -> None:
    """Answer OpenAI's, Anthropic's and llama-server's requests over HTTP."""
    from headrace.engine.async_engine import AsyncEngine, CacheLimits
    from headrace.server.app import serve
    from headrace.server.auth import AccessPolicy
    from headrace.text.template import ChatTemplate

    hosts = AllowedHosts(host, split_commas("--allowed-hosts", allowed_hosts))
    keys, origins = split_commas("--api-key", api_key), split_commas("--cors-origins", cors_origins)
    policy = AccessPolicy(keys, origins, hosts)
    ram = None if cache_ram is None else _cache_size("--cache-ram", cache_ram)
    disk = _cache_size("--cache-disk", cache_disk)
    async_engine = AsyncEngine(CacheLimits(ram, cache_dir and _writable(cache_dir), disk))
    options, template = replies.server_options(sampling), replies.read_template()
    handoff_routes = handoff.build_routes(async_engine, load.device)

    def load_model() -> "Engine":
        engine = load(context, slots)
        options.defaults(engine)  # warns now of a bad value in the file
        if template is not None:
            engine.template = ChatTemplate(engine.file.metadata, engine.tokenizer, template)
            engine.template.check()
        return engine

    def load_engine() -> "Engine":
        engine = handoff_routes.load(load_model)
        gc.freeze()  # or else a full collection would scan all of PyTorch in the middle of a request
        for number in (signal.SIGTERM, signal.SIGINT):
            _on_first(number, async_engine.stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # for the second one, which a closing terminal sends
            _on_first(signal.SIGHUP, async_engine.stop)
        return engine

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    serve(async_engine, load_engine, host, port, policy, handoff_routes.routes, options)


def _on_first(number: int, stop: Callable[[], None]) -> None:
    """Calls `stop` on the first such signal, so that the cache can be saved. A second one does not wait."""

    def handle(*_: object) -> None:
        signal.signal(number, abrupt)
        threading.Thread(target=stop).start()  # this thread may be inside the lock that `stop` takes

    abrupt = signal.signal(number, handle)


def _cache_size(flag: str, size: str) -> float:
    """Parses a size as llama-server does --cache-ram: a bare number is MiB, and -1 is no limit."""
    with errors_prefixed(flag):
        return math.inf if size.strip() == "-1" else parse_size(size) * (MIB if size.strip().isdigit() else 1)


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise HeadraceError(f"--cache-dir: cannot write in {folder}: {error.strerror}") from error
    return folder
