"""The sizes to which images are scaled, by the rules that the models were trained with."""

import math
from bisect import bisect_right
from typing import NamedTuple


class Size(NamedTuple):
    width: int
    height: int


class TokenRange(NamedTuple):
    """Of one image."""

    least: int
    most: int


def nearest_grid(size: tuple[int, int], unit: int, tokens: TokenRange) -> Size:
    """Qwen's `smart_resize`: each side is a multiple of `unit`, a token's pixels."""
    sides, area = [round(side / unit) for side in size], math.prod(size)
    if math.prod(sides) > tokens.most:
        sides = [max(1, math.floor(side / math.sqrt(area / (tokens.most * unit**2)) / unit)) for side in size]
    elif math.prod(sides) < tokens.least:
        sides = [math.ceil(side * math.sqrt(tokens.least * unit**2 / area) / unit) for side in size]
    if math.prod(sides) > tokens.most:  # a sliver, or a range too narrow for whole rows
        shorter = min(*sides, math.isqrt(tokens.most))
        sides = [tokens.most // shorter, shorter][:: 1 if size[0] >= size[1] else -1]
    return Size(*(side * unit for side in sides))


def padded_grid(size: tuple[int, int], unit: int, tokens: TokenRange) -> tuple[Size, Size]:
    """GLM-5's rule, which keeps the aspect ratio. Returns the scaled image's size, and that with padding."""
    width, height = size

    def padded(*sides: float) -> Size:
        return Size(*(math.ceil(max(1, side) / unit) * unit for side in sides))

    def at_height(scaled: int) -> Size:
        return padded(width * scaled // height, scaled)

    canvas, least, most = padded(*size), tokens.least * unit**2, tokens.most * unit**2
    if math.prod(canvas) < least:
        canvas = padded(*(math.ceil(side * math.sqrt(least / (width * height))) for side in size))
    if math.prod(canvas) > most:
        fitting = bisect_right(range(1, height + 1), most, key=lambda scaled: math.prod(at_height(scaled)))
        canvas = at_height(fitting) if fitting else Size(tokens.most * unit, unit)
    scale = min(canvas.width / width, canvas.height / height, 1.0 if width * height >= least else math.inf)
    scaled = (max(1, min(limit, math.floor(side * scale))) for side, limit in zip(size, canvas, strict=True))
    return Size(*scaled), canvas


def with_longer_side(size: tuple[int, int], longer: int, step: int) -> Size:
    """The shorter side is rounded up to a multiple of `step`."""
    width, height = size
    shorter = int(longer / (width / height)) if width >= height else int(longer * (width / height))
    shorter = max(1, -(-shorter // step) * step)
    return Size(longer, shorter) if width >= height else Size(shorter, longer)
