"""`headrace serve`."""

import signal
import sys
from typing import Annotated

from typer import Option

from headrace.cli.loading import Context, Loader, loads_a_model
from headrace.errors import HeadraceError


@loads_a_model
def serve(
    load: Loader,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8080,
    api_key: Annotated[
        str | None, Option(metavar="KEY,...", help="Ask every request but /health for one of these keys.")
    ] = None,
    cors_origins: Annotated[
        str | None, Option(metavar="ORIGIN,...", help="Let these web pages call the server; * is any.")
    ] = None,
    context: Context = None,
) -> None:
    """Answer OpenAI's, Anthropic's and llama-server's requests over HTTP."""

    from headrace.server.guard import Guard
    from headrace.server.serve import serve

    guard = Guard(_entries("--api-key", api_key), _entries("--cors-origins", cors_origins))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # unwinds, so that open requests get their error
    serve(lambda: load(context), host, port, guard)


def _entries(flag: str, value: str | None) -> tuple[str, ...]:
    entries = () if value is None else tuple(entry.strip() for entry in value.split(","))
    if "" in entries:  # as from an unset shell variable, which must not leave the server open
        raise HeadraceError(f"{flag} has an empty entry")
    return entries
