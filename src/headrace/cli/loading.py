"""The options of every command that loads a model."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import headrace
from headrace.cli.console import Display
from headrace.errors import HeadraceError
from headrace.sizes import parse_size

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

CONTEXT_FLAGS = ("-c", "--ctx-size")

Model = Annotated[
    str | None,
    Argument(metavar="MODEL", help="A GGUF file or shard, a Hugging Face folder, or owner/repo[:quant]."),
]
ModelFlag = Annotated[str | None, Option("-m", "--model", metavar="MODEL", help="Another way to give MODEL.")]
Device = Annotated[str, Option("-dev", "--device", metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
Context = Annotated[
    int | None,
    Option(*CONTEXT_FLAGS, min=0, metavar="N", help="Context in tokens; 0: as trained. Default: what fits."),
]
Vram = Annotated[
    str | None, Option(metavar="SIZE", help="Most GPU memory to take, as in 8GiB. Default: what is free.")
]
Ram = Annotated[
    str | None, Option(metavar="SIZE", help="Most host memory to hold weights in. Default: what is free.")
]
CacheTypeK = Annotated[
    str, Option("-ctk", "--cache-type-k", metavar="TYPE", help="Of cached keys: f16 or q8_0.")
]
CacheTypeV = Annotated[
    str, Option("-ctv", "--cache-type-v", metavar="TYPE", help="Of cached values: f16 or q8_0.")
]
Products = Annotated[
    str, Option(metavar="TYPE", help="Multiply long prompts in fp16 or int8. auto measures the card.")
]


def loader(
    model: str | None,
    model_flag: str | None,
    device: str,
    vram: str | None,
    ram: str | None,
    cache_type_k: str,
    cache_type_v: str,
    products: str,
) -> Callable[[int | None], "Engine"]:
    """Checks the options now, and returns the slow part: a function from the context to the engine."""
    name = model or model_flag
    if not name:
        raise HeadraceError("give a MODEL: a GGUF file, a Hugging Face folder, or owner/repo[:quant]")
    if model and model_flag:
        raise HeadraceError(f"give one MODEL, not both {model!r} and -m {model_flag!r}")
    vram_bytes, ram_bytes = _size("--vram", vram), _size("--ram", ram)

    def load(context: int | None) -> "Engine":
        with Display() as display:
            return headrace.load(
                name,
                device=device,
                context=context,
                vram=vram_bytes,
                ram=ram_bytes,
                cache_type_k=cache_type_k,
                cache_type_v=cache_type_v,
                products=products,
                progress=display,
            )

    return load


def _size(flag: str, size: str | None) -> int | None:
    try:
        return None if size is None else parse_size(size)
    except HeadraceError as error:
        raise HeadraceError(f"{flag} {error}") from None
