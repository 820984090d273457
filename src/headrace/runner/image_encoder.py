"""Runs a vision projector between passes, in memory that it borrows as a long pass does."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

import torch
from PIL.Image import Image
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.kernels.operands import Matrix
from headrace.kv_cache.storage import KVStorage
from headrace.layers.scratch import Scratch
from headrace.layers.weights import Weight
from headrace.offload.arena import Arena
from headrace.offload.staging import Copy
from headrace.offload.transfer import TransferQueue
from headrace.planner.images import EncoderPlan
from headrace.planner.memory import SHORT_PASS
from headrace.progress import silent
from headrace.vision.layers import Upload
from headrace.vision.processor import ImageProcessor
from headrace.vision.projector import Patches
from headrace.vision.tokens import Tile


class ImageEncoder:
    """Nothing of it stays on the device. Its matrices come from the page cache, a layer at a time."""

    def __init__(
        self,
        processor: ImageProcessor,
        plan: EncoderPlan,
        arena: Arena,
        kv: KVStorage,
        transfers: TransferQueue,
    ) -> None:
        self.processor, self.projector, self._plan = processor, processor.projector, plan
        self._arena, self._kv, self._transfers = arena, kv, transfers
        self._compiled = plan.backend.device.type != "cuda"
        self._decoder = ThreadPoolExecutor(1, "headrace-images")
        self._decoding: tuple[Tile, Future[Image]] | None = None

    def decoding(self, tile: Tile) -> Future[Image]:
        """Starts to decode and scale its image on another thread, unless that has begun."""
        if not self._decoding or self._decoding[0] != tile:
            self._decoding = tile, self._decoder.submit(self.processor.pixels, tile)
        return self._decoding[1]

    def close(self) -> None:
        self._decoder.shutdown(cancel_futures=True)
        self.projector.loader.file.close()

    def __call__(self, tile: Tile) -> Tensor:
        """Returns float32 [1 + deepstack, tokens, width], on the host. No pass may be under way."""
        self._plan.backend.activate()
        self._transfers.reset()
        decoding, self._decoding = self.decoding(tile), None
        pixels = decoding.result()
        with self._transfers.drives.leased():
            patches, vectors = self.projector.patches(pixels), self._vectors
        memory = self._arena.plan
        needs = replace(memory.workspace_for(SHORT_PASS + 1), nbytes=memory.encoder_bytes)
        self._kv.prepare(needs, decode=False, interleaved=False)
        with self._arena.workspace(needs) as (scratch, _):
            if not self._compiled:
                from headrace.kernels.gpu.launcher import compile_only

                with compile_only(silent):  # in parallel, not each at its first launch
                    self._run(scratch, patches, vectors, lambda matrices: None)
                self._compiled = True
            out = self._run(scratch, patches, vectors, self._upload)
        if not out.isfinite().all():
            path = self.projector.loader.file.path
            raise HeadraceError(f"{path} gave embeddings that are not finite; its weights may be damaged")
        return out

    def _run(self, scratch: Scratch, patches: Patches, vectors: Tensor, upload: Upload) -> Tensor:
        with scratch.scope():
            on_device = scratch.alloc(torch.uint8, len(vectors)).copy_(vectors)
            return self._plan.run(scratch, patches, on_device, upload).to("cpu", copy=True)

    def _upload(self, matrices: Mapping[Weight, Matrix]) -> None:
        address = self._arena.address
        if copies := [Copy(w.tensor, w.start, w.layout.nbytes, address(m.data)) for w, m in matrices.items()]:
            self._transfers.send_now(copies)

    @cached_property
    def _vectors(self) -> Tensor:
        """All of them side by side, so that one copy takes them to the device."""
        memory = torch.zeros(self._plan.vector_bytes, dtype=torch.uint8)
        for vector, values in self._plan.vectors_in(memory).items():
            values.copy_(torch.tensor(vector.read()))
        return memory
