"""`headrace image`, and `serve` for a model that makes pictures."""

import logging
import secrets
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from typer import Argument, Option

from headrace.cli.access import AccessOptions
from headrace.cli.console import Display, say
from headrace.cli.options import Device, errors_prefixed, option_group
from headrace.errors import HeadraceError
from headrace.formats.atomic import FileKind, atomic_file, check_destination
from headrace.sizes import parse_size

if TYPE_CHECKING:
    from headrace.diffusion.model import ImageModel

log = logging.getLogger(__name__)

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
QUALITY = 95


@dataclass(frozen=True)
class ImageModelOptions:
    heading: ClassVar = "Image generation"

    vae: Annotated[Path | None, Option(metavar="PATH", help="Z-Image's VAE: a file or a folder.")] = None
    text_encoder: Annotated[
        Path | None,
        Option("--text-encoder", "--llm", metavar="PATH", help="Z-Image's Qwen3: a GGUF or a folder."),
    ] = None
    pipeline_config: Annotated[
        Path | None,
        Option(metavar="DIR", help="Settings for a Stable Diffusion file. Default: from the hub."),
    ] = None

    def load(self, name: str, device: str, vram: str | None) -> "ImageModel":
        with errors_prefixed("--vram"):
            nbytes = None if vram is None else parse_size(vram)
        if not all(map(find_spec, ("accelerate", "diffusers", "transformers"))):
            raise HeadraceError("image generation is an extra; in a clone, run pip install '.[image]'")

        from headrace.diffusion.model import ImageConfig, ImageModel

        return ImageModel(
            name, ImageConfig(device, nbytes, self.vae, self.text_encoder, self.pipeline_config)
        )

    def serve(
        self, name: str, device: str, vram: str | None, aliases: tuple[str, ...], access: AccessOptions
    ) -> None:
        from headrace.diffusion.server import ImageServer
        from headrace.server.router.workspace import attached_to_router

        server = ImageServer(min(aliases, default=Path(name).name), aliases)
        with attached_to_router(), server.listening(access.host, access.port, access.policy()) as url:
            log.info("Listening on %s", url)
            server.run(lambda: self.load(name, device, vram))


@option_group(ImageModelOptions)
def image(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A safetensors or GGUF file, a folder, or owner/repo.")
    ],
    parts: ImageModelOptions,
    prompt: Annotated[str, Option("-p", "--prompt", metavar="TEXT", help="What to show.")],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="A .png, .jpg or .webp to write.")],
    negative_prompt: Annotated[
        str, Option("-n", "--negative-prompt", metavar="TEXT", help="What to avoid.")
    ] = "",
    size: Annotated[str, Option(metavar="WxH", help="In pixels. Default: the model's.")] = "auto",
    steps: Annotated[int | None, Option(metavar="N", help="Of denoising. Default: the model's.")] = None,
    guidance: Annotated[
        float | None, Option("--guidance", "--cfg-scale", metavar="F", help="1: none. Default: the model's.")
    ] = None,
    seed: Annotated[int, Option("-s", "--seed", metavar="N", help="Of the noise; -1: a random one.")] = -1,
    force: Annotated[bool, Option("--force", help="Replace FILE if it exists.")] = False,
    device: Device = "auto",
    vram: Annotated[
        str | None, Option(metavar="SIZE", help="Most GPU memory to take. Default: what is free.")
    ] = None,
) -> None:
    """Make a picture with Stable Diffusion 1.5, SDXL or Z-Image."""
    from headrace.diffusion import settings

    seed = secrets.randbits(32) if seed == -1 else seed
    request = settings.ImageRequest(prompt, seed, settings.parse_size(size), steps, guidance, negative_prompt)
    if not (format := FORMATS.get(output.suffix.lower())):
        raise HeadraceError(f"{output} must end in one of {', '.join(FORMATS)}")
    check_destination(output, kind := FileKind("to be replaced without --force", lambda _: force))
    with parts.load(model, device, vram) as loaded, Display() as display:
        picture = loaded.generate(request, display)
    with atomic_file(output, kind=kind) as temporary:
        picture.save(temporary, format, quality=QUALITY)
    say(f"Wrote {output}, with the seed {seed}")
