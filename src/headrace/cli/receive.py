"""`headrace receive`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from headrace.cli.console import say
from headrace.cli.listening import AllowedNames, entries
from headrace.sizes import parse_size


def receive(
    folder: Annotated[Path, Argument(metavar="DIR", help="The decoder's --slot-save-path.")],
    token: Annotated[str, Option(metavar="SECRET", help="What every request must give.")],
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8081,
    max_size: Annotated[str, Option(metavar="SIZE", help="The largest file to take.")] = "32GiB",
    allowed_hosts: AllowedNames = None,
) -> None:
    """Take slot files from another machine's `serve --decode-on`, for a llama-server on this one."""
    from headrace.server.receiver import receiving

    names = entries("--allowed-hosts", allowed_hosts)
    with receiving(folder, host, port, token, parse_size(max_size), names) as url:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        say(f"Listening on {url}")
        signal.pause()
