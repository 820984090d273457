"""Qwen3-VL's encoder, which Qwen3.5 and its successors keep, without the deepstack outputs."""

import torch
from torch import Tensor

from headrace.layers.norm import Norm
from headrace.vision.layers import AxialRope, Block, EncoderOps, Mlp, VisionLoader
from headrace.vision.projector import PatchEmbedding, Patches, PositionGrid, Projector, add_positions, upload


class Qwen3VL(Projector):
    architectures = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp")
    markers = ("<|vision_start|>", "<|vision_end|>")
    mrope = True

    def __init__(self, loader: VisionLoader) -> None:
        super().__init__(loader, loader.count("vision.spatial_merge_size", 2))
        width, merged, rope = self.width, self.width * self.merge**2, AxialRope(loader, 10000)
        self.embedding, self.positions = PatchEmbedding(loader, self.patch), PositionGrid(loader)
        self.blocks = [
            Block(view, Mlp.plain(view, ("ffn_up", "ffn_down"), width, width, exact=False), rope)
            for view in loader.blocks()
        ]
        self.merger = Merger(loader, loader.norm("v.post_ln", width), ("mm.0", "mm.2"), merged)
        views = {index: loader.within(f"v.deepstack.{index}.") for index in range(len(self.blocks))}
        self.deepstack_mergers = {
            index: Merger(view, view.norm("norm", merged), ("fc1", "fc2"), merged)
            for index, view in views.items()
            if view.has("norm.weight")
        }
        self.deepstack = len(self.deepstack_mergers)

    def position_embeddings(self, rows: int, columns: int) -> Tensor:
        return self.positions.resized(rows, columns, "bilinear", align_corners=True)

    def __call__(self, ops: EncoderOps, patches: Patches, out: Tensor) -> None:
        x, positions = self.embedding(ops, patches), upload(ops, patches.positions, torch.int64)
        add_positions(ops, x, patches)
        tokens, deepstack = x.view(out.shape[1], -1), iter(out[1:])
        for index, block in enumerate(self.blocks):
            block(ops, x, positions)
            if index in self.deepstack_mergers:
                self.deepstack_mergers[index](ops, tokens, next(deepstack))
        self.merger(ops, tokens, out[0])


class Merger:
    """An MLP on a token's patches side by side. The norm covers either one of them or all."""

    def __init__(self, loader: VisionLoader, norm: Norm, names: tuple[str, str], width: int) -> None:
        self.norm, self.mlp = norm, Mlp.plain(loader, names, width, loader.output_width, exact=True)

    def __call__(self, ops: EncoderOps, tokens: Tensor, out: Tensor) -> None:
        assert self.norm.weight
        for rows in ops.chunks(len(tokens), self.mlp.linears):
            normed = self.norm(ops, tokens[rows].view(-1, self.norm.weight.size))
            self.mlp.into(ops, normed.view(tokens[rows].shape), out[rows])
