"""What a picture is made from. This module imports neither PyTorch nor `diffusers`."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from headrace import limits
from headrace.errors import HeadraceError
from headrace.formats.image_models import Family
from headrace.text.escaping import check_unicode

SEEDS = 2**63


class Defaults(NamedTuple):
    side: int
    steps: int
    guidance: float


DEFAULTS: dict[tuple[Family, bool], Defaults] = {  # by whether the model is a distilled "Turbo"
    ("sd", False): Defaults(512, 50, 7.5),
    ("sd", True): Defaults(512, 4, 1.0),
    ("sdxl", False): Defaults(1024, 50, 5.0),
    ("sdxl", True): Defaults(512, 4, 1.0),
    ("z-image", False): Defaults(1024, 50, 5.0),
    ("z-image", True): Defaults(1024, 8, 1.0),
}


@dataclass(frozen=True)
class ImageRequest:
    """What is None takes the model's default."""

    prompt: str
    seed: int
    size: tuple[int, int] | None = None  # width and height
    steps: int | None = None
    guidance: float | None = None  # classifier-free, where 1 is none
    negative_prompt: str = ""

    def __post_init__(self) -> None:
        if not self.prompt.strip():
            raise HeadraceError("the prompt is empty")
        for name, text in (("the prompt", self.prompt), ("the negative prompt", self.negative_prompt)):
            limits.check(name, len(text), limits.IMAGE_PROMPT_CHARACTERS, "characters")
            check_unicode(text)
        if not 0 <= self.seed < SEEDS:
            raise HeadraceError(f"the seed must be from 0 to {SEEDS - 1}, not {self.seed}")
        if self.steps is not None and not 1 <= self.steps <= limits.DIFFUSION_STEPS:
            raise HeadraceError(f"there must be from 1 to {limits.DIFFUSION_STEPS} steps, not {self.steps}")
        if self.guidance is not None and not 0 <= self.guidance <= limits.GUIDANCE:
            raise HeadraceError(f"the guidance must be from 0 to {limits.GUIDANCE}, not {self.guidance}")
        if self.size:
            limits.check("the size", math.prod(self.size), limits.GENERATED_PIXELS, "pixels")
            limits.check("the size", max(self.size), limits.GENERATED_SIDE, "pixels on a side")


def parse_size(text: str) -> tuple[int, int] | None:
    if text == "auto":
        return None
    if not (found := re.fullmatch(r"([1-9][0-9]{0,8})[xX]([1-9][0-9]{0,8})", text.strip())):
        raise HeadraceError(f"the size must be like 1024x768, or auto, not {text[:40]!r}")
    return int(found[1]), int(found[2])
