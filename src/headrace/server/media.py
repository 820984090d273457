"""A prompt of /completion that has images."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from pydantic import BaseModel

from headrace.errors import HeadraceError
from headrace.formats.image import ImageFile
from headrace.server.json_io import Items
from headrace.server.tokenization import check_context
from headrace.vision.tokens import Prompt

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

MEDIA_MARKER = "<__media__>"


class MediaPrompt(BaseModel):
    prompt_string: str
    multimodal_data: Items[str]

    def encode(self, engine: "Engine", images: Iterator[ImageFile], context: int) -> Prompt:
        """Takes one of `images` for each marker."""
        if not engine.images:
            raise HeadraceError("multimodal_data needs a vision projector; start the server with --mmproj")
        first, *texts = self.prompt_string.split(MEDIA_MARKER)
        if len(texts) != (count := len(self.multimodal_data)):
            raise HeadraceError(f"prompt_string has {MEDIA_MARKER} {len(texts)} times, for {count} images")
        check_context(engine.tokenizer, [self.prompt_string], context)
        parts: list[str | ImageFile] = [first, *(part for text in texts for part in (next(images), text))]
        encode = engine.tokenizer.encode
        return engine.images.tokenize(
            engine.images.expand(parts, context), encode, partial(encode, add_special=False)
        )
