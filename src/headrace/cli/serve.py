"""`headrace serve`."""

from typing import Annotated

from typer import Option

from headrace.cli.loading import (
    CacheTypeK,
    CacheTypeV,
    Context,
    Device,
    Model,
    ModelFlag,
    Products,
    Ram,
    Vram,
    loader,
)


def serve(
    model: Model = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8080,
    model_flag: ModelFlag = None,
    device: Device = "auto",
    context: Context = None,
    vram: Vram = None,
    ram: Ram = None,
    cache_type_k: CacheTypeK = "f16",
    cache_type_v: CacheTypeV = "f16",
    products: Products = "auto",
) -> None:
    """Answer llama-server's requests over HTTP."""
    load = loader(model, model_flag, device, vram, ram, cache_type_k, cache_type_v, products)

    from headrace.server.serve import serve

    serve(lambda: load(context), host, port)
