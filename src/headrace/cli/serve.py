"""`headrace serve`."""

import gc
import math
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from headrace.cli import llama_server
from headrace.cli.access import AccessOptions
from headrace.cli.console import LogOptions
from headrace.cli.handoff import HandoffOptions
from headrace.cli.image import ImageModelOptions
from headrace.cli.options import Context, Version, errors_prefixed, option_group
from headrace.cli.replies import ReplyOptions
from headrace.cli.request_defaults import RequestDefaults
from headrace.cli.router import OptionalLoader, RouterOptions
from headrace.cli.sampling import SamplingOptions
from headrace.cli.worker import under_torchrun, with_other_ranks
from headrace.config import AUTO_SLOTS, MAX_SLOTS
from headrace.errors import HeadraceError
from headrace.sizes import MIB, parse_size

if TYPE_CHECKING:
    from headrace.engine.engine import Engine


@option_group(llama_server.UnusedOptions)
@option_group(ImageModelOptions)
@option_group(HandoffOptions)
@option_group(LogOptions)
@option_group(AccessOptions)
@option_group(RequestDefaults)
@option_group(ReplyOptions)
@option_group(SamplingOptions)
@option_group(RouterOptions)
@option_group(OptionalLoader)
def serve(
    ctx: typer.Context,
    load: OptionalLoader,
    router: RouterOptions,
    sampling: SamplingOptions,
    replies: ReplyOptions,
    defaults: RequestDefaults,
    access: AccessOptions,
    log: LogOptions,
    handoff: HandoffOptions,
    image_model: ImageModelOptions,
    unused: llama_server.UnusedOptions,
    slots: Annotated[
        int,
        Option(
            "-np", "--parallel", min=-1, max=MAX_SLOTS, metavar="N", help="Requests at once; -1: up to 4."
        ),
    ] = AUTO_SLOTS,
    cache_ram: Annotated[
        str | None,
        Option("-cram", "--cache-ram", metavar="SIZE", help="Prefix cache RAM; a bare number is MiB."),
    ] = None,
    cache_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the prefix cache here too, across restarts.")
    ] = None,
    cache_disk: Annotated[str, Option(metavar="SIZE", help="Most that --cache-dir may hold.")] = "32GiB",
    context: Context = None,
    main_gpu: Annotated[int, Option("-mg", "--main-gpu", min=0, hidden=True)] = 0,
    version: Version = False,
) -> None:
    """Answer OpenAI's, Anthropic's and llama-server's requests over HTTP.

    It takes llama-server's command lines and LLAMA_ARG_ variables. Flags that only tune placement, like -ngl,
    are ignored, and one that would change answers and is not supported is refused.
    """
    log.start()
    llama_server.report(unused)
    if main_gpu and load.device == "auto":
        load = replace(load, device=f"cuda:{main_gpu}")
    if under_torchrun():
        if router.is_needed(load):
            raise HeadraceError("under torchrun, serve takes one model, and keeps it loaded")
        load = with_other_ranks(load)

    from headrace.engine.async_engine import AsyncEngine, CacheLimits
    from headrace.formats.image_models import image_family
    from headrace.server.app import serve
    from headrace.text.template import ChatTemplate

    policy = access.policy()
    ram = None if cache_ram is None else _cache_size("--cache-ram", cache_ram)
    disk = _cache_size("--cache-disk", cache_disk)
    async_engine = AsyncEngine(CacheLimits(ram, cache_dir and _writable(cache_dir), disk))
    options, template = replies.server_options(sampling, defaults, load.hf_repo), replies.read_template()
    if router.is_needed(load):
        router.serve(ctx, load, access, disk)
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if image_family(Path(load.name)):
        image_model.serve(load.name, load.device, load.vram, options.aliases, access)
        return
    handoff_routes = handoff.build_routes(async_engine, load.config(context).device)

    def load_model() -> "Engine":
        engine = load(context, slots or 1)
        options.defaults(engine)  # warns now of a bad value in the file
        with errors_prefixed("--logit-bias:"):
            engine.tokenizer.check([token for token, _ in options.fields.get("logit_bias", ())])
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

    serve(async_engine, load_engine, access.host, access.port, policy, handoff_routes.routes, options)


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
