"""Image tokens. Their ids are negative, and hashed from the image, so caches match images as they do text.

With M-RoPE an image takes only as many positions as its longer side has tokens. Each id says whether its
token takes one, so the positions of a sequence follow from its ids alone.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from headrace.formats.image import ImageFile

HASH_BITS = 30
TAKES_POSITION_FROM = -(1 << HASH_BITS)  # the lowest id of a token that does


class Tile(NamedTuple):
    """What the encoder takes at once: a whole image or, for a projector that splits them, a part."""

    image: "ImageFile"
    number: int
    rows: int  # of tokens
    columns: int

    def ids(self, seed: bytes, mrope: bool) -> list[int]:
        """`seed` stands for all else that the embeddings depend on."""
        digest = hashlib.shake_128(seed + self.image.digest + repr(self[1:]).encode())
        words = np.frombuffer(digest.digest(4 * self.rows * self.columns), "<u4").astype(np.int64)
        y, x = self.grid()
        takes_position = (y == 0) | ((x == 0) & (y >= self.columns)) | (not mrope)
        ids = -1 - (words >> (32 - HASH_BITS))
        return list(np.where(takes_position, ids, ids + TAKES_POSITION_FROM).tolist())

    def grid(self) -> np.ndarray:
        """[2, tokens]: the row and column of each."""
        return np.indices((self.rows, self.columns)).reshape(2, -1)


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """Where a tile's tokens are in a prompt."""

    tile: Tile
    start: int

    @property
    def stop(self) -> int:
        return self.start + self.tile.rows * self.tile.columns

    def overlap(self, indices: range) -> range:
        return range(max(self.start, indices.start), min(self.stop, indices.stop))


class Prompt(NamedTuple):
    ids: list[int]
    images: Sequence[ImageSpan] = ()


def without_images(tokens: Sequence[int], spans: Iterable[ImageSpan]) -> list[int]:
    """Unlike `text_tokens`, it keeps a negative id that belongs to no image, for it to be refused."""
    text, start = list[int](), 0
    for span in spans:
        text += tokens[start : span.start]
        start = span.stop
    return [*text, *tokens[start:]]


def text_tokens(tokens: Sequence[int]) -> Sequence[int]:
    return tokens if min(tokens, default=0) >= 0 else [token for token in tokens if token >= 0]


def position_delta(tokens: Sequence[int]) -> int:
    """What these tokens add to the position of the next, beyond their number: 0 or less."""
    if min(tokens, default=0) >= TAKES_POSITION_FROM:
        return 0
    return -int(np.count_nonzero(np.array(tokens) < TAKES_POSITION_FROM))


def text_positions(tokens: Sequence[int], first: int) -> np.ndarray:
    """The position of each token that is text or begins an image, given the `first` one's."""
    takes_position = np.array(tokens) >= TAKES_POSITION_FROM
    return np.asarray(first + np.cumsum(takes_position) - takes_position, np.int64)
