"""Puts images into prompts. Any thread may use it."""

import hashlib
import threading
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING

from headrace import limits
from headrace.errors import ContextError
from headrace.formats.image import ImageFile
from headrace.vision.sizes import TokenRange
from headrace.vision.tokens import ImageSpan, Prompt, Tile

if TYPE_CHECKING:
    from PIL import Image

    from headrace.vision.projector import Projector

KEPT_DECODED = 4  # images, so that a new one is decoded once although it is checked before it is encoded
KEPT_LAYOUTS = 4 * limits.IMAGES  # so that those which an agent sends again are not decoded at all

Encode = Callable[[str], list[int]]


class ImageProcessor:
    def __init__(self, projector: "Projector", tokens: TokenRange, fingerprint: str) -> None:
        """`fingerprint` is that of the projector's file."""
        self.projector, self.tokens = projector, tokens
        self._seed = hashlib.sha256(repr((fingerprint, *tokens)).encode()).digest()
        self._split = lru_cache(KEPT_DECODED)(lambda image: projector.split(image.decode(), tokens))
        self._layouts: dict[bytes, list[str | tuple[int, int]]] = {}  # by digest, the latest last
        self._lock = threading.Lock()

    def expand(self, parts: Iterable[str | ImageFile], most: int) -> list[str | Tile]:
        """Replaces each image with its markers and tiles, and joins the texts. Raises for a damaged one.

        It gives up as soon as the images have more than `most` tokens.
        """
        expanded, tokens = list[str | Tile](), 0
        for part in parts:
            expanded += (own := [part] if isinstance(part, str) else self._layout(part))
            if (
                tokens := tokens + sum(one.rows * one.columns for one in own if isinstance(one, Tile))
            ) > most:
                raise ContextError(tokens, most)
        joined = list[str | Tile]()
        for is_text, run in groupby(expanded, lambda part: isinstance(part, str)):
            own = list(run)
            joined += ["".join(map(str, own))] if is_text else own
        return joined

    def tokenize(self, parts: Iterable[str | Tile], encode_first: Encode, encode: Encode) -> Prompt:
        ids, spans = list[int](), list[ImageSpan]()
        for part in parts:
            if isinstance(part, str):
                ids += encode(part) if ids else encode_first(part)
            else:
                spans.append(ImageSpan(part, len(ids)))
                ids += part.ids(self._seed, self.projector.mrope)
        return Prompt(ids, spans)

    def pixels(self, tile: Tile) -> "Image.Image":
        pixels = self._split(tile.image)[tile.number]
        assert not isinstance(pixels, str)
        return pixels

    def _layout(self, image: ImageFile) -> list[str | Tile]:
        unit = self.projector.unit
        with self._lock:
            layout = self._layouts.pop(image.digest, None)
        if layout is None:
            layout = [
                x if isinstance(x, str) else (x.height // unit, x.width // unit) for x in self._split(image)
            ]
        with self._lock:
            self._layouts[image.digest] = layout
            if len(self._layouts) > KEPT_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
        return [x if isinstance(x, str) else Tile(image, number, *x) for number, x in enumerate(layout)]
