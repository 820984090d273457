"""`headrace worker`, and the workers that `torchrun` starts."""

import logging
import os
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from typer import Exit

from headrace.cli.console import Display
from headrace.cli.options import Host, Loader, Port, option_group
from headrace.config import WORKER_PORT, Address
from headrace.errors import HeadraceError
from headrace.hosts import resolves_to_loopback

log = logging.getLogger(__name__)

_Loader = TypeVar("_Loader", bound=Loader)

# The server decides the rest.
OWN_FLAGS = (
    *("model", "model_flag", "hf_repo", "hf_file", "hf_token", "offline", "device", "vram", "ram"),
    *("pin", "pin_limit", "mirrors", "link_limit", "disk_limit", "products", "cpu_share", "threads"),
)


@option_group(Loader, only=OWN_FLAGS)
def worker(load: Loader, host: Host = "127.0.0.1", port: Port = WORKER_PORT) -> None:
    """Compute layers or experts of MODEL for a server on another machine, which names this one with --rpc.

    The link has no authentication or encryption. Give --host only an address on a private network or VPN.
    """
    _work(load, Address(host, port), lambda address: None, once=False)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def with_other_ranks(load: _Loader) -> _Loader:
    """Rank 0 gets the others as its workers. They never return."""
    from headrace.distributed.torchrun import exchange_addresses, own_address

    if load.device == "auto" and int(os.environ["LOCAL_RANK"]):
        load = replace(load, device=f"cuda:{os.environ['LOCAL_RANK']}")
    if int(os.environ["RANK"]):
        _work(replace(load, rpc=None), own_address(), exchange_addresses, once=True)
        raise Exit
    return replace(load, rpc=",".join([*filter(None, [load.rpc]), *exchange_addresses(None)]))


def _work(load: Loader, address: Address, announce: Callable[[Address], object], *, once: bool) -> None:
    if (config := load.config(None)).split.devices:
        raise HeadraceError("a worker has one device; start one for each, on ports of their own")

    from headrace.distributed.devices import describe
    from headrace.distributed.link import Listener
    from headrace.distributed.stage import LocalStage
    from headrace.distributed.worker import Worker
    from headrace.engine.engine import torch_threads
    from headrace.engine.loader import thread_count
    from headrace.kernels.backend import open_backend
    from headrace.models.resolver import resolve

    with Display() as display:
        path = resolve(load.name, display, mmproj=False)
    backend = open_backend(config.device, config.products)
    with torch_threads(thread_count(config.offload)):
        stage = LocalStage(str(backend.device), path, backend, config.offload)
        own = Worker(stage, describe(stage.name, backend, config.offload))
        try:
            listener = Listener(address)
        except (OSError, UnicodeError) as error:
            raise HeadraceError(f"cannot listen on {address}: {getattr(error, 'strerror', error)}") from None
        if not resolves_to_loopback(address.host):
            log.warning("anyone who can reach this address can use the worker, and read what it is sent")
        log.info("Waiting for a server on %s", listener.address)
        announce(listener.address)
        signal.signal(
            signal.SIGINT, signal.SIG_DFL
        )  # it has nothing to save, and gloo's waits ignore signals
        own.serve(listener, once=once)
