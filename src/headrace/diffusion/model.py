"""A loaded image generation model."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import diffusers
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from headrace.diffusion.settings import DEFAULTS, ImageRequest
from headrace.diffusion.streaming import Streamer
from headrace.diffusion.weights import stream_linears
from headrace.diffusion.z_image import load_z_image
from headrace.errors import BudgetError, HeadraceError, ModelError
from headrace.formats.image_models import PIPELINES, Family, image_family
from headrace.kernels.backend import Backend, open_backend
from headrace.models.catalog import parse_hub_name
from headrace.offload.budgets import budgets, ram_budget
from headrace.planner.memory import tightest
from headrace.progress import Progress, silent
from headrace.sizes import MIB, format_size

log = logging.getLogger(__name__)

LIBRARY_BYTES = 256 * MIB  # of the GPU, for cuBLAS's and cuDNN's code
Z_IMAGE_TOKENS = 512
VAE_TILES = (512, 256)  # pixels, tried in turn if a whole picture does not fit


@dataclass(frozen=True)
class ImageConfig:
    device: str = "auto"
    vram: int | None = None
    vae: Path | None = None
    text_encoder: Path | None = None
    config: Path | None = None  # a pipeline's folder, for the settings and tokenizers that one file lacks


class ImageModel:
    """Use it from one thread at a time, and close it."""

    def __init__(self, name: str, config: ImageConfig) -> None:
        """`name` is a file, a folder or a repository on the hub."""
        for library in (diffusers, transformers):
            library.utils.logging.set_verbosity_error()
            library.utils.logging.disable_progress_bar()
        backend, path = open_backend(config.device), _locate(name)
        if not (family := image_family(path)):
            raise ModelError(f"{path} is none of Stable Diffusion 1.5, SDXL and Z-Image")
        self.path, turbo = path, _is_turbo(path)
        self.defaults, self._encoder = DEFAULTS[family, turbo], None
        log.info(
            "%s%s: by default %d pixels, %d steps and a guidance of %g",
            family,
            " turbo" * turbo,
            *self.defaults,
        )
        # Z-Image's activations overflow float16, and so do those of SDXL's VAE.
        with _loading(path):
            if family == "z-image":
                parts = config.vae, config.text_encoder
                self.pipeline, self._encoder = load_z_image(path, *parts, backend.ffn_dtype, turbo=turbo)
            else:
                self.pipeline = _load_stable_diffusion(path, family, config, backend, turbo=turbo)
        self.streamer = Streamer(backend, _budget(backend.device, config.vram))
        self._attach(self.pipeline, backend.device)

    def check(self, request: ImageRequest) -> ImageRequest:
        """Returns it with the defaults filled in, or raises if this model cannot follow it."""
        side, steps, guidance = self.defaults
        guidance = guidance if request.guidance is None else max(1.0, request.guidance)
        size, unit = request.size or (side, side), self.pipeline.image_processor.config.vae_scale_factor
        if size[0] % unit or size[1] % unit:
            raise HeadraceError(
                f"this model's pictures have sides that are multiples of {unit}, not {size[0]}x{size[1]}"
            )
        if request.negative_prompt and guidance == 1:
            raise HeadraceError("a negative prompt needs a guidance above 1")
        for name, text in (("prompt", request.prompt), ("negative prompt", request.negative_prompt)):
            if self._encoder:
                tokens, most = len(self._encoder.tokens(text)), Z_IMAGE_TOKENS
            else:
                tokens, most = (
                    len(self.pipeline.tokenizer.encode(text)),
                    self.pipeline.tokenizer.model_max_length,
                )
            if tokens > most:
                raise HeadraceError(f"the {name} has {tokens} tokens, and this model reads only {most}")
        return replace(request, size=size, steps=request.steps or steps, guidance=guidance)

    def generate(self, request: ImageRequest, progress: Progress = silent) -> Image.Image:
        """Raising from `progress` stops it."""
        request = self.check(request)
        assert request.size and request.steps

        def after_step(
            pipeline: Any, step: int, timestep: object, tensors: dict[str, Tensor]
        ) -> dict[str, Tensor]:
            if not tensors["latents"].isfinite().all():  # which also waits for the device
                raise HeadraceError(
                    f"{self.path} gave values that are not finite; its weights may be damaged"
                )
            progress("Denoising", step + 1, pipeline.num_timesteps)
            if step + 1 < pipeline.num_timesteps:
                self.streamer.settle()
            return tensors

        self.streamer.backend.activate()
        try:
            with torch.no_grad():
                progress("Denoising", 0, request.steps)
                result = self.pipeline(
                    **self._conditions(request),
                    width=request.size[0],
                    height=request.size[1],
                    num_inference_steps=request.steps,
                    generator=torch.Generator().manual_seed(request.seed),  # the same noise on any device
                    callback_on_step_end=after_step,
                )
        except torch.OutOfMemoryError:
            room = format_size(self.streamer.budget or 0)
            raise BudgetError(
                f"a picture of this size needs more than the {room} that it has; see --vram"
            ) from None
        finally:
            self.streamer.release()
        if any(getattr(result, "nsfw_content_detected", None) or ()):  # the picture is then all black
            raise HeadraceError("this model's own safety checker withheld the picture; try another seed")
        picture: Image.Image = result.images[0]
        return picture

    def close(self) -> None:
        self.streamer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _conditions(self, request: ImageRequest) -> dict[str, Any]:
        assert request.guidance
        if not self._encoder:
            negative = request.negative_prompt or None
            return {"prompt": request.prompt, "negative_prompt": negative, "guidance_scale": request.guidance}
        return {
            "prompt_embeds": [self._encoder(request.prompt)],
            "negative_prompt_embeds": [self._encoder(request.negative_prompt)]
            if request.guidance > 1
            else [],
            "guidance_scale": request.guidance - 1,  # it counts from none
        }

    def _attach(self, pipeline: Any, device: torch.device) -> None:
        """Each model takes the device as the pipeline calls it."""
        kind, vae = type(pipeline), pipeline.vae
        pipeline.__class__ = type(kind.__name__, (kind,), {"_execution_device": device})
        pipeline.set_progress_bar_config(disable=True)
        for model in (*pipeline.components.values(), self._encoder):
            if isinstance(model, nn.Module):
                self.streamer.adopt(model)
        vae.decode = partial(self._decode, vae, vae.decode)
        if device.type == "cuda":
            self.streamer.pin(
                pipeline.transformer if self._encoder else pipeline.unet, ram_budget(device, None).weights
            )

    def _decode(self, vae: Any, decode: Callable[..., object], latents: Tensor, **options: Any) -> object:
        self.streamer.bring(vae)
        vae.disable_tiling()
        for tile in VAE_TILES:
            try:
                return decode(latents.to(vae.dtype), **options)
            except RuntimeError:  # for want of memory, which cuDNN reports as having found no engine
                log.info("The picture is decoded in tiles of %d pixels, to fit in memory", tile)
                vae.tile_sample_min_size, vae.tile_latent_min_size = (
                    tile,
                    tile // self.pipeline.vae_scale_factor,
                )
                vae.enable_tiling()
        return decode(latents.to(vae.dtype), **options)


def _load_stable_diffusion(
    path: Path, family: Family, config: ImageConfig, backend: Backend, *, turbo: bool
) -> Any:
    if config.vae or config.text_encoder:
        raise HeadraceError(f"--vae and --text-encoder are for Z-Image; {path} has its own")
    kind = getattr(diffusers, next(name for name, own in PIPELINES.items() if own == family))
    options: dict[str, Any] = {"dtype": backend.dtype} | (
        {"add_watermarker": False} if family == "sdxl" else {}
    )
    if path.is_dir():
        variant = None if any(path.glob("unet/diffusion_pytorch_model.safetensors*")) else "fp16"
        pipeline = kind.from_pretrained(
            path, use_safetensors=True, variant=variant, local_files_only=True, **options
        )
    else:
        pipeline = kind.from_single_file(str(path), config=config.config and str(config.config), **options)
        if turbo:  # the file names no scheduler, and the usual one would stop short of pure noise
            scheduler = diffusers.EulerAncestralDiscreteScheduler
            pipeline.scheduler = scheduler.from_config(pipeline.scheduler.config, timestep_spacing="trailing")
    pipeline.vae.to(backend.ffn_dtype)
    for name, model in pipeline.components.items():
        if isinstance(model, nn.Module) and name != "vae":
            stream_linears(model, backend.dtype)
        elif isinstance(model, transformers.PreTrainedTokenizerBase):
            model.split_special_tokens = True
    return pipeline


def _locate(name: str) -> Path:
    if (path := Path(name)).exists():
        return path
    if not ((hub_name := parse_hub_name(name)) and hub_name.is_bare):
        raise ModelError(f"{name} does not exist; an image model is a file, a folder or owner/repo")
    with _loading(path):
        return Path(diffusers.DiffusionPipeline.download(hub_name.repository, use_safetensors=True))


def _is_turbo(path: Path) -> bool:
    """Only a name tells. In the hub's cache, that is the repository's."""
    path = path.absolute()
    named = path.parents[1] if path.parent.name == "snapshots" else path
    return "turbo" in named.name.lower()


def _budget(device: torch.device, vram: int | None) -> int | None:
    if device.type == "cpu":
        return vram
    if (nbytes := (limit := tightest(budgets(device, vram, None, LIBRARY_BYTES), 0)).arena_bytes(0)) <= 0:
        raise BudgetError(f"{limit.name} ({format_size(limit.nbytes)}) is too small for any picture")
    return nbytes


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        yield
    except HeadraceError:
        raise
    except Exception as error:  # the libraries raise all kinds for a file that they cannot use
        raise ModelError(f"cannot load {path}: {str(error).strip().partition(chr(10))[0]}") from error
