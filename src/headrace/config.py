"""All of `load`'s options, validated. This module does not import PyTorch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from headrace.errors import HeadraceError
from headrace.sizes import parse_rate, parse_size

MAX_CONTEXT = 1 << 30  # KV entries are indexed in 32 bits
MAX_SLOTS = 32  # a decode step of them all is still a short pass
AUTO_SLOTS, DEFAULT_SLOTS = -1, (4, 2, 1)  # the first that the memory allows
DEFAULT_CONTEXTS = (32768, 16384, 8192, 4096)  # the memory is divided for the first that takes one pass
MAX_THREADS = 1024
MAX_IMAGE_TOKENS = 16384
MAX_DRAFT_TOKENS = 7  # with the token before them, as many as the batch-invariant GEMV takes
MIN_CHUNK_LENGTH = 3  # for perplexity: the shortest that has a token to score
CACHE_TYPES, PIN_MODES = ("f16", "q8_0", "q4_0"), ("auto", "copy")
SIZES, RATES = ("vram", "ram", "pin_limit"), ("link_limit", "disk_limit")  # of the options
NGRAM, MTP, DRAFT_MODEL = "ngram-simple", "draft-mtp", "draft-simple"

Pooling = Literal["none", "mean", "cls", "last", "rank"]
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)  # a file's `pooling_type` is an index into these


@dataclass(frozen=True)
class SpeculativeConfig:
    """Speculative decoding, in llama.cpp's terms. By default there is none."""

    ngram: bool = False
    mtp: bool = False
    max_drafts: int = 0  # the most draft tokens that one decode step verifies for a sequence
    explicit: bool = False  # it was asked for by name, so it may take memory that the experts could use
    draft_path: Path | None = None  # of a draft model or an MTP head, whichever of those is allowed
    draft_model: bool = False

    @classmethod
    def parse(cls, types: str, max_drafts: int, path: str | os.PathLike[str] | None) -> "SpeculativeConfig":
        names = {name.strip() for name in str(types).split(",")}
        if names not in ({"auto"}, {"none"}) and not names <= {NGRAM, MTP, DRAFT_MODEL}:
            known = f"auto, none, or any of {NGRAM},{MTP},{DRAFT_MODEL}"
            raise HeadraceError(f"--spec-type {types!r} is not implemented; use {known}")
        if not (isinstance(max_drafts, int) and max_drafts >= 0):
            raise HeadraceError(f"--spec-draft-n-max must be a whole number from 0 up, not {max_drafts!r}")
        if path is not None and not names & {"auto", MTP, DRAFT_MODEL}:
            raise HeadraceError(f"-md is of no use with --spec-type {types}; add {DRAFT_MODEL} or {MTP}")
        if path is None and DRAFT_MODEL in names:
            raise HeadraceError(f"--spec-type {DRAFT_MODEL} needs a draft model; give one with -md")
        if "none" in names or not max_drafts:
            return cls()
        return cls(
            ngram=bool(names & {"auto", NGRAM}),
            mtp=bool(names & {"auto", MTP}),
            max_drafts=min(max_drafts, MAX_DRAFT_TOKENS),
            explicit="auto" not in names or path is not None,
            draft_path=None if path is None else Path(path),
            draft_model=bool(names & {"auto", DRAFT_MODEL}),
        )


@dataclass(frozen=True)
class ModelConfig:
    """What a model's layers are built for."""

    context: int | None = None  # if the user chose one
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    slots: int = 1  # sequences that may be in forward passes at once
    experts_used: int | None = None  # by each token, if fewer than the model was trained with
    speculation: SpeculativeConfig = field(default_factory=SpeculativeConfig)

    def __post_init__(self) -> None:
        _check_count(self.context, 0, MAX_CONTEXT, "the context must be from {} to {} tokens")
        if self.slots != AUTO_SLOTS:
            _check_count(self.slots or 0, 1, MAX_SLOTS, "there must be from {} to {} slots")
        _check_count(self.experts_used, 1, MAX_CONTEXT, "a token must use {} expert or more")


@dataclass(frozen=True)
class OffloadConfig:
    """Where experts may live, and how they move. Sizes are in bytes, and rates in bytes a second."""

    vram: int | None = None
    ram: int | None = None
    pin: str = "auto"
    pin_limit: int | None = None
    mirrors: tuple[Path, ...] = ()  # folders that hold copies of the model's files
    link_limit: int | None = None
    disk_limit: int | None = None  # for each drive
    cpu_share: float | None = None  # of missed experts; by default what the measured rates favor
    threads: int | None = None

    def __post_init__(self) -> None:
        share = self.cpu_share
        if share is not None and not (isinstance(share, int | float) and 0 <= share <= 1):
            raise HeadraceError(f"the CPU's share must be from 0 to 1, not {share!r}")
        if self.pin not in PIN_MODES:
            raise HeadraceError(f"unknown way to pin {self.pin!r}; use {' or '.join(PIN_MODES)}")
        _check_count(self.threads, 1, MAX_THREADS, "there must be from {} to {} threads")

    def has_cpu_experts(self, on_gpu: bool) -> bool:
        """The CPU device has no transfers to avoid, so it has CPU experts only if they are given a share."""
        return on_gpu if self.cpu_share is None else self.cpu_share > 0


@dataclass(frozen=True)
class VisionConfig:
    mmproj: Path | bool = True  # True: the one that lies beside the model, if any
    min_tokens: int | None = None  # of an image; by default the projector's own
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        for count in (self.min_tokens, self.max_tokens):
            _check_count(count, 1, MAX_IMAGE_TOKENS, "an image must have from {} to {} tokens")
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise HeadraceError("--image-min-tokens is more than --image-max-tokens")


@dataclass(frozen=True)
class EngineConfig:
    device: str = "auto"
    products: str = "auto"
    model: ModelConfig = field(default_factory=ModelConfig)
    offload: OffloadConfig = field(default_factory=OffloadConfig)
    vision: VisionConfig = field(default_factory=VisionConfig)

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "EngineConfig":
        """From the arguments of `headrace.load`, by name."""
        cache_types = options["cache_type_k"], options["cache_type_v"]
        for name in cache_types:
            if name not in CACHE_TYPES:
                raise HeadraceError(f"the cache type {name!r} is not implemented; use f16, q8_0 or q4_0")
        if options["deterministic"] and options["cpu_share"]:
            raise HeadraceError("--deterministic turns CPU experts off, so it cannot go with --cpu-share")
        drafts = SpeculativeConfig.parse(
            options["spec_type"], options["spec_draft_n_max"], options["spec_draft_model"]
        )
        model = ModelConfig(
            options["context"], *cache_types, options["slots"], options["experts_used"], drafts
        )

        sizes = {name: parse_size(options[name]) for name in SIZES if options[name] is not None}
        limits: Any = sizes | {name: parse_rate(options[name]) for name in RATES if options[name] is not None}
        mirrors = options["mirrors"] or ()
        offload = OffloadConfig(
            pin=options["pin"],
            mirrors=tuple(map(Path, [mirrors] if isinstance(mirrors, str | os.PathLike) else mirrors)),
            cpu_share=0 if options["deterministic"] else options["cpu_share"],
            threads=options["threads"],
            **limits,
        )
        mmproj = options["mmproj"] if isinstance(options["mmproj"], bool) else Path(options["mmproj"])
        vision = VisionConfig(mmproj, options["image_min_tokens"], options["image_max_tokens"])
        return cls(str(options["device"]), options["products"], model, offload, vision)


def _check_count(count: object, least: int, most: int, rule: str) -> None:
    if count is not None and not (isinstance(count, int) and least <= count <= most):
        raise HeadraceError(f"{rule.format(least, most)}, not {count!r}")
