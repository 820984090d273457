"""Image files, as requests bring them. Sizes are checked before anything is decoded."""

import base64
import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from headrace import limits
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    import PIL.Image
    import PIL.ImageFile

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
BACKGROUND = "white"  # behind transparent pixels


class ImageFile:
    """Two are equal if their bytes are. `name` is what errors call it."""

    def __init__(self, name: str, data: bytes) -> None:
        limits.check(name, len(data), limits.IMAGE_BYTES, "bytes")
        self.name, self.data, self.digest = name, data, hashlib.sha256(data).digest()
        with self._opened() as image:
            self.pixels, self._media_type = image.width * image.height, image.get_format_mimetype()
        limits.check(name, self.pixels, limits.IMAGE_PIXELS, "pixels")
        limits.check(name, max(image.size), limits.IMAGE_SIDE, "pixels on a side")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with Path(path).open("rb") as file:
                return cls(os.fspath(path), file.read(limits.IMAGE_BYTES + 1))
        except OSError as error:
            raise HeadraceError(f"cannot read {path}: {error.strerror}") from error

    @classmethod
    def from_base64(cls, name: str, text: str) -> Self:
        """Also takes a data URL. Its media type is not believed, since clients often give a wrong one."""
        start, comma, rest = text.partition(",")
        if comma and start.startswith("data:") and start.endswith(";base64"):
            text = rest
        elif ":" in text or not text:
            raise HeadraceError(
                f"{name} must be given as base64: the server fetches no link and opens no file"
            )
        try:
            return cls(name, base64.b64decode(text + "==", altchars=b"-_"))
        except ValueError as error:
            raise HeadraceError(f"{name} is not valid base64: {error}") from error

    @property
    def url(self) -> str:
        return f"data:{self._media_type};base64,{base64.b64encode(self.data).decode()}"

    def decode(self) -> "PIL.Image.Image":
        """The first frame in RGB, the right way up."""
        from PIL import Image, ImageOps

        with self._opened() as stored:
            stored.load()
            image: Image.Image = stored
            with suppress(Exception):  # viewers too show a picture whose EXIF is damaged
                image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
                image = image.point(lambda value: value / 256).convert("L")
            if image.has_transparency_data:
                image = Image.alpha_composite(
                    Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA")
                )
            return image.convert("RGB")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageFile) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @contextmanager
    def _opened(self) -> Iterator["PIL.ImageFile.ImageFile"]:
        from PIL import Image, UnidentifiedImageError

        try:
            with Image.open(io.BytesIO(self.data), formats=FORMATS) as image:
                yield image
        except Image.DecompressionBombError:
            raise limits.LimitError(self.name, limits.IMAGE_PIXELS, "pixels") from None
        except UnidentifiedImageError:
            raise HeadraceError(f"{self.name} is damaged, or none of {', '.join(FORMATS)}") from None
        except Exception as error:  # Pillow's decoders raise all kinds
            raise HeadraceError(f"{self.name} is damaged: {error}") from error


def read_images(sources: Sequence[str]) -> list[ImageFile]:
    """Reads a request's images from base64, and checks all that can be checked without decoding them."""
    limits.check("the request", len(sources), limits.IMAGES, "images")
    images = [ImageFile.from_base64(f"image {n} of {len(sources)}", own) for n, own in enumerate(sources, 1)]
    limits.check(
        "the request's images", sum(image.pixels for image in images), limits.REQUEST_PIXELS, "pixels"
    )
    return images
