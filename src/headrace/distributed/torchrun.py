"""Under `torchrun`, rank 0 runs the command, and every other rank is one of its workers."""

import socket
from contextlib import closing
from os import environ

from torch.distributed.rendezvous import rendezvous

from headrace.config import Address


def own_address() -> Address:
    """Any port, on the interface that leads to rank 0. No packet is sent to find it."""
    family, kind, _, _, master = socket.getaddrinfo(environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
    with closing(socket.socket(family, kind)) as probe:
        probe.connect(master)
        return Address(probe.getsockname()[0], 0)


def exchange_addresses(own: Address | None) -> list[str]:
    """A worker gives its own. Rank 0 gives None, and gets those of all the workers."""
    store, rank, ranks = next(rendezvous("env://"))
    prefix = f"headrace/{environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    if own:
        store.set(f"{prefix}/{rank}", str(own))
        return []
    return [store.get(f"{prefix}/{other}").decode() for other in range(1, ranks)]
