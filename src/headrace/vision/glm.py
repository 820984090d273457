"""GLM's encoders: like Qwen's, with RMS norms and gated MLPs, and merged by a convolution."""

from typing import ClassVar

import torch
from PIL import Image
from torch import Tensor

from headrace.kernels.operands import Activation, LimitedActivation
from headrace.vision.layers import PYTORCH_EPSILON, AxialRope, Block, EncoderOps, Mlp, VisionLoader
from headrace.vision.projector import PatchEmbedding, Patches, PositionGrid, Projector, add_positions, upload
from headrace.vision.sizes import TokenRange, padded_grid


class Glm4V(Projector):
    architectures: ClassVar[tuple[str, ...]] = ("glm4moe",)
    markers = ("<|begin_of_image|>", "<|end_of_image|>")
    mrope = True

    def __init__(self, loader: VisionLoader) -> None:
        super().__init__(loader, loader.count("vision.spatial_merge_size", 2))
        width, out, rope = self.width, self.output_width, AxialRope(loader, 10000)
        limit = loader.real("vision.swiglu_clamp", 0.0)
        activation: Activation = LimitedActivation("limited_swiglu", limit, limit) if limit else "swiglu"
        self.embedding = PatchEmbedding(loader, self.patch)
        self.embedding_norm = loader.optional_norm("v.norm_embd", width)
        self.positions = PositionGrid(loader) if loader.has("v.position_embd.weight") else None
        self.blocks = [
            Block(view, Mlp.gated(view, "ffn_", width, activation), rope) for view in loader.blocks()
        ]
        self.norm = loader.norm("v.post_ln", width)
        self.downsample = loader.linear("mm.patch_merger", out, width * self.merge**2)
        self.projection = loader.linear("mm.model.fc", out, out)
        self.projection_norm = loader.norm("mm.post_norm", out, PYTORCH_EPSILON)
        self.mlp = Mlp.gated(loader, "mm.", out, activation)

    def position_embeddings(self, rows: int, columns: int) -> Tensor | None:
        return (
            self.positions.resized(rows, columns, "bicubic", align_corners=False) if self.positions else None
        )

    def __call__(self, ops: EncoderOps, patches: Patches, out: Tensor) -> None:
        x, positions = self.embedding(ops, patches), upload(ops, patches.positions, torch.int64)
        if self.embedding_norm:
            self.embedding_norm(ops, x, out=x)
        add_positions(ops, x, patches)
        for block in self.blocks:
            block(ops, x, positions)
        tokens, out = self.norm(ops, x, out=x).view(out.shape[1], -1, self.width), out[0]
        for rows in ops.chunks(len(out), [self.downsample, self.projection]):
            by_channel = ops.cast(tokens[rows].transpose(1, 2), ops.dtype).flatten(1)
            projected = self.projection(ops, self.downsample(ops, by_channel, ops.ffn_dtype))
            ops.kernels.gelu(self.projection_norm(ops, projected, out=out[rows]), exact=True)
        for rows in ops.chunks(len(out), self.mlp.linears):
            self.mlp.into(ops, ops.cast(out[rows], ops.dtype), out[rows])


class Glm5V(Glm4V):
    """Its language model has no RoPE. Images are padded, not stretched."""

    architectures = ("glm5-next", "glm5next")
    mrope = False
    default_tokens = TokenRange(16, 8000)

    def split(self, image: Image.Image, tokens: TokenRange) -> list[str | Image.Image]:
        size, canvas = padded_grid(image.size, self.unit, tokens)
        return [
            self.markers[0],
            image.resize(size, Image.Resampling.BICUBIC).crop((0, 0, *canvas)),
            self.markers[1],
        ]
