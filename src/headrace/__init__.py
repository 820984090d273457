"""Headrace runs GGUF mixture-of-experts models that do not fit on the card."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from headrace.config import MOST_GUESSES, Speculation, Transport
from headrace.errors import HeadraceError
from headrace.platforms.system import check_platform
from headrace.progress import Progress, silent
from headrace.sizes import parse_size

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

__all__ = ["HeadraceError", "load"]

LONGEST_CONTEXT = 1 << 30  # cells are numbered in 32 bits
MOST_SLOTS = 32  # a step of them all is still a short pass
CACHE_TYPES = ("f16", "q8_0")


def load(
    model: str | os.PathLike[str],
    *,
    device: str = "auto",
    context: int | None = None,
    vram: str | int | None = None,
    ram: str | int | None = None,
    pin: str = "auto",
    pin_limit: str | int | None = None,
    mirrors: Iterable[str | os.PathLike[str]] = (),
    link_limit: str | int | None = None,
    disk_limit: str | int | None = None,
    cache_type_k: str = "f16",
    cache_type_v: str = "f16",
    products: str = "auto",
    experts_used: int | None = None,
    cpu_share: float | None = None,
    threads: int | None = None,
    deterministic: bool = False,
    spec_type: str = "auto",
    spec_draft_n_max: int = MOST_GUESSES,
    spec_draft_model: str | os.PathLike[str] | None = None,
    slots: int = 1,
    progress: Progress = silent,
) -> "Engine":
    """Load a GGUF file, a shard of one, a checkpoint folder, or `owner/repo[:quant]` from the hub.

    `context` is in tokens: by default as many as fit, up to 32,768; 0 is what the model was trained on.
    `vram` bounds all that the process takes on the card, and `ram` the host memory that holds weights.
    Each is a count of bytes or a size like "8GiB", and by default what is free.
    Experts that neither holds are read from disk, and from the copies of the model in the folders `mirrors`.
    Experts in RAM are pinned in the file's own pages, or in a copy if the driver refuses or `pin` is "copy".
    No more than `pin_limit` is pinned in all; by default, as much as the system grants.
    `link_limit` and `disk_limit`, like "6GB/s", emulate a slower link to the card and slower drives.
    The cache types of keys and values are "f16", or "q8_0" for about half the memory.
    The `products` of long prompts are in "fp16", in "int8", or in whichever the card is much faster at.
    `experts_used` routes each token to fewer experts than in training, which is faster and less accurate.
    So many `threads` compute the `cpu_share` of the experts that the card lacks: by default what is fastest.
    `deterministic` gives them none, so that the last bits of an answer do not depend on earlier requests.
    `spec_type` says where guesses at the next tokens come from, which speed a reply without changing it:
    "ngram-simple" (lookup), "draft-mtp" (the model's head, or that in the file `spec_draft_model`), both with
    a comma, "none", or "auto" for what costs little memory. A step checks up to `spec_draft_n_max` of them.
    Recurrent state is planned for so many `slots`: sequences that a server answers at once.
    """
    check_platform()
    check_options(context, slots, experts_used, cache_type_k, cache_type_v)
    vram_bytes, ram_bytes = (None if size is None else parse_size(size) for size in (vram, ram))
    transport = Transport.parse(mirrors, link_limit, disk_limit).with_lane(cpu_share, threads, deterministic)
    transport = transport.with_pinning(pin, pin_limit)
    speculation = Speculation.parse(spec_type, spec_draft_n_max, spec_draft_model)

    # Imported here because they import torch, which takes seconds.
    from headrace.engine.loader import load_engine
    from headrace.kernels.backend import open_backend
    from headrace.layers.blueprint import ModelOptions
    from headrace.models.source import resolve

    backend = open_backend(str(device), products)
    options = ModelOptions(
        context, cache_type_k == "q8_0", cache_type_v == "q8_0", slots, experts_used, speculation
    )
    return load_engine(resolve(model, progress), backend, options, vram_bytes, ram_bytes, progress, transport)


def check_options(
    context: int | None, slots: int, experts_used: int | None = None, *cache_types: str
) -> None:
    if context is not None and not (isinstance(context, int) and 0 <= context <= LONGEST_CONTEXT):
        raise HeadraceError(f"the context must be from 0 to {LONGEST_CONTEXT} tokens, not {context!r}")
    if not (isinstance(slots, int) and 1 <= slots <= MOST_SLOTS):
        raise HeadraceError(f"there must be from 1 to {MOST_SLOTS} slots, not {slots!r}")
    if experts_used is not None and not (isinstance(experts_used, int) and experts_used > 0):
        raise HeadraceError(f"a token must use 1 expert or more, not {experts_used!r}")
    for cache_type in cache_types:
        if cache_type not in CACHE_TYPES:
            raise HeadraceError(f"the cache type {cache_type!r} is not implemented; use f16 or q8_0")
