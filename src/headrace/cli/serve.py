"""`headrace serve`."""

from typing import Annotated

from typer import Option

from headrace.cli.loading import Context, Loader, loads_a_model


@loads_a_model
def serve(
    load: Loader,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8080,
    context: Context = None,
) -> None:
    """Answer llama-server's requests over HTTP."""

    from headrace.server.serve import serve

    serve(lambda: load(context), host, port)
