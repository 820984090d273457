"""A vision encoder with its projection into a language model's embeddings: what an `mmproj` file holds."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from headrace.config import MAX_IMAGE_TOKENS
from headrace.formats.types import Type
from headrace.kernels.operands import Affine, Layout, Matrix
from headrace.layers.ops import Ops, align_words
from headrace.layers.weights import Vector
from headrace.vision.layers import EncoderOps, VisionLoader
from headrace.vision.sizes import TokenRange, nearest_grid


class Patches(NamedTuple):
    """A tile, on the host. The patches that merge into one token are consecutive."""

    pixels: Tensor  # float32 [patches, values], normalized
    positions: Tensor  # int64 [2, patches]: row and column
    position_embeddings: Tensor | None  # float32 [patches, width]


class Projector(ABC):
    architectures: ClassVar[tuple[str, ...]]  # of the language models that it can go with
    markers: ClassVar[tuple[str, str]]  # the special tokens around an image
    mrope: ClassVar[bool] = False
    default_tokens: ClassVar[TokenRange] = TokenRange(8, 4096)

    def __init__(self, loader: VisionLoader, merge: int, patch: int = 0) -> None:
        """A token stands for `merge` x `merge` patches, whose sides have `patch` pixels."""
        self.loader, self.width, self.output_width = loader, loader.width, loader.output_width
        self.merge, self.patch = merge, patch or loader.count("vision.patch_size")
        self.unit = self.merge * self.patch
        self.mean, self.std = (self._per_channel(f"clip.vision.image_{name}") for name in ("mean", "std"))
        self.deepstack = 0  # further embeddings of each token, which are added after the model's first layers
        self.bidirectional = False  # whether an image's tokens see each other in sliding-window layers
        self.most_tokens = MAX_IMAGE_TOKENS  # that it has positions for
        least, most = (
            loader.count(f"vision.image_{end}_pixels", 0) // self.unit**2 for end in ("min", "max")
        )
        self.tokens = TokenRange(least or self.default_tokens.least, most or self.default_tokens.most)

    def split(self, image: Image.Image, tokens: TokenRange) -> list[str | Image.Image]:
        """What stands for an image in a prompt: text, and tiles whose sides are multiples of `unit`."""
        size = nearest_grid(image.size, self.unit, tokens)
        return [self.markers[0], image.resize(size, Image.Resampling.BICUBIC), self.markers[1]]

    def largest_tile(self, most: int) -> int:
        """In tokens, for images of at most so many."""
        return most

    def patches(self, tile: Image.Image) -> Patches:
        rows, columns = tile.height // self.patch, tile.width // self.patch
        grid = torch.from_numpy(np.array(tile)).view(rows, self.patch, columns, self.patch, 3)
        pixels = self._in_order(grid.permute(0, 2, 4, 1, 3)).float().div_(255)
        pixels = pixels.sub_(self.mean[:, None, None]).div_(self.std[:, None, None]).flatten(1)
        positions = self._in_order(torch.from_numpy(np.indices((rows, columns))).permute(1, 2, 0))
        embeddings = self.position_embeddings(rows, columns)
        return Patches(
            pixels, positions.T.contiguous(), None if embeddings is None else self._in_order(embeddings)
        )

    @abstractmethod
    def position_embeddings(self, rows: int, columns: int) -> Tensor | None:
        """float32 [rows, columns, width], on the host."""

    @abstractmethod
    def __call__(self, ops: EncoderOps, patches: Patches, out: Tensor) -> None:
        """Writes float32 [1 + deepstack, tokens, output width]."""

    def _in_order(self, grid: Tensor) -> Tensor:
        """From [rows, columns, ...] to [patches, ...]."""
        blocks: Tensor = grid.unflatten(1, (-1, self.merge)).unflatten(0, (-1, self.merge))
        return blocks.transpose(1, 2).flatten(0, 3)

    def _per_channel(self, key: str) -> Tensor:
        values = self.loader.file.metadata.numbers(key)
        if values.shape != (3,):
            self.loader.refuse(f"{key} must have three values")
        return torch.tensor(values, dtype=torch.float32)


class PatchEmbedding:
    """A convolution whose stride is its size. Qwen's and GLM's span two frames; a picture fills both."""

    def __init__(self, loader: VisionLoader, patch: int) -> None:
        self._values, names = 3 * patch**2, ("v.patch_embd.weight", "v.patch_embd.weight.1")
        frames = [
            loader.raw_vector(name, loader.width, self._values) for name in names[: 1 + loader.has(names[1])]
        ]
        self._layout = layout = Layout(Type.F32, loader.width, align_words(self._values))  # for tensor cores

        def read() -> np.ndarray:
            matrix = np.sum([frame.read() for frame in frames], 0).reshape(layout.rows, -1)
            return np.pad(matrix, ((0, 0), (0, layout.width - self._values))).ravel()

        self._matrix = loader.add_vector(Vector(layout.rows * layout.width, read))
        self._bias = loader.optional_vector("v.patch_embd.bias", loader.width)

    def __call__(self, ops: EncoderOps, patches: Patches) -> Tensor:
        """Returns float32 [patches, width]."""
        x = ops.scratch.alloc(torch.float32, len(patches.pixels), self._layout.rows)
        matrix = Matrix(self._layout, ops[self._matrix].view(torch.uint8))
        for rows in ops.chunks(len(x)):
            pixels = upload(ops, patches.pixels[rows], ops.dtype, self._layout.width)
            ops.kernels.linear(pixels, matrix, x[rows], Affine(None, ops.optional(self._bias)))
        return x


def upload(ops: Ops, x: Tensor, dtype: torch.dtype, width: int = 0) -> Tensor:
    """Copies rows from the host, padded with zeros to `width`."""
    out = ops.scratch.alloc(dtype, len(x), width or x.shape[1])
    if x.is_meta:  # only the memory is being measured
        return out
    return out.copy_(F.pad(x, (0, width - x.shape[1])) if width > x.shape[1] else x)


def add_positions(ops: EncoderOps, x: Tensor, patches: Patches) -> None:
    if patches.position_embeddings is not None:
        for rows in ops.chunks(len(x)):
            ops.kernels.add(x[rows], upload(ops, patches.position_embeddings[rows], torch.float32))


class PositionGrid:
    """Learned embeddings for a square of patches."""

    def __init__(self, loader: VisionLoader) -> None:
        count = loader.tensor("v.position_embd.weight", None, loader.width).shape[0]
        self.side, self._table = (
            math.isqrt(count),
            loader.raw_vector("v.position_embd.weight", count, loader.width),
        )
        if self.side**2 != count:
            loader.refuse(f"its {count} position embeddings do not make a square")

    def resized(self, rows: int, columns: int, mode: str, *, align_corners: bool) -> Tensor:
        table = torch.tensor(self._table.read()).view(1, self.side, self.side, -1).permute(0, 3, 1, 2)
        return F.interpolate(table, (rows, columns), mode=mode, align_corners=align_corners)[0].permute(
            1, 2, 0
        )
