"""Idefics3 and SmolVLM: SigLIP on square tiles and an overview, with a pixel shuffle."""

import math

import torch
from PIL import Image
from torch import Tensor

from headrace.vision.layers import Block, EncoderOps, Mlp, VisionLoader
from headrace.vision.projector import PatchEmbedding, Patches, PositionGrid, Projector, add_positions, upload
from headrace.vision.sizes import TokenRange, with_longer_side

LANCZOS = Image.Resampling.LANCZOS
MAX_TILES_ACROSS = 6  # that the vocabulary has names for


class Idefics3(Projector):
    architectures = ("llama",)
    markers = ("<fake_token_around_image>", "<fake_token_around_image>")

    def __init__(self, loader: VisionLoader) -> None:
        super().__init__(loader, loader.count("vision.projector.scale_factor", 2))
        self.embedding, self.positions = PatchEmbedding(loader, self.patch), PositionGrid(loader)
        self.blocks = [Block(view, _load_mlp(view), None) for view in loader.blocks()]
        self.norm = loader.norm("v.post_ln", self.width)
        self.projection = loader.linear("mm.model.fc", self.output_width, self.width * self.merge**2)
        self.side = self.positions.side * self.patch
        if self.side % self.unit:
            loader.refuse(f"its tiles of {self.side} pixels cannot be divided into tokens of {self.unit}")
        self.longer_side = min(
            loader.count("vision.preproc_image_size", self.side), MAX_TILES_ACROSS * self.side
        )
        self.tile_tokens = (self.side // self.unit) ** 2

    def split(self, image: Image.Image, tokens: TokenRange) -> list[str | Image.Image]:
        side, marker = self.side, self.markers[0]
        across = max(1, math.isqrt(max(0, tokens.most // self.tile_tokens - 1)))
        image = image.resize(with_longer_side(image.size, min(self.longer_side, across * side), 2), LANCZOS)
        image = image.resize(with_longer_side(image.size, -(-max(image.size) // side) * side, side), LANCZOS)
        overview: list[str | Image.Image] = [
            f"{marker}<global-img>",
            image.resize((side, side), LANCZOS),
            marker,
        ]
        if max(image.size) <= side:
            return overview
        parts: list[str | Image.Image] = []
        for row, top in enumerate(range(0, image.height, side), 1):
            for column, left in enumerate(range(0, image.width, side), 1):
                parts += [
                    f"{marker}<row_{row}_col_{column}>",
                    image.crop((left, top, left + side, top + side)),
                ]
            parts.append("\n")
        return [*parts, "\n", *overview]

    def largest_tile(self, most: int) -> int:
        return self.tile_tokens

    def position_embeddings(self, rows: int, columns: int) -> Tensor:
        return self.positions.resized(rows, columns, "bilinear", align_corners=True)

    def __call__(self, ops: EncoderOps, patches: Patches, out: Tensor) -> None:
        x, positions = self.embedding(ops, patches), upload(ops, patches.positions, torch.int64)
        add_positions(ops, x, patches)
        for block in self.blocks:
            block(ops, x, positions)
        tokens = x.view(out.shape[1], -1)
        for rows in ops.chunks(len(tokens), [self.projection]):
            normed = self.norm(ops, tokens[rows].view(-1, self.width))
            self.projection.into(ops, normed.view(tokens[rows].shape), out[0, rows])


def _load_mlp(view: VisionLoader) -> Mlp:
    """Older files have the two names the wrong way round."""
    swapped = view.tensor("ffn_up.weight", None, None).shape[1] != view.width
    names = ("ffn_down", "ffn_up") if swapped else ("ffn_up", "ffn_down")
    return Mlp.plain(view, names, view.width, view.width, exact=False)
