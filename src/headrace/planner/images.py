"""The memory that encoding an image borrows, and the largest image that a plan has room for."""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.errors import BudgetError
from headrace.formats.types import Type
from headrace.kernels.backend import Backend
from headrace.layers.scratch import Scratch, aligned
from headrace.layers.weights import Vector
from headrace.planner.dry_run import KernelRecorder
from headrace.planner.fit import check_widths
from headrace.planner.memory import SHORT_PASS, MemoryPlan
from headrace.planner.workspace import CHUNK_TOKENS
from headrace.sizes import format_size
from headrace.vision.layers import EncoderOps, Upload
from headrace.vision.projector import Patches, Projector
from headrace.vision.sizes import TokenRange

MIN_TOKENS = 64  # of the largest image; with fewer, little could be made out


class EncoderPlan:
    def __init__(self, projector: Projector, backend: Backend) -> None:
        loader = projector.loader
        check_widths(loader, loader.matrices, backend)
        # Weights in the activations' own type take the fastest GEMM. int8 has not been checked for images.
        in_bf16 = any(weight.layout.type is Type.BF16 for weight in loader.matrices)
        self.backend = replace(
            backend, int8_gemm=False, dtype=backend.ffn_dtype if in_bf16 else backend.dtype
        )
        self.projector, self.vector_bytes = projector, sum(aligned(4 * own.size) for own in loader.vectors)

    def fit(self, plan: MemoryPlan, tokens: TokenRange) -> tuple[MemoryPlan, TokenRange]:
        """Takes nothing from text: images shrink until a long pass's workspace and idle memory hold them."""
        projector, room = self.projector, plan.largest_workspace + plan.spare_bytes
        most = min(tokens.most, projector.most_tokens)
        if projector.bidirectional:  # then no pass or chunk may cut an image
            most = min(most, plan.longest_pass, CHUNK_TOKENS)
        while (nbytes := self.measure(projector.largest_tile(most))) > room and most > MIN_TOKENS:
            most = most * 3 // 4
        if nbytes > room or plan.longest_pass <= SHORT_PASS:
            raise BudgetError(
                f"there is no room for {projector.loader.file.path}, which needs {format_size(nbytes)}; "
                "raise --vram or -c"
            )
        added = max(0, nbytes - plan.largest_workspace)
        plan = replace(plan, pool_bytes=plan.pool_bytes + added, spare_bytes=plan.spare_bytes - added)
        return replace(plan, encoder_bytes=nbytes), TokenRange(min(tokens.least, most), most)

    def vectors_in(self, memory: Tensor) -> dict[Vector, Tensor]:
        scratch = Scratch(memory)
        return {vector: scratch.alloc(torch.float32, vector.size) for vector in self.projector.loader.vectors}

    def run(
        self, scratch: Scratch, patches: Patches, vectors: Tensor,
        upload: Upload | None, backend: Backend | None = None,
    ) -> Tensor:  # fmt: skip
        projector = self.projector
        tokens = len(patches.pixels) // projector.merge**2
        out = scratch.alloc(torch.float32, 1 + projector.deepstack, tokens, projector.output_width)
        projector(
            EncoderOps(backend or self.backend, self.vectors_in(vectors), scratch, upload), patches, out
        )
        return out

    def measure(self, tokens: int) -> int:
        """The bytes for a tile of up to so many tokens."""
        projector, scratch = self.projector, Scratch(torch.empty(1 << 50, dtype=torch.uint8, device="meta"))
        count = tokens * projector.merge**2
        shapes = (count, 3 * projector.patch**2), (2, count), (count, projector.width)
        patches = Patches(*(torch.empty(shape, device="meta") for shape in shapes))
        backend = replace(self.backend, kernels=KernelRecorder([]))
        self.run(scratch, patches, scratch.alloc(torch.uint8, self.vector_bytes), None, backend)
        return scratch.peak
