"""Gemma 4's encoders: a transformer whose patches are averaged in threes by threes, and the unified one."""

import torch
from torch import Tensor

from headrace.vision.layers import PYTORCH_EPSILON, AxialRope, Block, EncoderOps, Mlp, VisionLoader
from headrace.vision.projector import PatchEmbedding, Patches, Projector, add_positions, upload
from headrace.vision.sizes import TokenRange

CAUSAL_WIDTHS = (1536, 2560)  # E2B's and E4B's. No key says that their image tokens see only earlier ones


class _Gemma4(Projector):
    architectures = ("gemma4",)
    markers = ("<|image>", "<image|>")
    default_tokens = TokenRange(70, 1120)

    def __init__(self, loader: VisionLoader, merge: int, patch: int = 0) -> None:
        super().__init__(loader, merge, patch)
        self.bidirectional = self.output_width not in CAUSAL_WIDTHS
        _, count, _ = shape = loader.tensor("v.position_embd.weight", 2, None, self.width).shape
        self.most_tokens = count // merge
        self._tables = loader.raw_vector("v.position_embd.weight", *shape)
        self.norm = loader.plain_norm()
        self.projection = loader.linear("mm.input_projection", self.output_width, self.width)

    def position_embeddings(self, rows: int, columns: int) -> Tensor:
        by_column, by_row = self._tables.read().reshape(2, -1, self.width)
        return torch.tensor(by_row[:rows, None]) + torch.tensor(by_column[:columns])


class Gemma4V(_Gemma4):
    def __init__(self, loader: VisionLoader) -> None:
        super().__init__(loader, loader.count("vision.projector.scale_factor", 3))
        self.mean, self.std = self.mean + self.std / 2, self.std / 2  # it takes values from -1 to 1
        self.embedding, rope = PatchEmbedding(loader, self.patch), AxialRope(loader, 100, by_halves=True)
        self.blocks = [
            Block(view, Mlp.gated(view, "ffn_", self.width, "geglu"), rope, scale=1, v_norm=True)
            for view in loader.blocks()
        ]
        self.offset, self.gain = (
            loader.optional_vector(f"v.std_{end}", self.width) for end in ("bias", "scale")
        )

    def __call__(self, ops: EncoderOps, patches: Patches, out: Tensor) -> None:
        x, positions = self.embedding(ops, patches), upload(ops, patches.positions, torch.int64)
        add_positions(ops, x, patches)
        for block in self.blocks:
            block(ops, x, positions)
        tokens = x.view(out.shape[1], -1, self.width)
        for rows in ops.chunks(len(tokens), [self.projection]):
            pooled = ops.cast(tokens[rows, 0], torch.float32)
            for patch in range(1, self.merge**2):
                ops.kernels.add(pooled, tokens[rows, patch])
            ops.kernels.scale(pooled, self.width**0.5 / self.merge**2)
            if self.offset and self.gain:
                ops.kernels.add(pooled, ops[self.offset].expand(pooled.shape), -1)
                ops.kernels.scale(pooled, ops[self.gain])
            self.projection.into(ops, self.norm(ops, pooled), out[0, rows])


class Gemma4Unified(_Gemma4):
    """It has no transformer: each token is one large patch, and the language model does the rest."""

    def __init__(self, loader: VisionLoader) -> None:
        patch = loader.count("vision.patch_size") * loader.count("vision.projector.scale_factor", 3)
        super().__init__(loader, 1, patch)
        self.bidirectional, sizes = True, (3 * patch**2, self.width, self.width)
        self.embedding = loader.linear("v.patch_embd", self.width, sizes[0])
        self.pixel_norm, self.patch_norm, self.position_norm = (
            loader.norm(f"v.patch_norm.{number}", size, PYTORCH_EPSILON)
            for number, size in enumerate(sizes, 1)
        )

    def __call__(self, ops: EncoderOps, patches: Patches, out: Tensor) -> None:
        assert patches.position_embeddings is not None
        for rows in ops.chunks(out.shape[1], [self.embedding, self.projection]):
            x = self.embedding(ops, self.pixel_norm(ops, upload(ops, patches.pixels[rows], torch.float32)))
            self.patch_norm(ops, x, out=x)
            ops.kernels.add(x, upload(ops, patches.position_embeddings[rows], torch.float32))
            self.projection.into(ops, self.norm(ops, self.position_norm(ops, x, out=x)), out[0, rows])
