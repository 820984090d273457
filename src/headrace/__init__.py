"""Headrace runs GGUF mixture-of-experts models that do not fit on the GPU."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from headrace.config import MAX_DRAFT_TOKENS, EngineConfig
from headrace.errors import HeadraceError
from headrace.platforms.cuda_context import create_context_early
from headrace.platforms.system import check_platform
from headrace.progress import Progress, silent

if TYPE_CHECKING:
    from headrace.api.llm import LLM

__all__ = ["HeadraceError", "load"]


def load(
    model: str | os.PathLike[str],
    *,
    device: str | Sequence[str] = "auto",
    context: int | None = None,
    vram: str | int | Sequence[str | int] | None = None,
    ram: str | int | None = None,
    pin: str = "auto",
    pin_limit: str | int | None = None,
    mirrors: Iterable[str | os.PathLike[str]] = (),
    link_limit: str | int | Sequence[str | int] | None = None,
    disk_limit: str | int | None = None,
    cache_type_k: str = "f16",
    cache_type_v: str = "f16",
    products: str = "auto",
    experts_used: int | None = None,
    cpu_share: float | None = None,
    threads: int | None = None,
    deterministic: bool = False,
    spec_type: str = "auto",
    spec_draft_n_max: int = MAX_DRAFT_TOKENS,
    spec_draft_model: str | os.PathLike[str] | None = None,
    mmproj: str | os.PathLike[str] | bool = True,
    image_min_tokens: int | None = None,
    image_max_tokens: int | None = None,
    rpc: str | Sequence[str] | None = None,
    split_mode: str = "auto",
    tensor_split: str | Sequence[float] | None = None,
    slots: int = 1,
    progress: Progress = silent,
) -> "LLM":
    """Loads a GGUF file, a shard of one, a checkpoint folder, or `owner/repo[:quant]` from the hub.

    `context` is in tokens: by default what the model was trained on, or as many as fit; 0 is the former.
    `vram` bounds all that the process takes on the GPU, and `ram` the host memory that holds weights.
    Each is a count of bytes or a size like "8GiB", and by default what is free.
    Experts that neither holds are read from disk, and from the copies of the model in the folders `mirrors`.
    Experts in RAM are pinned in the file's own pages, or in a copy if the driver refuses or `pin` is "copy".
    No more than `pin_limit` is pinned in all; by default, as much as the system grants.
    `link_limit` and `disk_limit`, like "6GB/s", emulate slower PCIe and slower drives.
    The cache types of keys and values are "f16", "q8_0" for about half the memory, or "q4_0" for a quarter.
    `products` is the type of long GEMMs and CPU experts: "fp16", "int8", or whichever is much faster.
    `experts_used` routes each token to fewer experts than in training, which is faster and less accurate.
    So many `threads` compute the `cpu_share` of the experts that the GPU lacks: by default what is fastest.
    `deterministic` gives them none, so that the last bits of an answer do not depend on earlier requests.
    `spec_type` says where draft tokens come from: "none", "auto" for what pays, or with commas any of
    "ngram-simple", "draft-mtp" (the model's MTP head) and "draft-simple" (a smaller model).
    `spec_draft_model` is the file of that smaller model, or of the head.
    A decode step verifies up to `spec_draft_n_max` of them.
    `mmproj` is the file of a vision projector, True for the one beside the model if any, or False for none.
    Images are scaled to between `image_min_tokens` and `image_max_tokens`, by default the projector's own.
    `device` may list several, with a `vram` and a `link_limit` for each, and `rpc` the addresses of workers.
    `split_mode` divides each "layer" or each "expert" among them, in the proportions of `tensor_split`.
    Recurrent state is planned for so many `slots`: sequences that a server answers at once.
    """
    check_platform()
    config = EngineConfig.parse(locals())
    create_context_early(config.device)

    from headrace.api.llm import LLM  # it imports torch, which takes seconds
    from headrace.engine.loader import load_engine

    return LLM(load_engine(model, config, progress))
